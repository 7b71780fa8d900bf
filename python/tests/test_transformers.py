"""Unmodified transformers models. SmolLM2 is downloaded."""

from pathlib import Path

import pytest
import torch
import transformers
from arrays import randn, same_bits, threads
from transformers import AutoModelForCausalLM, AutoTokenizer

from samebits.testing import NotBatchInvariant, assert_batch_invariant, assert_model_invariant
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


TINY = Path(__file__).parents[2] / "tests/fixtures/reference/tiny"
BATCH = {"input_ids": [[3 + (7 * token + length) % 90 for token in range(length)] for length in [45, 3, 70]]}
# MXFP4 needs a GPU in transformers, and expands to gpt_oss.
FAMILIES = sorted({folder.name for folder in TINY.iterdir()} - {"gpt_oss_mxfp4"})
EAGER = ["gemma2", "gpt2", "gpt_oss", "qwen3_5"]


def tiny(family, attention=None, dtype=torch.float32):
    auto = transformers.AutoModelForImageTextToText if family == "ministral3" else AutoModelForCausalLM
    return auto.from_pretrained(TINY / family, dtype=dtype, attn_implementation=attention)


@pytest.mark.parametrize(
    "family, attention",
    [*((name, "sdpa") for name in FAMILIES if name not in ("gemma2", "gpt_oss")), *((name, "eager") for name in EAGER)],
)
def test_each_family_is_invariant_to_batch_padding_and_decode(family, attention):
    model = tiny(family, attention)
    is_recurrent = "linear_attention" in (getattr(model.config.get_text_config(), "layer_types", None) or [])
    with batch_invariant():
        if not is_recurrent:
            assert len(assert_model_invariant(model, BATCH, batch_sizes=[3])) == 4
            return
        # transformers has one formula for their prefill and another for their decode. That is the last check.
        with pytest.raises(NotBatchInvariant, match="differs in decode"):
            assert_model_invariant(model, BATCH, batch_sizes=[3])


def test_left_padding_changes_no_bit_of_an_inputs_gradient():
    model = tiny("llama", "sdpa")

    def gradient(padding):
        x = torch.nn.functional.pad(randn(1, 300, model.config.hidden_size), (0, 0, padding, 0)).requires_grad_()
        positions = torch.arange(-padding, 300)[None]
        logits = model(inputs_embeds=x, attention_mask=(positions >= 0).long(), position_ids=positions.clamp(0)).logits
        return torch.autograd.grad(logits[:, padding:, 3].sum(), x)[0][:, padding:]

    with batch_invariant():
        assert same_bits(gradient(5), gradient(0))


def test_a_bfloat16_model_runs_in_hopper():
    with batch_invariant("hopper"):
        assert_model_invariant(tiny("mistral", dtype=torch.bfloat16), BATCH, length=80, batch_sizes=[2])


def test_left_padding_is_refused_where_it_would_move_a_scans_chunks():
    with batch_invariant():
        sizes = {"hidden_size": 16, "num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 4}
        model = transformers.Mamba2Model(transformers.Mamba2Config(vocab_size=9, num_hidden_layers=1, **sizes))
        ids, mask = torch.ones(1, 6, dtype=torch.long), torch.arange(6)[None].bool()
        model(ids, attention_mask=mask.flip(1))
        with pytest.raises(NotImplementedError, match="chunked_scan"):
            model(ids, attention_mask=mask)
    model(ids, attention_mask=mask)


LAYERS = {"hidden_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 37}
WHISPER = {"d_model": 24, "num_mel_bins": 10, "max_source_positions": 35, "vocab_size": 99, "pad_token_id": 0}
WHISPER |= {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads")}
WAV2VEC2 = {"conv_dim": (9, 9), "conv_stride": (5, 2), "conv_kernel": (10, 3), "num_conv_pos_embedding_groups": 4}
IDS = torch.arange(3, 93).view(3, 30)
OTHERS = {
    "bert": ({**LAYERS, "vocab_size": 99, "max_position_embeddings": 600}, {"input_ids": IDS}),
    "t5": (
        {"d_model": 24, "d_kv": 8, "d_ff": 37, "num_layers": 1, "num_heads": 2, "vocab_size": 99},
        {"input_ids": IDS, "decoder_input_ids": IDS[:, :7]},
    ),
    "vit": ({**LAYERS, "image_size": 20, "patch_size": 4}, {"pixel_values": randn(3, 3, 20, 20)}),
    "resnet": (
        {"embedding_size": 9, "hidden_sizes": [12, 20], "depths": [1, 1]},
        {"pixel_values": randn(3, 3, 37, 37)},
    ),
    "whisper": (WHISPER, {"input_features": randn(3, 10, 70), "decoder_input_ids": IDS[:, :7]}),
    "wav2vec2": (LAYERS | WAV2VEC2, {"input_values": randn(3, 700)}),
}


def other(kind, attention, auto=transformers.AutoModel):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **OTHERS[kind][0])
    return auto.from_config(config, attn_implementation=attention).eval()


@pytest.mark.parametrize(
    "kind, attention",
    [(kind, way) for kind in OTHERS for way in ("sdpa", "eager") if (kind, way) != ("resnet", "sdpa")],
)
def test_text_vision_and_audio_models_are_invariant_and_train_alike_on_any_threads(kind, attention):
    model, inputs = other(kind, attention), OTHERS[kind][1]

    def gradients():
        output = model(**inputs)[0]
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        return output, *torch.autograd.grad(output, weights, randn(*output.shape), materialize_grads=True)

    with batch_invariant():
        assert_batch_invariant(lambda **rows: model(**rows)[0], inputs, batch_sizes=[2, 5])
        ours = gradients()
        with threads(3):
            assert all(map(same_bits, gradients(), ours))
    for got, stock in zip(ours, gradients(), strict=True):
        torch.testing.assert_close(got, stock, rtol=1e-3, atol=1e-4 * max(stock.abs().max().item(), 1))
    with batch_invariant():
        model.train()(**inputs)[0].sum().backward()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_encoders_are_invariant_to_padding(attention):
    with batch_invariant():
        assert len(assert_model_invariant(other("bert", attention), BATCH, batch_sizes=[3])) == 3
        t5 = other("t5", attention, transformers.AutoModelForSeq2SeqLM)
        assert len(assert_model_invariant(t5, BATCH, batch_sizes=[3])) == 4


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}], ids=["plain", "foreach", "fused"])
def test_training_experts_gives_the_same_weights_on_any_threads(options):
    def train(count):
        model, ids = tiny("gpt_oss").train(), torch.arange(1200).view(12, 100) * 7 % 90
        optimizer = torch.optim.AdamW(model.parameters(), **options)
        with threads(count), batch_invariant():
            model(ids, labels=ids).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1, foreach=options.get("foreach"))
            optimizer.step()
        return [part for weight in model.parameters() for part in (weight, weight.grad)]

    assert all(map(same_bits, train(1), train(3)))
