"""Sums and the statistics that are made of them, running totals, and rankings."""

import math
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._prims_common import canonicalize_dims

from ._dispatch import FLOATS, Kernel, is_exact, native, widened

Axes: TypeAlias = list[int] | None
"""None and an empty list mean all."""


def terms(x: Tensor, dim: Axes) -> int:
    return math.prod(x.shape[axis] for axis in dim) if dim and x.dim() else x.numel()


def fold(x: Tensor, dim: Axes, keepdim: bool, combine: Kernel, identity: int) -> Tensor:
    """A reduction in any type, which combines the two halves of what is left, element by element."""
    if x.dim() == 0:
        return x.clone()
    axes = sorted(canonicalize_dims(x.dim(), list(dim or range(x.dim()))))
    rows = x.movedim(axes, list(range(len(axes)))).flatten(0, len(axes) - 1)
    power_of_two = 1 << max(len(rows) - 1, 0).bit_length()
    rows = torch.cat([rows, rows.new_full((power_of_two - len(rows), *rows.shape[1:]), identity)])
    while len(rows) > 1:
        rows = combine(*rows.chunk(2))
    return rows.reshape(
        [1 if axis in axes else size for axis, size in enumerate(x.shape) if keepdim or axis not in axes]
    )


def total(is_mean: bool) -> Kernel:
    def run(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
        if dtype is not None:
            if is_exact(dtype):
                return NotImplemented
            x = x.to(dtype)
        if x.dtype in FLOATS:
            return native().reduce(x, dim or None, keepdim, is_mean)
        if is_exact(x.dtype):
            return NotImplemented
        result = fold(x, dim, keepdim, torch.add, 0)
        return result / terms(x, dim) if is_mean else result

    return run


def nansum(x: Tensor, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    return x.masked_fill(x.isnan(), 0).sum(dim, keepdim, dtype=dtype)


def prod(x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
    dtype = dtype or x.dtype
    if is_exact(dtype):
        return NotImplemented
    return fold(widened(x.to(dtype)), None if dim is None else [dim], keepdim, torch.mul, 1).to(dtype)


def spread(is_root: bool, with_mean: bool) -> Kernel:
    """The variance or the standard deviation, in two passes."""

    def run(x: Tensor, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False) -> Any:
        if is_exact(x.dtype):
            return NotImplemented
        wide = widened(x)
        mean = wide.mean(dim, keepdim=True)
        distances = (wide - mean).abs() if x.is_complex() else wide - mean
        freedom = max(terms(x, dim) - (1 if correction is None else correction), 0)
        variance = (distances * distances).sum(dim, keepdim) / freedom
        result = (variance.sqrt() if is_root else variance).to(x.dtype.to_real())
        return (result, mean.view(result.shape).to(x.dtype)) if with_mean else result

    return run


def powers(is_root: bool) -> Kernel:
    """The p-norm, or the sum of powers under its root."""

    def run(
        x: Tensor, p: float | None = 2, dim: Axes = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
    ) -> Any:
        p = 2 if p is None else p
        # An infinite p picks one element.
        if is_exact(x.dtype) or x.numel() == 0 or math.isinf(p):
            return NotImplemented
        wide = widened(x.to(dtype or x.dtype))
        sizes = wide if p == 2 and not x.is_complex() else wide.abs()
        result = ((sizes != 0).to(sizes.dtype) if p == 0 else sizes if p == 1 else sizes**p).sum(dim, keepdim)
        if is_root and p not in (0, 1):
            result = result.sqrt() if p == 2 else result ** (1 / p)
        return result.to((dtype or x.dtype).to_real())

    return run


def for_each(kernel: Kernel) -> Kernel:
    return lambda tensors, p=2, dtype=None: [kernel(x, p, dtype=dtype) for x in tensors]


def scan(combine: Kernel) -> Kernel:
    """A running total that doubles each element's reach at each step."""

    def run(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Any:
        dtype = dtype or x.dtype
        if is_exact(dtype) or x.dim() == 0:
            return NotImplemented
        rows, reach = widened(x.to(dtype)).movedim(dim, 0), 1
        while reach < len(rows):
            rows, reach = torch.cat([rows[:reach], combine(rows[:-reach], rows[reach:])]), 2 * reach
        return x.new_empty(x.shape, dtype=dtype).copy_(rows.movedim(0, dim))

    return run


def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Any:
    return NotImplemented if stable else torch.sort(x, stable=True, dim=dim, descending=descending)


def topk(x: Tensor, k: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Any:
    if x.dim() == 0 or not 0 <= k <= x.shape[dim]:
        return NotImplemented
    ranked = torch.sort(x, stable=True, dim=dim, descending=largest)
    return tuple(part.narrow(dim, 0, k).contiguous() for part in ranked)


KERNELS: dict[str, Kernel] = {
    "sum": total(is_mean=False),
    "mean": total(is_mean=True),
    "nansum": nansum,
    "prod": prod,
    "var": spread(is_root=False, with_mean=False),
    "std": spread(is_root=True, with_mean=False),
    "var_mean": spread(is_root=False, with_mean=True),
    "std_mean": spread(is_root=True, with_mean=True),
    "norm": powers(is_root=True),
    "linalg_vector_norm": powers(is_root=True),
    "linalg__powsum": powers(is_root=False),
}
# On a CPU, PyTorch takes these one row or tensor at a time. On a GPU it picks an algorithm by the number of rows,
# which changes the order of a running total, and the order of equal elements.
CUDA_KERNELS: dict[str, Kernel] = {
    "cumsum": scan(torch.add),
    "cumprod": scan(torch.mul),
    "_logcumsumexp": scan(torch.logaddexp),
    "sort": sort,
    "topk": topk,
    "_foreach_norm": for_each(torch.linalg.vector_norm),
    "_foreach_powsum": for_each(lambda x, p, dtype: torch.ops.aten.linalg__powsum(x, p, dtype=dtype)),
}
