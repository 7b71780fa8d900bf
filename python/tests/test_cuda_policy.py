"""Policy on the CUDA path, on the simulator: scripts/cuda-sim pytest python/tests/test_cuda_policy.py."""

import json
import os
import subprocess
import sys

import pytest
import simulated
import torch
from simulated import StreamArray
from training import FAMILIES, TINY, assert_no_gap, bits, load, sample, update

from samebits import Model
from samebits.torch import Policy
from samebits.torch.policy._primitives import Like


class OnGpu:
    """Native code, given a copy of each tensor in the simulated GPU's memory, as PyTorch's CUDA tensors are."""

    def __init__(self, native):
        self.native = native

    def __getattr__(self, name):
        def move(x):
            if isinstance(x, list | tuple):
                return type(x)(map(move, x))
            x = x.new_empty([0]) if isinstance(x, Like) else x
            return StreamArray(x.detach()) if isinstance(x, torch.Tensor) else x

        def call(*args):
            moved = move(args)
            result = getattr(self.native, name)(*moved)
            if name in ("run", "rotations", "swiglu"):
                args[-1].copy_(moved[-1].cpu())
            return result.cpu() if isinstance(result, StreamArray) else result

        return call


def on_gpu(policy):
    simulated.start()
    StreamArray.stream = simulated.make("cuStreamCreate", 1)
    forward = policy._forward
    forward.native, forward.kernels = OnGpu(forward.native), OnGpu(forward.kernels)
    return policy


@pytest.mark.parametrize("index, family", enumerate(FAMILIES))
def test_each_family_has_no_gap_on_a_gpu_after_an_update(index, family):
    model = load(family)
    is_narrow = sample(Model(TINY / family, device="cpu"), [1])[0]["numerics"]["operand"] == "bf16"
    profile = "hopper" if is_narrow and index % 2 else "portable"
    engine = Model(TINY / family, device="cpu", numerics=profile)
    policy = on_gpu(Policy(model, profile))
    update(model, assert_no_gap(policy, sample(engine, [3, 1], max_tokens=2)))
    engine.load_weights(model)
    assert_no_gap(policy, sample(engine, [2], max_tokens=2))


def test_a_gpus_sampler_and_trainer_agree_in_the_sampled_distribution_after_an_update():
    model, engine = load("llama"), Model(TINY / "llama", device="cuda", numerics="hopper", cache_memory=4)
    policy = on_gpu(Policy(model, "hopper"))
    for _ in range(2):
        (receipt,) = sample(engine, [3], max_tokens=3, temperature=0.8, top_p=0.9, processed_logprobs=True)
        (replay,) = policy.replay([receipt])
        assert bits(replay.processed_logprobs) == bits(receipt["processed_logprobs"])
        update(model, replay.processed_logprobs)
        engine.load_weights(model)


def test_gpu_checks_stage_times_both_sides_and_judges_them(tmp_path):
    check = [sys.executable, TINY.parents[3] / "scripts/gpu-check", "--small", "--torch-on-cpu"]
    subprocess.run([*check, "--json", tmp_path / "report.json", os.environ["SAMEBITS"], "policy"], check=True)
    report = json.loads((tmp_path / "report.json").read_text())
    assert [stage["status"] for stage in report["stages"]] == ["passed"]
    assert all(target["figure"] > 0 for target in report["targets"][-4:])
