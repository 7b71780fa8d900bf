"""The stage that checks each candidate, times it beside the default, and says whether it should become the default."""

import re
import time
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import geometric_mean

from .bits import Bits
from .machine import Failed, Machine, Setup, Skipped
from .sizes import TINY_MODELS
from .timings import ENGINE, Timings

# A smaller change in speed is taken for noise.
MARGIN = 1.02
# A wrong barrier hangs, so a candidate's check gets no longer than this.
CHECK_SECONDS = 45


@dataclass
class Trial:
    setup: Setup
    # The candidate's speed over the default's, for each kernel or model and each batch size.
    speedups: dict[str, float] = field(default_factory=dict)
    failure: str = ""
    # The stage's time ran out first, which says nothing of the candidate.
    unfinished: bool = False
    # A variant of the same kernel that gains more.
    beaten_by: str = ""

    @property
    def family(self) -> str:
        """Names that differ only in their numbers are variants of one kernel, of which one can be the default."""
        return re.sub(r"\d+", "N", ",".join(self.setup.candidates))

    @property
    def faster(self) -> list[str]:
        return [work for work, speedup in self.speedups.items() if speedup >= MARGIN]

    @property
    def slower(self) -> list[str]:
        return [work for work, speedup in self.speedups.items() if speedup <= 1 / MARGIN]

    @property
    def wins(self) -> bool:
        return bool(self.faster) and not (self.slower or self.beaten_by)

    @property
    def verdict(self) -> str:
        if self.failure:
            return "FAILED: " + self.failure.partition("\n")[0][:100]
        if self.unfinished:
            return "not finished"
        if self.beaten_by:
            return f"keep it off: {self.beaten_by} gains more"
        if self.wins:
            return "make it the default"
        return f"make it the default only for {'; '.join(self.faster)}" if self.faster else "keep it off"

    def cells(self) -> list[str]:
        speedups = list(self.speedups.values())
        figures = [f"{combine(speedups):.2f}x" if speedups else "" for combine in (geometric_mean, min, max)]
        return [",".join(self.setup.candidates), self.setup.profile, *figures, self.verdict]


def rank_variants(trials: list[Trial]) -> None:
    gaining = [trial for trial in trials if trial.faster]
    for trial in gaining:
        variants = (other for other in gaining if other.family == trial.family)
        best = max(variants, key=lambda other: geometric_mean(other.speedups.values()))
        trial.beaten_by = "" if best is trial else best.setup.candidates[0]


@dataclass
class Candidates:
    machine: Machine
    bits: Bits
    timings: Timings
    trials: list[Trial] = field(default_factory=list)

    def try_all(self) -> str:
        machine = self.machine
        wanted = [c for c in machine.candidates if c.name in machine.chosen or not machine.chosen]
        if machine.small:
            wanted = list({c.name: c for c in reversed(wanted)}.values())
        # If time runs out, the tensor cores' profiles have had their turn.
        for profile in sorted(machine.profiles, key=lambda profile: profile == "portable"):
            tried = [c for c in wanted if c.profile == profile]
            trials = [self.attempt(Setup(profile, (c.name,)), c.work) for c in tried]
            rank_variants(trials)
            winners = [c for c, trial in zip(tried, trials, strict=True) if trial.wins]
            # Those that change the same work may not gain together.
            shared = tuple({work for c in winners for work in c.work if sum(work in w.work for w in winners) > 1})
            if shared and not machine.small:
                self.attempt(Setup(profile, tuple(c.name for c in winners)), shared)
        if failures := [f"{','.join(t.setup.candidates)}: {t.failure}" for t in self.trials if t.failure]:
            raise Failed("\n".join([f"{len(failures)} of {len(self.trials)} trials failed", *failures]))
        if left := sorted({name for trial in self.trials if trial.unfinished for name in trial.setup.candidates}):
            raise Skipped(f"time ran out; go on with: candidates --candidates {','.join(left)}")
        return f"{len(self.trials)} trials gave the reference's bits"

    def attempt(self, setup: Setup, work: tuple[str, ...]) -> Trial:
        trial = Trial(setup)
        self.trials.append(trial)
        try:
            self.check(setup, work)
            # Loading a model is slow, and a kernel's gain is clearest alone, so the engine is timed only if need be.
            kernels = tuple(name for name in work if name not in ENGINE)
            trial.speedups = self.compare(setup, kernels if kernels and len(setup.candidates) == 1 else work)
        except Failed as problem:
            trial.unfinished = time.monotonic() >= self.machine.deadline
            trial.failure = "" if trial.unfinished else str(problem)
        return trial

    def check(self, setup: Setup, work: tuple[str, ...]) -> None:
        with self.machine.limit(CHECK_SECONDS):
            # Each instruction comes first and alone, so that a failure names it.
            for flags in ["--quick --op ptx,rope"] if self.machine.small else ["--op ptx", ""]:
                self.bits.doctor_in(setup, flags)
            # `doctor` runs one op at a time, and so can't see what goes wrong between ops or steps.
            if set(ENGINE) & set(work):
                self.bits.receipts([(str(TINY_MODELS / "qwen3_moe"), setup)], 70)

    def compare(self, setup: Setup, work: tuple[str, ...]) -> dict[str, float]:
        """Each speedup is the geometric mean over the shapes."""
        ratios = defaultdict(list)
        for run in self.timings.runs(setup.profile, work)[: 1 if self.machine.small else None]:
            default, candidate = self.timings.bench(Setup(setup.profile), run), self.timings.bench(setup, run)
            for before, after in zip(default, candidate, strict=True):
                name = f"{after.kernel} of {after.model}" if after.model else after.kernel
                ratios[f"{name} at {after.batch}"].append(before.seconds / after.seconds)
        if not ratios:
            raise Failed(f"no run of bench times {','.join(work)} in {setup.profile}")
        return {name: geometric_mean(values) for name, values in ratios.items()}
