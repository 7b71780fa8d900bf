"""The engine's log-probabilities, with gradients for a transformers model's own parameters."""

import itertools
import json
import operator
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ... import _native, _pools
from ..._model import to_json
from ..._types import Numerics, Receipt
from .._stored import OUTPUT, UNTIED, Sources, Wrapper
from ._forward import Forward
from ._head import Question, read_out
from ._weights import Weights


@dataclass(frozen=True)
class Logprobs:
    """Float32 log-probabilities with gradients, and a row for each token. The names are those of a receipt's fields."""

    logprobs: Tensor
    top_token_ids: Tensor
    """The likeliest tokens, in rank order. Where there are too few, a place has -1, and the log-probability -inf."""
    top_logprobs: Tensor
    processed_logprobs: Tensor | None = None
    """In the distribution that was sampled, after penalties, temperature and filters; -inf for a token outside it."""
    processed_top_token_ids: Tensor | None = None
    processed_top_logprobs: Tensor | None = None


class Policy(Wrapper):
    """Runs the engine's forward pass on a transformers or PEFT model's parameters, so a trainer has the sampler's bits.

    It reads the parameters anew at each call, and keeps no copy of them.
    """

    def __init__(
        self,
        model: Any,
        numerics: Numerics = "portable",
        *,
        sampler_checkpoint: str | os.PathLike[str] | None = None,
        gradient_checkpointing: bool | None = None,
    ) -> None:
        """Parameters are rounded to the types in `sampler_checkpoint`, by default the one that the model came from.

        With `gradient_checkpointing`, only each layer's input is kept. By default that follows the model's own setting.
        """
        super().__init__()
        if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
            raise TypeError(f"Policy takes a transformers or PEFT model, not a {type(model).__name__}")
        self.model = model
        self.numerics, self.gradient_checkpointing = numerics, gradient_checkpointing
        checkpoint: tuple[str, str | None] | None = None
        if sampler_checkpoint is not None:
            checkpoint = os.fspath(sampler_checkpoint), None
        elif name := self.model.config.name_or_path:
            checkpoint = name, getattr(self.model.config, "_commit_hash", None)
        self._checkpoint = checkpoint
        try:
            self._forward = self._new_forward(torch.bfloat16)
            stored = None if checkpoint is None else _native.stored_tensors(*checkpoint)
        except OSError as error:
            error.add_note("sampler_checkpoint names the checkpoint that the sampler has loaded.")
            raise
        self._types, is_wide = self._stored_types(stored)
        self._is_tied = stored is not None and all(name != OUTPUT for name, _, _ in stored)
        if is_wide:
            self._forward = self._new_forward(torch.float32)
        self._weights()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_forward": self._forward.operand}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._forward = self._new_forward(state["_forward"])

    def forward(self, items: Sequence[Any], top: int | None = None) -> list[Tensor] | list[Logprobs]:
        """For wrappers such as DistributedDataParallel: `replay` of receipts, `score` with `top`, or `logprobs`."""
        if len(items) and isinstance(items[0], Mapping):
            return self.replay(items, top or 0)
        return self.logprobs(items) if top is None else self.score(items, top)

    def logprobs(self, sequences: Iterable[Sequence[int]]) -> list[Tensor]:
        """For each list of token ids, the log-probability of each token after the first."""
        return [scored.logprobs for scored in self.score(sequences)]

    def score(self, sequences: Iterable[Sequence[int]], top: int = 0) -> list[Logprobs]:
        """The same, with the `top` likeliest tokens at each position."""
        checked = [self._token_ids(index, sequence) for index, sequence in enumerate(sequences)]
        return self._read(checked, [1] * len(checked), top, None)

    def replay(self, receipts: Receipt | Iterable[Receipt], top: int = 0) -> list[Logprobs]:
        """The log-probabilities of each receipt's output, also in the distribution that its settings sample from."""
        sequences, starts, lines = [], [], []
        ours = self.numerics, "f32" if self._forward.operand == torch.float32 else "bf16"
        for index, receipt in enumerate([receipts] if isinstance(receipts, Mapping) else receipts):
            if not isinstance(receipt, Mapping) or "numerics" not in receipt:
                raise ValueError(f"item {index} is not a receipt: {str(receipt)[:100]}")
            if (theirs := (receipt["numerics"]["profile"], receipt["numerics"]["operand"])) != ours:
                raise ValueError(
                    f"receipt {index} was sampled in {' with '.join(theirs)} operands, but this policy runs "
                    f"{' with '.join(ours)}: give it the sampler's numerics and sampler_checkpoint"
                )
            sequences.append(self._token_ids(index, [*receipt["prompt_token_ids"], *receipt["token_ids"]]))
            starts.append(max(len(receipt["prompt_token_ids"]), 1))
            lines.append(to_json(receipt))
        return self._read(sequences, starts, top, lines)

    def _read(
        self, sequences: list[list[int]], starts: list[int], top: int, receipts: list[str] | None
    ) -> list[Logprobs]:
        """Reads out each sequence's tokens from its start on."""
        forward, weights = self._forward, self._weights()
        if not 0 <= operator.index(top) <= forward.outline["vocabulary"]:
            raise ValueError(f"top must be from 0 to the vocabulary's {forward.outline['vocabulary']}, not {top}")
        device = weights[0].tensors()[0].device
        targets = [ids[start:] for ids, start in zip(sequences, starts, strict=True)]
        # The last token predicts nothing, so it needs no row.
        inputs = [(ids[:-1], start - 1) for ids, start, own in zip(sequences, starts, targets, strict=True) if own]
        if inputs:
            batch = forward.start([ids for ids, _ in inputs], device)
            placed = zip(inputs, itertools.accumulate(batch.lengths), strict=True)
            rows = torch.cat([torch.arange(end - len(ids) + skipped, end) for (ids, skipped), end in placed])
            normed = forward.normed(batch, weights, self._checkpoints_layers(), rows.to(device))
            given = [token for own in targets for token in own]
            question = Question(forward, batch, weights[forward.head[0].index], given, top, receipts)
            tables = read_out(question, normed)
        else:
            tables = tuple(torch.empty(0, 1 + top, dtype=of, device=device) for of in (torch.int64, torch.float32) * 2)

        pairs = [tables[:2]] if receipts is None else [tables[:2], tables[2:]]
        fields = [field for ids, logprobs in pairs for field in (logprobs[:, 0], ids[:, 1:], logprobs[:, 1:])]
        return [Logprobs(*own) for own in zip(*(field.split([*map(len, targets)]) for field in fields), strict=True)]

    def _new_forward(self, operand: torch.dtype) -> Forward:
        # The parameters are floats by now, however the checkpoint kept them.
        config = json.dumps({**json.loads(self.model.config.to_json_string()), "quantization_config": None})
        native = _native.Trainer(config, operand == torch.float32, self.numerics, _pools.openmp(), self._checkpoint)
        return Forward(native, _pools.of_torch(self.numerics), operand)

    def _checkpoints_layers(self) -> bool:
        if self.gradient_checkpointing is not None:
            return self.gradient_checkpointing
        return any(getattr(module, "gradient_checkpointing", False) for module in self.model.modules())

    def _token_ids(self, index: int, sequence: Any) -> list[int]:
        vocabulary, context = self._forward.outline["vocabulary"], self._forward.outline["context"]
        try:
            ids = [operator.index(token) for token in (sequence.tolist() if hasattr(sequence, "tolist") else sequence)]
        except TypeError:
            raise TypeError(f"sequence {index} must be a list of token ids, not {str(sequence)[:100]!r}") from None
        if not 1 <= len(ids) <= context:
            raise ValueError(f"sequence {index} has {len(ids)} tokens, but must have from 1 to {context}")
        if outside := [token for token in ids if not 0 <= token < vocabulary]:
            raise ValueError(f"sequence {index} has the token {outside[0]}, but the vocabulary has {vocabulary} tokens")
        return ids

    def _weights(self) -> list[Weights]:
        """Each step's weights, as the model has them now."""
        forward, sources = self._forward, Sources(self.model, self._forward.native.own_name)
        weights = [Weights.find(step.spec, sources, self._types, forward.operand) for step in forward.steps]
        sources.refuse_unused()
        ends = weights[0].matrices[0], weights[forward.head[0].index].matrices[0]
        first, last = ({tensor.data_ptr() for tensor in end.parts[0].source.tensors} for end in ends)
        if self._is_tied and first != last:
            raise ValueError(UNTIED)
        if len(devices := {str(tensor.device) for own in weights for tensor in own.tensors()}) > 1:
            raise ValueError(f"the model must be on one device, not on {' and '.join(sorted(devices))}")
        return weights

    def _stored_types(self, listing: Sequence[tuple[str, Any, str]] | None) -> tuple[dict[str, torch.dtype], bool]:
        """The type of each tensor in the sampler, and whether a matrix's makes the operands float32."""
        specs = [step.spec for step in self._forward.steps]
        parts: Iterator[Any] = (part for spec in specs for matrix in spec["matrices"] for part in matrix["parts"])
        matrices, others = [], [(of["name"], of["shape"]) for spec in specs for of in spec["vectors"].values()]
        for weight, *bias in parts:
            matrices.append(weight)
            others += bias
        if listing is None:
            sources = Sources(self.model, self._forward.native.own_name)
            types = {name: sources.find(name, shape)[0].base.dtype for name, shape in matrices + others}
        else:
            stored = {name: getattr(torch, dtype) for name, _, dtype in listing}
            # A tied output matrix, or experts in another layout, have no tensor of their own name there.
            usual = next(stored[name] for name, _ in matrices if name in stored)
            types = {name: stored.get(name, usual) for name, _ in matrices + others}
        return types, any(types[name] != torch.bfloat16 for name, _ in matrices)
