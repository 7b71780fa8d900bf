"""One instruction of the engine's forward pass, and what its derivative is given."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ._batch import Batch
from ._weights import Weights


@dataclass(frozen=True)
class Step:
    index: int
    spec: Mapping[str, Any]
    """Its entry in the native outline."""
    inputs: Sequence[int]
    """The steps whose results it takes."""
    lender: "Step | None" = None
    """The attention whose keys and values it borrows. That one's input comes last among its own."""

    @property
    def takes_positions(self) -> bool:
        return self.spec["kind"] in ("embed", "attention", "delta_net") or "rope" in self.spec["options"]

    @property
    def keys_options(self) -> Any:
        return (self.lender or self).spec["options"]


def steps_of(instructions: Sequence[Mapping[str, Any]]) -> list[Step]:
    """The engine reuses its buffers, but autograd wants a tensor for each result."""
    steps: list[Step] = []
    writers: dict[int, int] = {}
    for index, spec in enumerate(instructions):
        inputs, lender = [writers[buffer] for buffer in spec["reads"]], spec["options"].get("lender")
        if lender is None:
            steps.append(Step(index, spec, inputs))
        else:
            lent = {f"lent_{role}": vector for role, vector in steps[lender].spec["vectors"].items()}
            spec = {**spec, "vectors": {**spec["vectors"], **lent}}
            steps.append(Step(index, spec, [*inputs, *steps[lender].inputs], steps[lender]))
        writers[spec["output"]] = index
    return steps


@dataclass(frozen=True)
class Call:
    """A step as it was run. Its derivative returns a gradient for each input, then for each of the weights' tensors."""

    step: Step
    batch: Batch
    inputs: Sequence[Tensor]
    weights: Weights
    kept: Tensor
    """The result of gated attention, or the gate and the up of a SwiGLU. No other derivative has one."""

    @property
    def options(self) -> Any:
        return self.step.spec["options"]

    def leaves(self) -> list[Tensor]:
        """The inputs in float32, for a formula to start from."""
        return [x.detach().float().requires_grad_(x.requires_grad) for x in self.inputs]
