"""A check of anyone's kernel or module for batch invariance."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

__all__ = ["Difference", "NotBatchInvariant", "assert_batch_invariant"]


@dataclass(frozen=True)
class Difference:
    """The first element of a row's result that changed with its batch."""

    batch_size: int
    slot: int
    row: int
    """Of the inputs."""
    output: str
    """Which result, such as `[0]` or `['logits']`; empty if there is just one."""
    element: tuple[int, ...]
    """The index within the row's result."""
    alone: float
    batched: float
    ulps: int
    """The steps from one value to the other in their own type."""


class NotBatchInvariant(AssertionError):
    """What `assert_batch_invariant` raises."""

    def __init__(self, difference: Difference) -> None:
        super().__init__(difference)
        self.difference = difference

    def __str__(self) -> str:
        found = self.difference
        return (
            f"at batch size {found.batch_size}, row {found.row} in slot {found.slot} differs from the same row alone: "
            f"element {list(found.element)} of output{found.output} is {found.batched!r}, not {found.alone!r} "
            f"({found.ulps} ULP apart)"
        )


def assert_batch_invariant(fn: Callable[..., Any], *inputs: Any, batch_sizes: Iterable[int] | None = None) -> None:
    """Checks that `fn(*inputs)` gives each row the bits that it gives that row alone, in any batch and any slot.

    The first axis of each input and of each result is the batch. Other arguments, such as weights, belong in a closure.
    Results are arrays or tensors, or lists, tuples and mappings of them. By default the sizes are 1 to 17, those around
    each larger power of two, and the whole input; a size above the input's repeats its rows.

    >>> x = np.random.rand(8, 100)
    >>> assert_batch_invariant(lambda x: x * 2, x)
    """
    __tracebackhide__ = True
    lengths = {x.shape[0] if getattr(x, "shape", ()) else 0 for x in inputs}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError("the inputs must be arrays with the same number of rows, and at least one")
    (count,) = lengths
    sizes = _default_sizes(count) if batch_sizes is None else sorted(set(batch_sizes))
    if not sizes or sizes[0] < 1:
        raise ValueError(f"batch_sizes must be one or more positive numbers, not {sizes}")

    alone: dict[int, dict[str, _Result]] = {}
    for size in sizes:
        # The first row takes the first, the middle and the last slot.
        for shift in sorted({0, size // 2, size - 1}):
            rows = [(slot - shift) % size % count for slot in range(size)]
            batched = _run(fn, inputs, rows)
            for slot, row in enumerate(rows):
                if row not in alone:
                    alone[row] = _run(fn, inputs, [row])
                _compare(alone[row], batched, (size, slot, row))


def _default_sizes(count: int) -> list[int]:
    around_powers = {2**power + step for power in range(5, count.bit_length() + 1) for step in (-1, 0, 1)}
    return sorted({*range(1, 18), count, *(size for size in around_powers if size < count)})


class _Result:
    """A copy of one result on the host, with the bytes of each element."""

    def __init__(self, result: Any) -> None:
        self.type = str(result.dtype)
        if hasattr(result, "detach"):
            import torch

            result = result.detach().cpu().resolve_conj().resolve_neg()
            result = torch.view_as_real(result) if result.is_complex() else result
            self.is_float, size = result.is_floating_point(), result.element_size()
            self.bits = result.view(getattr(torch, f"int{8 * size}")).numpy().copy()
            self.values = (result.float() if self.is_float and size < 4 else result).numpy().copy()
        else:
            values = np.array(result)
            self.values = np.stack([values.real, values.imag], axis=-1) if values.dtype.kind == "c" else values
            self.is_float = self.values.dtype.kind not in "biu"
            self.bits = self.values.view(f"i{self.values.itemsize}")

    def rank(self, index: tuple[int, ...]) -> int:
        """An element's place among the values of its type."""
        if not self.is_float:
            return int(self.values[index])
        bits = int(self.bits[index])
        return bits if bits >= 0 else int(np.iinfo(self.bits.dtype).min) - bits


def _run(fn: Callable[..., Any], inputs: tuple[Any, ...], rows: list[int]) -> dict[str, _Result]:
    results = {name: _Result(result) for name, result in _arrays(fn(*(x[rows] for x in inputs)), "")}
    if not results:
        raise ValueError("the function returned no array")
    for name, result in results.items():
        if result.bits.shape[:1] != (len(rows),):
            raise ValueError(
                f"output{name} is {list(result.bits.shape)}, so its first axis is not a batch of {len(rows)}"
            )
    return results


def _arrays(result: Any, name: str) -> Iterator[tuple[str, Any]]:
    if isinstance(result, Mapping | list | tuple):
        for key, part in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from _arrays(part, f"{name}[{key!r}]")
    elif hasattr(result, "dtype"):
        yield name, result
    elif result is not None:
        raise TypeError(f"output{name} is a {type(result).__name__}, not an array; have the function leave it out")


def _compare(alone: dict[str, _Result], batched: dict[str, _Result], place: tuple[int, int, int]) -> None:
    __tracebackhide__ = True
    size, slot, _ = place
    forms = [{name: (one.type, one.bits.shape[1:]) for name, one in results.items()} for results in (alone, batched)]
    if forms[0] != forms[1]:
        raise AssertionError(f"at batch size {size} a row's results are {forms[1]}, but alone they are {forms[0]}")
    for name, got in batched.items():
        expected = alone[name]
        differs = expected.bits[0] != got.bits[slot]
        if differs.any():
            element = tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))
            first, second = (0, *element), (slot, *element)
            values = expected.values[first].item(), got.values[second].item()
            ulps = abs(expected.rank(first) - got.rank(second))
            raise NotBatchInvariant(Difference(*place, name, element, *values, ulps))
