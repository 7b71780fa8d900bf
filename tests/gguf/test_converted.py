"""llama.cpp's GGUF of each family's tiny checkpoint gives the results of its safetensors."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
TINY = ROOT / "tests/fixtures/reference/tiny"
SAMEBITS = os.environ.get("SAMEBITS", ROOT / "target/debug/samebits")

NO_WINDOW = {"sliding_window": None, "use_sliding_window": False, "layer_types": None}


@dataclass
class Case:
    checkpoint: str
    # The options that a GGUF has no key for, set as llama.cpp assumes.
    config: dict = field(default_factory=dict)
    converter: dict = field(default_factory=dict)
    # Where the converter rounds or reorders, the most that a log-probability may differ on average.
    tolerance: float = 0
    numerics: str = "portable"


CASES = {folder.name: Case(folder.name) for folder in sorted(TINY.iterdir())} | {
    "gemma2": Case("gemma2", {"query_pre_attn_scalar": 16}),
    "gemma3": Case("gemma3", {"query_pre_attn_scalar": 16, "sliding_window_pattern": 6}),
    "gemma3, no window": Case("gemma3", {"query_pre_attn_scalar": 16, "sliding_window_pattern": 1}),
    "gpt2": Case("gpt2", {"n_ctx": 640}, {"type": "ALL_F32"}),
    "gpt_oss_mxfp4": Case("gpt_oss_mxfp4", numerics="int8"),
    "granite4": Case(
        "granite4",
        {
            "intermediate_size": 40,
            "mamba_n_groups": 1,
            "mamba_d_conv": 4,
            "mamba_d_state": 1,
            "mamba_d_head": 1,
            "mamba_n_heads": 96,
            "mamba_expand": 2,
        },
    ),
    "llama, fused": Case("llama", converter={"fuse_qkv": True}),
    "llama, split": Case("llama", converter={"split_max_tensors": 8, "small_first_shard": True}),
    "llama3": Case("llama3", tolerance=0.003),
    "ministral": Case("ministral", NO_WINDOW | {"model_type": "mistral", "architectures": ["MistralForCausalLM"]}),
    "mistral": Case("mistral", NO_WINDOW),
    "olmo3, first converter": Case("olmo3", converter={"yarn_key": "attn_factor"}),
    "phi3": Case("phi3", tolerance=0.003),
    "qwen2": Case("qwen2", converter={"type": "MOSTLY_F16"}),
    "qwen3_5": Case("qwen3_5", tolerance=0.003),
    "qwen3_5_moe": Case("qwen3_5_moe", tolerance=0.003),
    "qwen3_moe, fused": Case("qwen3_moe", converter={"fuse_qkv": True}),
    "qwen3_5_moe, fused": Case("qwen3_5_moe", converter={"fuse_gate_up_exps": True}, tolerance=0.003),
    "qwen3_next": Case("qwen3_next", tolerance=0.003),
    "yarn": Case("yarn", NO_WINDOW),
}


@pytest.fixture(scope="module")
def converted(llama_cpp, tmp_path_factory):
    """For each case, a folder with `safetensors` and `gguf`."""
    work, jobs = tmp_path_factory.mktemp("converted"), []
    for name, case in CASES.items():
        config = shutil.copytree(TINY / case.checkpoint, work / name / "safetensors") / "config.json"
        fields = json.loads(config.read_text())
        fields.get("text_config", fields).update(case.config)
        config.write_text(json.dumps(fields))
        (work / name / "gguf").mkdir()
        jobs.append([str(config.parent), str(work / name / "gguf/model.gguf"), case.converter])
    convert = [sys.executable, Path(__file__).with_name("convert.py"), llama_cpp.parent, json.dumps(jobs)]
    subprocess.run(convert, check=True)
    return work


def score(model, case):
    command = [SAMEBITS, "score", "--json", "--device=cpu", "--threads=1", "--numerics", case.numerics]
    command += ["--model", model, "--token-ids", TINY / case.checkpoint / "expected.json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("name", CASES)
def test_a_gguf_gives_the_results_of_its_safetensors(converted, name):
    case, folder = CASES[name], converted / name
    expected, found = score(folder / "safetensors", case), score(min((folder / "gguf").iterdir()), case)
    assert np.abs(np.subtract(found["logprobs"], expected["logprobs"])).mean() <= case.tolerance
    assert case.tolerance or found["digest"] == expected["digest"]
