"""Batch invariance for unmodified PyTorch code.

>>> import torch
>>> a, b = torch.randn(64, 512), torch.randn(512, 512)
>>> with batch_invariant():
...     torch.equal(torch.mm(a[:1], b), torch.mm(a, b)[:1])
True
"""

import contextlib
import threading
import warnings
from collections.abc import Iterator

import torch

from .. import _pools
from .._types import Numerics
from . import _elementwise, _ops

__all__ = ["batch_invariant"]

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"samebits.torch needs PyTorch 2.10 or later, not {torch.__version__}")


class _Overrides:
    """Our kernels in PyTorch's dispatcher, for as long as any thread is inside the context.

    Only the listed ops pay for a call into Python. A TorchDispatchMode would charge every op.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.users = 0
        self.numerics = ""
        self.undo = contextlib.ExitStack()

    def enter(self, numerics: str) -> None:
        with self.lock:
            if self.users == 0:
                self.install(numerics)
            elif numerics != self.numerics:
                raise RuntimeError(f"batch_invariant is already in force with the {self.numerics} numerics")
            self.users += 1

    def leave(self) -> None:
        with self.lock:
            self.users -= 1
            if self.users == 0:
                self.undo.close()

    def install(self, numerics: str) -> None:
        kernels = [*_ops.registrations(_pools.of_torch(numerics)), *_elementwise.registrations()]
        with contextlib.ExitStack() as undo, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library = undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
            for name, key, kernel in kernels:
                library.impl(name, kernel, key)
            # nn.MultiheadAttention's fused path calls PyTorch's kernels without the dispatcher.
            undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            self.numerics, self.undo = numerics, undo.pop_all()


_overrides = _Overrides()


@contextlib.contextmanager
def batch_invariant(numerics: Numerics = "portable") -> Iterator[None]:
    """Routes PyTorch's matrix products, sum, mean, softmax, layer norm and attention through samebits' kernels.

    One of those ops on a type, layout or mask that the kernels don't cover raises. Gradients flow. It holds for the
    whole process, since backward passes run on other threads, and it may be nested.
    """
    _overrides.enter(numerics)
    try:
        yield
    finally:
        _overrides.leave()
