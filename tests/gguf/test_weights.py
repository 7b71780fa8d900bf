"""The digests that the Rust tests hold each type's weights to are those of PyPI's `gguf`."""

import json
from pathlib import Path

import gguf
import numpy as np
from blake3 import blake3

EXPECTED = Path(__file__).parents[1] / "fixtures/gguf-weights.json"


def digest(name):
    kind = gguf.GGMLQuantizationType[name]
    data = blake3(name.encode()).digest(1024 * gguf.GGML_QUANT_SIZES[kind][1])
    with np.errstate(all="ignore"):
        weights = gguf.dequantize(np.frombuffer(data, np.uint8), kind) + np.float32(0)
    weights[np.isnan(weights)] = np.finfo(np.float32).max
    return blake3(weights.tobytes()).hexdigest()[:16]


def test_the_gguf_package_gives_the_expected_weights():
    expected = json.loads(EXPECTED.read_text())
    assert {name: digest(name) for name in expected} == expected
