"""The derivative of attention. It recomputes the weights, for a run of queries at a time."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ._batch import Batch
from ._primitives import add_up, gradients, multiply, normalised, probabilities, sigmoid
from ._step import Call
from ._weights import Gradients, Leaves


def derivative(call: Call, gradient: Tensor) -> Gradients:
    options, inputs = call.options, call.leaves()
    with torch.enable_grad():
        vectors = Leaves(call.weights.vectors)
        queries, gates = queries_of(inputs[0], options, vectors.used, call.batch)
        # Keys and values that are borrowed come from the lender's input, with its gains.
        keys, values = keys_and_values_of(inputs[-1], call.step.keys_options, vectors.used, call.batch)
    gradient, sinks = gradient.float().unflatten(1, (options["heads"], -1)), vectors.used.get("sinks")
    outputs, incoming = [], []
    if gates is not None:
        share = sigmoid(gates)
        outputs, incoming = [gates], [gradient * call.kept.view_as(gates) * (1 - share)]
        gradient = gradient * share
    *of_heads, of_sinks = through_weights(
        [queries * options["scale"], keys, values, gradient], sinks, options, call.batch
    )
    outputs += [queries, keys, values]
    incoming += [of_heads[0].mul_(options["scale"]), *of_heads[1:]]
    if sinks is not None:
        outputs.append(sinks)
        incoming.append(of_sinks)
    found = gradients(outputs, incoming, [*inputs, *vectors.tensors])
    return found[: len(inputs)] + vectors.gradients(found[len(inputs) :])


def queries_of(
    x: Tensor, options: Mapping[str, Any], vectors: Mapping[str, Tensor], batch: Batch
) -> tuple[Tensor, Tensor | None]:
    """Rows by heads by elements, and their gates if they have any."""
    heads = x[:, : query_columns(options)].unflatten(1, (options["heads"], -1))
    queries, gates = heads.chunk(2, -1) if options["gated"] else (heads, None)
    return prepared(queries, options, vectors.get("query_gain"), batch), gates


def keys_and_values_of(
    x: Tensor, options: Mapping[str, Any], vectors: Mapping[str, Tensor], batch: Batch
) -> tuple[Tensor, Tensor]:
    heads = x[:, query_columns(options) :].unflatten(1, (-1, options["head_dim"]))
    keys, values = (heads, heads) if options["values_are_keys"] else heads.chunk(2, 1)
    if options["norm_scope"] == "HeadAndValue":
        values = normalised(values, options["epsilon"])
    return prepared(keys, options, vectors.get("lent_key_gain", vectors.get("key_gain")), batch), values


def query_columns(options: Mapping[str, Any]) -> int:
    return int(options["heads"] * options["head_dim"] * (2 if options["gated"] else 1))


def prepared(heads: Tensor, options: Mapping[str, Any], gain: Tensor | None, batch: Batch) -> Tensor:
    """After the norm and RoPE."""
    if gain is not None:
        heads = normalised(heads.flatten(1), options["epsilon"], gain).view(heads.shape)
    if options["rope"] is None:
        return heads
    cos, sin = batch.rotations[options["rope"]][:, None].chunk(2, -1)
    half = cos.shape[-1]
    low, high, rest = heads.split([half, half, heads.shape[-1] - 2 * half], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)


def through_weights(
    heads: list[Tensor], sinks: Tensor | None, options: Mapping[str, Any], batch: Batch
) -> list[Tensor]:
    """From scaled queries, keys, values and the outputs' gradient to the gradients of the first three and the sinks."""
    run = 128 if batch.tokens.is_cpu else 1024
    found = [of.new_empty(of.shape) for of in heads[:3]]
    of_sinks = heads[0].new_zeros(options["heads"])
    for group in batch.groups(lambda length: options["heads"] * min(run, length) * length):
        # Sequences by key heads by positions by elements, where a position has all the queries that share the key head.
        q, k, v, dy = (group.padded(of).unflatten(2, (options["kv_heads"], -1)).transpose(1, 2) for of in heads)
        k, v = k[:, :, :, 0], v[:, :, :, 0]
        dq, dk, dv = torch.empty_like(q), torch.zeros_like(k), torch.zeros_like(v)
        for start in range(0, group.shape[1], run):
            asking = slice(start, min(start + run, group.shape[1]))
            seen = slice(max(start + 1 - (options["window"] or asking.stop), 0), asking.stop)
            sides = q[:, :, asking], k[:, :, seen], v[:, :, seen], dy[:, :, asking]
            dq[:, :, asking], of_keys, of_values, of_own_sinks = of_run(*sides, sinks, options)
            dk[:, :, seen] += of_keys
            dv[:, :, seen] += of_values
            if of_own_sinks is not None:
                of_sinks += of_own_sinks
        for padded, rows in zip(
            (dq.transpose(1, 2).flatten(2, 3), dk.transpose(1, 2), dv.transpose(1, 2)), found, strict=True
        ):
            group.put_back(padded, rows)
    return [*found, of_sinks]


def of_run(
    q: Tensor, k: Tensor, v: Tensor, dy: Tensor, sinks: Tensor | None, options: Mapping[str, Any]
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The last query is at the last key's position."""
    (asking, sharing), seen, cap = q.shape[2:4], k.shape[2], options["soft_cap"]
    q, dy = q.flatten(2, 3), dy.flatten(2, 3)
    scores = multiply(q, k.mT).unflatten(2, (asking, sharing))
    if cap is not None:
        capped = scores.div_(cap).tanh_()
        scores = capped * cap
    behind = torch.arange(seen - asking, seen, device=q.device)[:, None, None] - torch.arange(seen, device=q.device)
    scores += torch.where((behind < 0) | (behind >= (options["window"] or seen)), -math.inf, 0.0)
    if sinks is not None:
        scores = torch.cat([scores, sinks.view(-1, 1, sharing, 1).expand(*scores.shape[:-1], 1)], -1)
    weights, of_sink = probabilities(scores).split([seen, scores.shape[-1] - seen], -1)
    of_values = multiply(weights.flatten(2, 3).mT, dy)
    of_scores = multiply(dy, v.mT).view(weights.shape).mul_(weights)
    mean = add_up(of_scores, -1, keep=True)
    of_sinks = None if sinks is None else -add_up(of_sink * mean, 0, 2).flatten()
    of_scores -= weights.mul_(mean)
    if cap is not None:
        of_scores *= 1 - capped * capped
    of_scores = of_scores.flatten(2, 3)
    return multiply(of_scores, k).unflatten(2, (asking, sharing)), multiply(of_scores.mT, q), of_values, of_sinks
