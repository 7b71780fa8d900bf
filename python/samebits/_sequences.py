"""How `samebits.testing` runs token sequences through a transformers model: alone, padded, and from its cache."""

import inspect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

# The inputs that have a value for each token.
COLUMNS = ("input_ids", "token_type_ids")
# The names that transformers has given the cache, the newest first.
CACHES = ("cache", "past_key_values", "cache_params")
# An encoder-decoder model gets this many tokens on the side that a check doesn't vary.
OTHER_SIDE = 4


@dataclass(frozen=True)
class Sequence:
    """A row of a tokenizer's batch, without its padding."""

    row: int
    columns: tuple[tuple[str, tuple[int, ...]], ...]

    @classmethod
    def all_of(cls, batch: Mapping[str, Any]) -> list[Self]:
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise ValueError(
                "the batch must be a tokenizer's, with input_ids; for other inputs use assert_batch_invariant"
            )
        if unknown := sorted(batch.keys() - {*COLUMNS, "attention_mask"}):
            raise ValueError(f"the batch has {', '.join(unknown)}, which this check can't pad")
        rows = {name: [torch.as_tensor(row).tolist() for row in values] for name, values in batch.items()}
        if rows["input_ids"] and isinstance(rows["input_ids"][0], int):
            rows = {name: [values] for name, values in rows.items()}
        masks = rows.pop("attention_mask", [[1] * len(ids) for ids in rows["input_ids"]])
        if not masks or not all(map(any, masks)):
            raise ValueError("the batch must have at least one row, and a token in each")
        return [
            cls(row, tuple((name, tuple(itertools.compress(values[row], mask))) for name, values in rows.items()))
            for row, mask in enumerate(masks)
        ]

    def __len__(self) -> int:
        return len(self.columns[0][1])

    def repeated_to(self, length: int) -> Self:
        """Or cut to it."""
        columns = ((name, tuple(itertools.islice(itertools.cycle(values), length))) for name, values in self.columns)
        return type(self)(self.row, tuple(columns))


class Runner:
    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        self.model, self.has_encoder = model, model.config.is_encoder_decoder
        self.context: int | None = getattr(config, "max_position_embeddings", None)
        self.pad: int = getattr(config, "pad_token_id", None) or 0
        self.parameters = inspect.signature(model.forward).parameters

    def inputs(self, sequences: list[Sequence], padding: int = 0, on_left: bool = False) -> dict[str, Tensor]:
        """As `generate` makes them, with positions that count from each row's first token."""
        width = max(map(len, sequences)) + padding

        def padded(rows: list[tuple[int, ...]], filler: int) -> Tensor:
            fillers = [(filler,) * (width - len(row)) for row in rows]
            joined = [extra + row if on_left else row + extra for extra, row in zip(fillers, rows, strict=True)]
            return torch.tensor(joined, device=self.model.device)

        inputs = {
            name: padded([dict(one.columns)[name] for one in sequences], self.pad if name == "input_ids" else 0)
            for name, _ in sequences[0].columns
        }
        inputs["attention_mask"] = padded([(1,) * len(one) for one in sequences], 0)
        if "position_ids" in self.parameters:
            inputs["position_ids"] = padded([tuple(range(len(one))) for one in sequences], 0)
        return inputs

    def other_side(self, sequences: list[Sequence]) -> Tensor:
        return self.inputs([one.repeated_to(OTHER_SIDE) for one in sequences])["input_ids"]

    @torch.no_grad()
    def together(self, sequences: list[Sequence], padding: int, on_left: bool) -> list[Tensor]:
        """Each sequence's first output, without that of its padding."""
        inputs = self.inputs(sequences, padding, on_left)
        if self.has_encoder:
            return list(self.model(**inputs, decoder_input_ids=self.other_side(sequences))[0])
        outputs, masks = self.model(**inputs, return_dict=True), inputs["attention_mask"].bool()
        name, output = next(iter(outputs.items()))
        is_for_each_token = output.dim() > 2 or name == "start_logits"
        return [row[mask] if is_for_each_token else row for row, mask in zip(output, masks, strict=True)]

    def alone(self, sequence: Sequence) -> Tensor:
        return self.together([sequence], 0, on_left=False)[0]

    @torch.no_grad()
    def prefill_and_decode(self, sequence: Sequence, steps: int) -> tuple[Tensor, Tensor]:
        """The logits in one pass, and with the last `steps` tokens passed one by one."""
        inputs = self.inputs([sequence])

        def run(start: int, end: int, **cache: Any) -> Any:
            if self.has_encoder:
                step = {
                    "input_ids": self.other_side([sequence]),
                    "decoder_input_ids": inputs["input_ids"][:, start:end],
                }
            else:
                step = {name: x[:, 0 if name == "attention_mask" else start : end] for name, x in inputs.items()}
            return self.model(**step, **cache, use_cache=True, return_dict=True)

        outputs = [run(0, len(sequence) - steps)]
        returned = next((name for name in CACHES if name in outputs[0]), None)
        if returned is None:
            raise ValueError("the model generates, but returns no cache to decode from")
        taken = next((name for name in CACHES if name in self.parameters), returned)
        for position in range(len(sequence) - steps, len(sequence)):
            outputs.append(run(position, position + 1, **{taken: outputs[-1][returned]}))
        return run(0, len(sequence)).logits[0], torch.cat([output.logits[0] for output in outputs])
