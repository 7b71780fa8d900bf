"""What scripts/gpu-check concludes from results that the simulator can't give."""

import json
import sys
import time
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "scripts"))
from gpu import candidates
from gpu.bits import Bits
from gpu.jobs import IN_INT8, WITH_RECEIPTS, WITHOUT_RECEIPTS, Jobs, Result
from gpu.machine import Candidate, Failed, Machine, Setup, Skipped
from gpu.sizes import FULL, Job
from gpu.targets import judge_jobs, judge_timings
from gpu.timings import Timing, Timings

# It stands for samebits. Each candidate's name says what it does to a matmul of 1 row and one of 4,096.
COMMAND = """#!/bin/sh
case $1,$SAMEBITS_CUDA_CANDIDATES in
doctor,hangs) sleep 1000 ;;
doctor,differs) echo '{"back_ends": [{"failures": ["matmul"]}]}'; exit 1 ;;
doctor,*) echo '{"back_ends": [{"cases": 1, "failures": []}]}' ;;
*) cat "$0.$SAMEBITS_CUDA_CANDIDATES" ;;
esac
"""
SECONDS = {"": (1, 1), "faster": (1, 0.5), "mixed": (2, 0.5), "same": (1.01, 0.99)}
SECONDS |= {"tile-64": (1, 0.8), "tile-128": (1, 0.7)}


def trials_of(folder, names, seconds=600):
    binary = folder / "samebits"
    binary.write_text(COMMAND)
    binary.chmod(0o755)
    common = {"kernel": "matmul", "shape": "8x8 bf16", "gflops": 1, "gbytes_per_s": 1, "cublas": None}
    for name, times in SECONDS.items():
        rows = [common | {"batch": batch, "seconds": time} for batch, time in zip((1, 4096), times, strict=True)]
        Path(f"{binary}.{name}").write_text(json.dumps({"rows": rows, "ceilings": {"gbytes_per_s": 1}}))
    listed = [Candidate(name, "hopper", ("matmul",)) for name in names]
    machine = Machine(binary, "cuda:0", "cpu", False, [], time.monotonic() + seconds, "", ["hopper"], listed)
    return candidates.Candidates(machine, Bits(machine, FULL, folder), Timings(machine, FULL))


def test_a_candidate_becomes_the_default_only_where_it_is_right_and_faster(tmp_path):
    stage = trials_of(tmp_path, ["differs", "faster", "mixed", "same"])
    with pytest.raises(Failed, match="1 of 4 trials failed"):
        stage.try_all()
    assert [trial.verdict for trial in stage.trials] == [
        "FAILED: 1 cases differ in hopper",
        "make it the default",
        "make it the default only for matmul at 4096",
        "keep it off",
    ]


def test_only_the_fastest_variant_of_a_kernel_becomes_the_default(tmp_path):
    stage = trials_of(tmp_path, ["tile-64", "tile-128"])
    stage.try_all()
    assert [trial.verdict for trial in stage.trials] == ["keep it off: tile-128 gains more", "make it the default"]


def test_a_candidate_that_hangs_is_ended_and_the_next_is_tried(tmp_path, monkeypatch):
    stage = trials_of(tmp_path, [])
    with monkeypatch.context() as patch:
        patch.setattr(candidates, "CHECK_SECONDS", 0.2)
        assert stage.attempt(Setup("hopper", ("hangs",)), ("matmul",)).verdict.startswith("FAILED: out of time")
    assert stage.attempt(Setup("hopper", ("faster",)), ("matmul",)).wins


def test_a_candidate_that_got_no_time_has_not_failed(tmp_path):
    with pytest.raises(Skipped, match="--candidates faster"):
        trials_of(tmp_path, ["faster"], seconds=0).try_all()


def test_a_job_is_not_timed_if_its_outputs_are_short_or_differ_from_another_way_s():
    jobs, result = Jobs(None, FULL, None), Result(Job("model", 1, 1, 2), "serve", 1, 1)
    jobs.record(result, [{"token_ids": [1, 2], "digest": "a"}])
    with pytest.raises(Failed, match="other digests"):
        jobs.record(result, [{"token_ids": [1, 2], "digest": "b"}])
    with pytest.raises(Failed, match="did not make"):
        jobs.record(result, [{"token_ids": [1], "digest": "a"}])
    assert jobs.results == [result]


def test_targets_are_judged_against_the_faster_cublas_and_its_best_rate():
    def timing(kernel, batch, gflops, model="", **peers):
        return Timing(kernel, Setup("ampere"), model, [8, 8], batch, 1, gflops, 10, 100, peers, None)

    timings = [
        timing("matmul", 256, 1, cublas=2, linear=0.96),
        timing("matmul", 4096, 500, cublas=0.5),
        timing("prefill", 4096, 600, FULL.mixture_model),
    ]
    jobs = [Result(FULL.long_job, WITH_RECEIPTS, 26, 1), Result(FULL.long_job, WITHOUT_RECEIPTS, 25, 1)]
    targets = judge_timings(timings, FULL, "ampere", 0) + judge_jobs(jobs, FULL)
    assert {target.name: target.cells()[2:] for target in targets if target.figure is not None} == {
        "matmul, 65 to 1,023 rows, against cuBLAS": ["0.96x", "met"],
        "matmul, 1,024 rows or more, against cuBLAS": ["0.5x", "missed"],
        "matmul, 1,024 rows or more, worst against cuBLAS": ["0.5x", "missed"],
        "Qwen3-30B-A3B's layers, prefill of 4096 rows, of the nearer ceiling": ["60%", "missed"],
        "random:qwen3-8b, 256 x (1024 + 1024), on an H200": ["26 s", "met"],
        "the cost of receipts": ["4%", "missed"],
    }


def test_int8_has_targets_of_its_own_and_does_not_raise_the_ceiling_of_bf16():
    def timing(kernel, profile, batch, gflops, model="", **peers):
        return Timing(kernel, Setup(profile), model, [8, 8], batch, 1, gflops, 75, 100, peers, None)

    timings = [
        timing("matmul", "hopper", 256, 100, cublas=1),
        timing("prefill", "hopper", 4096, 90, FULL.mixture_model),
        timing("matmul", "int8", 64, 10, cublas=1.5),
        timing("matmul", "int8", 4096, 150, cublas=1.5),
        *(timing("decode", "int8", 1, 1, model) for model in (FULL.dense_model, FULL.blocks_model)),
    ]
    targets = judge_timings(timings, FULL, "hopper", 0) + judge_jobs([Result(FULL.long_job, IN_INT8, 17, 1)], FULL)
    assert {target.name: target.cells()[2:] for target in targets if target.figure is not None} == {
        "matmul, 65 to 1,023 rows, against cuBLAS": ["1x", "met"],
        "Qwen3-30B-A3B's layers, prefill of 4096 rows, of the nearer ceiling": ["90%", "met"],
        "int8 matmul, 1 to 64 rows, against cuBLAS in bf16": ["1.5x", "missed"],
        "int8 matmul, 1,024 rows or more, against cuBLAS in bf16": ["1.5x", "met"],
        "int8 Qwen3-8B's shape, batch 1, of bandwidth": ["75%", "missed"],
        "Q4_K_M Qwen3-8B's shape, batch 1, of bandwidth": ["75%", "met"],
        "random:qwen3-8b, 256 x (1024 + 1024), in int8, on an H200": ["17 s", "met"],
    }
