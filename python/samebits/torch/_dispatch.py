"""PyTorch's dispatcher, as the overrides use it."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

Kernel: TypeAlias = Callable[..., Any]
Registration: TypeAlias = tuple[str, str, Kernel]
"""An op's name, a dispatch key, and the kernel."""


@functools.cache
def stock(name: str, device: str) -> Kernel:
    """PyTorch's own kernel. It must first be asked for while ours is not registered."""
    kernel = torch.library.get_kernel(f"aten::{name}", device)
    return functools.partial(kernel.call_boxed, torch.DispatchKeySet(getattr(torch.DispatchKey, device)))


def with_out(kernel: Kernel) -> Kernel:
    """The form of an op that writes to `out`."""

    def write(*args: Any, out: Tensor, **kwargs: Any) -> Tensor:
        result = kernel(*args, **kwargs)
        if result.dtype != out.dtype:
            raise RuntimeError(f"out must be {result.dtype}, not {out.dtype}")
        return out.resize_(result.shape).copy_(result) if out.shape != result.shape else out.copy_(result)

    return write


def in_place(kernel: Kernel) -> Kernel:
    """The form of an op that overwrites its first argument."""
    return lambda x, *args, **kwargs: x.copy_(kernel(x, *args, **kwargs))
