"""The stages that time kernels and engine steps with `samebits bench`, and PyTorch on the same work."""

import re
from dataclasses import asdict, dataclass, field
from typing import Any

from .machine import Failed, Machine, Setup, Skipped
from .sizes import Sizes

KERNELS = ("matmul", "reduction", "rmsnorm", "attention", "sampler")
ENGINE = ("prefill", "decode")
# Rounding the inputs to bf16 gives about a quarter of this, and a misread layout about 1.
MOST_ERROR = 0.01


@dataclass(frozen=True)
class Run:
    """One run of `samebits bench`."""

    work: str
    flags: str
    model: str = ""


@dataclass
class Timing:
    """One row of `samebits bench`, with the peers' seconds for the same work."""

    kernel: str
    setup: Setup
    model: str
    sizes: list[int]
    batch: int
    seconds: float
    gflops: float
    gbytes_per_s: float
    ceiling_gbytes_per_s: float
    peers: dict[str, float]
    cublas_ulps: dict[str, int] | None

    @staticmethod
    def of(row: dict[str, Any], report: dict[str, Any], setup: Setup, run: Run) -> "Timing":
        sizes = [int(size) for size in re.findall(r"\d+", re.sub(r" (bf16|int8)$", "", row["shape"]))]
        rates = row["seconds"], row["gflops"], row["gbytes_per_s"], report["ceilings"]["gbytes_per_s"]
        cublas = row["cublas"]
        if cublas and not (cublas["error_against_f64"] is not None and cublas["error_against_f64"] < MOST_ERROR):
            raise Failed(f"cuBLAS gave another product for {row['shape']}, so its time is not comparable")
        peers, ulps = ({"cublas": cublas["seconds"]}, cublas["ulps"]) if cublas else ({}, None)
        return Timing(row["kernel"], setup, run.model, sizes, row["batch"], *rates, peers, ulps)


@dataclass
class Timings:
    machine: Machine
    sizes: Sizes
    # Every run so far. The targets and each candidate's comparison share them.
    done: dict[tuple[Setup, Run], list[Timing]] = field(default_factory=dict)
    # Those that the targets are judged by.
    judged: list[Timing] = field(default_factory=list)
    peers: dict[str, Any] = field(default_factory=dict)
    # The time of the hybrid model's prefill, over that of its matmuls.
    hybrid_cost: float | None = None

    def runs(self, profile: str, work: tuple[str, ...]) -> list[Run]:
        """The runs that time some of `work`. The profiles of the tensor cores get more of them."""
        sizes, is_fastest = self.sizes, profile == self.machine.fastest
        few, most = sizes.few_rows[-1], sizes.many_rows[-1]
        shapes = sizes.small_matmuls * is_fastest + sizes.large_matmuls
        rows = sizes.few_rows + (
            [most] if profile == "portable" and not is_fastest else sizes.middling_rows + sizes.many_rows
        )
        steps = f"--max-tokens {sizes.decode_steps} --prompt-tokens {few} --batch 1,{few}"
        runs = [
            Run("matmul", " ".join(f"--shape {shape}" for shape in shapes) + f" --batch {','.join(map(str, rows))}"),
            Run("attention", f"--depth {sizes.depth} --batch {few},{most} --heads {sizes.heads[-1]}"),
            Run("decode", steps, sizes.dense_model),
        ]
        if is_fastest:
            runs += [
                Run("attention", f"--depth {sizes.depth} --batch {few},{most} --heads {h}") for h in sizes.heads[:-1]
            ]
            runs += [Run("prefill", f"--batch {most}", model) for model in (sizes.dense_model, sizes.mixture_model)]
            runs += [Run("decode", steps, sizes.mixture_model), Run("sampler", f"--batch 1,{few}", sizes.dense_model)]
        if profile == "int8":
            runs += [Run("prefill", f"--batch {most}", model) for model in (sizes.blocks_model, sizes.dense_model)]
            runs.append(Run("decode", steps, sizes.blocks_model))
        if profile == "portable":
            runs.append(Run("reduction rmsnorm", f"--cols {sizes.hidden} --batch 1,8,{sizes.rows_of_a_large_tensor}"))
            runs.append(Run("reduction", f"--cols {sizes.hidden * sizes.rows_of_a_large_tensor} --batch 1"))
        return [run for run in runs if set(run.work.split()) & set(work)]

    def bench(self, setup: Setup, run: Run) -> list[Timing]:
        if (setup, run) not in self.done:
            # The engine's trials are long, and the first also records a graph, so it needs longer for a fair median.
            milliseconds = self.sizes.milliseconds * (5 if run.work in ENGINE and not self.machine.small else 1)
            words = f"bench {run.work} {run.flags} --milliseconds {milliseconds}"
            report = self.machine.samebits(setup, words, *(("--model", run.model) if run.model else ()))
            self.done[setup, run] = [Timing.of(row, report, setup, run) for row in report["rows"]]
        return self.done[setup, run]

    def time(self, work: tuple[str, ...], profiles: list[str]) -> str:
        before = len(self.judged)
        for profile in sorted(profiles, key=lambda profile: profile == "portable"):
            for run in self.runs(profile, work):
                self.judged += self.bench(self.machine.setup(profile), run)
        timed = self.judged[before:]
        words = f"{len(timed)} timings, and the bits held"
        if "matmul" not in work:
            return words
        moved = max((timing.cublas_ulps["most"] for timing in timed if timing.cublas_ulps), default=None)
        return f"{words}; " + ("cuBLAS was not found" if moved is None else f"cuBLAS's moved by up to {moved} ULPs")

    def time_hybrid(self) -> str:
        """Prefill, and each of its matmuls alone."""
        sizes, setup = self.sizes, self.machine.setup(self.machine.fastest)
        batch = f"--batch {sizes.many_rows[-1]}"
        (prefill,) = self.bench(setup, Run("prefill", batch, sizes.hybrid_model))
        matmuls = self.bench(
            setup, Run("matmul", " ".join(f"--shape {shape}" for shape in sizes.hybrid_matmuls) + f" {batch}")
        )
        counts = sizes.hybrid_matmuls.values()
        self.hybrid_cost = prefill.seconds / sum(
            count * matmul.seconds for count, matmul in zip(counts, matmuls, strict=True)
        )
        return f"prefill took {self.hybrid_cost:.2f} times as long as its matmuls"

    def time_peers(self) -> str:
        self.machine.require_torch("triton")
        if not self.judged:
            raise Skipped("needs the stage kernel-timings")
        timings = [*map(asdict, self.judged)]
        self.peers = self.machine.program("torch_kernels.py", None, device=self.machine.torch_device, timings=timings)
        for timing, seconds in zip(self.judged, self.peers.pop("seconds"), strict=True):
            timing.peers |= seconds
        variants = self.peers["results_of_one_row"]
        return (
            f"across batch sizes, one row had {variants['linear']} results in PyTorch, {variants['triton']} in Triton"
        )
