"""What the derivatives are made of. Each gives the same bits from run to run, and for any count of threads.

On a CPU, PyTorch's products and sums don't, so ours stand in for them. Its fused element-wise kernels don't either, since
their vector loops and scalar tails round differently. So the rest is plain arithmetic, `exp`, `log1p` and `tanh`.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _pools

# From this size on, NumPy asks Linux for huge pages. PyTorch never does, and its first writes then take far longer.
HUGE_BYTES = 4 << 20


class Like:
    """Makes new tensors of one type, on another tensor's device."""

    def __init__(self, other: Tensor, dtype: torch.dtype | None = None) -> None:
        self.other, self.dtype = other, dtype or other.dtype

    def new_empty(self, shape: Sequence[int]) -> Tensor:
        size = math.prod(shape) * self.dtype.itemsize
        if self.other.is_cpu and size >= HUGE_BYTES:
            memory = torch.from_numpy(np.empty(size, np.uint8)).untyped_storage()
            return self.other.new_empty(0, dtype=self.dtype).set_(memory).resize_(shape)
        return self.other.new_empty(shape, dtype=self.dtype)

    def for_transposing(self, rows: int, cols: int) -> Tensor:
        """A matrix whose rows are an odd count of cache lines apart, so that a column spreads over the whole cache."""
        line = 64 // self.dtype.itemsize
        return self.new_empty((rows, (math.ceil(cols / line) | 1) * line))[:, :cols]


def multiply(a: Tensor, b: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """`a @ b`, with no gradient."""
    if not a.is_cpu:
        return torch.matmul(a, b).to(dtype or a.dtype)
    return _pools.of_torch("portable").matmul(a, b, None, Like(a, dtype))


def add_up(x: Tensor, *axes: int, keep: bool = False) -> Tensor:
    """A sum in float32, with no gradient."""
    if not x.is_cpu:
        return x.sum(axes, keep, dtype=torch.float32)
    return _pools.of_torch("portable").reduce(x, axes, keep, False, x.new_empty(0, dtype=torch.float32))


def probabilities(x: Tensor) -> Tensor:
    """The softmax of the last axis, with no gradient."""
    return _pools.of_torch("portable").softmax(x, -1, False, Like(x)) if x.is_cpu else x.softmax(-1)


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a, b)
        return multiply(a, b, torch.float32)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        gradient, (needs_a, needs_b) = gradient.to(a.dtype), ctx.needs_input_grad
        return multiply(gradient, b.mT) if needs_a else None, multiply(a.mT, gradient) if needs_b else None


class _Total(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, axis: int) -> Tensor:
        ctx.shape = x.shape
        return add_up(x, axis, keep=True)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return gradient.expand(ctx.shape), None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, shape: Sequence[int]) -> Tensor:
        ctx.shape = x.shape
        return x.expand(shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sizes = [1] * (gradient.dim() - len(ctx.shape)) + list(ctx.shape)
        axes = [axis for axis, size in enumerate(sizes) if size != gradient.shape[axis]]
        return (add_up(gradient, *axes) if axes else gradient).reshape(ctx.shape), None


class _Curve(torch.autograd.Function):
    """An element-wise function, whose slope is a function of its input and its result."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, value: Callable[[Tensor], Tensor], slope: Callable[..., Tensor]) -> Tensor:
        y, ctx.slope = value(x), slope
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.slope(*ctx.saved_tensors).mul_(gradient), None, None


product: Callable[[Tensor, Tensor], Tensor] = _Product.apply
"""`a @ b` in float32, for sides with the same leading axes."""
total: Callable[[Tensor, int], Tensor] = _Total.apply
"""The sum over an axis, which is kept."""
spread: Callable[[Tensor, Sequence[int]], Tensor] = _Spread.apply
"""Broadcasting, which must be spelt out wherever it has a gradient, since that is a sum."""
_curve: Callable[..., Tensor] = _Curve.apply


def times(x: Tensor, factors: Tensor) -> Tensor:
    return x * spread(factors, x.shape)


def plus(x: Tensor, terms: Tensor) -> Tensor:
    return x + spread(terms, x.shape)


def sigmoid(x: Tensor) -> Tensor:
    return _curve(x, lambda x: x.neg().exp_().add_(1).reciprocal_(), lambda _, y: (1 - y).mul_(y))


def tanh(x: Tensor) -> Tensor:
    return _curve(x, torch.tanh, lambda _, y: (y * y).neg_().add_(1))


def softplus(x: Tensor) -> Tensor:
    return _curve(x, lambda x: x.abs().neg_().exp_().log1p_().add_(x.clamp(min=0)), lambda x, _: sigmoid(x))


def softmax(x: Tensor) -> Tensor:
    weights = (x - x.detach().amax(-1, keepdim=True)).exp()
    return times(weights, total(weights, -1).reciprocal())


def normalised(x: Tensor, epsilon: float, gain: Tensor | None = None) -> Tensor:
    """RMSNorm of each run of the last axis that is as long as the gain."""
    runs = x if gain is None else x.unflatten(-1, (-1, gain.numel()))
    unit = times(runs, (total(runs * runs, -1) / runs.shape[-1] + epsilon).rsqrt())
    return unit if gain is None else times(unit, gain).flatten(-2)


def gradients(outputs: Sequence[Tensor], incoming: Sequence[Tensor], inputs: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of each input that needs one and has one."""
    pairs = [(y, gradient.to(y.dtype)) for y, gradient in zip(outputs, incoming, strict=True) if y.requires_grad]
    wanted = [x for x in inputs if x.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    found = iter(torch.autograd.grad([y for y, _ in pairs], wanted, [dy for _, dy in pairs], allow_unused=True))
    return [next(found) if x.requires_grad else None for x in inputs]
