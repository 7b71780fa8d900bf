"""Convolutions of any rank, as products of the weights with the input's patches."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._dispatch import FLOATS, Kernel, has_channels_last, is_exact, laid_out_like, widened
from ._products import wide_product

# The elements of the patches that are copied out at once.
PIECE = 1 << 22


class Convolution:
    """A convolution from `x` to `y`, each `[batch, channels, *positions]`. A transposed one runs it backwards."""

    def __init__(self, weight: Tensor, groups: int, *steps: Sequence[int]) -> None:
        if weight.dtype not in FLOATS:
            raise NotImplementedError(f"samebits computes on float32, float16 and bfloat16, not {weight.dtype}")
        self.weight, self.groups, self.taps = weight, groups, weight.shape[2:]
        self.rank = len(self.taps)
        self.stride, self.padding, self.dilation, self.extra = (
            list(step) * (self.rank if len(step) == 1 else 1) for step in steps
        )
        self.reach = [(taps - 1) * gap + 1 for taps, gap in zip(self.taps, self.dilation, strict=True)]
        self.matrices = weight.reshape(groups, len(weight) // groups, -1)

    def padded(self, x: Tensor) -> Tensor:
        return F.pad(x, [size for size in self.padding[::-1] for _ in range(2)]) if any(self.padding) else x

    def patches(self, padded: Tensor, positions: Sequence[int] | None = None) -> Tensor:
        """A view as `[batch, channels, *the positions of y, *taps]`."""
        for axis, (reach, stride, gap) in enumerate(zip(self.reach, self.stride, self.dilation, strict=True)):
            padded = padded.unfold(2 + axis, reach, stride)[..., ::gap]
        return padded if positions is None else padded[:, :, *map(slice, positions)]

    def pieces(self, patches: Tensor) -> Iterator[tuple[slice, ...]]:
        """Whole items if they fit, or else runs of an item's first axis. No cut within an item depends on the batch."""
        batch, _, height = patches.shape[:3]
        rows = max(PIECE * batch * height // patches.numel(), 1)
        items = max(rows // height, 1)
        for item, row in itertools.product(range(0, batch, items), range(0, height, rows)):
            yield slice(item, item + items), slice(None), slice(row, row + rows)

    def taps_first(self, patches: Tensor) -> Tensor:
        """A view as `[channels, *taps, batch, *positions]`."""
        return patches.permute(1, *range(-self.rank, 0), 0, *range(2, 2 + self.rank))

    def patch_columns(self, patches: Tensor) -> Tensor:
        return self.taps_first(patches).reshape(self.groups, self.matrices.shape[2], -1)

    def y_columns(self, y: Tensor) -> Tensor:
        return y.transpose(0, 1).reshape(self.groups, self.matrices.shape[1], -1)

    def each_tap(self) -> Iterator[tuple[Any, ...]]:
        return itertools.product(*map(range, self.taps))

    def forwards(self, x: Tensor, bias: Tensor | None, positions: Sequence[int] | None = None) -> Tensor:
        patches = self.patches(self.padded(x), positions)
        y = x.new_empty((len(x), len(self.weight), *patches.shape[2 : 2 + self.rank]))
        for piece in self.pieces(patches):
            sums = self.gather(patches[piece])
            y[piece] = sums if bias is None else sums.add_(self.per_channel(bias))
        return y

    def backwards(self, y: Tensor, bias: Tensor | None, positions: Sequence[int]) -> Tensor:
        """The `x` with these positions in which each element of `y` is spread over its patch."""
        padded, x = self.zeros(len(y), positions)
        patches = self.patches(padded, y.shape[2:])
        for piece in self.pieces(patches):
            self.spread(y[piece], patches[piece])
        return (x if bias is None else x + self.per_channel(bias)).to(y.dtype).contiguous()

    def weight_gradient(self, x: Tensor, y: Tensor) -> Tensor:
        patches = self.patches(self.padded(x), y.shape[2:])
        sums = torch.zeros_like(self.matrices, dtype=torch.float32)
        for piece in self.pieces(patches):
            sums.add_(self.correlate(y[piece], patches[piece]))
        return sums.reshape(self.weight.shape).to(self.weight.dtype)

    def zeros(self, batch: int, positions: Sequence[int]) -> tuple[Tensor, Tensor]:
        """A padded `x` in float32, and the view of it without the padding."""
        sizes = [size + 2 * padding for size, padding in zip(positions, self.padding, strict=True)]
        padded = self.empty((batch, self.groups * self.weight.shape[1], *sizes)).zero_()
        inside = (slice(start, start + size) for start, size in zip(self.padding, positions, strict=True))
        return padded, padded[:, :, *inside]

    def empty(self, shape: Sequence[int]) -> Tensor:
        return self.weight.new_empty(shape, dtype=torch.float32)

    def gather(self, patches: Tensor) -> Tensor:
        """The `y` of these patches, in float32."""
        columns = wide_product(self.matrices, self.patch_columns(patches))
        return columns.view(-1, len(patches), *patches.shape[2 : 2 + self.rank]).transpose(0, 1)

    def spread(self, y: Tensor, patches: Tensor) -> None:
        """Adds each element of `y`, times the weights, to its patch."""
        targets = self.taps_first(patches)
        columns = wide_product(self.matrices.mT, self.y_columns(y)).view(targets.shape)
        for tap in self.each_tap():
            targets[:, *tap].add_(columns[:, *tap])

    def correlate(self, y: Tensor, patches: Tensor) -> Tensor:
        """What these patches add to the gradient of `matrices`."""
        return wide_product(self.y_columns(y), self.patch_columns(patches).mT)

    def per_channel(self, values: Tensor) -> Tensor:
        return values.view(-1, *[1] * self.rank)

    def transposed_positions(self, y: Tensor) -> list[int]:
        sizes = zip(y.shape[2:], self.stride, self.reach, self.padding, self.extra, strict=True)
        return [(size - 1) * stride + reach - 2 * padding + extra for size, stride, reach, padding, extra in sizes]


class Depthwise(Convolution):
    """One filter for each channel. It goes tap by tap, since a product for each channel would be mostly overhead."""

    def empty(self, shape: Sequence[int]) -> Tensor:
        """With the channels last, if PyTorch's longer vector loops repay the two transposes. It changes no bit."""
        batch, channels, *positions = shape
        if self.rank > 1 and channels * math.prod(self.taps) > 32 * positions[-1]:
            return super().empty((batch, *positions, channels)).movedim(-1, 1)
        return super().empty(shape)

    def padded(self, x: Tensor) -> Tensor:
        if self.rank == 1:
            return super().padded(widened(x))
        padded, inside = self.zeros(len(x), x.shape[2:])
        inside.copy_(x)
        return padded

    @functools.cached_property
    def factors(self) -> tuple[Tensor, ...]:
        """Each tap's weights."""
        return widened(self.matrices[:, 0]).T.contiguous().view(-1, self.groups, *[1] * self.rank).unbind()

    def shifted(self, patches: Tensor) -> list[Tensor]:
        """Each tap's view of `x`."""
        views = [patches]
        for _ in self.taps:
            views = [part for view in views for part in view.unbind(2 + self.rank)]
        return views

    def gather(self, patches: Tensor) -> Tensor:
        terms = map(torch.mul, self.shifted(patches), self.factors)
        return functools.reduce(Tensor.add_, terms)

    def spread(self, y: Tensor, patches: Tensor) -> None:
        targets = self.shifted(patches)
        y = torch.empty_like(targets[0]).copy_(y)
        for target, factor in zip(targets, self.factors, strict=True):
            target.add_(y * factor)

    def correlate(self, y: Tensor, patches: Tensor) -> Tensor:
        views = self.shifted(patches)
        y = torch.empty_like(views[0]).copy_(y)
        return torch.stack([(view * y).sum([0, *range(2, y.dim())]) for view in views], -1)[:, None]


def plan_for(weight: Tensor, groups: int, *steps: Sequence[int]) -> Convolution:
    is_depthwise = len(weight) == groups > 1 and weight.shape[1] == 1
    return (Depthwise if is_depthwise else Convolution)(weight, groups, *steps)


def convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    stride, padding, dilation, is_transposed, extra, groups = options[:6]
    if is_exact(x.dtype) or x.numel() == 0 or weight.numel() == 0:
        return NotImplemented
    is_valid = x.dim() == weight.dim() > 2 and min(*stride, *dilation, groups) > 0 and min(*padding, *extra) >= 0
    channels = (len(weight), weight.shape[1] * groups) if is_valid else (0, 0)
    inputs, outputs = channels if is_transposed else channels[::-1]
    has_one_type = x.dtype == weight.dtype and (bias is None or (bias.dtype == x.dtype and bias.shape == (outputs,)))
    # PyTorch says what is wrong.
    if not is_valid or x.shape[1] != inputs or len(weight) % groups or not has_one_type:
        return NotImplemented
    plan = plan_for(weight, groups, stride, padding, dilation, extra or [0])
    result = plan.backwards(x, bias, plan.transposed_positions(x)) if is_transposed else plan.forwards(x, bias)
    return laid_out_like(weight if has_channels_last(weight) else x, result)


def convolution_backward(gradient: Tensor, x: Tensor, weight: Tensor, _: Any, *options: Any) -> Any:
    stride, padding, dilation, is_transposed, extra, groups, wanted = options
    if x.numel() == 0 or weight.numel() == 0:
        return NotImplemented
    plan = plan_for(weight, groups, stride, padding, dilation, extra or [0])
    of_x = of_weight = of_bias = None
    if wanted[0]:
        of_x = laid_out_like(x, (plan.forwards if is_transposed else plan.backwards)(gradient, None, x.shape[2:]))
    if wanted[1]:
        of_weight = plan.weight_gradient(gradient, x) if is_transposed else plan.weight_gradient(x, gradient)
    if wanted[2]:
        of_bias = gradient.sum([0, *range(2, x.dim())])
    return of_x, of_weight, of_bias


KERNELS: dict[str, Kernel] = {
    "convolution": convolution,
    "_convolution": convolution,
    "convolution_backward": convolution_backward,
}
