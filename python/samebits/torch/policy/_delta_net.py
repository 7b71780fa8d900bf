"""The derivative of gated DeltaNet, from its chunked form. That is the recurrence, with a state for each chunk only."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._primitives import gradients, normalised, plus, product, sigmoid, softplus, spread, times, total
from ._step import Call
from ._weights import Gradients, Leaves

CHUNK = 64
# As in the kernels, a decay below this exponent is 0, which keeps clear of subnormals.
LOWEST_EXPONENT = -40.0


def derivative(call: Call, gradient: Tensor) -> Gradients:
    options, (x,) = call.options, call.inputs
    columns = torch.tensor(options["columns"], device=x.device)
    of_input, of_vectors = torch.empty_like(x), None
    per_position = options["value_heads"] * max(options["key_dim"], options["value_dim"], CHUNK)
    for group in call.batch.groups(lambda length: length * per_position, CHUNK):
        with torch.enable_grad():
            padded, vectors = group.padded(x.detach()).requires_grad_(), Leaves(call.weights.vectors)
            y = mix(padded.index_select(2, columns), options, vectors.used)
        of_padded, *own = gradients([y], [group.padded(gradient)], [padded, *vectors.tensors])
        assert of_padded is not None
        group.put_back(of_padded, of_input)
        pairs = zip(own, of_vectors or [None] * len(own), strict=True)
        of_vectors = [new if old is None else old + new for new, old in pairs]
    return [of_input, *vectors.gradients(of_vectors or [])]


def mix(x: Tensor, options: Mapping[str, Any], vectors: Mapping[str, Tensor]) -> Tensor:
    """The op on sequences by positions, whose columns are every q, then every k, v, z, b and a."""
    key_heads, heads, key_dim, taps = (options[name] for name in ("key_heads", "value_heads", "key_dim", "taps"))
    keys, values, length = key_heads * key_dim, heads * options["value_dim"], x.shape[1]
    channels, z, b, a = x.split([2 * keys + values, values, heads, heads], -1)
    history = torch.nn.functional.pad(channels, (0, 0, taps - 1, 0))
    terms = [times(history[:, tap : tap + length], of) for tap, of in enumerate(vectors["convolution"][:, 0].unbind(1))]
    q, k, v = silu(sum(terms[1:], terms[0])).split([keys, keys, values], -1)

    def unit_heads(x: Tensor) -> Tensor:
        x = x.unflatten(2, (key_heads, 1, key_dim))
        x = times(x, (total(x * x, -1) + 1e-6).rsqrt())
        return spread(x, (*x.shape[:3], heads // key_heads, key_dim)).flatten(2, 3)

    exponents = times(softplus(plus(a, vectors["bias"])), vectors["rate"]).clamp(min=2 * LOWEST_EXPONENT)
    sides = unit_heads(q) / math.sqrt(key_dim), unit_heads(k), v.unflatten(2, (heads, -1))
    by_chunk = (
        of.transpose(1, 2).unflatten(2, (-1, CHUNK)) for of in (*sides, sigmoid(b)[..., None], exponents[..., None])
    )
    o = recur(*by_chunk).flatten(2, 3).transpose(1, 2).flatten(2)
    return normalised(o, options["epsilon"], vectors["gain"]) * silu(z)


def recur(q: Tensor, k: Tensor, v: Tensor, strength: Tensor, exponents: Tensor) -> Tensor:
    """The outputs, from arguments that are sequences by heads by chunks by positions by elements."""
    square, index = (*q.shape[:-1], CHUNK), torch.arange(CHUNK, device=q.device)
    is_seen = index[:, None] >= index
    since_start = product(is_seen.float().expand(square), exponents)
    between = decay(spread(since_start, square) - spread(since_start.mT, square), is_seen)
    last = since_start[..., -1:, :]
    from_start, to_end = decay(since_start), decay(spread(last, since_start.shape) - since_start)

    # Within a chunk, each position's write depends on the earlier ones through a triangular system.
    solver = inverse_with_unit_diagonal(times(product(k, k.mT) * between, strength))
    fresh, erased = product(solver, times(v, strength)), product(solver, times(k, strength * from_start))
    within = product(q, k.mT) * between
    parts = (fresh, erased, within, times(q, from_start), times(k, to_end).mT, decay(last))
    state, outputs = q.new_zeros(*q.shape[:2], k.shape[-1], v.shape[-1]), []
    for fresh, erased, within, reader, writer, kept in zip(*(part.unbind(2) for part in parts), strict=True):
        writes = fresh - product(erased, state)
        outputs.append(product(reader, state) + product(within, writes))
        state = times(state, kept) + product(writer, writes)
    return torch.stack(outputs, 2)


def decay(exponents: Tensor, is_wanted: Tensor | bool = True) -> Tensor:
    return torch.where((exponents >= LOWEST_EXPONENT) & is_wanted, exponents, -math.inf).exp()


def inverse_with_unit_diagonal(x: Tensor) -> Tensor:
    """That of the identity plus what lies below the diagonal of `x`, by blocks that double in size."""
    index = torch.arange(CHUNK, device=x.device)
    inverse = (index[:, None] == index).float().expand_as(x)
    for level in range(CHUNK.bit_length() - 1):
        block = index >> level
        corners = x * ((block[:, None] == block + 1) & (block % 2 == 0))
        inverse = inverse - (product(product(inverse, corners), inverse) if level else corners)
    return inverse


def silu(x: Tensor) -> Tensor:
    return x * sigmoid(x)
