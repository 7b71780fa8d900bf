"""Layer, group, batch and RMS normalisation, with their derivatives. Instance norm is PyTorch's use of batch norm."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._dispatch import Kernel, laid_out_like, native, stock_for, widened


def moments(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """The distances from the mean, the mean and the variance."""
    mean = x.mean(axes, keepdim=True)
    centred = x - mean
    return centred, mean, (centred * centred).mean(axes, keepdim=True)


def input_gradient(gradient: Tensor, normal: Tensor, inverse_deviation: Tensor, axes: list[int]) -> Tensor:
    """From the gradient of `normal`, which is the input with mean 0 and variance 1 over the axes."""
    along_normal = normal * (gradient * normal).mean(axes, keepdim=True)
    return (gradient - gradient.mean(axes, keepdim=True)).sub_(along_normal).mul_(inverse_deviation)


def parameter_gradients(
    gradient: Tensor, normal: Tensor, wanted: Sequence[bool], like: Tensor
) -> tuple[Tensor | None, Tensor | None]:
    """Of the weight and the bias, which go with the middle of three axes."""
    of_weight = (gradient * normal).sum([0, 2]).to(like.dtype) if wanted[1] else None
    return of_weight, gradient.sum([0, 2]).to(like.dtype) if wanted[2] else None


def by_channel(x: Tensor) -> Tensor:
    return widened(x).reshape(*x.shape[:2], math.prod(x.shape[2:]))


def column(x: Tensor) -> Tensor:
    return widened(x).reshape(-1, 1)


def first_of(*tensors: Tensor | None) -> Tensor:
    return next(x for x in tensors if x is not None)


def finish(normal: Tensor, weight: Tensor | None, bias: Tensor | None, x: Tensor) -> Tensor:
    """Scales and shifts each channel in place, and gives the result the form of `x`."""
    if weight is not None:
        normal.mul_(column(weight))
    if bias is not None:
        normal.add_(column(bias))
    return laid_out_like(x, normal.reshape(x.shape).to(x.dtype))


def layer_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, bias: Tensor | None, eps: float) -> Any:
    # PyTorch's kernel checks the arguments, and gives the mean and deviation in the form that its derivative takes.
    _, mean, inverse_deviation = stock_for("native_layer_norm", x)(x, shape, weight, bias, eps)
    weight, bias = x.new_ones(shape) if weight is None else weight, x.new_zeros(shape) if bias is None else bias
    return native().norm(x, weight, bias, eps), mean, inverse_deviation


def layer_norm_backward(
    gradient: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, inverse_deviation: Tensor, *rest: Any
) -> Any:
    weight, bias, wanted = rest
    rows = (mean.numel(), math.prod(shape), 1)
    gradient, inverse_deviation = widened(gradient).reshape(rows), widened(inverse_deviation).reshape(-1, 1, 1)
    normal = (widened(x).reshape(rows) - mean.reshape(-1, 1, 1)).mul_(inverse_deviation)
    of_parameters = parameter_gradients(gradient, normal, wanted, first_of(weight, bias, x))
    scaled = gradient if weight is None else gradient * column(weight)
    of_x = input_gradient(scaled, normal, inverse_deviation, [1]).reshape(x.shape).to(x.dtype) if wanted[0] else None
    return of_x, *(None if part is None else part.view(shape) for part in of_parameters)


def group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    batch, channels, area, groups, eps = rest
    if x.numel() == 0 or not x.is_floating_point():
        return NotImplemented
    centred, mean, variance = moments(widened(x).reshape(batch, groups, -1), [2])
    inverse_deviation, dtype = (variance + eps).rsqrt(), first_of(weight, bias, x).dtype
    result = finish(centred.mul_(inverse_deviation).reshape(batch, channels, area), weight, bias, x)
    return result, mean[..., 0].to(dtype), inverse_deviation[..., 0].to(dtype)


def group_norm_backward(
    gradient: Tensor, x: Tensor, mean: Tensor, inverse_deviation: Tensor, weight: Tensor | None, *rest: Any
) -> Any:
    batch, _, _, groups, wanted = rest
    if x.numel() == 0:
        return NotImplemented
    gradient, inverse_deviation = by_channel(gradient), widened(inverse_deviation)[..., None]
    normal = (widened(x).reshape(batch, groups, -1) - mean[..., None]).mul_(inverse_deviation)
    scaled = (gradient if weight is None else gradient * column(weight)).reshape(normal.shape)
    of_x = finish(input_gradient(scaled, normal, inverse_deviation, [2]), None, None, x) if wanted[0] else None
    return of_x, *parameter_gradients(gradient, normal.reshape(gradient.shape), wanted, mean)


def batch_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Any:
    *running, is_training, momentum, eps = rest
    running_mean, running_variance = running or [None] * 2
    if x.numel() == 0 or not x.is_floating_point() or (running_mean is None and not is_training):
        return NotImplemented
    wide = by_channel(x)
    if is_training:
        centred, mean, variance = moments(wide, [0, 2])
        count = x.numel() // x.shape[1]
        for kept, new in [(running_mean, mean), (running_variance, variance * count / (count - 1))]:
            if kept is not None:
                kept.copy_(widened(kept) * (1 - momentum) + new.flatten() * momentum)
    else:
        mean, variance = column(running_mean), column(running_variance)
        centred = wide - mean
    inverse_deviation = (variance + eps).rsqrt()
    scale = inverse_deviation.flatten() if weight is None else inverse_deviation.flatten() * weight
    # The statistics are saved as PyTorch's kernel saves them, since the derivative may be taken outside the block.
    dtype = wide.dtype if x.is_cuda else first_of(weight, bias, running_mean, x).dtype
    saved = slice(None) if is_training or x.is_cuda else slice(0)
    return finish(centred, scale, bias, x), *(
        s.flatten()[saved].to(dtype, copy=True) for s in (mean, inverse_deviation)
    )


def batch_norm_backward(gradient: Tensor, x: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    running_mean, running_variance, saved_mean, saved_inverse_deviation, is_training, eps, wanted = rest
    mean = column(saved_mean if is_training else running_mean)
    inverse_deviation = column(saved_inverse_deviation) if is_training else (column(running_variance) + eps).rsqrt()
    gradient, normal = by_channel(gradient), (by_channel(x) - mean).mul_(inverse_deviation)
    of_x = None
    if wanted[0]:
        unscaled = input_gradient(gradient, normal, inverse_deviation, [0, 2]) if is_training else None
        of_x = finish(gradient * inverse_deviation if unscaled is None else unscaled, weight, None, x)
    return of_x, *parameter_gradients(gradient, normal, wanted, first_of(weight, running_mean, x))


def rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    """The formula that PyTorch uses on a CPU. On a GPU it has a kernel of its own."""
    shape = tuple(shape)
    if not shape or x.shape[-len(shape) :] != shape or (weight is not None and weight.shape != shape):
        raise RuntimeError(f"rms_norm: the last axes of {list(x.shape)}, and the weight, must be {list(shape)}")
    wide = widened(x)
    mean_square = wide.pow(2).mean(list(range(-len(shape), 0)), keepdim=True)
    normal = wide * (mean_square + (torch.finfo(wide.dtype).eps if eps is None else eps)).rsqrt()
    return (normal if weight is None else normal * weight).to(x.dtype)


def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    wide = widened(direction)
    return (wide * (length / torch.norm_except_dim(wide, 2, dim))).to(direction.dtype)


KERNELS: dict[str, Kernel] = {
    "native_layer_norm": layer_norm,
    "native_layer_norm_backward": layer_norm_backward,
    "native_group_norm": group_norm,
    "native_group_norm_backward": group_norm_backward,
    "native_batch_norm": batch_norm,
    "_native_batch_norm_legit": batch_norm,
    "native_batch_norm_backward": batch_norm_backward,
}
COMPOSITES: dict[str, Kernel] = {"rms_norm": rms_norm, "_weight_norm": weight_norm}
