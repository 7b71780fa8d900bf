"""Softmax.

A model that writes attention out leaves padding, and the keys outside a window, in its rows as hidden scores. They add
only zeros, but they move the other terms, and the order of a sum follows its terms' places. So the softmax leaves them
out, and gives the bits of the row without them. `_batched.py` does as much for the product that follows.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._dispatch import FLOATS, Kernel, native, widened

# A score below this is hidden: the mildest mask in common use adds -10,000.
HIDDEN = -5000.0
# As in docs/numerics.md. In one chunk of a sum, moving all the terms along changes no bit: the lanes fold in a ring.
CHUNK = 2048
# The most elements in a vector of PyTorch's. It adds up a shorter row in another order.
LANES = 32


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


def derivative(is_log: bool) -> Kernel:
    def run(gradient: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Any:
        # On a CPU, PyTorch gives each row of the last axis to one thread, and to one code. It needs no more memory.
        if output.is_cpu and dim in (-1, output.dim() - 1):
            if is_log or output.dim() < 3 or (keys := output.shape[-1]) >= LANES:
                return NotImplemented
            gradient, output = (F.pad(x, (0, LANES - keys)) for x in (gradient, output))
            return torch._softmax_backward_data(gradient, output, dim, dtype)[..., :keys].contiguous()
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
