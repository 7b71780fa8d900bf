"""The binary that $SAMEBITS names gives the same bits as llama.py and int8.py, which follow docs/numerics.md."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import int8
import llama
import numpy as np
import pytest

MODEL = Path(__file__).parents[1] / "fixtures/reference/tiny/llama"
TOKENS = json.loads((MODEL / "expected.json").read_text())["token_ids"]
PROMPT = TOKENS[:56]  # 16 more tokens cross a tile.


def samebits(command, stdin, **options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    arguments = [os.environ["SAMEBITS"], *command.split(), "--json", *flags]
    done = subprocess.run(arguments, input=json.dumps(stdin).encode(), stdout=subprocess.PIPE, check=True)
    return [json.loads(line) for line in done.stdout.splitlines()]


def assert_same_bits(actual, expected):
    assert np.array(actual["logprobs"], np.float32).view("u4").tolist() == expected.logprobs.view("u4").tolist()
    assert actual["digest"] == expected.digest


def load(model, profile):
    return int8.Int8Llama(model) if profile == "int8" else llama.Llama(model, profile)


def check_score(model, profile, tokens):
    [actual] = samebits("score", {"token_ids": tokens}, token_ids="-", model=model, numerics=profile)
    assert_same_bits(actual, llama.score(load(model, profile), tokens))


def check_generate(profile, settings, steps=16, n=1):
    options = {"prompts": "-", "model": MODEL, "numerics": profile, "max_tokens": steps, "n": n, **settings}
    runs = samebits("generate --ignore-eos", {"token_ids": PROMPT}, **options)
    assert len(runs) == n
    for sample, actual in enumerate(runs):
        expected = llama.generate(load(MODEL, profile), PROMPT, steps, llama.Sampling(**settings), sample)
        assert actual["token_ids"] == expected.token_ids
        assert_same_bits(actual, expected)
    return runs[0]["token_ids"]


def test_fma_rounds_once():
    # The exact sum is just below a tie. In f64 it would become the tie, and then round up to even.
    odd = np.float32(1 + 2**-23)
    assert llama.fma(odd, (1 - 2**-23) * 2**-24, odd) == odd


@pytest.mark.parametrize("profile", ["portable", "hopper", "int8"])
def test_scores_match_across_a_span(profile):
    check_score(MODEL, profile, TOKENS[:530])


def test_scores_match_with_f32_operands(tmp_path):
    """Rounding to bf16 hides most last bits of attention, such as the order in which spans merge. f32 shows them."""
    model = shutil.copytree(MODEL, tmp_path / "llama")
    # One head of the model is enough, and keeps the emulated fma quick.
    narrow = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 1, "num_key_value_heads": 1}
    (model / "config.json").write_text(json.dumps(json.loads((MODEL / "config.json").read_text()) | narrow))
    header, data = {}, b""
    for name, whole in llama.read_safetensors(MODEL / "model.safetensors")[0].items():
        tensor = whole[..., :16] if name == "embed_tokens" else whole[:16][..., :16]
        raw = (tensor * np.float32(1.001)).astype("<f4").tobytes()  # The factor fills the low bits.
        offsets = [len(data), len(data) + len(raw)]
        header[f"model.{name}.weight"] = {"dtype": "F32", "shape": tensor.shape, "data_offsets": offsets}
        data += raw
    text = json.dumps(header).encode()
    (model / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    check_score(model, "portable", TOKENS[:600])  # The order differs only once the second span has two tiles.
    check_score(model, "int8", TOKENS[:100])


@pytest.mark.parametrize("profile", [*llama.DOTS, "int8"])
def test_greedy_tokens_match(profile):
    check_generate(profile, {"temperature": 0})


def test_each_sample_has_its_own_noise():
    check_generate("portable", {"temperature": 1, "seed": 2**64 - 3}, n=2)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1e-300},
        {"temperature": 0.7, "top_k": 5},
        {"temperature": 1.3, "top_p": 0.4},
        {"temperature": 0.9, "min_p": 0.3},
        {"temperature": 0.8, "top_k": 20, "top_p": 0.6, "min_p": 0.4},
        {"temperature": 2, "repetition_penalty": 0.3},
        {"temperature": 0.3, "frequency_penalty": -2, "presence_penalty": 0.5},
        {"temperature": 0.4, "repetition_penalty": 1.3, "frequency_penalty": 0.3, "presence_penalty": -1.7},
    ],
    ids=lambda settings: "-".join(settings),
)
def test_seeded_tokens_match(settings):
    check_generate("portable", {"seed": 7, **settings})


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [
        ("temperature", 0.01, 0.5),
        ("top_p", 0.01, 1),
        ("min_p", 0, 0.99),
        ("repetition_penalty", 0.05, 1),
        ("frequency_penalty", -2, 0),
        ("presence_penalty", -2, 0),
    ],
)
def test_a_token_flips_between_the_same_adjacent_settings(name, low, high):
    """Tokens seldom show the sampler's last bits, except where two of them all but tie."""
    base = {"temperature": 0.5, "seed": 4}
    first = llama.generate(llama.Llama(MODEL), PROMPT, 1, llama.Sampling(**base)).token_ids
    logits = llama.Llama(MODEL).forward(PROMPT + first)[-2:]

    def tokens(value):
        sampling = llama.Sampling(**base | {name: value})
        return [sampling.choose(row, PROMPT, first[:i], 0) for i, row in enumerate(logits)]

    width = np.float32 if name.endswith("penalty") else np.float64
    at_high = tokens(high)
    while low < (middle := float(width((low + high) / 2))) < high:
        low, high = (low, middle) if tokens(middle) == at_high else (middle, high)
    below, above = (check_generate("portable", base | {name: value}, steps=2) for value in (low, high))
    assert below != above
