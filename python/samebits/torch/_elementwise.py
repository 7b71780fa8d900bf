"""Element-wise ops whose CPU kernels round differently in their vector loop and in its scalar tail.

An element lands in a tail at the end of a tensor or of a thread's share, and so by its place in the batch. These ops run
PyTorch's own kernel on a dense tensor that is padded until no share has a tail. A GPU has one code for every element.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ._dispatch import Kernel, Registration, in_place, stock, with_out

UNARY = ["cosh", "elu", "exp2", "gelu", "mish", "rsqrt", "sigmoid", "silu", "sinh", "softplus"]

# A multiple of the elements in one round of any vector loop.
VECTOR = 128
# PyTorch gives a thread at least GRAIN elements. GELU alone uses all the threads, from half of that on.
GRAIN = 32768


def padded_size(size: int) -> int:
    """A size at least as large that splits into whole vectors however the threads share it."""
    threads = torch.get_num_threads()
    while True:
        shares = 1 if size <= GRAIN // 2 else math.lcm(threads, min(threads, -(-size // GRAIN)))
        if size % (VECTOR * shares) == 0:
            return size
        size += -size % (VECTOR * shares)


def without_tails(kernel: Kernel) -> Kernel:
    def run(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        size = x.numel()
        padded = padded_size(size)
        if padded == size:
            return kernel(x.contiguous(), *args, **kwargs)
        dense = x.new_ones(padded).resize_(x.shape).copy_(x).resize_(padded)
        return kernel(dense, *args, **kwargs).resize_(x.shape)

    return run


def registrations() -> Iterator[Registration]:
    kernels = {name: without_tails(stock(name, "CPU")) for name in UNARY}
    stock_rsqrt, padded_rsqrt = stock("rsqrt", "CPU"), kernels["rsqrt"]
    stock_power, stock_exponential = stock("pow.Tensor_Scalar", "CPU"), stock("pow.Scalar", "CPU")
    padded_power, exponential = without_tails(stock_power), without_tails(lambda x, base: stock_exponential(base, x))

    # Every RMSNorm has these two cases, in which both codes round exactly alike.
    def rsqrt(x: Tensor) -> Any:
        return stock_rsqrt(x) if x.dtype == torch.float32 else padded_rsqrt(x)

    def power(x: Tensor, exponent: Any) -> Any:
        return stock_power(x, exponent) if exponent == 2 else padded_power(x, exponent)

    for name, kernel in {**kernels, "rsqrt": rsqrt}.items():
        yield name, "CPU", kernel
        yield f"{name}.out", "CPU", with_out(kernel)
        if name != "softplus":
            yield f"{name}_", "CPU", in_place(kernel)
    yield "pow.Tensor_Scalar", "CPU", power
    yield "pow_.Scalar", "CPU", in_place(power)
    yield "pow.Scalar", "CPU", lambda base, x: exponential(x, base)
