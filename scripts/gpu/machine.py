"""The GPU under test, and running commands on it under a time limit."""

import contextlib
import importlib.util
import json
import os
import shlex
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


class Failed(Exception):
    """A stage found something wrong."""


class Skipped(Exception):
    """A stage can't run on this machine."""


@dataclass(frozen=True)
class Setup:
    """What a command computes with: a profile, and the candidates that are turned on."""

    profile: str
    candidates: tuple[str, ...] = ()


@dataclass(frozen=True)
class Candidate:
    """A line of `samebits doctor --list-candidates`."""

    name: str
    profile: str
    work: tuple[str, ...]


@dataclass
class Machine:
    binary: Path
    device: str
    torch_device: str
    small: bool
    # The candidates that are on in every stage, wherever the profile has them.
    chosen: list[str]
    deadline: float = 0
    gpu: str = ""
    profiles: list[str] = field(default_factory=list)
    candidates: list[Candidate] = field(default_factory=list)

    def open(self) -> None:
        """Finds what the GPU can run. A wrong result is left for a stage to report."""
        doctor = [str(self.binary), "doctor", "--device", self.device]
        report = json.loads(self.run([*doctor, "--op", "rope", "--quick", "--json"], statuses=(0, 1)))
        usable = [back_end for back_end in report["back_ends"] if back_end["name"]]
        self.gpu, self.profiles = usable[0]["name"], [back_end["numerics"] for back_end in usable]
        lines = map(str.split, self.run([*doctor, "--list-candidates"]).splitlines())
        self.candidates = [Candidate(name, profile, tuple(work.split(","))) for name, profile, work in lines]
        if unknown := set(self.chosen) - {candidate.name for candidate in self.candidates}:
            raise Failed(f"this GPU has no candidate {min(unknown)}")

    @property
    def simulated(self) -> bool:
        return "simulator" in self.gpu

    @property
    def fastest(self) -> str:
        """The profile of the GPU's bf16 tensor cores, if it has one."""
        return next((profile for profile in self.float_profiles if profile != "portable"), "portable")

    @property
    def float_profiles(self) -> list[str]:
        return [profile for profile in self.profiles if profile != "int8"]

    def setup(self, profile: str) -> Setup:
        return Setup(profile, tuple(c.name for c in self.candidates if c.profile == profile and c.name in self.chosen))

    def require(self, *packages: str) -> None:
        if missing := [name for name in packages if not importlib.util.find_spec(name)]:
            raise Skipped(f"needs the Python package {missing[0]}")

    def require_torch(self, *packages: str) -> None:
        if self.simulated and self.torch_device != "cpu":
            raise Skipped("PyTorch needs a real GPU")
        self.require("torch", *packages)

    def environment(self, setup: Setup | None) -> dict[str, str]:
        variables = os.environ | {"SAMEBITS_CUDA_CANDIDATES": ",".join(setup.candidates if setup else ())}
        variables.pop("SAMEBITS_API_KEY", None)
        if self.torch_device == "cpu":
            variables["TRITON_INTERPRET"] = "1"
        # The simulator has a stand-in. The cuBLAS that pip installs with PyTorch is not on the library path.
        from_pip = (file for folder in sys.path for file in Path(folder).glob("nvidia/*/lib/libcublas.so.*"))
        variables.setdefault("SAMEBITS_CUBLAS", "libcuda.so" if self.simulated else str(next(from_pip, "")))
        return variables

    @contextlib.contextmanager
    def limit(self, seconds: float) -> Iterator[None]:
        """Brings the deadline forward for a while, so that one hang leaves time for the rest of a stage."""
        before, self.deadline = self.deadline, min(self.deadline, time.monotonic() + seconds)
        try:
            yield
        finally:
            self.deadline = before

    @contextlib.contextmanager
    def start(self, command: list[str], setup: Setup | None, **pipes: Any) -> Iterator["subprocess.Popen[str]"]:
        """A process that is ended, with whatever it has started, when the block ends or at the deadline."""
        late = Failed(f"out of time in {shlex.join(command)}")
        if time.monotonic() >= self.deadline:
            raise late
        env = self.environment(setup)
        with subprocess.Popen(command, env=env, errors="replace", start_new_session=True, **pipes) as child:

            def end() -> None:
                if child.returncode is None:
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(child.pid, signal.SIGKILL)

            alarm = threading.Timer(self.deadline - time.monotonic(), end)
            alarm.start()
            try:
                yield child
            except Exception:
                if time.monotonic() >= self.deadline:
                    raise late from None
                raise
            finally:
                alarm.cancel()
                end()

    def run(
        self, command: list[str], setup: Setup | None = None, given: str = "", statuses: tuple[int, ...] = (0,)
    ) -> str:
        """The output of a command."""
        pipe = subprocess.PIPE
        with self.start(command, setup, stdin=pipe, stdout=pipe, stderr=pipe) as child:
            output, errors = child.communicate(given)
            if child.returncode not in statuses:
                raise failure(command, child.returncode, errors.strip() or output)
        return output

    def command(self, setup: Setup, words: str, *more: str) -> list[str]:
        return [str(self.binary), *words.split(), *more, "--device", self.device, "--numerics", setup.profile]

    def samebits(self, setup: Setup, words: str, *more: str, statuses: tuple[int, ...] = (0,)) -> Any:
        return json.loads(self.run(self.command(setup, words, *more, "--json"), setup, statuses=statuses))

    def program(self, name: str, setup: Setup | None, **arguments: object) -> Any:
        """Runs one of the programs in this folder. Each reads its arguments as JSON, and ends with a line of JSON."""
        output = self.run([sys.executable, str(Path(__file__).with_name(name))], setup, json.dumps(arguments))
        return json.loads(output.splitlines()[-1])


def failure(command: list[str], status: int, said: str) -> Failed:
    said = said.strip()[-2000:]
    last_line = said.rpartition("\n")[2]
    return Failed(f"status {status}: {last_line}\n{shlex.join(command)}\n{said}")
