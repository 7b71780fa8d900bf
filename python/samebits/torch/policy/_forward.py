"""Running the engine's instructions as autograd functions: our kernel forward, and the ordinary derivative backward."""

import contextlib
import itertools
import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor

from ... import _native
from ._batch import Batch, Sharing
from ._derivatives import DERIVATIVES
from ._primitives import Like
from ._step import Call, Step, steps_of
from ._weights import Matrix, Weights


class Forward:
    """A model's instructions up to the final norm, and the native code that runs them."""

    def __init__(self, native: _native.Trainer, kernels: _native.Kernels, operand: torch.dtype) -> None:
        self.kernels = kernels
        self.native, self.operand, self.outline = native, operand, json.loads(native.outline())
        self.steps = steps_of(self.outline["instructions"])
        self.body, self.head = self.steps[: self.outline["head"]], self.steps[self.outline["head"] :]
        self.last_reader = {index: step.index for step in self.steps for index in step.inputs}
        self.lock = threading.Lock()
        self.batch: Batch | None = None

    def start(self, sequences: Sequence[Sequence[int]], device: torch.device) -> Batch:
        tokens, sharing = (
            torch.tensor([token for ids in sequences for token in ids], device=device),
            Sharing(sequences, device),
        )
        batch = Batch(tokens, [len(ids) for ids in sequences], sharing=sharing if sharing.saves_rows else None)
        batch.rotations = [tokens.new_empty(len(tokens), width, dtype=torch.float32) for width in self.outline["ropes"]]
        with self.turn(batch):
            for rope, out in enumerate(batch.rotations):
                self.native.rotations(rope, out)
        return batch

    @contextlib.contextmanager
    def turn(self, batch: Batch) -> Iterator[None]:
        """Makes the native code ours, with this batch. A backward pass may come back to an earlier one."""
        with self.lock:
            if self.batch is not batch:
                self.batch = None
                self.native.set_batch(batch.tokens.new_empty(0, dtype=torch.float32), batch.lengths)
                self.batch = batch
            yield

    def normed(self, batch: Batch, weights: Sequence[Weights], checkpoints_layers: bool, rows: Tensor) -> Tensor:
        """The final norm's result, for these rows of the batch."""

        def run(steps: Sequence[Step], before: Mapping[int, Tensor]) -> dict[int, Tensor]:
            results = dict(before)
            for step in steps:
                inputs, own = [results[index] for index in step.inputs], weights[step.index]
                if batch.sharing and step.takes_positions:
                    whole = _run((self, step, batch, own), *map(batch.sharing.repeated, inputs), *own.tensors())
                    results[step.index] = batch.sharing.once(whole)
                else:
                    results[step.index] = _run((self, step, batch, own), *inputs, *own.tensors())
                results = {index: x for index, x in results.items() if self.last_reader[index] > step.index}
            return results

        results: dict[int, Tensor] = {}
        for layer, steps in itertools.groupby(self.body, lambda step: step.spec["layer"]):
            if checkpoints_layers and layer is not None and torch.is_grad_enabled():
                options: Any = {"use_reentrant": False, "preserve_rng_state": False}
                results = torch.utils.checkpoint.checkpoint(run, list(steps), results, **options)
            else:
                results = run(list(steps), results)
        normed = results[self.head[0].inputs[0]]
        return batch.sharing.repeated(normed, rows) if batch.sharing else normed.index_select(0, rows)

    def run(self, step: Step, batch: Batch, inputs: Sequence[Tensor], weights: Weights) -> Tensor:
        def issue(step: Step, inputs: Sequence[Tensor], arrays: Any) -> Tensor:
            dtype = self.operand if step.spec["is_operand"] else torch.float32
            out = Like(batch.tokens, dtype).new_empty((len(inputs[0] if inputs else batch.tokens), step.spec["cols"]))
            self.native.run(step.index, inputs, arrays, out)
            return out

        if step.spec["kind"] == "embed":
            tokens, *positions = weights.matrices
            tables = [tokens.rows(batch.tokens), *(table.value() for table in positions)]
            arrays: Any = [(table, None) for table in tables], []
        else:
            arrays = weights.arrays()
        with self.turn(batch):
            if step.lender is None:
                return issue(step, inputs, arrays)
            own = len(arrays[1]) - len(step.lender.spec["vectors"])
            issue(step.lender, inputs[-1:], ([], arrays[1][own:]))
            return issue(step, inputs[:-1], ([], arrays[1][:own]))

    def run_swiglu(self, batch: Batch, x: Tensor, matrix: Matrix) -> tuple[Tensor, Tensor]:
        """A matmul and its SwiGLU apart, which have the bits of the fused op. It also returns what lay between them."""
        bias = matrix.bias()
        halves = zip(matrix.value().chunk(2), (None, None) if bias is None else bias.chunk(2), strict=True)
        gate, up = (self.kernels.matmul(x, rows.T, own, Like(x, torch.float32)) for rows, own in halves)
        out, between = Like(x).new_empty(gate.shape), Like(x).new_empty((2, *gate.shape))
        with self.turn(batch):
            self.native.swiglu(gate, up, out)
        between[0], between[1] = gate, up
        return out, between


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, what: tuple[Forward, Step, Batch, Weights], *tensors: Tensor) -> Tensor:
        forward, step, batch, weights = ctx.what = what
        options, inputs = step.spec["options"], tensors[: len(step.inputs)]
        kept: Tensor | None
        if step.spec["kind"] == "matmul" and options["epilogue"]["name"] == "SwiGlu":
            output, kept = forward.run_swiglu(batch, inputs[0], weights.matrices[0])
        else:
            output = forward.run(step, batch, inputs, weights)
            kept = output if options.get("gated") else None
        ctx.save_for_backward(kept, *tensors)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (_, step, batch, weights), (kept, *tensors) = ctx.what, ctx.saved_tensors
        with plain_backward(gradient):
            needs = zip(tensors, ctx.needs_input_grad[1:], strict=True)
            tensors = [tensor.detach().requires_grad_(is_needed) for tensor, is_needed in needs]
            inputs, rest = tensors[: len(step.inputs)], iter(tensors[len(step.inputs) :])
            call = Call(step, batch, inputs, weights.with_tensors(rest), kept)
            return None, *DERIVATIVES[step.spec["kind"]](call, gradient)


_run: Callable[..., Tensor] = _Run.apply


def plain_backward(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """What every backward pass here runs in."""
    if torch.is_grad_enabled():
        raise NotImplementedError("Policy has no second derivative, so its backward pass can't have create_graph")
    return torch.autocast(like.device.type, enabled=False)
