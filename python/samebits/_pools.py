"""The native kernels, one set for each numerics profile and each kind of threads."""

import ctypes
import functools
import sys

from . import _native


@functools.cache
def own(numerics: str) -> _native.Kernels:
    """With a thread for each core."""
    return _native.Kernels(numerics)


@functools.cache
def of_torch(numerics: str) -> _native.Kernels:
    """On PyTorch's OpenMP threads, if it has them. They spin between ops, and would hold up threads of our own."""
    return _native.Kernels(numerics, addresses) if (addresses := openmp()) else own(numerics)


def openmp() -> list[int] | None:
    """The addresses by which native code uses those threads."""
    library = ctypes.CDLL(sys.modules["torch._C"].__file__)
    functions = [getattr(library, name, None) for name in ("GOMP_parallel", "omp_get_max_threads")]
    addresses = [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions if function]
    return addresses if all(functions) else None
