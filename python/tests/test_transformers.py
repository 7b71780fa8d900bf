"""Unmodified transformers models. SmolLM2 is downloaded."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from samebits.torch import batch_invariant

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORDS = "the quick brown fox jumps over the lazy dog while seven old sailors sing of distant green islands".split()  # noqa: SIM905


def logit_streams(model, prompts, sizes):
    """The bytes of the first prompt's logits over three steps. Its slot and its padding change with the batch."""
    for size in sizes:
        slot, batch = size // 2, prompts[1:size]
        batch.insert(slot, prompts[0])
        longest = max(map(len, batch))
        ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in batch])
        mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in batch])
        options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
        steps = model.generate(ids, attention_mask=mask, min_new_tokens=3, max_new_tokens=3, **options).logits
        yield torch.stack(steps)[:, slot].numpy().tobytes()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_smollm2_gives_one_logit_stream_at_every_batch_size_where_stock_gives_several(dtype):
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
    texts = ["Tell me about Richard Feynman", *(" ".join(WORDS[: 3 + count]) for count in range(15))]
    prompts = tokenizer(texts)["input_ids"]
    with batch_invariant():
        (ours,) = set(logit_streams(model, prompts, range(1, 17)))
    stock = list(logit_streams(model, prompts, [1, 6, 16]))
    assert len(set(stock)) > 1
    ours, theirs = (torch.frombuffer(bytearray(stream), dtype=torch.float32) for stream in (ours, stock[0]))
    assert (ours - theirs).abs().mean() < (1e-4 if dtype == torch.float32 else 0.2)


@pytest.mark.parametrize("family", ["gpt2", "mistral", "qwen2", "qwen3"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_other_families_give_one_logit_stream(tiny_llama, family, dtype):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama.parent / family, dtype=dtype)
    prompts = [[3 + (7 * token + length) % 200 for token in range(length)] for length in [45, 3, 50, 46, 70, 9, 81]]
    with batch_invariant():
        assert len(set(logit_streams(model, prompts, range(1, 8)))) == 1


def test_a_training_step_has_stock_gradients(tiny_llama):
    model = AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32).train()
    ids = torch.arange(3, 43).view(2, 20)
    mask = (ids > 8).long()

    def gradients():
        loss = model(ids, attention_mask=mask, labels=ids.masked_fill(ids <= 9, -100)).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    with batch_invariant():
        ours = gradients()
    torch.testing.assert_close(ours, gradients(), rtol=1e-3, atol=1e-5)
