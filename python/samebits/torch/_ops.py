"""The aten ops that sum, on our kernels.

Most are registered below autograd, which keeps PyTorch's own derivatives. Integers go to PyTorch's kernels, since their
sums are exact in any order.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import Kernels
from ._composite import attention, linear
from ._dispatch import Kernel, Registration, in_place, stock, with_out

DEVICES = ["CPU", "CUDA"] if torch.backends.cuda.is_built() else ["CPU"]
# Layouts and devices that have kernels of their own, which would otherwise run unnoticed.
UNCOVERED = [
    *(f"{layout}{device}" for layout in ("Sparse", "SparseCsr", "NestedTensor") for device in DEVICES),
    *("MkldnnCPU", "MPS", "XPU"),
]
# The dimensions of each product's sides, and the op that adds a tensor to it.
PRODUCTS = {"mm": ((2, 2), "addmm"), "bmm": ((3, 3), "baddbmm"), "mv": ((2, 1), "addmv"), "dot": ((1, 1), None)}


def is_exact(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def check_sides(name: str, a: Tensor, b: Tensor) -> None:
    if (a.dim(), b.dim()) != PRODUCTS[name][0] or (name == "bmm" and a.shape[0] != b.shape[0]):
        raise RuntimeError(f"{name} can't multiply {list(a.shape)} by {list(b.shape)}")


def product(kernels: Kernels, name: str, exact: Kernel) -> Kernel:
    def run(a: Tensor, b: Tensor) -> Any:
        if is_exact(a.dtype):
            return exact(a, b)
        check_sides(name, a, b)
        return kernels.matmul(a, b)

    return run


def added_product(kernels: Kernels, name: str, exact: Kernel) -> Kernel:
    def run(added: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Any:
        if is_exact(a.dtype):
            return exact(added, a, b, beta=beta, alpha=alpha)
        check_sides(name, a, b)
        if added.dtype != a.dtype:
            raise RuntimeError(f"a product of {a.dtype} can't be added to {added.dtype}")
        if alpha == beta == 1 and name != "mv" and added.shape == b.shape[-1:]:
            return kernels.matmul(a, b, added)
        # The same steps as with a fused bias: add in float32, then round once.
        result = kernels.matmul(a, b, None, a.new_empty(0, dtype=torch.float32))
        if alpha != 1:
            result.mul_(alpha)
        if beta != 0:
            result.add_(added if beta == 1 else added.float() * beta)
        return result.to(a.dtype)

    return run


def reduction(kernels: Kernels, is_mean: bool, exact: Kernel) -> Kernel:
    def run(x: Tensor, dim: Sequence[int] | None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Any:
        if is_exact(dtype or x.dtype):
            return exact(x, dim, keepdim, dtype=dtype)
        return kernels.reduce(x if dtype is None else x.to(dtype), dim or None, keepdim, is_mean)

    return run


def reduction_to_out(kernel: Kernel) -> Kernel:
    write = with_out(kernel)
    return lambda *args, out, dtype=None: write(*args, out=out, dtype=dtype or out.dtype)


def softmax(kernels: Kernels, is_log: bool) -> Kernel:
    def run(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
        return kernels.softmax(x, dim, is_log, x.new_empty(0, dtype=torch.float32) if half_to_float else None)

    return run


def layer_norm(kernels: Kernels, statistics: Kernel) -> Kernel:
    def run(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
        # PyTorch's kernel checks the arguments, and gives the mean and deviation in the form that its derivative takes.
        _, mean, inverse_deviation = statistics(x, shape, weight, bias, eps)
        weight, bias = x.new_ones(shape) if weight is None else weight, x.new_zeros(shape) if bias is None else bias
        return kernels.norm(x, weight, bias, eps), mean, inverse_deviation

    return run


def refusal(name: str, key: str) -> Kernel:
    def run(*_: Any, **__: Any) -> None:
        raise NotImplementedError(f"samebits has no batch-invariant {name} for {key} tensors")

    return run


def on_device(kernels: Kernels, device: str) -> Iterator[tuple[str, Kernel]]:
    for name, (_, adding) in PRODUCTS.items():
        kernel = product(kernels, name, stock(name, device))
        yield from [(name, kernel), (f"{name}.out", with_out(kernel))]
        if adding:
            kernel = added_product(kernels, name, stock(adding, device))
            yield from [(adding, kernel), (f"{adding}.out", with_out(kernel)), (f"{adding}_", in_place(kernel))]
    for name, out in [("sum.dim_IntList", "sum.IntList_out"), ("mean.dim", "mean.out")]:
        kernel = reduction(kernels, name == "mean.dim", stock(name, device))
        yield from [(name, kernel), (out, reduction_to_out(kernel))]
    for name in ("_softmax", "_log_softmax"):
        kernel = softmax(kernels, name == "_log_softmax")
        yield from [(name, kernel), (f"{name}.out", with_out(kernel))]
    yield "native_layer_norm", layer_norm(kernels, stock("native_layer_norm", device))


def registrations(kernels: Kernels) -> Iterator[Registration]:
    composites: dict[str, Kernel] = {"linear": linear, "scaled_dot_product_attention": attention}
    for device in DEVICES:
        yield from ((name, device, kernel) for name, kernel in on_device(kernels, device))
        # These have no derivative of their own: PyTorch splits them into other ops above autograd, and so must we.
        for name, kernel in composites.items():
            yield from ((name, key, functools.partial(kernel, kernels)) for key in (device, f"Autograd{device}"))
        for name in ("mm", "bmm", "addmm", "baddbmm"):
            yield f"{name}.dtype", device, refusal(f"{name} with out_dtype", device)
    for name in [*dict(on_device(kernels, "CPU")), "sum", "mean", *composites]:
        yield from ((name, key, refusal(name, key)) for key in UNCOVERED)
