"""What the tests of Policy and load_weights share."""

import random
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from samebits import SamplingParams

TINY = Path(__file__).parents[2] / "tests/fixtures/reference/tiny"
FAMILIES = sorted(folder.name for folder in TINY.iterdir())


def load(family, dtype=torch.float32, **options):
    kind = AutoModelForImageTextToText if family == "ministral3" else AutoModelForCausalLM
    return kind.from_pretrained(TINY / family, dtype=dtype, **options)


def sequences(*lengths):
    return [random.Random(length).choices(range(200), k=length) for length in lengths]


def sample(engine, lengths=(70, 1, 9), **params):
    defaults = {"temperature": 1.0, "seed": 1, "max_tokens": 6, "ignore_eos": True}
    return engine.generate(sequences(*lengths), SamplingParams(**defaults | params))


def bits(values):
    return torch.as_tensor(values, dtype=torch.float32).detach().view(torch.int32).tolist()


def assert_no_gap(policy, receipts):
    """Returns the log-probabilities of the outputs."""
    ours = policy.logprobs([receipt["prompt_token_ids"] + receipt["token_ids"] for receipt in receipts])
    ours = [own[-len(receipt["token_ids"]) :] for own, receipt in zip(ours, receipts, strict=True)]
    assert [bits(own) for own in ours] == [bits(receipt["logprobs"]) for receipt in receipts]
    return torch.cat(ours)


def update(model, logprobs):
    """A step that is large enough to change most weights in bf16."""
    logprobs.sum().backward()
    torch.optim.Adam([x for x in model.parameters() if x.requires_grad], lr=0.01, eps=1e-3).step()
    model.zero_grad()


def gradients(model, logprobs):
    """Of a sum in which each token has a weight of its own."""
    model.zero_grad()
    logprobs.backward(torch.randn(logprobs.shape, generator=torch.Generator().manual_seed(0)))
    return {name: x.grad.float().clone() for name, x in model.named_parameters() if x.grad is not None}


def stock_logprobs(model, batch):
    def one(ids):
        ids = torch.tensor(ids)
        return model(ids[None, :-1], use_cache=False).logits[0].float().log_softmax(1).gather(1, ids[1:, None])[:, 0]

    return torch.cat([one(ids) for ids in batch])


def distance(first, second):
    """Between two models' gradients, as a share of the second's length."""
    assert first.keys() == second.keys()
    square = sum((first[name] - second[name]).square().sum() for name in first)
    return (square / sum(x.square().sum() for x in second.values())).sqrt().item()
