"""Products of two batches of matrices, which is how a model that writes attention out sums its values.

Padding puts zeros before a query's weights. They move the other terms, and the order of a sum follows its terms' places.
So a sum with weights counts from the first that isn't zero. Weights are known by their own values alone, so the order of
an element follows only its row and its column: not the rest of the batch, nor what ran before.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ._dispatch import FLOATS, is_plain, is_transformed, native

# The portable dot product starts anew with each segment, so whole segments of zeros change no bit.
SEGMENT = 256
# A softmax adds up to 1. The rest is room for rounding and for dropout's scale.
MAX_TOTAL = 2


def product(a: Tensor, b: Tensor) -> Tensor:
    """`bmm`. It treats both sides alike, because `einsum` swaps them by a rule that depends on the batch's size."""
    kernels, terms = native(a.dtype), a.shape[-1]
    period = SEGMENT if kernels is native() else terms
    is_one_segment = kernels is native() and terms <= SEGMENT
    if is_one_segment or terms != b.shape[1] or a.dtype not in FLOATS or not (a.numel() and b.numel()):
        return kernels.matmul(a, b)
    row_starts, column_starts = first_weights(a), first_weights(b.mT)
    result = kernels.matmul(a, b) if row_starts is None else counted_from(row_starts % period, a, b)
    if column_starts is None:
        return result
    is_later = column_starts[:, None] > (0 if row_starts is None else row_starts[..., None])
    return torch.where(is_later, counted_from(column_starts % period, b.mT, a.mT).mT, result).contiguous()


def first_weights(rows: Tensor) -> Tensor | None:
    """The zeros at the start of each row that could be attention's weights, or None if there are none."""
    if rows[..., 0].all():
        return None
    # Most other rows show a negative element at once, which saves a pass over a layer's whole matrix.
    if not ((rows[..., 0] == 0) & (rows[..., :32].amin(-1) >= 0)).any():
        return None
    are_weights = (rows.amin(-1) >= 0) & (rows.sum(-1) <= MAX_TOTAL)
    if not are_weights.any():
        return None
    starts = rows.bool().view(torch.uint8).argmax(-1) * are_weights
    return starts if starts.any() else None


def counted_from(starts: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` without the terms before each row's start."""
    result = a.new_empty((*a.shape[:-1], b.shape[-1]))
    for start in starts.unique().tolist():
        chosen = starts == start
        items, rows = chosen.any(1).nonzero()[:, 0].tolist(), chosen.any(0).nonzero()[:, 0]
        span = slice(items[0], items[-1] + 1)
        part = native(a.dtype).matmul(a[span, :, start:].index_select(1, rows), b[span, start:])
        result[span, rows] = torch.where(chosen[span, rows, None], part, result[span, rows])
    return result


class Product(torch.autograd.Function):
    """`bmm` with derivatives that count from the first term. Each column of causal weights has a start of its own."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(a if ctx.needs_input_grad[1] else None, b if ctx.needs_input_grad[0] else None)
        return torch.bmm(a, b)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (a, b), nothing = ctx.saved_tensors, gradient.new_zeros(())
        return (
            None if b is None else torch.baddbmm(nothing, gradient, b.mH, beta=0),
            None if a is None else torch.baddbmm(nothing, a.mH, gradient, beta=0),
        )


def matmul(a: Tensor, b: Tensor) -> Any:
    """`bmm` if both sides have a batch, and else `mm`. PyTorch also goes by strides, sizes and `requires_grad`."""
    ranks = a.dim(), b.dim()
    if max(ranks) < 3 or min(ranks) == 0 or a.layout is not torch.strided or b.layout is not torch.strided:
        return torch.ops.aten.matmul.default.decompose(a, b)
    if b.dim() < 3:
        return (a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) @ b).view(*a.shape[:-1], *b.shape[1:])
    if a.dim() < 3:
        return matmul(b.mT, a) if a.dim() == 1 else matmul(b.mT, a.mT).mT.contiguous()
    batch = a.shape[:-2]
    if batch != b.shape[:-2]:
        batch = torch.broadcast_shapes(batch, b.shape[:-2])
        a, b = a.expand(*batch, -1, -1), b.expand(*batch, -1, -1)
    shape = (*batch, a.shape[-2], b.shape[-1])
    a, b = a.flatten(0, -3), b.flatten(0, -3)
    function: Any = Product
    result = torch.bmm(a, b) if is_plain(a, b) or is_transformed(a, b) else function.apply(a, b)
    # Unlike a view, it may be changed in place.
    return torch.ops.aten._unsafe_view.default(result, shape)
