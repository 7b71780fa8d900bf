"""From the final norm to log-probabilities. Logits exist for only a few rows at a time, and are recomputed backward."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ._batch import Batch
from ._derivatives import rescale
from ._forward import Forward, plain_backward
from ._primitives import Like, add_up, multiply, probabilities
from ._weights import Gradients, Weights

Draw: TypeAlias = tuple[float, float, list[tuple[int, float, bool, float]], list[int] | None]
"""What the sampler did to a row's logits. See `Trainer.visit_draws`."""

# Logits at a time. A CPU's allocator reuses blocks of this size, where larger ones would be new pages each time.
CPU_LOGITS, GPU_LOGITS = 1 << 22, 1 << 28


@dataclass(frozen=True)
class Question:
    """What is asked of each row."""

    forward: Forward
    batch: Batch
    weights: Weights
    tokens: list[int]
    top: int
    receipts: list[str] | None
    """With these, whose outputs the rows are, the sampled distribution is read too."""


def read_out(question: Question, normed: Tensor) -> tuple[Tensor, ...]:
    """Ids and log-probabilities of the model's own distribution, then of the sampled one.

    Each has a column for the given token, then one for each of the likeliest. A place with no token has -1 and -inf.
    """
    apply: Callable[..., tuple[Tensor, ...]] = _ReadOut.apply
    return apply(question, normed, *question.weights.tensors())


class _ReadOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, question: Question, normed: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        forward, width = question.forward, 1 + question.top
        with forward.turn(question.batch):
            arrays = question.weights.arrays()
            own, sampled = forward.native.read_out(normed, arrays, question.tokens, question.top, question.receipts)

        def columns(rows: Sequence[Sequence[tuple[int, float]]]) -> Iterator[Tensor]:
            padded = [pair for row in rows for pair in (*row, *[(-1, -math.inf)] * (width - len(row)))]
            for side, dtype in enumerate((torch.int64, torch.float32)):
                yield torch.tensor([pair[side] for pair in padded], dtype=dtype, device=normed.device).view(-1, width)

        results = (*columns(own), *columns([listed for listed, _ in sampled]))
        ctx.question, ctx.last_survivors = question, [last for _, last in sampled]
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(results[0], *results[2:], normed, *tensors)
        return results

    @staticmethod
    def backward(ctx: Any, _: None, of_own: Tensor | None, __: None, of_sampled: Tensor | None) -> Any:
        own_ids, sampled_ids, sampled, normed, *tensors = ctx.saved_tensors
        question: Question = ctx.question
        if of_own is None and of_sampled is None:
            return (None,) * (2 + len(tensors))
        with plain_backward(normed):
            needs = zip(tensors, ctx.needs_input_grad[2:], strict=True)
            (matrix,) = question.weights.with_tensors(x.detach().requires_grad_(need) for x, need in needs).matrices
            value, draws = matrix.value(), draws_of(question)
            of_normed = torch.empty_like(normed)
            of_weights: Gradients = [None] * len(tensors)

            def of_logits(rows: slice) -> Tensor:
                logits = question.forward.kernels.matmul(
                    normed[rows].detach(), value.T, None, Like(normed, torch.float32)
                )
                with torch.enable_grad():
                    final = logits.requires_grad_()
                    for step in question.forward.head[1:]:
                        final = rescale([final], step.spec["options"], {}, question.batch)
                parts = [] if of_own is None else [through_softmax(final.detach(), own_ids[rows], of_own[rows])]
                if of_sampled is not None:
                    # A token that didn't survive has no finite log-probability to change.
                    incoming = torch.where(sampled[rows].isfinite(), of_sampled[rows], 0)
                    cuts = ctx.last_survivors[rows]
                    parts.append(through_sampler(final.detach(), draws, cuts, sampled_ids[rows], incoming))
                dy = sum(parts[1:], parts[0])
                return dy if final is logits else torch.autograd.grad(final, logits, dy)[0]

            at_once = max((CPU_LOGITS if normed.is_cpu else GPU_LOGITS) // len(value), 128)
            # Each run of rows makes a whole gradient of the matrix, so the logits' gradient may be as large as that.
            is_trained = normed.is_cpu and matrix.parts[0].source.base.requires_grad
            run = max(at_once, normed.shape[1] * 4 // normed.dtype.itemsize if is_trained else 0)
            for rows in even_slices(slice(0, len(normed)), run):
                x = normed[rows].detach()
                if len(x) <= at_once:
                    dy = of_logits(rows)
                    dy = dy if dy.dtype == x.dtype else Like(x).for_transposing(*dy.shape).copy_(dy)
                else:
                    dy = Like(x).for_transposing(len(x), len(value))
                    for few in even_slices(rows, at_once):
                        dy[few.start - rows.start : few.stop - rows.start] = of_logits(few)
                of_normed[rows] = multiply(dy, value)
                pairs = zip(matrix.gradients_of_linear(x, dy, torch.float32), of_weights, strict=True)
                of_weights = [new if old is None or new is None else old.add_(new) for new, old in pairs]
                del dy
        return None, of_normed, *of_weights


def even_slices(whole: slice, most: int) -> list[slice]:
    size = whole.stop - whole.start
    count = math.ceil(size / most)
    return [
        slice(whole.start + size * index // count, whole.start + size * (index + 1) // count) for index in range(count)
    ]


def through_softmax(logits: Tensor, ids: Tensor, incoming: Tensor) -> Tensor:
    """The logits' gradient, from that of some tokens' log-probabilities."""
    incoming, ids = torch.where(ids >= 0, incoming, 0), ids.clamp(min=0)
    gradient = probabilities(logits).mul_(-add_up(incoming, 1, keep=True))
    # The given token may be among the likeliest, and two additions to one place must have an order.
    return gradient.scatter_add_(1, ids[:, :1], incoming[:, :1]).scatter_add_(1, ids[:, 1:], incoming[:, 1:])


def draws_of(question: Question) -> Iterator[Draw]:
    for receipt in question.receipts or ():
        draws: list[Draw] = []
        question.forward.native.visit_draws(receipt, draws.append)
        yield from draws


def through_sampler(
    logits: Tensor, draws: Iterator[Draw], cuts: Sequence[int], ids: Tensor, incoming: Tensor
) -> Tensor:
    """The same for the sampled distribution. Which tokens survive, up to each row's cut, counts as fixed."""
    adjusted, device, temperatures, penalised = logits.clone(), logits.device, [], []
    for index, (row, (temperature, penalty, adjustments, mask)) in enumerate(zip(adjusted, draws, strict=False)):
        # At temperature 0 one token survives, and any other gives that the same gradient of 0.
        temperatures.append(temperature or 1.0)
        if adjustments:
            # A float32 holds every token's id.
            numbers, biases, is_penalised, subtracted = logits.new_tensor(adjustments).unbind(1)
            tokens = numbers.long()
            biased = row[tokens] + biases
            slopes = torch.full_like(biased, 1 / penalty).masked_fill_(biased < 0, penalty)
            slopes.masked_fill_(is_penalised == 0, 1)
            row[tokens] = biased * slopes - subtracted
            penalised.append((index, tokens, slopes))
        if mask is not None:
            bits = torch.tensor(mask, device=device)[:, None] >> torch.arange(32, device=device) & 1
            row.masked_fill_(bits.flatten()[: len(row)] == 0, -math.inf)
    last, scale = torch.tensor(cuts, device=device)[:, None], logits.new_tensor(temperatures)[:, None]
    least, is_before = adjusted.gather(1, last), torch.arange(logits.shape[1], device=device) <= last
    adjusted.masked_fill_((adjusted < least) | (adjusted == least) & ~is_before, -math.inf)
    scale = scale.clamp(min=torch.finfo(torch.float32).tiny)
    gradient = through_softmax(adjusted.sub_(adjusted.amax(1, keepdim=True)).div_(scale), ids, incoming).div_(scale)
    for index, tokens, slopes in penalised:
        gradient[index, tokens] *= slopes
    return gradient
