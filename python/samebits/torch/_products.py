"""Matrix products. Integers are left to PyTorch, since their sums are exact in any order."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _batched
from ._dispatch import NATIVE, Kernel, is_exact, is_plain, native, widened

# The axes of each product's sides.
SIDES = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1)}


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` before it is rounded to their type."""
    return native(a.dtype).matmul(a, b, None, a.new_empty(0, dtype=torch.float32))


def check_sides(name: str, a: Tensor, b: Tensor) -> None:
    if (a.dim(), b.dim()) != SIDES[name] or (name == "bmm" and a.shape[0] != b.shape[0]):
        raise RuntimeError(f"{name} can't multiply {list(a.shape)} by {list(b.shape)}")


def product(name: str) -> Kernel:
    def run(a: Tensor, b: Tensor) -> Any:
        if is_exact(a.dtype):
            return NotImplemented
        check_sides(name, a, b)
        return _batched.product(a, b) if name == "bmm" else native(a.dtype).matmul(a, b)

    return run


def added_product(name: str) -> Kernel:
    def run(added: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
        if is_exact(a.dtype):
            return NotImplemented
        check_sides(name, a, b)
        if added.dtype != a.dtype:
            raise RuntimeError(f"a product of {a.dtype} can't be added to {added.dtype}")
        if alpha == beta == 1 and name != "mv" and added.shape == b.shape[-1:]:
            return native(a.dtype).matmul(a, b, added)
        # The same steps as with a fused bias: add in float32, then round once.
        result = wide_product(a, b)
        if alpha != 1:
            result.mul_(alpha)
        if beta != 0:
            result.add_(added if beta == 1 else added.float() * beta)
        return result.to(a.dtype)

    return run


def addbmm(added: Tensor, a: Tensor, b: Tensor, **factors: Any) -> Tensor:
    check_sides("bmm", a, b)
    return torch.addmm(added, a.transpose(0, 1).flatten(1), b.flatten(0, 1), **factors)


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor | None = None, bias: Any = None, out_dtype: Any = None) -> Any:
    """A side with three axes has a matrix for each group. One with two is cut at `ends`."""
    if bias is not None or out_dtype not in (None, a.dtype):
        raise NotImplementedError("samebits' kernel takes no bias and no out_dtype")
    if ends is None:
        return torch.bmm(a, b)
    groups, multiply = [slice(*pair) for pair in itertools.pairwise([0, *ends.tolist()])], native(a.dtype).matmul
    if a.dim() == b.dim() == 2:
        return torch.stack([multiply(a[:, group], b[group]) for group in groups])
    if {a.dim(), b.dim()} != {2, 3} or len(a if a.dim() == 3 else b) != len(groups):
        raise RuntimeError(f"_grouped_mm can't multiply {list(a.shape)} by {list(b.shape)} in {len(groups)} groups")
    result = a.new_zeros(a.shape[-2], b.shape[-1])
    for index, group in enumerate(groups):
        if group.start == group.stop:
            continue
        if a.dim() == 2:
            result[group] = multiply(a[group], b[index])
        else:
            result[:, group] = multiply(a[index], b[:, group])
    return result


def solve_triangular(a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Any:
    """Substitution, one unknown at a time, in element-wise ops."""
    if min(a.dim(), b.dim()) < 2 or not a.shape[-1] == a.shape[-2] == b.shape[-2 if left else -1] or is_exact(a.dtype):
        return NotImplemented
    if not left:
        return solve_triangular(a.mT, b.mT, upper=not upper, unitriangular=unitriangular).mT
    shape = (*torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]), *b.shape[-2:])
    a, x = widened(a), widened(b).expand(shape).clone(memory_format=torch.contiguous_format)
    for row in range(a.shape[-1])[:: -1 if upper else 1]:
        this, rest = slice(row, row + 1), slice(row) if upper else slice(row + 1, None)
        if not unitriangular:
            x[..., this, :].div_(a[..., this, this])
        x[..., rest, :].sub_(a[..., rest, this] * x[..., this, :])
    return x.to(b.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch rounds before the bias only if `x` isn't contiguous, which a slice of a batch of 1 always is."""
    kernels = NATIVE.get(x.dtype)
    has_row_bias = bias is None or (bias.shape == weight.shape[:1] and bias.dtype == x.dtype)
    if kernels and weight.ndim == 2 and has_row_bias and is_plain(x, weight, bias):
        return kernels.linear(x, weight, bias)
    if bias is None or weight.dim() != 2 or bias.dim() > 1:
        product = torch.matmul(x, weight.t())
        return product if bias is None else product + bias
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return torch.addmm(bias, rows, weight.t()).view(*x.shape[:-1], weight.shape[0])


def chain(matrices: Sequence[Tensor]) -> Tensor:
    """From left to right. PyTorch takes the cheapest order for the shapes."""
    return functools.reduce(torch.matmul, matrices) if len(matrices) > 1 else matrices[0].clone()


def tensordot(a: Tensor, b: Tensor, a_axes: list[int], b_axes: list[int]) -> Tensor:
    """Always as a matrix product. PyTorch uses `sum` for a result of one element."""
    count = len(a_axes)
    a, b = a.movedim(a_axes, list(range(count))), b.movedim(b_axes, list(range(count)))
    summed = torch.broadcast_shapes(a.shape[:count], b.shape[:count])
    left, right = (
        x.expand((*summed, *x.shape[count:])).reshape(math.prod(summed), math.prod(x.shape[count:])) for x in (a, b)
    )
    return torch.mm(left.T, right).view((*a.shape[count:], *b.shape[count:]))


def cdist(a: Tensor, b: Tensor, p: float = 2, mode: int | None = None) -> Any:
    """By default PyTorch changes its formula above 25 rows. This keeps the accurate one."""
    return torch.ops.aten.cdist.default.decompose(a, b, p, mode or 2)


KERNELS: dict[str, Kernel] = {
    **{name: product(name) for name in SIDES},
    "vdot": product("dot"),
    "addmm": added_product("mm"),
    "baddbmm": added_product("bmm"),
    "addmv": added_product("mv"),
    "addbmm": addbmm,
    "_grouped_mm": grouped_mm,
    "linalg_solve_triangular": solve_triangular,
}
COMPOSITES: dict[str, Kernel] = {
    "linear": linear,
    "matmul": _batched.matmul,
    "linalg_multi_dot": chain,
    "chain_matmul": chain,
    "tensordot": tensordot,
    "cdist": cdist,
}
