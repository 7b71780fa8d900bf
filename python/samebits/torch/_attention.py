"""`scaled_dot_product_attention`, which PyTorch would split into other ops by rules that depend on the batch.

A query runs on the native kernel, unless it has a bias: then it takes the plain formula. That choice is each query's
own, since its neighbours in the batch may have other masks.
"""

import math
from typing import Any

import torch
from torch import Tensor

from ._dispatch import FLOATS, Kernel, is_plain, is_transformed, native, widened

# As in the native kernel: an added value up to this hides a key, and a head has at most this many elements.
HIDING = -9984.0
MAX_HEAD_DIM = 512


def attention(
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
    shape, kv_shape = query.shape, key.shape
    if not len(shape) == len(kv_shape) == value.dim() == 4 or shape[0] < kv_shape[0]:
        options = {"dropout_p": dropout_p, "is_causal": is_causal, "scale": scale, "enable_gqa": enable_gqa}
        return reshaped([query, key, value], mask, **options)
    if not enable_gqa and kv_shape[1] not in (1, shape[1]):
        raise RuntimeError(f"{shape[1]} query heads can share {kv_shape[1]} key heads only with enable_gqa")
    if dropout_p != 0:
        return formula(query, key, value, mask, is_causal, scale, dropout_p)
    if is_plain(query, key, value, mask):
        return fused(query, key, value, mask, is_causal, scale)
    function: Any = formula if is_transformed(query, key, value, mask) else Attention.apply
    result: Tensor = function(query, key, value, mask, is_causal, scale)
    return result


def reshaped(inputs: list[Tensor], mask: Tensor | None, **options: Any) -> Tensor:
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
    result = attention(query, key, value, None if mask is None else four_axes(mask), **options)
    return result.squeeze(1) if is_headless else result.view((*batch, *result.shape[1:])[-rank:])


def shown_keys(query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool) -> Tensor:
    """Whether each query sees each key, on four axes."""
    shown = torch.ones(1, 1, query.shape[2], key.shape[2], dtype=torch.bool, device=query.device)
    shown = shown.tril() if is_causal else shown
    return shown if mask is None else shown & (mask if mask.dtype == torch.bool else ~(mask <= HIDING))


def formula(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Attention in differentiable ops, in float32."""
    heads, head_dim = query.shape[1], query.shape[3]
    keys, values = (
        widened(x) if x.shape[1] == heads else widened(x).repeat_interleave(heads // x.shape[1], 1)
        for x in (key, value)
    )
    with torch.autocast(query.device.type, enabled=False):
        scores = widened(query) @ keys.mT * (max(head_dim, 1) ** -0.5 if scale is None else scale)
        if mask is None and not is_causal:
            weights = scores.softmax(-1)
        else:
            shown = shown_keys(query, key, mask, is_causal)
            is_blind = ~shown.any(-1, keepdim=True)
            scores = scores if mask is None or mask.dtype == torch.bool else scores + mask
            # A query that sees no key gives zeros. A softmax of nothing but -inf would make its gradients NaN.
            hidden = torch.zeros_like(is_blind, dtype=scores.dtype).masked_fill(~is_blind, -math.inf)
            weights = torch.where(shown, scores, hidden).softmax(-1) * ~is_blind
        return (torch.dropout(weights, dropout_p, train=True) @ values).to(query.dtype)


def fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: Any) -> Tensor:
    """On the kernel wherever it can be, and else by the formula."""
    fits_kernel = value.shape == key.shape and 0 < query.shape[3] <= MAX_HEAD_DIM and query.dtype in FLOATS
    if not (fits_kernel and (scale is None or scale > 0)):
        return formula(query, key, value, mask, is_causal, scale)
    try:
        return native(query.dtype).attention(query, key, value, mask, is_causal, scale)
    except ValueError:
        # The kernel reads the mask anyway, so its refusal is the cheapest way to learn of a bias or a gap.
        if mask is None:
            raise
    mask.expand(*query.shape[:3], key.shape[2])
    shown = shown_keys(query, key, mask, is_causal)
    is_biased = (shown & (mask != 0) & mask.is_floating_point()).any(-1, keepdim=True)
    if not is_biased.any():
        return gathered(query, key, value, shown, scale)
    biased = formula(query, key, value, mask, is_causal, scale)
    rest = shown & ~is_biased
    return torch.where(is_biased, biased, gathered(query, key, value, rest, scale)) if rest.any() else biased


def gathered(query: Tensor, key: Tensor, value: Tensor, shown: Tensor, scale: float | None) -> Tensor:
    """Splits the work until the kernel takes each part, and leaves out the keys that no query of a part sees."""
    try:
        return native(query.dtype).attention(query, key, value, shown, False, scale)
    except ValueError:
        if shown.all():
            raise
    if len(shown) > 1:
        key, value = (x.expand(len(query), -1, -1, -1) for x in (key, value))
        items = zip(*(x.split(1) for x in (query, key, value, shown)), strict=True)
        return torch.cat([gathered(q, k, v, part, scale) for q, k, v, part in items])
    if not (shown == shown[:, :1]).all():
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        heads = zip(*(x.split(1, 1) for x in (query, key, value, shown)), strict=True)
        return torch.cat([gathered(q, k, v, part, scale) for q, k, v, part in heads], 1)
    is_seen = shown[0, 0].any(0)
    if not is_seen.all():
        return gathered(query, key[:, :, is_seen], value[:, :, is_seen], shown[:, :1, :, is_seen], scale)
    halves = zip(query.chunk(2, 2), shown.chunk(2, 2), strict=True)
    return torch.cat([gathered(half, key, value, part, scale) for half, part in halves], 2)


def packed(gradient: Tensor, inputs: list[Any], is_causal: bool) -> tuple[Tensor, list[Any], bool]:
    """The same work, with the queries and keys that add to a gradient at the front of their item, in their order.

    The derivatives are sums over queries and over keys. Padding adds only zeros, which change no bit at a sum's end.
    """
    query, key, value, mask = inputs
    # Under vmap no step may depend on a gradient's values.
    if is_transformed(gradient) or torch._C._functorch.is_legacy_batchedtensor(gradient):
        return gradient, inputs, is_causal
    shown = shown_keys(query, key, mask, is_causal)
    counts = shown & gradient.any((1, 3), keepdim=True)
    is_used = counts.any((1, 3)), counts.any((1, 2))
    if not any((used[:, 1:] > used[:, :-1]).any() for used in is_used):
        return gradient, inputs, is_causal
    queries, keys = ((~used).argsort(stable=True)[:, None, :, None] for used in is_used)
    mask = shown if mask is None or mask.dtype == torch.bool else torch.where(shown, mask, -math.inf)

    def ordered(x: Tensor, order: Tensor) -> Tensor:
        return x.expand(len(order), -1, -1, -1).gather(2, order.expand(-1, x.shape[1], -1, x.shape[3]))

    mask = ordered(ordered(mask, queries).mT, keys).mT.contiguous()
    return ordered(gradient, queries), [ordered(query, queries), ordered(key, keys), ordered(value, keys), mask], False


class Attention(torch.autograd.Function):
    """The kernel's forward pass, with the formula's derivatives of every order."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        query, key, value, mask, ctx.is_causal, ctx.scale = args
        ctx.save_for_backward(query, key, value, mask)
        mask = None if mask is None else mask.resolve_neg()
        return fused(query.resolve_neg(), key.resolve_neg(), value.resolve_neg(), mask, ctx.is_causal, ctx.scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        is_recorded, is_wanted = torch.is_grad_enabled(), ctx.needs_input_grad
        with torch.enable_grad():
            # Each gets a node of its own, in case one tensor is passed twice.
            inputs: list[Any] = [x if x is None else x.view_as(x) for x in ctx.saved_tensors]
            gradient, (query, key, value, mask), is_causal = packed(gradient, inputs, ctx.is_causal)
            result = formula(query, key, value, mask, is_causal, ctx.scale)
        wanted = [x for x, wants in zip(inputs, is_wanted, strict=False) if wants]
        gradients = iter(torch.autograd.grad(result, wanted, gradient, create_graph=is_recorded))
        return tuple(next(gradients) if wants else None for wants in is_wanted)


COMPOSITES: dict[str, Kernel] = {"scaled_dot_product_attention": attention}
