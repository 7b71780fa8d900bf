"""Softmax, and attention that a model writes out as a softmax and a product.

Such a model leaves padding, and the keys outside a window, in its rows as hidden scores. They add only zeros, but they
move the other terms, and the order of a sum follows its terms' places. So the softmax leaves hidden scores out, and the
product that takes its weights counts from each row's first weight. Both then give the bits of the row without them.
"""

import threading
from typing import Any

import torch
from torch import Tensor

from ._dispatch import FLOATS, Kernel, native, widened

# A score below this is hidden: the mildest mask in common use adds -10,000.
HIDDEN = -5000.0
# As in docs/numerics.md. In one chunk of a sum, moving all the terms along changes no bit: the lanes fold in a ring.
CHUNK = 2048
# The portable dot product starts anew with each segment, so whole segments of zeros change no bit.
SEGMENT = 256


class _Latest(threading.local):
    """The rows and keys of the thread's last softmax that may be attention, until a product takes its weights."""

    shape = (-1, -1)


_latest = _Latest()


def along(x: Tensor, dim: int, is_log: bool, half_to_float: bool) -> Tensor:
    if x.dtype in FLOATS:
        return native().softmax(x, dim, is_log, x.new_empty(0, dtype=torch.float32) if half_to_float else None)
    shifted = x - x.amax(dim, keepdim=True)
    total = shifted.exp().sum(dim, keepdim=True)
    return shifted - total.log() if is_log else shifted.exp() / total


def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    return along(x, dim, True, half_to_float) if x.is_floating_point() and x.numel() else NotImplemented


def softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not (x.is_floating_point() and x.numel()):
        return NotImplemented
    if x.dim() < 3 or dim not in (-1, x.dim() - 1):
        return along(x, dim, False, half_to_float)
    keys = x.shape[-1]
    _latest.shape = (x.numel() // keys, keys)
    hidden = x < HIDDEN
    if not moves_terms(hidden):
        return along(x, dim, False, half_to_float)
    # The shown scores go to the front in their order, and the hidden ones fill the row from its end.
    hidden_so_far = hidden.cumsum(-1)
    places = torch.where(hidden, keys - hidden_so_far, torch.arange(keys, device=x.device) - hidden_so_far)
    return along(torch.empty_like(x).scatter_(-1, places, x), dim, False, half_to_float).gather(-1, places)


def moves_terms(hidden: Tensor) -> bool:
    """Whether the hidden scores of some row would change the order of its sum."""
    # PyTorch compares and reduces bytes several times as fast as booleans.
    hidden = hidden.view(torch.uint8)
    if hidden.shape[-1] == 1 or not hidden.amax():
        return False
    reappears = torch.gt(hidden[..., :-1], hidden[..., 1:], out=torch.empty_like(hidden[..., 1:]))
    if not reappears.amax():
        return False
    return hidden.shape[-1] > CHUNK or bool((reappears.sum(-1, dtype=torch.int16) > hidden[..., 0]).any())


def claim_weights(a: Tensor) -> bool:
    """Whether the left side of a product has the last softmax's shape, with or without a column for a sink."""
    (rows, keys), width = _latest.shape, a.shape[-1]
    if width not in (keys, keys - 1) or a.numel() != rows * width or width == 0:
        return False
    del _latest.shape
    return True


def weighted_sum(weights: Tensor, values: Tensor) -> Tensor:
    """`weights @ values`, with each row's sum counted from its first weight that isn't zero."""
    multiply, keys = native(weights.dtype).matmul, weights.shape[-1]
    period = SEGMENT if native(weights.dtype) is native() else None
    if (period and keys <= period) or weights[..., 0].all():
        return multiply(weights, values)
    if weights.dim() == 2:
        return weighted_sum(weights[None], values[None])[0]
    starts = weights.bool().view(torch.uint8).argmax(-1) % (period or keys)
    result = weights.new_empty((*weights.shape[:-1], values.shape[-1]))
    for start in starts.unique().tolist():
        chosen = starts == start
        items, rows = chosen.any(1).nonzero()[:, 0].tolist(), chosen.any(0).nonzero()[:, 0]
        span = slice(items[0], items[-1] + 1)
        part = multiply(weights[span, :, start:].index_select(1, rows), values[span, start:])
        result[span, rows] = torch.where(chosen[span, rows, None], part, result[span, rows])
    return result


def derivative(is_log: bool) -> Kernel:
    def run(gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Any:
        # On a CPU, PyTorch gives each row of the last axis to one thread, and to one code. It needs no more memory.
        if output.is_cpu and dim in (-1, output.dim() - 1):
            return NotImplemented
        gradient, output = widened(gradient), widened(output)
        if is_log:
            return (gradient - output.exp() * gradient.sum(dim, keepdim=True)).to(dtype)
        return (output * (gradient - (gradient * output).sum(dim, keepdim=True))).to(dtype)

    return run


KERNELS: dict[str, Kernel] = {
    "_softmax": softmax,
    "_log_softmax": log_softmax,
    "_softmax_backward_data": derivative(is_log=False),
    "_log_softmax_backward_data": derivative(is_log=True),
}
