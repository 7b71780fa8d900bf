"""llama.cpp's GGUF of each family's tiny checkpoint gives the results of its safetensors."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
TINY = ROOT / "tests/fixtures/reference/tiny"
SAMEBITS = os.environ.get("SAMEBITS", ROOT / "target/debug/samebits")

NO_WINDOW = {"sliding_window": None, "use_sliding_window": False, "layer_types": None}
# The options that a GGUF has no key for. Each is set to what llama.cpp assumes, which published models have.
ASSUMED = {
    "gpt2": {"n_ctx": 640},
    "ministral": NO_WINDOW | {"model_type": "mistral", "architectures": ["MistralForCausalLM"]},
    "mistral": NO_WINDOW,
    "yarn": NO_WINDOW,
}
# Where the converter rounds or reorders, with the most that a log-probability may differ on average.
INEXACT = {"llama3": 0.01}
# Each file's checkpoint, and the converter's options.
CASES = {folder.name: (folder.name, {}) for folder in sorted(TINY.iterdir())} | {
    "gpt2": ("gpt2", {"type": "ALL_F32"}),
    "qwen2": ("qwen2", {"type": "MOSTLY_F16"}),
    "llama, fused": ("llama", {"fuse_qkv": True}),
    "llama, split": ("llama", {"split_max_tensors": 8, "small_first_shard": True}),
    "qwen3_moe, fused": ("qwen3_moe", {"fuse_qkv": True, "fuse_gate_up_exps": True}),
}


@pytest.fixture(scope="module")
def converted(llama_cpp, tmp_path_factory):
    """A folder with each checkpoint, and a folder of GGUFs for each case."""
    work, jobs = tmp_path_factory.mktemp("converted"), []
    for folder in TINY.iterdir():
        config = shutil.copytree(folder, work / folder.name) / "config.json"
        fields = json.loads(config.read_text())
        fields.get("text_config", fields).update(ASSUMED.get(folder.name, {}))
        config.write_text(json.dumps(fields))
    for case, (name, options) in CASES.items():
        (work / f"{case}.out").mkdir()
        jobs.append([str(work / name), str(work / f"{case}.out/model.gguf"), options])
    subprocess.run(
        [sys.executable, Path(__file__).with_name("convert.py"), llama_cpp.parent, json.dumps(jobs)], check=True
    )
    return work


def score(model, name):
    ids = TINY / name / "expected.json"
    command = [SAMEBITS, "score", "--json", "--device=cpu", "--threads=1", "--model", model, "--token-ids", ids]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize("case", CASES)
def test_a_gguf_gives_the_results_of_its_safetensors(converted, case):
    name = CASES[case][0]
    expected, found = score(converted / name, name), score(min((converted / f"{case}.out").iterdir()), name)
    error = np.abs(np.subtract(found["logprobs"], expected["logprobs"])).mean()
    assert error <= INEXACT.get(case, 0)
    assert case in INEXACT or found["digest"] == expected["digest"]
