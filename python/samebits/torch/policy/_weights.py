"""An instruction's matrices and vectors: made from the trainer's tensors, and their gradients taken back to those.

Nothing here is kept between calls, so the trainer's tensors are the only whole copy of the weights.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import torch
from torch import Tensor

from .._stored import Source, Sources
from ._primitives import Like, add_up, multiply

Gradients: TypeAlias = list[Tensor | None]


@dataclasses.dataclass(frozen=True)
class Stored:
    """A tensor as the sampler's checkpoint has it. The gradient passes straight through its rounding."""

    source: Source
    dtype: torch.dtype

    def value(self) -> Tensor:
        return self.source.stored(self.dtype)

    def value_for(self, dtype: torch.dtype) -> Tensor:
        """What becomes the value when it is copied into that type."""
        return self.source.base.detach() if dtype == self.dtype and not self.source.scales else self.value()

    @property
    def needs_gradient(self) -> bool:
        return any(tensor.requires_grad for tensor in self.source.tensors)

    def gradients(self, gradient: Tensor | None) -> Gradients:
        """Those of the source's tensors, from that of the value."""
        if gradient is None:
            return [None] * len(self.source.tensors)
        found: Gradients = [gradient.reshape(self.source.base.shape) if self.source.base.requires_grad else None]
        for a, b, scale in self.source.adapters():
            of_delta = (gradient.T if self.source.transposes_adapters else gradient).float()
            found += [multiply(b.float().T, of_delta).mul_(scale), multiply(of_delta, a.float().T).mul_(scale)]
        return found

    def gradients_of_product(self, left: Tensor, right: Tensor, dtype: torch.dtype | None) -> Gradients:
        """The same from `left.T @ right`, which an adapter never needs whole."""
        base = self.source.base
        found: Gradients = [multiply(left.T, right, dtype or base.dtype) if base.requires_grad else None]
        dy, x = (right, left) if self.source.transposes_adapters else (left, right)
        for a, b, scale in self.source.adapters():
            of_a = multiply(multiply(dy, b.to(dy.dtype)).T, x, torch.float32)
            of_b = multiply(dy.T, multiply(x, a.to(x.dtype).T), torch.float32)
            found += [of_a.mul_(scale), of_b.mul_(scale)]
        return found


@dataclasses.dataclass(frozen=True)
class Matrix:
    """Parts that are stacked for one matmul. Gradients come in the order of `stored`."""

    spec: Mapping[str, Any]
    parts: Sequence[Stored]
    biases: Sequence[Stored]
    operand: torch.dtype

    @property
    def stored(self) -> list[Stored]:
        return [*self.parts, *self.biases]

    def value(self) -> Tensor:
        """Dense, with a row for each output of each group."""
        parts = [part.value_for(self.operand) for part in self.parts]
        return self.stack(
            [(part.mT if self.spec["transposed"] else part).flatten(0, -2) for part in parts], self.operand
        )

    def rows(self, ids: Tensor) -> Tensor:
        """Some rows of an embedding."""
        return self.parts[0].value_for(self.operand).index_select(0, ids).to(self.operand)

    def bias(self) -> Tensor | None:
        return self.stack([bias.value().flatten() for bias in self.biases], torch.float32) if self.biases else None

    def stack(self, parts: list[Tensor], dtype: torch.dtype) -> Tensor:
        rows, heights = parts[0], [len(part) for part in parts]
        if len(parts) > 1 or rows.dtype != dtype:
            rows = Like(rows, dtype).new_empty((sum(heights), *rows.shape[1:]))
            for place, part in zip(rows.split(heights), parts, strict=True):
                place.copy_(part)
        if self.spec["interleaved"]:
            rows = rows.unflatten(0, (self.spec["groups"], -1, 2)).transpose(1, 2).flatten(0, 2)
        return rows.contiguous()

    def unstack(self, rows: Tensor | None, parts: Sequence[Stored], is_transposed: bool = False) -> Gradients:
        if rows is None:
            return [gradient for part in parts for gradient in part.gradients(None)]
        if self.spec["interleaved"]:
            rows = rows.unflatten(0, (self.spec["groups"], 2, -1)).transpose(1, 2).flatten(0, 2)
        pieces = rows.split([part.source.base.numel() // rows[0].numel() for part in parts])
        if is_transposed:
            pieces = tuple(piece.unflatten(0, (self.spec["groups"], -1)).mT.flatten(0, 1) for piece in pieces)
        return [gradient for part, piece in zip(parts, pieces, strict=True) for gradient in part.gradients(piece)]

    def gradients(self, of_value: Tensor | None, of_bias: Tensor | None) -> Gradients:
        return self.unstack(of_value, self.parts, self.spec["transposed"]) + self.unstack(of_bias, self.biases)

    def gradients_of_linear(self, x: Tensor, dy: Tensor, dtype: torch.dtype | None = None) -> Gradients:
        """Those of `y = x @ value.T + bias`, for one group."""
        found: Gradients = []
        widths = [part.source.base.numel() // x.shape[1] for part in self.parts]
        for part, own in zip(self.parts, dy.split(widths, 1), strict=True):
            left, right = (x, own) if self.spec["transposed"] else (own, x)
            found += part.gradients_of_product(left, right, dtype)
        needs_bias = any(bias.needs_gradient for bias in self.biases)
        return found + self.unstack(add_up(dy, 0) if needs_bias else None, self.biases)


@dataclasses.dataclass(frozen=True)
class Vector:
    spec: Mapping[str, Any]
    stored: Stored

    def leaf(self) -> Tensor:
        """Its stored numbers in float32, for a formula to start from."""
        return self.stored.value().float().requires_grad_(self.stored.needs_gradient)

    def as_used(self, leaf: Tensor) -> Tensor:
        return -leaf.exp() if self.spec["is_log"] else leaf + 1 if self.spec["plus_one"] else leaf


@dataclasses.dataclass(frozen=True)
class Weights:
    """All that one instruction takes."""

    matrices: Sequence[Matrix]
    vectors: Mapping[str, Vector]

    @classmethod
    def find(
        cls, spec: Mapping[str, Any], sources: Sources, types: Mapping[str, torch.dtype], operand: torch.dtype
    ) -> Self:
        def stored(tensors: Sequence[Sequence[Any]]) -> list[Stored]:
            # The parts of experts that transformers has fused are one tensor, which is already their stack.
            dtypes = {sources.find(name, shape)[0]: types[name] for name, shape in tensors}
            return [Stored(source, dtype) for source, dtype in dtypes.items()]

        def matrix(spec: Mapping[str, Any]) -> Matrix:
            biases = [bias for _, *biases in spec["parts"] for bias in biases]
            return Matrix(spec, stored([weight for weight, *_ in spec["parts"]]), stored(biases), operand)

        vectors = {role: Vector(of, *stored([(of["name"], of["shape"])])) for role, of in spec["vectors"].items()}
        return cls([matrix(of) for of in spec["matrices"]], vectors)

    def tensors(self) -> list[Tensor]:
        """The trainer's tensors behind the matrices, then those behind the vectors."""
        stored = [one for matrix in self.matrices for one in matrix.stored]
        stored += [vector.stored for vector in self.vectors.values()]
        return [tensor for one in stored for tensor in one.source.tensors]

    def with_tensors(self, tensors: Iterator[Tensor]) -> "Weights":
        """The same weights, made from other tensors in that order."""

        def anew(stored: Stored) -> Stored:
            return Stored(stored.source.with_tensors(tensors), stored.dtype)

        matrices = [
            Matrix(of.spec, [*map(anew, of.parts)], [*map(anew, of.biases)], of.operand) for of in self.matrices
        ]
        return Weights(matrices, {role: Vector(of.spec, anew(of.stored)) for role, of in self.vectors.items()})

    def arrays(self) -> tuple[list[tuple[Tensor, Tensor | None]], list[Tensor]]:
        """As the native code takes them."""
        matrices = [(matrix.value(), matrix.bias()) for matrix in self.matrices]
        return matrices, [vector.stored.value() for vector in self.vectors.values()]


class Leaves:
    """An instruction's vectors in a formula."""

    def __init__(self, vectors: Mapping[str, Vector]) -> None:
        self.vectors = vectors
        self.tensors = [vector.leaf() for vector in vectors.values()]
        self.used = {role: of.as_used(leaf) for (role, of), leaf in zip(vectors.items(), self.tensors, strict=True)}

    def gradients(self, of_leaves: Gradients) -> Gradients:
        pairs = zip(self.vectors.values(), of_leaves, strict=True)
        return [gradient for vector, of_leaf in pairs for gradient in vector.stored.gradients(of_leaf)]
