"""Times the installed package against stock PyTorch, transformers and the command. docs/performance.md has the results."""

import argparse
import functools
import itertools
import json
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM

import samebits
from samebits import kernels
from samebits.torch import batch_invariant

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def medians(rounds: int, *jobs: Callable[[], object]) -> list[float]:
    """Seconds for each job. They take turns, so that a change in the machine's speed meets all alike."""
    times = [[timeit.timeit(job, number=1) for job in jobs] for _ in range(rounds)]
    return [statistics.median(column) for column in zip(*times, strict=True)]


def prompts(batch: int, length: int) -> torch.Tensor:
    return torch.randint(100, 40_000, (batch, length), generator=torch.Generator().manual_seed(length))


def generate(model: Any, ids: torch.Tensor, tokens: int, padded: bool = False) -> None:
    pads = torch.arange(len(ids))[:, None] * ids.shape[1] // (2 * len(ids)) * padded
    mask = (torch.arange(ids.shape[1]) >= pads).long()
    model.generate(ids, attention_mask=mask, do_sample=False, min_new_tokens=tokens, max_new_tokens=tokens)


def calls(_: argparse.Namespace) -> None:
    """A whole call on tiny inputs, which is nearly all overhead."""
    for library in (np, torch):
        x, heads = library.ones((4, 16), dtype=library.float32), library.ones((1, 2, 4, 16), dtype=library.float32)
        ops: list[tuple[Any, ...]] = [(kernels.matmul, x, x.T), (kernels.rms_norm, x, x[0]), (kernels.sum, x, 1)]
        ops += [(kernels.softmax, x), (kernels.attention, heads, heads, heads)]
        sample = functools.wraps(kernels.sample)(functools.partial(kernels.sample, output_token_ids=[[]]))
        for op, *args in [*ops, (sample, x[:1], samebits.SamplingParams(seed=1))]:
            seconds = statistics.median(timeit.repeat(functools.partial(op, *args), number=1000, repeat=9)) / 1000
            print(f"{library.__name__} {op.__name__}: {seconds * 1e6:.1f} us")


def context(args: argparse.Namespace) -> None:
    """transformers' `generate` on left-padded prompts, with and without the context manager."""
    for dtype in args.dtypes:
        model = AutoModelForCausalLM.from_pretrained(NAME, dtype=getattr(torch, dtype))
        generate(model, prompts(1, 8), 2)
        for batch, length, tokens in args.work:
            stock = functools.partial(generate, model, prompts(batch, length), tokens, padded=True)
            theirs, ours = medians(args.rounds, stock, batch_invariant()(stock))
            print(
                f"{dtype}, {batch} x ({length} + {tokens}): stock {theirs:.3f} s, ours {ours:.3f} s, {theirs / ours:.2f}x"
            )


def engine(args: argparse.Namespace) -> None:
    """Greedy output of 64 tokens from 32-token prompts. The command is timed once it has loaded the model."""
    ours, theirs = samebits.Model(NAME, device="cpu"), AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16)
    params = samebits.SamplingParams(temperature=0, max_tokens=64, ignore_eos=True)
    flags = ["--device=cpu", "--temperature=0", "--max-tokens=64", "--ignore-eos", "--json", "--prompts=-"]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([args.command, "generate", *flags], text=True, **pipes) as process:

        def command(ids: torch.Tensor) -> None:
            assert process.stdin and process.stdout
            print(*(json.dumps({"token_ids": row}) for row in ids.tolist()), sep="\n", file=process.stdin, flush=True)
            assert all("digest" in process.stdout.readline() for _ in ids)

        jobs = [lambda ids: ours.generate(ids, params), command, lambda ids: generate(theirs, ids, 64)]
        for batch in (1, 32):
            # Each round has new prompts, so that no prefix is cached. The first only warms up.
            rounds = prompts(batch * (args.rounds + 1), 32).split(batch)
            times = [[seconds(job, ids) for job in jobs] for ids in rounds][1:]
            rates = [batch * 64 / statistics.median(column) for column in zip(*times, strict=True)]
            print("batch {}: Model {:.0f}, command {:.0f}, transformers {:.0f} tokens/s".format(batch, *rates))


def training(args: argparse.Namespace) -> None:
    """A trainer's work with `Policy` and with stock transformers. Each side has its own process, for its peak memory."""
    program = [sys.executable, str(Path(__file__).parents[2] / "scripts/gpu/training_job.py")]
    for dtype, (batch, length, tokens) in itertools.product(args.dtypes, args.work):
        where = {"model": args.model, "devices": ("cpu", "cpu"), "dtype": dtype, "rounds": args.rounds}
        work = {"prompts": prompts(max(batch // 8, 1), length).tolist(), "samples": min(batch, 8), "tokens": tokens}
        for profile in ("portable", None):
            report = subprocess.check_output(program, input=json.dumps(where | work | {"profile": profile}), text=True)
            figures = ", ".join(f"{name} {figure:.4g}" for name, figure in json.loads(report).items())
            print(f"{dtype}, {batch} x ({length} + {tokens}), {'ours' if profile else 'stock'}: {figures}", flush=True)


def seconds(job: Callable[[torch.Tensor], object], ids: torch.Tensor) -> float:
    time.sleep(0.3)  # PyTorch's threads spin for 0.2 s after its last op.
    return timeit.timeit(lambda: job(ids), number=1)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (calls, context, engine, training)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--command", default="samebits", help="the command's path")
    parser.add_argument("--model", default=NAME, help="for training")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float32"])
    parser.add_argument(
        "--work",
        nargs="+",
        type=lambda text: tuple(map(int, text.split(","))),
        default=[(1, 32, 32), (4, 32, 32), (16, 32, 32), (1, 1024, 1), (4, 512, 32)],
        metavar="BATCH,PROMPT,OUTPUT",
    )
    arguments = parser.parse_args()
    parts[arguments.part](arguments)
