"""Batch-invariant ops on NumPy arrays and PyTorch tensors, in float32, float16 or bfloat16.

Inputs are borrowed through DLPack, at any strides. Each op computes in float32, and rounds once into a new array of its
first argument's library, type and device. They record no gradients; `samebits.torch.batch_invariant` does.

>>> import numpy as np
>>> a, b = np.random.rand(64, 512).astype("float32"), np.random.rand(512, 8).astype("float32")
>>> bool((matmul(a[:1], b) == matmul(a, b)[:1]).all())
True
"""

import sys
from collections.abc import Sequence
from typing import Any, TypeVar

from . import _native, _pools
from ._model import for_each
from ._types import Numerics, SamplingParams

__all__ = ["attention", "layer_norm", "linear", "log_softmax", "matmul", "mean", "rms_norm", "sample", "softmax", "sum"]

Array = TypeVar("Array")


def matmul(a: Array, b: Array, *, numerics: Numerics = "portable") -> Array:
    """`a @ b` by NumPy's rules, for two arrays of one type. No copy of `b` outlasts the call."""
    return _kernels(a, b, numerics=numerics).matmul(a, b)


def linear(x: Array, weight: Array, bias: Array | None = None, *, numerics: Numerics = "portable") -> Array:
    """`x @ weight.T + bias`."""
    return _kernels(x, weight, bias, numerics=numerics).linear(x, weight, bias)


def sum(x: Array, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Array:
    """The sum over some axes, or over all."""
    return _kernels(x).reduce(x, _axes(axis), keepdims, False)


def mean(x: Array, axis: int | Sequence[int] | None = None, *, keepdims: bool = False) -> Array:
    """The mean over some axes, or over all."""
    return _kernels(x).reduce(x, _axes(axis), keepdims, True)


def softmax(x: Array, axis: int = -1) -> Array:
    """Probabilities along an axis."""
    return _kernels(x).softmax(x, axis, False)


def log_softmax(x: Array, axis: int = -1) -> Array:
    """Log-probabilities along an axis."""
    return _kernels(x).softmax(x, axis, True)


def rms_norm(x: Array, weight: Array, eps: float = 1e-6) -> Array:
    """RMSNorm over as many last axes as `weight` has."""
    return _kernels(x, weight).norm(x, weight, None, eps)


def layer_norm(x: Array, weight: Array, bias: Array, eps: float = 1e-5) -> Array:
    """LayerNorm over as many last axes as `weight` has."""
    if bias is None:
        raise TypeError("layer_norm needs a bias, which may be zeros")
    return _kernels(x, weight, bias).norm(x, weight, bias, eps)


def attention(
    query: Array,
    key: Array,
    value: Array,
    mask: Any = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    numerics: Numerics = "portable",
) -> Array:
    """Scaled dot-product attention on `[batch, heads, positions, head_dim]`; the keys may have fewer heads.

    The mask is True, or 0 among floats, where a query sees a key, and must show each query one unbroken run of keys.
    Positions count from the first key that a query sees, so padding changes no bit. With `causal`, query i sees no key
    after key i, as in PyTorch. A query that sees no key gives zeros.
    """
    return _kernels(query, key, value, mask, numerics=numerics).attention(query, key, value, mask, causal, scale)


def sample(
    logits: Any,
    sampling_params: SamplingParams | Sequence[SamplingParams],
    *,
    prompt_token_ids: Sequence[Sequence[int]] | None = None,
    output_token_ids: Sequence[Sequence[int]] | None = None,
) -> list[int]:
    """Draws a token from each row of `[rows, vocabulary]`, as the engine does.

    A row's noise depends on its seed, its prompt and the length of its output so far, and not on its place in the
    batch. So rows that agree in all three get the same noise, and only greedy rows can do without `output_token_ids`.
    """
    if len(logits.shape) != 2:
        raise ValueError(f"the logits must be [rows, vocabulary], not {list(logits.shape)}")
    count = logits.shape[0]
    prompts, outputs = ([()] * count if ids is None else ids for ids in (prompt_token_ids, output_token_ids))
    if not len(prompts) == len(outputs) == count:
        raise ValueError(f"there must be token ids for each of the {count} rows")
    rows = list(zip(for_each(sampling_params, count), prompts, outputs, strict=True))
    if output_token_ids is None and any(params.temperature != 0 for params, _, _ in rows):
        raise ValueError(
            "sample needs each row's output so far, or every step would draw the same noise: "
            "pass output_token_ids, with an empty list for each row at the first step"
        )
    logits = logits.detach() if getattr(logits, "requires_grad", False) else logits
    return _kernels(logits).sample(logits, rows)


def _axes(axis: int | Sequence[int] | None) -> Sequence[int] | None:
    return axis if axis is None or isinstance(axis, tuple | list) else [axis]  # type: ignore[list-item]


def _kernels(*arrays: Any, numerics: str = "portable") -> _native.Kernels:
    """The kernels for these arrays, unless one means something that DLPack would lose."""
    pool = _pools.own
    for array in arrays:
        requires_grad = getattr(array, "requires_grad", None)
        if requires_grad is None:
            continue
        if requires_grad and sys.modules["torch"].is_grad_enabled():
            raise TypeError("these ops record no gradients: use torch.no_grad() or samebits.torch.batch_invariant()")
        if array.is_neg():
            raise TypeError("a tensor is negated lazily: call resolve_neg() on it")
        pool = _pools.of_torch
    return pool(numerics)
