"""Entering and leaving the block."""

import contextlib
import difflib
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .._types import Numerics
from . import _recurrent, _registry
from ._dispatch import Block, use_numerics

# Each of these lets PyTorch go round the dispatcher, or round our kernels, so it is off inside the block.
SWITCHES: list[tuple[Callable[[], bool], Callable[[bool], None]]] = [
    (torch.backends.mha.get_fastpath_enabled, torch.backends.mha.set_fastpath_enabled),
    (torch._C._get_mkldnn_enabled, torch._C._set_mkldnn_enabled),
    (torch._C._get_cudnn_enabled, torch._C._set_cudnn_enabled),
]


def configure(undo: contextlib.ExitStack) -> None:
    for is_on, switch in SWITCHES:
        undo.callback(switch, is_on())
        switch(False)
    # It orders einsum's products by their shapes.
    undo.enter_context(torch.backends.opt_einsum.flags(enabled=False))
    # Compiled code has kernels of its own.
    undo.enter_context(torch.compiler.set_stance("force_eager"))
    if not torch.are_deterministic_algorithms_enabled():
        # This mode makes indexing's derivatives add in a fixed order. Its other effects are not wanted.
        set_mode, set_fill = (
            torch._C._set_deterministic_algorithms,
            torch._C._set_deterministic_fill_uninitialized_memory,
        )
        undo.callback(set_mode, False, warn_only=torch.is_deterministic_algorithms_warn_only_enabled())
        undo.callback(set_fill, torch._C._get_deterministic_fill_uninitialized_memory())
        set_fill(False)
        set_mode(True, warn_only=True)


def register(undo: contextlib.ExitStack) -> None:
    """Only the ops that we replace pay for a call into Python. A TorchDispatchMode would charge every op."""
    registrations = _registry.registrations()
    # torch.library.Library wraps these in checks that would take most of the time.
    libraries: dict[str, Any] = {name: torch._C._dispatch_library("IMPL", name, "") for name in _registry.NAMESPACES}
    for library in libraries.values():
        undo.callback(library.reset)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for op, key, kernel in registrations:
            libraries[op.partition("::")[0]].impl(op, key, kernel, False)


class _OpenBlocks:
    """Our kernels are in the dispatcher for as long as any thread is inside a block."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.allowed_by_each: list[frozenset[str]] = []
        self.undo = contextlib.ExitStack()

    def enter(self, numerics: str, allowed: frozenset[str]) -> None:
        with self.lock:
            if not self.allowed_by_each:
                use_numerics(numerics)
                with contextlib.ExitStack() as undo:
                    configure(undo)
                    register(undo)
                    _recurrent.adapt(undo)
                    self.undo = undo.pop_all()
            elif numerics != Block.numerics:
                raise RuntimeError(f"batch_invariant is already in force with the {Block.numerics} numerics")
            self.allowed_by_each.append(allowed)
            Block.allowed |= allowed

    def leave(self, allowed: frozenset[str]) -> None:
        with self.lock:
            self.allowed_by_each.remove(allowed)
            Block.allowed = frozenset().union(*self.allowed_by_each)
            if not self.allowed_by_each:
                self.undo.close()


_open_blocks = _OpenBlocks()


@contextlib.contextmanager
def batch_invariant(numerics: Numerics = "portable", *, allow: Iterable[str] = ()) -> Iterator[None]:
    """Inside this block a PyTorch op is batch-invariant, or it raises NotImplementedError with its name.

    The ops named in `allow` run on PyTorch's own kernels where they would raise. Gradients flow, and are the same for
    any number of threads. It holds for the whole process, since backward passes run on other threads, and may be nested.
    """
    allowed = frozenset([allow] if isinstance(allow, str) else allow)
    for name in sorted(allowed and allowed - _registry.allowable()):
        close = difflib.get_close_matches(name, _registry.allowable(), n=1)
        raise ValueError(f"allow: PyTorch has no op {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
    _open_blocks.enter(numerics, allowed)
    try:
        yield
    finally:
        _open_blocks.leave(allowed)
