"""Each vocabulary in llama.cpp's sources splits llama.cpp's test strings into the ids that it expects."""

import json
import os
import struct
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

TOKENIZE = (
    Path(os.environ.get("SAMEBITS", Path(__file__).parents[2] / "target/debug/samebits")).parent / "examples/tokenize"
)
SEPARATOR = "\n__ggml_vocab_test__\n"
# Each name, and whether its text begins with a start token.
VOCABULARIES = {
    "command-r": True,
    "deepseek-coder": True,
    "gemma-4": True,
    "gpt-2": False,
    "llama-bpe": True,
    "llama-spm": True,
    "mpt": False,
    "phi-3": True,
    "qwen2": False,
    "qwen35": False,
    "refact": False,
    "starcoder": False,
}


def with_weights(vocabulary, path):
    """Writes the vocabulary's file, which has only metadata, with the smallest Qwen3 added."""
    writer = gguf.GGUFWriter(path, "qwen3")
    for key in ("block_count", "attention.head_count", "context_length", "embedding_length", "feed_forward_length"):
        writer.add_uint32(f"qwen3.{key}", 1 if key.endswith("count") else 2)
    for name in ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"):
        writer.add_tensor(f"blk.0.{name}.weight", np.ones((2, 2), np.float32))
    for name in ("blk.0.attn_norm", "blk.0.attn_q_norm", "blk.0.attn_k_norm", "blk.0.ffn_norm", "output_norm"):
        writer.add_tensor(f"{name}.weight", np.ones(2, np.float32))
    writer.add_tensor("token_embd.weight", np.ones((1 << 18, 2), np.float16))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    # Parsing and writing all those tokens in Python would take many seconds, so the two headers are spliced.
    model, words = (
        path.read_bytes(),
        vocabulary.read_bytes().replace(b"general.architecture", b"general.replaced____", 1),
    )
    keys = sum(struct.unpack_from("<Q", file, 16)[0] for file in (model, words))
    path.write_bytes(model[:16] + struct.pack("<Q", keys) + words[24 : end_of_keys(words)] + model[24:] + bytes(32))
    return path


def end_of_keys(file):
    sizes, end = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}, 24
    for _ in range(struct.unpack_from("<Q", file, 16)[0]):
        end += 12 + struct.unpack_from("<Q", file, end)[0]
        (kind,), count = struct.unpack_from("<I", file, end - 4), 1
        if kind == gguf.GGUFValueType.ARRAY:
            (kind, count), end = struct.unpack_from("<IQ", file, end), end + 12
        for _ in range(0 if kind in sizes else count):
            end += 8 + struct.unpack_from("<Q", file, end)[0]
        end += count * sizes.get(kind, 0)
    return end


def tokenize(model, prompts):
    lines = "".join(json.dumps(prompt) + "\n" for prompt in prompts)
    done = subprocess.run([TOKENIZE, model], input=lines, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.split("\n")[:-1]]


@pytest.mark.parametrize("name", VOCABULARIES)
def test_text_is_split_as_llama_cpp_splits_it_and_decodes_to_itself(llama_cpp, tmp_path, name):
    path = llama_cpp / f"ggml-vocab-{name}.gguf"
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    lines = path.with_suffix(".gguf.out").read_text().splitlines()
    expected = {text: list(map(int, line.split())) for text, line in zip(texts, lines, strict=True) if text}
    prompts = [{"text": text} for text in expected] + [{"token_ids": ids} for ids in expected.values()]
    answers = tokenize(with_weights(path, tmp_path / "model.gguf"), prompts)
    split, decoded = answers[: len(expected)], answers[len(expected) :]
    assert {
        text: found["token_ids"][VOCABULARIES[name] :] for text, found in zip(expected, split, strict=True)
    } == expected
    assert [found["answer"] for found in decoded] == list(expected)
    assert len(expected) > 40
