"""PyTorch's dispatcher as our kernels use it, and what the block in force has asked for."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch import Tensor, is_grad_enabled, strided
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from .. import _pools
from .._native import Kernels

Kernel: TypeAlias = Callable[..., Any]
"""It takes an op's arguments without those at their defaults. Ours return NotImplemented to leave a call to PyTorch."""

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
"""The types of the native kernels."""
NATIVE: dict[torch.dtype, Kernels] = {}
"""The kernels in force for each of them."""


class Block:
    """What the open blocks of the process ask for."""

    numerics = "portable"
    allowed: frozenset[str] = frozenset()


class _Thread(threading.local):
    is_in_allowed_op = False


_thread = _Thread()


def use_numerics(numerics: str) -> None:
    """The tensor cores' profiles define only bfloat16 products, and a bfloat16 model has a few in float32."""
    NATIVE.update(dict.fromkeys(FLOATS, _pools.of_torch("portable")) | {torch.bfloat16: _pools.of_torch(numerics)})
    Block.numerics = numerics


def native(dtype: torch.dtype = torch.float32) -> Kernels:
    """For any other type, kernels that will refuse it."""
    return NATIVE.get(dtype) or NATIVE[torch.float32]


def is_exact(dtype: torch.dtype) -> bool:
    """Whether sums in this type are the same in any order."""
    return not (dtype.is_floating_point or dtype.is_complex)


def widened(x: Tensor) -> Tensor:
    """In at least float32, in which every op computes before it rounds once."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def has_channels_last(x: Tensor) -> bool:
    return x.dim() in (4, 5) and not x.is_contiguous() and x.movedim(1, -1).is_contiguous()


def laid_out_like(x: Tensor, result: Tensor) -> Tensor:
    """PyTorch's ops on images keep their channels last, and callers' `view`s rely on it."""
    return result.movedim(1, -1).contiguous().movedim(-1, 1) if has_channels_last(x) else result


@functools.cache
def stock(op: str, device: str) -> Kernel:
    """PyTorch's own kernel. It must first be asked for while ours is not registered."""
    key = torch._C._dispatch_key_parse(device)
    return functools.partial(torch.library.get_kernel(op, key).call_boxed, torch.DispatchKeySet(key))


def stock_for(name: str, x: Tensor) -> Kernel:
    return stock(f"aten::{name}", "CUDA" if x.is_cuda else "CPU")


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    usual = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


class Refusal(NotImplementedError):
    """What an op raises if it can't be made invariant."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)
        self.name, self.reason = name, reason

    def __str__(self) -> str:
        return (
            f"{self.name} is not batch-invariant: {self.reason}. "
            f'To run it all the same, use batch_invariant(allow=["{self.name}"])'
        )


def require_allowed(name: str, reason: str) -> None:
    if not (_thread.is_in_allowed_op or Block.allowed & {name, name.removesuffix("_backward")}):
        raise Refusal(name, reason) from None


def run_allowed(kernel: Kernel, *args: Any, **kwargs: Any) -> Any:
    """To allow an op is to allow those that it is made of."""
    was_in_one, _thread.is_in_allowed_op = _thread.is_in_allowed_op, True
    try:
        return kernel(*args, **kwargs)
    finally:
        _thread.is_in_allowed_op = was_in_one


def covered(name: str, ours: Kernel, theirs: Kernel) -> Kernel:
    """Our kernel, with PyTorch's behind it. A call that ours doesn't cover is refused in this op's name."""

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            result = ours(*args, **kwargs)
        except NotImplementedError as error:
            require_allowed(name, error.reason if isinstance(error, Refusal) else str(error))
            return run_allowed(theirs, *args, **kwargs)
        return theirs(*args, **kwargs) if result is NotImplemented else result

    return run


def refused(name: str, key: str, theirs: Kernel) -> Kernel:
    def run(*args: Any, **kwargs: Any) -> Any:
        types = [x.dtype for x in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not types or not all(map(is_exact, types)):
            require_allowed(name, f"samebits has no kernel for it on {key} tensors")
        # The call holds the GIL, so another of the kernel's threads would wait forever to run one of our ops.
        with one_thread():
            return run_allowed(theirs, *args, **kwargs)

    return run


def write(out: Tensor, result: Tensor) -> Tensor:
    if result.dtype != out.dtype:
        raise RuntimeError(f"out must be {result.dtype}, not {out.dtype}")
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def with_out(kernel: Kernel, names: list[str], out_sets_dtype: bool) -> Kernel:
    """The form of an op that writes its results to the arguments with these names."""

    def run(*args: Any, **kwargs: Any) -> Any:
        outs = [kwargs.pop(name) for name in names]
        if out_sets_dtype:
            kwargs.setdefault("dtype", outs[0].dtype)
        results = kernel(*args, **kwargs)
        if results is NotImplemented:
            return results
        return write(outs[0], results) if len(outs) == 1 else tuple(map(write, outs, results))

    return run


def in_place(kernel: Kernel) -> Kernel:
    """The form of an op that overwrites its first argument."""

    def run(x: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = kernel(x, *args, **kwargs)
        return result if result is NotImplemented else x.copy_(result)

    return run


def is_transformed(*tensors: Tensor | None) -> bool:
    """Whether `torch.func`, forward-mode derivatives or a subclass such as a fake tensor must see each op."""
    if _are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return True
    return any(x is not None and torch._C._dispatch_keys(x).has(torch.DispatchKey.Python) for x in tensors)


_PLAIN = (Tensor, torch.nn.Parameter)


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether an op above autograd may read these tensors' memory itself: nothing below it wants to see the call."""
    records = is_grad_enabled()
    for x in tensors:
        if x is not None and (
            (records and x.requires_grad) or type(x) not in _PLAIN or x.layout is not strided or x.is_neg()
        ):
            return False
    return not (forward_ad._current_level >= 0 or _len_torch_dispatch_stack() or _are_functorch_transforms_active())
