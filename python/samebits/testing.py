"""Checks of anyone's kernel, module or model for batch invariance."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

__all__ = ["Difference", "NotBatchInvariant", "assert_batch_invariant", "assert_model_invariant"]

# The least padding of a row. An odd amount fits no kernel's tile.
_PADDING = 7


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
    check: str = "batch size"
    """What changed: that, `left padding`, `right padding` or `decode`."""
    tokens: int | None = None
    """The length of the row, in a check of a model."""


class NotBatchInvariant(AssertionError):
    """What the checks raise."""

    def __init__(self, difference: Difference) -> None:
        super().__init__(difference)
        self.difference = difference

    def __str__(self) -> str:
        found = self.difference
        row = f"row {found.row}" + ("" if found.tokens is None else f", of {found.tokens} tokens,")
        change = f"at batch size {found.batch_size}, {row} in slot {found.slot} differs from the same row alone"
        if found.check == "decode":
            change = f"{row} differs in decode from its prefill"
        elif found.check != "batch size":
            change = f"with {found.check}, {change}"
        return (
            f"{change}: "
            f"element {list(found.element)} of output{found.output} is {found.batched!r}, not {found.alone!r} "
            f"({found.ulps} ULP apart)"
        )


def assert_batch_invariant(fn: Callable[..., Any], *inputs: Any, batch_sizes: Iterable[int] | None = None) -> None:
    """Checks that `fn(*inputs)` gives each row the bits that it gives that row alone, in any batch and any slot.

    The first axis of each input and of each result is the batch. Other arguments, such as weights, belong in a closure.
    An input that is a mapping, such as a tokenizer's batch, is passed as keyword arguments.
    Results are arrays or tensors, or lists, tuples and mappings of them. By default the sizes are 1 to 17, those around
    each larger power of two, and the whole input; a size above the input's repeats its rows.

    >>> x = np.random.rand(8, 100)
    >>> assert_batch_invariant(lambda x: x * 2, x)
    """
    __tracebackhide__ = True
    arrays = [x for one in inputs for x in (one.values() if isinstance(one, Mapping) else [one])]
    lengths = {x.shape[0] if getattr(x, "shape", ()) else 0 for x in arrays}
    if len(lengths) != 1 or 0 in lengths:
        raise ValueError("the inputs must be arrays with the same number of rows, and at least one")
    (count,) = lengths
    sizes = _default_sizes(count) if batch_sizes is None else _valid_sizes(batch_sizes)

    alone: dict[int, dict[str, _Result]] = {}
    for size in sizes:
        # The first row takes the first, the middle and the last slot.
        for shift in sorted({0, size // 2, size - 1}):
            rows = [(slot - shift) % size % count for slot in range(size)]
            batched = _run(fn, inputs, rows)
            for slot, row in enumerate(rows):
                if row not in alone:
                    alone[row] = _run(fn, inputs, [row])
                _compare(alone[row], batched, (size, slot, row), at=slot)


def assert_model_invariant(
    model: Any, batch: Mapping[str, Any], *, length: int = 520, batch_sizes: Iterable[int] = (2, 3, 8, 17)
) -> list[str]:
    """Checks that a transformers model gives a sequence the bits that it gives that sequence alone.

    It varies the batch size, pads on the left and on the right, and, if the model generates, compares decode with
    prefill. `batch` is a tokenizer's result, padded or not. Its first row is also repeated to `length` tokens, or to the
    model's context if that is less, since kernels change their order at sizes such as 256 and 512. It compares the
    model's first output, such as the logits, and returns a line for each check that it made.
    """
    __tracebackhide__ = True
    from ._sequences import Runner, Sequence

    if model.training:
        raise ValueError("the model is in training mode, in which dropout is random: call eval()")
    if length < 2:
        raise ValueError(f"length must be at least 2, not {length}")
    runner, given = Runner(model), Sequence.all_of(batch)
    long = given[0].repeated_to(min(length, runner.context - _PADDING if runner.context else length))
    sizes = _valid_sizes(batch_sizes)
    alone: dict[Sequence, dict[str, _Result]] = {}

    def compare(check: str, sequence: Sequence, got: Any, size: int = 1, slot: int = 0) -> None:
        __tracebackhide__ = True
        if sequence not in alone:
            alone[sequence] = {"": _Result(runner.alone(sequence)[None])}
        try:
            _compare(alone[sequence], {"": _Result(got[None])}, (size, slot, sequence.row), at=0)
        except NotBatchInvariant as error:
            raise NotBatchInvariant(replace(error.difference, check=check, tokens=len(sequence))) from None

    def compare_together(check: str, sequences: list[Sequence], padding: int = 0) -> None:
        __tracebackhide__ = True
        for slot, got in enumerate(runner.together(sequences, padding, on_left=check == "left padding")):
            compare(check, sequences[slot], got, len(sequences), slot)

    unpadded = [sequence.repeated_to(min(map(len, given))) for sequence in given]
    for size in sizes:
        compare_together("batch size", [unpadded[(slot + size) % len(given)] for slot in range(size)])
    checks = [f"batch sizes {', '.join(map(str, sizes))}"]
    longest = max(map(len, [long, *given]))
    for check in ("left padding", "right padding"):
        # On the left, the shorter row starts past column 256 and ends past 512.
        for sequences in (given, [long, long.repeated_to(len(long) // 2 - 9 if len(long) > 20 else 1)]):
            compare_together(check, sequences, padding=_PADDING)
        checks.append(f"{check}, up to {longest} tokens")
    if model.can_generate():
        for sequence in (given[0], long):
            if len(sequence) > 1:
                prefill, decoded = runner.prefill_and_decode(sequence, steps=min(len(sequence) - 1, 10))
                alone[sequence] = {"": _Result(prefill[None])}
                compare("decode", sequence, decoded)
        checks.append(f"decode against prefill, up to {len(long)} tokens")
    return checks


def _valid_sizes(batch_sizes: Iterable[int]) -> list[int]:
    sizes = sorted(set(batch_sizes))
    if not sizes or sizes[0] < 1:
        raise ValueError(f"batch_sizes must be one or more positive numbers, not {sizes}")
    return sizes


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
    positional = [x[rows] for x in inputs if not isinstance(x, Mapping)]
    named = {name: x[rows] for one in inputs if isinstance(one, Mapping) for name, x in one.items()}
    results = {name: _Result(result) for name, result in _arrays(fn(*positional, **named), "")}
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
    # transformers returns its cache beside the logits.
    elif result is not None and not hasattr(result, "get_seq_length"):
        raise TypeError(f"output{name} is a {type(result).__name__}, not an array; have the function leave it out")


def _compare(alone: dict[str, _Result], batched: dict[str, _Result], place: tuple[int, int, int], at: int) -> None:
    """Compares the one row of `alone` with row `at` of `batched`."""
    __tracebackhide__ = True
    size, _, _ = place
    forms = [{name: (one.type, one.bits.shape[1:]) for name, one in results.items()} for results in (alone, batched)]
    if forms[0] != forms[1]:
        raise AssertionError(f"at batch size {size} a row's results are {forms[1]}, but alone they are {forms[0]}")
    for name, got in batched.items():
        expected = alone[name]
        differs = expected.bits[0] != got.bits[at]
        if differs.any():
            element = tuple(map(int, np.unravel_index(differs.argmax(), differs.shape)))
            first, second = (0, *element), (at, *element)
            values = expected.values[first].item(), got.values[second].item()
            ulps = abs(expected.rank(first) - got.rank(second))
            raise NotBatchInvariant(Difference(*place, name, element, *values, ulps))
