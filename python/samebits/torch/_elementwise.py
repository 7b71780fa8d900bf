"""Element-wise ops whose CPU kernels may round differently in their vector loop and in its scalar tail.

An element lands in a tail at the end of a row, a tensor or a thread's share, and so by its place in the batch. These ops
run PyTorch's own kernel on dense tensors that are padded until no share has a tail. A GPU has one code for every element.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._dispatch import Kernel, is_exact, write

# A multiple of the elements in one round of any vector loop.
VECTOR = 128
# PyTorch gives a thread at least GRAIN elements. GELU alone uses all the threads, from half of that on.
GRAIN = 32768

_TYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
_HALVES = (torch.bfloat16, torch.float16)
# Complex products take several roundings. Integers are rounded to a half first, unless there is just one of them.
UNEVEN_FACTORS = {
    (a, b) for a in _TYPES for b in _TYPES if a.is_complex or b.is_complex or (a in _HALVES and is_exact(b))
}
# For ops that every model calls, the arguments with which both codes round exactly alike.
ALIKE: dict[str, Callable[..., bool]] = {
    "abs": lambda x: not x.is_complex(),
    "rsqrt": lambda x: x.dtype is torch.float32,
    "pow": lambda x, power: not isinstance(power, Tensor) and power == 2 and not x.is_complex(),
}


def padded_size(size: int) -> int:
    """A size at least as large that splits into whole vectors however the threads share it."""
    if size <= GRAIN // 2:
        return size + -size % VECTOR
    threads = torch.get_num_threads()
    while size % (unit := VECTOR * math.lcm(threads, min(threads, -(-size // GRAIN)))):
        size += -size % unit
    return size


@functools.lru_cache(256)
def _constant(number: complex, dtype: torch.dtype) -> Tensor:
    return torch.scalar_tensor(number, dtype=dtype, device="cpu")


def operand(number: complex, other: Tensor) -> Tensor:
    """A tensor that acts on `other` as the number does, if `other` has axes. A stock kernel takes only tensors."""
    if other.dtype is torch.float32 and not isinstance(number, complex):
        dtype = torch.float32
    elif (dtype := torch.result_type(other, number)) is other.dtype and dtype is not torch.bool:
        # The kernel decides how to round the number, so it gets every bit.
        dtype = torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else torch.int64
    # The cache would take -0.0 for 0.0.
    return _constant(number, dtype) if number else _constant.__wrapped__(number, dtype)


def without_tails(kernel: Kernel, schema: torch.FunctionSchema) -> Kernel:
    places = [place for place, x in enumerate(schema.arguments) if not x.is_out and str(x.type) == "Tensor"]
    out_name = next((x.name for x in schema.arguments if x.is_out), None)
    is_in_place = schema.name.endswith("_")
    is_unary = places == [0] and out_name is None

    def run(*arguments: Any, **options: Any) -> Any:
        # A shortcut for the activation in a step of decoding.
        x = arguments[0]
        if is_unary and isinstance(x, Tensor) and x.is_contiguous() and padded_size(size := x.numel()) == size:
            return kernel(*arguments, **options)
        args = list(arguments)
        given = [place for place in places if isinstance(args[place], Tensor)]
        if not given:
            args[0], given = torch.tensor(args[0], device="cpu"), [0]
        for place in places:
            if place not in given:
                args[place] = operand(args[place], args[given[0]])
        # Scalars stay as they are beside tensors with axes, since they have less say in the result's type.
        spread = [place for place in given if args[place].dim()] or given
        operands = [args[place] for place in spread]
        first = operands[0] if len(operands) == 1 else torch.broadcast_tensors(*operands)[0]
        shape, size = first.shape, first.numel()
        padded = padded_size(size)
        out = options.get(out_name or "")
        is_dense = all(x.shape == shape and x.is_contiguous() for x in (operands if out is None else [*operands, out]))
        if size == 0 or (padded == size and is_dense):
            return kernel(*args, **options)

        # As in PyTorch, the result's axes lie in the order of the first operand's.
        like = next((x for x in operands if x.shape == shape), first)
        strides = like.stride() if like.is_contiguous() else torch.empty_like(like, device="meta").stride()
        for place in spread:
            args[place] = args[place].new_ones(padded)
            args[place].as_strided(shape, strides).copy_(operands[spread.index(place)])
        if out_name and out is not None:
            options[out_name] = out.new_empty(0)
        if is_in_place and 0 not in spread:
            raise RuntimeError(f"a scalar can't hold a result of shape {list(shape)}")
        result = kernel(*args, **options).as_strided_(shape, strides)
        return arguments[0].copy_(result) if is_in_place else result if out is None else write(out, result)

    return run


def arithmetic(kernel: Kernel, padded: Kernel, uneven: set[tuple[torch.dtype, torch.dtype]]) -> Kernel:
    """A sum, product or quotient is one rounding in either code, unless it has an option such as `alpha`."""

    def run(a: Any, b: Any, **options: Any) -> Any:
        if not options and isinstance(a, Tensor):
            if isinstance(b, Tensor):
                if not uneven or (a.dtype, b.dtype) not in uneven:
                    return kernel(a, b)
            elif a.dtype is torch.float32 and type(b) is float and b:
                return kernel(a, _constant(b, torch.float32))
            elif a.ndim and not isinstance(b, complex) and not a.is_complex():
                return kernel(a, operand(b, a))
        return padded(a, b, **options)

    return run


def invariant(name: str, kernel: Kernel, schema: torch.FunctionSchema) -> Kernel:
    """One overload of the op `name`, on PyTorch's kernel for it."""
    padded = without_tails(kernel, schema)
    if name in ("add", "sub", "mul", "div"):
        return arithmetic(kernel, padded, UNEVEN_FACTORS if name in ("mul", "div") else set())
    if (is_alike := ALIKE.get(name)) is None:
        return padded
    return lambda *args, **options: (kernel if is_alike(*args) else padded)(*args, **options)
