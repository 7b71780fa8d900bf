"""What scripts/gpu-check times, and the speeds that an H100 should reach."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from statistics import geometric_mean
from typing import Any


@dataclass
class Timing:
    """One row of `samebits bench`, with the peers' seconds for the same work."""

    kernel: str
    numerics: str
    sizes: list[int]
    batch: int
    seconds: float
    gbytes_per_s: float
    ceiling_gbytes_per_s: float
    peers: dict[str, float] = field(default_factory=dict)

    @staticmethod
    def of(row: dict[str, Any], report: dict[str, Any]) -> "Timing":
        sizes = [int(size) for size in re.findall(r"\d+", row["shape"].removesuffix("bf16"))]
        rates = row["gbytes_per_s"], report["ceilings"]["gbytes_per_s"]
        return Timing(row["kernel"], report["numerics"], sizes, row["batch"], row["seconds"], *rates)


@dataclass(frozen=True)
class Sizes:
    """The shapes to time. Matmuls are outputs x inputs, and heads are query heads, key heads and their size."""

    small_matmuls: list[str]
    large_matmuls: list[str]
    few_rows: list[int]
    many_rows: list[int]
    hidden: int
    rows_of_a_large_tensor: int
    heads: list[str]
    depth: int
    sequences: int
    tokens: int
    prompt_tokens: int

    def kernel_runs(self) -> list[tuple[str, str]]:
        """The profile and the flags of each run of `samebits bench`."""
        small, large = (" ".join(f"--shape {s}" for s in shapes) for shapes in (self.small_matmuls, self.large_matmuls))
        attention = f"attention --depth {self.depth} --batch {self.few_rows[-1]},{self.many_rows[-1]}"
        return [
            ("hopper", f"matmul {small} {large} --batch {','.join(map(str, self.few_rows + self.many_rows))}"),
            ("portable", f"matmul {large} --batch 1,8,{self.many_rows[-1]}"),
            ("portable", f"reduction rmsnorm --cols {self.hidden} --batch 1,8,{self.rows_of_a_large_tensor}"),
            ("portable", f"reduction --cols {self.hidden * self.rows_of_a_large_tensor} --batch 1"),
            *(("hopper", f"{attention} --heads {heads}") for heads in self.heads),
            ("portable", f"{attention} --heads {self.heads[-1]}"),
        ]

    def engine_runs(self, model: str) -> list[tuple[str, str]]:
        common = f"--model {model} --max-tokens {self.tokens} --prompt-tokens {self.prompt_tokens}"
        return [
            ("hopper", f"prefill decode {common} --batch 1,{self.sequences}"),
            ("portable", f"decode {common} --batch 1"),
        ]


# The layers of Qwen3-0.6B and Qwen3-8B: QKV, the projection, gate with up, and down.
FULL = Sizes(
    small_matmuls=["4096x1024", "1024x2048", "6144x1024", "1024x3072"],
    large_matmuls=["6144x4096", "4096x4096", "24576x4096", "4096x12288"],
    few_rows=[1, 8, 16, 32, 64],
    many_rows=[1024, 4096],
    hidden=4096,
    rows_of_a_large_tensor=32768,
    heads=["16,8,128", "32,8,128"],
    depth=2048,
    sequences=1000,
    tokens=100,
    prompt_tokens=16,
)
SMALL = Sizes(["32x64"], ["160x96"], [1, 8], [20], 64, 40, ["4,2,16"], 20, 5, 3, 4)


@dataclass
class Target:
    """A figure that must reach its bound or, if it is a time, stay under it. It is None if it wasn't measured."""

    name: str
    bound: float
    unit: str
    figure: float | None

    def cells(self) -> list[str]:
        if self.figure is None:
            return [self.name, f"{self.bound:g}{self.unit}", "", "not measured"]
        met = self.figure <= self.bound if self.unit.endswith("s") else self.figure >= self.bound
        return [self.name, f"{self.bound:g}{self.unit}", f"{self.figure:.3g}{self.unit}", "met" if met else "missed"]


def judge(timings: list[Timing], sizes: Sizes, peers_gbytes_per_s: float) -> list[Target]:
    """Bandwidth is the best that PyTorch's copy, PyTorch's sum or our own sum reached."""
    bandwidth = max([peers_gbytes_per_s, *(timing.ceiling_gbytes_per_s for timing in timings)])

    def rows(kernel: str, numerics: str, batches: Iterable[int]) -> list[Timing]:
        return [t for t in timings if (t.kernel, t.numerics) == (kernel, numerics) and t.batch in batches]

    def speedup(
        name: str, bound: float, of: list[Timing], peer: str, combine: Callable[[list[float]], float]
    ) -> Target:
        ratios = [timing.peers[peer] / timing.seconds for timing in of if peer in timing.peers]
        return Target(name, bound, "x", combine(ratios) if ratios else None)

    def share(name: str, bound: float, of: list[Timing]) -> Target:
        shares = [100 * timing.gbytes_per_s / bandwidth for timing in of]
        return Target(f"{name}, of bandwidth", bound, "%", geometric_mean(shares) if shares else None)

    few, many = rows("matmul", "hopper", sizes.few_rows), rows("matmul", "hopper", sizes.many_rows)
    portable_many = rows("matmul", "portable", sizes.many_rows)
    row_ops = [timing for timing in timings if timing.kernel in ("reduction", "rmsnorm")]
    large = [timing for timing in row_ops if timing.batch * timing.sizes[0] > 8 * sizes.hidden]
    slowest_small = max((1e6 * timing.seconds for timing in row_ops if timing not in large), default=None)
    prefill = rows("attention-prefill", "hopper", sizes.many_rows)
    # The prompts are read as that many chunks of one token for each sequence.
    steps = {"prefill": sizes.prompt_tokens, "decode": sizes.tokens}
    job = [
        count * timing.seconds
        for kernel, count in steps.items()
        for timing in rows(kernel, "hopper", [sizes.sequences])
    ]
    return [
        speedup("hopper matmul, few rows, against Triton", 2, few, "triton", geometric_mean),
        speedup("hopper matmul, few rows, against cuBLAS", 0.95, few, "cublas", geometric_mean),
        speedup("hopper matmul, few rows, worst against cuBLAS", 0.8, few, "cublas", min),
        speedup("hopper matmul, many rows, against cuBLAS", 0.6, many, "cublas", geometric_mean),
        share("portable matmul, 1 row", 90, rows("matmul", "portable", [1])),
        share("portable matmul, 8 rows", 80, rows("matmul", "portable", [8])),
        speedup("portable matmul, many rows, against cuBLAS f32", 0.8, portable_many, "cublas_f32", geometric_mean),
        share("large sums", 95, [timing for timing in large if timing.kernel == "reduction"]),
        share("large RMSNorm", 85, [timing for timing in large if timing.kernel == "rmsnorm"]),
        Target("sum and RMSNorm at decode sizes, slowest", 3, " µs", slowest_small),
        *(share(f"{p} decode attention", 80, rows("attention", p, sizes.few_rows)) for p in ("hopper", "portable")),
        speedup("hopper prefill attention, against flash", 0.6, prefill, "flash", geometric_mean),
        *(share(f"{p} engine at batch 1", 75, rows("decode", p, [1])) for p in ("hopper", "portable")),
        Target(f"hopper engine, {sizes.sequences} sequences of {sizes.tokens} tokens", 13, " s", sum(job) or None),
    ]
