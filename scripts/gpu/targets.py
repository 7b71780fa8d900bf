"""The speeds that an H100 should reach, and whether they were reached."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from statistics import geometric_mean

from .jobs import COMPILED, IN_INT8, INVARIANT, STOCK, WITH_RECEIPTS, WITHOUT_RECEIPTS, Result
from .sizes import Job, Sizes
from .timings import Timing

# cuBLAS as `samebits bench` calls it, with f32 results, and as PyTorch does, with bf16 results. The faster counts.
CUBLAS = ("cublas", "linear")


@dataclass
class Target:
    """A figure that must reach its bound, or stay under it. It is None if it wasn't measured."""

    name: str
    bound: float
    unit: str
    figure: float | None
    at_most: bool = False

    @property
    def result(self) -> str:
        if self.figure is None:
            return "not measured"
        return "met" if (self.figure <= self.bound if self.at_most else self.figure >= self.bound) else "missed"

    def cells(self) -> list[str]:
        figure = "" if self.figure is None else f"{self.figure:.3g}{self.unit}"
        return [self.name, f"{'under ' * self.at_most}{self.bound:g}{self.unit}", figure, self.result]


def peer_speedups(timings: list[Timing], peers: tuple[str, ...]) -> list[tuple[Timing, float]]:
    """Our speed over that of the fastest of `peers`, wherever one was timed."""
    times = ((timing, [timing.peers[peer] for peer in peers if peer in timing.peers]) for timing in timings)
    return [(timing, min(seconds) / timing.seconds) for timing, seconds in times if seconds]


def judge_timings(timings: list[Timing], sizes: Sizes, fastest: str, peers_gbytes_per_s: float) -> list[Target]:
    """Bandwidth is the best that a copy or a sum reached, and the arithmetic ceiling the best of any matmul."""
    bandwidth = max([peers_gbytes_per_s, *(timing.ceiling_gbytes_per_s for timing in timings)])
    in_floats = peer_speedups([timing for timing in timings if timing.setup.profile != "int8"], CUBLAS)
    peak = max((timing.gflops * max(1, 1 / speedup) for timing, speedup in in_floats), default=None)

    def rows(kernel: str, profile: str, batches: Iterable[int], model: str = "") -> list[Timing]:
        wanted = kernel, profile, model
        return [t for t in timings if (t.kernel, t.setup.profile, t.model) == wanted and t.batch in batches]

    def speedup(
        name: str,
        bound: float,
        of: list[Timing],
        peers: tuple[str, ...] = CUBLAS,
        combine: Callable[[list[float]], float] = geometric_mean,
    ) -> Target:
        ratios = [ratio for _, ratio in peer_speedups(of, peers)]
        return Target(name, bound, "x", combine(ratios) if ratios else None)

    def share(name: str, bound: float, of: list[Timing]) -> Target:
        shares = [100 * timing.gbytes_per_s / bandwidth for timing in of]
        return Target(f"{name}, of bandwidth", bound, "%", geometric_mean(shares) if shares else None)

    def of_nearer_ceiling(kernel: str, batch: int) -> Target:
        timed = rows(kernel, fastest, [batch], sizes.mixture_model)
        figure = 100 * max(timed[0].gflops / peak, timed[0].gbytes_per_s / bandwidth) if timed and peak else None
        return Target(f"Qwen3-30B-A3B's layers, {kernel} of {batch} rows, of the nearer ceiling", 70, "%", figure)

    few, middling, many = (rows("matmul", fastest, b) for b in (sizes.few_rows, sizes.middling_rows, sizes.many_rows))
    row_ops = [timing for timing in timings if timing.kernel in ("reduction", "rmsnorm")]
    large = [timing for timing in row_ops if timing.batch * timing.sizes[0] > 8 * sizes.hidden]
    slowest_small = max((1e6 * timing.seconds for timing in row_ops if timing not in large), default=None)
    portable_many = rows("matmul", "portable", sizes.many_rows)
    return [
        speedup("matmul, 1 to 64 rows, against cuBLAS", 1.05, few),
        speedup("matmul, 1 to 64 rows, worst against cuBLAS", 0.9, few, combine=min),
        speedup("matmul, 1 to 64 rows, against Triton", 2, few, ("triton",)),
        speedup("matmul, 65 to 1,023 rows, against cuBLAS", 0.95, middling),
        speedup("matmul, 1,024 rows or more, against cuBLAS", 1, many),
        speedup("matmul, 1,024 rows or more, worst against cuBLAS", 0.9, many, combine=min),
        speedup(
            "prefill attention, against flash", 1.1, rows("attention-prefill", fastest, sizes.many_rows), ("flash",)
        ),
        share("decode attention", 80, rows("attention", fastest, sizes.few_rows)),
        share("Qwen3-8B's shape, batch 1", 90, rows("decode", fastest, [1], sizes.dense_model)),
        of_nearer_ceiling("prefill", sizes.many_rows[-1]),
        of_nearer_ceiling("decode", sizes.few_rows[-1]),
        speedup("int8 matmul, 1 to 64 rows, against cuBLAS in bf16", 1.6, rows("matmul", "int8", sizes.few_rows)),
        speedup(
            "int8 matmul, 1,024 rows or more, against cuBLAS in bf16", 1.4, rows("matmul", "int8", sizes.many_rows)
        ),
        share("int8 Qwen3-8B's shape, batch 1", 80, rows("decode", "int8", [1], sizes.dense_model)),
        share("Q4_K_M Qwen3-8B's shape, batch 1", 70, rows("decode", "int8", [1], sizes.blocks_model)),
        share("portable matmul, 1 row", 90, rows("matmul", "portable", [1])),
        share("portable matmul, 8 rows", 80, rows("matmul", "portable", [8])),
        speedup("portable matmul, many rows, against cuBLAS in f32", 0.8, portable_many, ("linear_f32",)),
        share("portable decode attention", 80, rows("attention", "portable", sizes.few_rows)),
        share("portable Qwen3-8B's shape, batch 1", 75, rows("decode", "portable", [1], sizes.dense_model)),
        share("large sums", 95, [timing for timing in large if timing.kernel == "reduction"]),
        share("large RMSNorm", 85, [timing for timing in large if timing.kernel == "rmsnorm"]),
        Target("sum and RMSNorm at decode sizes, slowest", 3, " µs", slowest_small, at_most=True),
    ]


def judge_hybrid(cost: float | None) -> Target:
    return Target("Qwen3.5's prefill, against its matmuls alone", 1.3, "x", cost, at_most=True)


def judge_jobs(results: list[Result], sizes: Sizes) -> list[Target]:
    seconds = {(result.job, result.way): result.seconds for result in results}

    def ratio(job: Job, above: str, below: str) -> float | None:
        return seconds[job, above] / seconds[job, below] if {(job, above), (job, below)} <= seconds.keys() else None

    long, short = sizes.long_job, sizes.transformers_job
    receipts = ratio(long, WITH_RECEIPTS, WITHOUT_RECEIPTS)
    return [
        Target(f"{long}, on an H200", 28, " s", seconds.get((long, WITH_RECEIPTS)), at_most=True),
        Target(f"{long}, in int8, on an H200", 18, " s", seconds.get((long, IN_INT8)), at_most=True),
        Target("the cost of receipts", 3, "%", None if receipts is None else 100 * (receipts - 1), at_most=True),
        Target("generate, against transformers, compiled", 1, "x", ratio(short, COMPILED, WITH_RECEIPTS)),
        Target("transformers under batch_invariant, against stock", 0.9, "x", ratio(short, STOCK, INVARIANT)),
    ]


def judge_training(sides: tuple[dict[str, float], dict[str, float]] | None) -> list[Target]:
    ours, stock = sides or ({}, {})
    passes, peaks, steps = (
        ours[key] / stock[key] if sides else None for key in ("pass_seconds", "peak_bytes", "step_seconds")
    )
    loads = ours["load_seconds"] / ours["reload_seconds"] if sides else None
    return [
        Target("Policy's forward and backward, against transformers' time", 1.1, "x", passes, at_most=True),
        Target("Policy's forward and backward, against transformers' memory", 1.1, "x", peaks, at_most=True),
        Target("a step with rollouts, against transformers' speed", 2, "x", steps and 1 / steps),
        Target("load_weights from transformers, against a reload's time", 0.5, "x", loads, at_most=True),
    ]
