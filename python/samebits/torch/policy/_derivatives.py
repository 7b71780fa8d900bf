"""The ordinary derivative of each kind of instruction, at the inputs that our kernels were given."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from . import _attention, _delta_net
from ._batch import Batch
from ._primitives import (
    Like,
    gradients,
    multiply,
    normalised,
    plus,
    product,
    sigmoid,
    softmax,
    spread,
    tanh,
    times,
    total,
)
from ._step import Call
from ._weights import Gradients, Leaves, Matrix

Derivative: TypeAlias = Callable[[Call, Tensor], Gradients]
Formula: TypeAlias = Callable[[Sequence[Tensor], Mapping[str, Any], Mapping[str, Tensor], Batch], Tensor]


def of_formula(formula: Formula) -> Derivative:
    def derivative(call: Call, gradient: Tensor) -> Gradients:
        with torch.enable_grad():
            inputs, vectors = call.leaves(), Leaves(call.weights.vectors)
            y = formula(inputs, call.options, vectors.used, call.batch)
        found = gradients([y], [gradient], [*inputs, *vectors.tensors])
        return found[: len(inputs)] + vectors.gradients(found[len(inputs) :])

    return derivative


def norm(inputs: Sequence[Tensor], options: Mapping[str, Any], vectors: Mapping[str, Tensor], _: Batch) -> Tensor:
    (x,) = inputs
    if "bias" not in vectors:
        return normalised(x, options["epsilon"], vectors["gain"])
    centred = plus(x, total(x, -1) / -x.shape[-1])
    return plus(normalised(centred, options["epsilon"], vectors["gain"]), vectors["bias"])


def rescale(
    inputs: Sequence[Tensor], options: Mapping[str, Any], vectors: Mapping[str, Tensor], batch: Batch
) -> Tensor:
    x, cap = inputs[-1 if options["in_place"] else 0], options["soft_cap"]
    if "gain" in vectors:
        x = normalised(x, options["epsilon"], vectors["gain"])
    x = x * options["factor"]
    if gate := options.get("gate"):
        if "rope" in options:
            values = batch.rotations[options["rope"]]
        else:
            values = vectors["gate"].view(1, -1) if "gate" in vectors else inputs[0 if options["in_place"] else 1]
        if gate["form"] == "columns":
            x = times(x, values[:, gate["first"] : gate["first"] + x.shape[1]])
        elif gate["form"] == "scalar":
            x = torch.cat([times(x[:, : gate["cols"]], values[:, :1]), x[:, gate["cols"] :]], 1)
        else:
            x = times(x, sigmoid(values[:, :1]))
    if cap is not None:
        x = tanh(x / cap) * cap
    return x + inputs[-1] if options["add"] else x


def activated(y: Tensor, epilogue: Mapping[str, Any]) -> Tensor:
    if epilogue["name"] == "Gelu":
        return gelu(y)
    gate, up = y.chunk(2, -1)
    if epilogue["name"] == "ClampedSwiGlu":
        gate, up = gate.clamp(max=epilogue["limit"]), up.clamp(-epilogue["limit"], epilogue["limit"])
        return gate * sigmoid(gate * epilogue["alpha"]) * (up + 1)
    return {"SwiGlu": _delta_net.silu, "GeGlu": gelu}[epilogue["name"]](gate) * up


def gelu(x: Tensor) -> Tensor:
    return x * sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi))


def embed(call: Call, gradient: Tensor) -> Gradients:
    found: Gradients = []
    for table, ids in zip(call.weights.matrices, (call.batch.tokens, call.batch.positions()), strict=False):
        (stored,), of_table = table.parts, None
        if stored.needs_gradient:
            used, places = ids.unique(return_inverse=True)
            of_used = torch.ops.aten.embedding_dense_backward(gradient, places, len(used), -1, False)
            of_table = Like(stored.source.base).new_empty(stored.source.base.shape).zero_()
            of_table.index_copy_(0, used, of_used.to(of_table.dtype))
            if stored.source.padding_row is not None:
                of_table[stored.source.padding_row] = 0
        found += stored.gradients(of_table)
    return found


def matmul(call: Call, gradient: Tensor) -> Gradients:
    (x, *added), (matrix,), epilogue = call.inputs, call.weights.matrices, call.options["epilogue"]
    value, dy = matrix.value(), gradient
    if epilogue["name"] == "SwiGlu":
        dy = through_swiglu(call.kept[0], call.kept[1], gradient)
    elif epilogue["name"] not in ("Store", "Add"):
        y, bias = multiply(x, value.T, torch.float32), matrix.bias()
        with torch.enable_grad():
            y = (y if bias is None else y.add_(bias)).requires_grad_()
            (dy,) = torch.autograd.grad(activated(y, epilogue), y, gradient.float())
    dy = dy.to(x.dtype)
    of_input = multiply(dy, value) if x.requires_grad else None
    return [of_input, *(gradient for _ in added), *matrix.gradients_of_linear(x, dy)]


def through_swiglu(gate: Tensor, up: Tensor, gradient: Tensor) -> Tensor:
    """The gradients of the gate and the up, side by side. Autograd would take twice the passes over memory."""
    result = Like(gate).for_transposing(len(gate), 2 * gate.shape[1])
    (of_gate, of_up), gate = result.chunk(2, 1), gate.float()
    share = sigmoid(gate)
    of_product = gradient.to(torch.float32, copy=True).mul_(share)
    of_up.copy_(of_product * gate)
    of_gate.copy_(share.neg_().add_(1).mul_(gate).add_(1).mul_(of_product).mul_(up.float()))
    return result


class Experts:
    """The matrices of a mixture in a formula."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix, bias = matrix, matrix.bias()
        self.leaves = [matrix.value().requires_grad_(any(part.needs_gradient for part in matrix.parts))]
        if bias is not None:
            self.leaves.append(bias.requires_grad_(any(bias.needs_gradient for bias in matrix.biases)))

    def __call__(self, x: Tensor, counts: Sequence[int]) -> Tensor:
        """Gives each expert in turn so many rows."""
        results = []
        of_each = (leaf.unflatten(0, (len(counts), -1)).unbind() for leaf in self.leaves)
        for rows, value, *bias in zip(x.to(self.matrix.operand).split(list(counts)), *of_each, strict=True):
            if len(rows):
                results.append(plus(product(rows, value.T), *bias) if bias else product(rows, value.T))
        return torch.cat(results)


def experts(call: Call, gradient: Tensor) -> Gradients:
    options, top_k = call.options, call.options["top_k"]
    with torch.enable_grad():
        inputs, vectors = call.leaves(), Leaves(call.weights.vectors)
        (x, router, *added), (up, down) = inputs, map(Experts, call.weights.matrices)
        chosen = router.detach().sort(dim=1, descending=True, stable=True).indices[:, :top_k]
        shares = softmax(router.gather(1, chosen)) if options["normalise"] else softmax(router).gather(1, chosen)
        if "scales" in vectors.used:
            shares = shares * spread(vectors.used["scales"], router.shape).gather(1, chosen)
        # A row for each choice, sorted by expert. No index repeats, so no gradient is summed in an unknown order.
        order, counts = chosen.flatten().argsort(stable=True), chosen.flatten().bincount(minlength=router.shape[1])
        rows = spread(x[:, None], (len(x), top_k, x.shape[1])).flatten(0, 1).index_select(0, order)
        results = down(activated(up(rows, counts.tolist()), options["epilogue"]), counts.tolist())
        results = results.index_select(0, order.argsort()).unflatten(0, (-1, top_k))
        y = sum(added, total(times(results, shares[..., None]), 1)[:, 0])
    found = iter(gradients([y], [gradient], [*inputs, *up.leaves, *down.leaves, *vectors.tensors]))
    of_all = [next(found) for _ in inputs]
    for one in (up, down):
        of_all += one.matrix.gradients(next(found), next(found) if one.matrix.biases else None)
    return of_all + vectors.gradients(list(found))


DERIVATIVES: Mapping[str, Derivative] = {
    "embed": embed,
    "copy": lambda _, gradient: [gradient],
    "norm": of_formula(norm),
    "rescale": of_formula(rescale),
    "matmul": matmul,
    "experts": experts,
    "attention": _attention.derivative,
    "delta_net": _delta_net.derivative,
}
