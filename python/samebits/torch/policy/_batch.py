"""Sequences of different lengths, whose rows lie one after another with no padding."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


class Sharing:
    """A row's values depend only on the tokens up to it. So samples of one prompt can share the prompt's rows."""

    def __init__(self, sequences: Sequence[Sequence[int]], device: torch.device) -> None:
        known: dict[tuple[int, int], int] = {}
        distinct: list[int] = []
        firsts: list[int] = []
        for tokens in sequences:
            row = -1
            for token in tokens:
                row = known.setdefault((row, token), len(known))
                if row == len(firsts):
                    firsts.append(len(distinct))
                distinct.append(row)
        self.saves_rows = len(firsts) < len(distinct)
        self.distinct, self.firsts = (torch.tensor(rows, device=device) for rows in (distinct, firsts))

    def repeated(self, x: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """From the distinct rows to those of the batch. An embedding's gradient is summed in a fixed order."""
        return torch.embedding(x.float(), self.distinct[rows]).to(x.dtype)

    def once(self, x: Tensor) -> Tensor:
        return x.index_select(0, self.firsts)


@dataclass(eq=False)
class Batch:
    tokens: Tensor
    lengths: Sequence[int]
    rotations: Sequence[Tensor] = ()
    """Each row's cosines and sines, in each of the model's RoPEs."""
    sharing: Sharing | None = None
    """With this, an op that takes no positions runs on only the distinct rows."""

    def positions(self) -> Tensor:
        return torch.cat([torch.arange(length) for length in self.lengths]).to(self.tokens.device)

    def groups(self, cost: Callable[[int], int], multiple: int = 1) -> Iterator["Group"]:
        """Sequences of like length, for ops that work along them. `cost` gives the elements that one of a length takes."""
        budget = 1 << (21 if self.tokens.is_cpu else 28)
        starts = itertools.accumulate(self.lengths, initial=0)
        waiting = sorted(zip(self.lengths, starts, strict=False), reverse=True)
        while waiting:
            longest = waiting[0][0] + -waiting[0][0] % multiple
            room = waiting[: max(budget // cost(longest), 1)]
            taken = [one for one in room if 4 * (one[0] + multiple) > 3 * longest]
            waiting = waiting[len(taken) :]
            yield Group(taken, longest, self.tokens.device)


class Group:
    """Some of the sequences, padded at their ends with zeros. No position sees a later one, so that changes nothing."""

    def __init__(self, sequences: Sequence[tuple[int, int]], length: int, device: torch.device) -> None:
        self.shape = (len(sequences), length)
        self.rows = torch.cat([torch.arange(start, start + own) for own, start in sequences]).to(device)
        places = [torch.arange(own) + index * length for index, (own, _) in enumerate(sequences)]
        self.places = torch.cat(places).to(device)

    def padded(self, rows: Tensor) -> Tensor:
        """From the batch's rows to sequences by positions."""
        padded = rows.new_zeros(self.shape[0] * self.shape[1], *rows.shape[1:])
        return padded.index_copy_(0, self.places, rows.index_select(0, self.rows)).view(*self.shape, *rows.shape[1:])

    def put_back(self, padded: Tensor, rows: Tensor) -> None:
        rows.index_copy_(0, self.rows, padded.flatten(0, 1).index_select(0, self.places))
