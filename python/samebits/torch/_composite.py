"""`linear` and attention, which PyTorch would split into other ops by rules that depend on the batch."""

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._native import Kernels

PLAIN = (Tensor, torch.nn.Parameter)


def is_plain(*tensors: Tensor | None) -> bool:
    """Whether nothing that lies below us in the dispatcher, such as autograd or a subclass, wants to see the op."""
    records = torch.is_grad_enabled()
    for x in tensors:
        if x is not None and ((records and x.requires_grad) or type(x) not in PLAIN or x.layout != torch.strided):
            return False
    return forward_ad._current_level < 0 and not torch._C._len_torch_dispatch_stack()


def linear(kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch rounds before the bias only if `x` isn't contiguous, which a slice of a batch of 1 always is."""
    has_row_bias = bias is None or (bias.shape == weight.shape[:1] and bias.dtype == x.dtype)
    if weight.dim() == 2 and has_row_bias and x.is_floating_point() and is_plain(x, weight, bias):
        return kernels.linear(x, weight, bias)
    if bias is None or weight.dim() != 2 or bias.dim() > 1:
        product = torch.matmul(x, weight.t())
        return product if bias is None else product + bias
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return torch.addmm(bias, rows, weight.t()).view(*x.shape[:-1], weight.shape[0])


def attention(
    kernels: Kernels,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if dropout_p != 0:
        raise NotImplementedError("attention with dropout is not batch-invariant: call eval(), or set the dropout to 0")
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        raise NotImplementedError("samebits' attention takes a mask, not a learned bias")
    if not query.dim() == key.dim() == value.dim() == 4 or query.shape[0] < key.shape[0]:
        return reshaped(kernels, [query, key, value], mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)
    if not enable_gqa and key.shape[1] not in (1, query.shape[1]):
        raise RuntimeError(f"{query.shape[1]} query heads can share {key.shape[1]} key heads only with enable_gqa")
    if is_plain(query, key, value, mask):
        return kernels.attention(query, key, value, mask, is_causal, scale)
    function: Any = Attention
    result: Tensor = function.apply(kernels, query, key, value, mask, is_causal, scale)
    return result


def reshaped(kernels: Kernels, inputs: list[Tensor], mask: Tensor | None, **options: Any) -> Tensor:
    """Attention on tensors of any rank. All axes before the heads are broadcast and become the batch."""
    rank = max(x.dim() for x in inputs)
    batch = torch.broadcast_shapes(*(x.shape[:-3] for x in inputs))
    # With three axes the first is the batch, whose items may differ in their masks.
    is_headless = rank == 3 and not options["enable_gqa"]

    def four_axes(x: Tensor) -> Tensor:
        x = x[(None,) * max(3 - x.dim(), 0)]
        return (
            x.unsqueeze(1) if is_headless else x.expand(*batch, *x.shape[-3:]).reshape(math.prod(batch), *x.shape[-3:])
        )

    query, key, value = map(four_axes, inputs)
    query = query.expand(max(query.shape[0], key.shape[0]), -1, -1, -1)
    result = attention(kernels, query, key, value, None if mask is None else four_axes(mask), **options)
    return result.squeeze(1) if is_headless else result.view((*batch, *result.shape[1:])[-rank:])


class Attention(torch.autograd.Function):
    """Our forward pass. The backward pass differentiates PyTorch's plain formula, in float32."""

    @staticmethod
    def forward(ctx: Any, kernels: Kernels, *args: Any) -> Any:
        query, key, value, mask, ctx.is_causal, ctx.scale = args
        ctx.save_for_backward(query, key, value, mask)
        return kernels.attention(query, key, value, mask, ctx.is_causal, ctx.scale)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *saved, mask = ctx.saved_tensors
        shown = torch.ones(saved[0].shape[-2], saved[1].shape[-2], dtype=torch.bool, device=gradient.device)
        shown = shown.tril() if ctx.is_causal else shown
        if mask is not None:
            shown = shown & (mask if mask.dtype == torch.bool else mask == 0)
        formula = functools.partial(torch.ops.aten._scaled_dot_product_attention_math, scale=ctx.scale, enable_gqa=True)
        with torch.enable_grad(), torch.autocast(gradient.device.type, enabled=False):
            inputs = [x.detach().float().requires_grad_() for x in saved]
            result, _ = formula(*inputs, torch.where(shown, 0.0, -math.inf).float())
        return None, *torch.autograd.grad(result, inputs, gradient.float()), None, None, None
