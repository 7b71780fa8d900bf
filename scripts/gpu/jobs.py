"""The stages that time whole jobs by the wall clock, in the fastest profile and otherwise at the default settings."""

import http.client
import json
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any

from .machine import Failed, Machine, Setup, failure
from .sizes import Job, Sizes
from .timings import Run, Timings

WITH_RECEIPTS, WITHOUT_RECEIPTS = "generate, with receipts", "generate, without receipts"
IN_INT8 = "generate, in int8"
STOCK, INVARIANT, COMPILED = "transformers", "transformers, batch_invariant", "transformers, compiled"
# Guesses are worth their rows while a step costs no more than this many steps of one row.
MOST_STEP_COST = 1.1


@dataclass
class Result:
    job: Job
    way: str
    # From the first request to the last output.
    seconds: float
    # Before that: starting, loading the model, and hashing or compiling it.
    start_seconds: float

    def cells(self) -> list[str]:
        rate = self.job.requests * self.job.tokens / self.seconds
        return [str(self.job), self.way, f"{self.seconds:.2f} s", f"{rate:,.0f}", f"{self.start_seconds:.1f} s"]


@dataclass
class Jobs:
    machine: Machine
    sizes: Sizes
    timings: Timings
    results: list[Result] = field(default_factory=list)
    # Of each job, in int8 or not.
    digests: dict[tuple[Job, bool], list[str]] = field(default_factory=dict)
    # What training_job.py reported for our side and for stock transformers.
    training: tuple[dict[str, float], dict[str, float]] | None = None

    @property
    def setup(self) -> Setup:
        return self.machine.setup(self.machine.fastest)

    def record(self, result: Result, receipts: list[dict[str, Any]] | None = None) -> float:
        """Keeps a time, once the receipts show that all the work was done, with the bits of every other way."""
        job = result.job
        if receipts is not None:
            if [len(receipt["token_ids"]) for receipt in receipts] != [job.tokens] * job.requests:
                raise Failed(f"{result.way} did not make {job.requests} outputs of {job.tokens} tokens")
            digests = [receipt["digest"] for receipt in receipts]
            if self.digests.setdefault((job, result.way == IN_INT8), digests) != digests:
                raise Failed(f"{result.way} gave other digests than an earlier run of {job}")
        self.results.append(result)
        return result.seconds

    def generate(self, job: Job, way: str = WITH_RECEIPTS, flags: str = "") -> float:
        has_receipts, setup = way != WITHOUT_RECEIPTS, self.machine.setup("int8") if way == IN_INT8 else self.setup
        words = f"generate --prompts - --max-tokens {job.tokens} --ignore-eos {flags} {'--json' * has_receipts}"
        command = self.machine.command(setup, words, "--model", job.model)
        with tempfile.TemporaryFile("w+") as prompts:
            prompts.writelines(json.dumps({"token_ids": ids}) + "\n" for ids in job.prompts())
            prompts.seek(0)
            pipes = {"stdin": prompts, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            launched = time.perf_counter()
            with self.machine.start(command, setup, **pipes) as child:
                assert child.stdout
                lines = [(time.perf_counter(), line) for line in child.stdout]
                if child.wait():
                    raise failure(command, child.returncode, "".join(line for _, line in lines))
        # The command states its settings just before its first step.
        began = min(at for at, line in lines if " numerics; " in line)
        receipts = [json.loads(line) for _, line in lines if line.startswith("{")] if has_receipts else None
        return self.record(Result(job, way, lines[-1][0] - began, began - launched), receipts)

    def time_generate(self) -> str:
        with_them, without = (self.generate(self.sizes.long_job, way) for way in (WITH_RECEIPTS, WITHOUT_RECEIPTS))
        return f"{with_them:.1f} s with receipts, {without:.1f} s without"

    def time_int8(self) -> str:
        return f"{self.generate(self.sizes.long_job, IN_INT8):.1f} s with receipts"

    def time_trained(self, model: str) -> str:
        return f"a job took {self.generate(replace(self.sizes.long_job, model=model)):.1f} s"

    def time_server(self) -> str:
        job = self.sizes.long_job
        command = self.machine.command(self.setup, "serve --host 127.0.0.1 --port 0", "--model", job.model)
        launched, prompts, said = time.perf_counter(), job.prompts(), ""
        # The server is ended first, which frees the clients that still wait for it.
        with (
            ThreadPoolExecutor(job.requests) as clients,
            self.machine.start(command, self.setup, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as server,
        ):
            assert server.stderr
            while "listening on" not in (line := server.stderr.readline()):
                if not line:
                    raise failure(command, server.wait(), said)
                said += line
            port, began = int(line.rpartition(":")[2].partition("/")[0]), time.perf_counter()
            receipts = list(clients.map(lambda prompt: complete(port, prompt, job.tokens), prompts))
            result = Result(job, "serve, with receipts", time.perf_counter() - began, began - launched)
        return f"{self.record(result, receipts):.1f} s"

    def time_python(self) -> str:
        self.machine.require("samebits")
        job, setup = self.sizes.long_job, self.setup
        where = {"model": job.model, "device": self.machine.device, "profile": setup.profile}
        report = self.machine.program("package_job.py", setup, **where, prompts=job.prompts(), tokens=job.tokens)
        result = Result(job, "Python, with receipts", report["seconds"], report["start_seconds"])
        return f"{self.record(result, report['receipts']):.1f} s"

    def transformers(self, way: str, **options: object) -> float:
        job, setup = self.sizes.transformers_job, self.setup
        where = {"config": self.sizes.transformers_config, "device": self.machine.torch_device}
        report = self.machine.program(
            "torch_job.py", setup, **where, prompts=job.prompts(), tokens=job.tokens, **options
        )
        return self.record(Result(job, way, report["seconds"], report["start_seconds"]))

    def time_compiled(self) -> str:
        self.machine.require_torch("transformers")
        ours, theirs = self.generate(self.sizes.transformers_job), self.transformers(COMPILED, compiled=True)
        return f"generate is {theirs / ours:.2f} times as fast as transformers, compiled"

    def time_batch_invariant(self) -> str:
        self.machine.require_torch("transformers", "samebits")
        stock, invariant = self.transformers(STOCK), self.transformers(INVARIANT, profile=self.setup.profile)
        return f"{stock / invariant:.2f} times the speed of stock transformers"

    def time_training(self) -> str:
        self.machine.require_torch("transformers", "samebits")
        job, setup, sizes = self.sizes.training_job, self.setup, self.sizes
        where = {"model": sizes.training_config, "devices": (self.machine.device, self.machine.torch_device)}
        work = {"dtype": "bfloat16", "prompts": job.prompts(), "samples": sizes.training_samples, "tokens": job.tokens}
        ours, stock = (
            self.machine.program("training_job.py", setup, **where, **work, profile=profile)
            for profile in (setup.profile, None)
        )
        self.training = ours, stock
        return f"no gap; a step took {ours['step_seconds']:.1f} s, and {stock['step_seconds']:.1f} s with transformers"

    def sweep_limits(self) -> str:
        job, rows = self.sizes.sweep_job, self.sizes.few_rows
        ways = {flags: f"generate {flags or 'at the default limits'}" for flags in ["", *self.sizes.sweep]}
        seconds = {flags: self.generate(job, way, flags) for flags, way in ways.items()}
        best = min(seconds, key=seconds.__getitem__)
        # Random weights say nothing of how often a guess is right, so this limit is read off the cost of a row.
        run = Run("decode", f"--max-tokens {self.sizes.decode_steps} --batch {','.join(map(str, rows))}", job.model)
        steps = self.timings.bench(self.setup, run)
        draft_rows = max(step.batch for step in steps if step.seconds <= MOST_STEP_COST * steps[0].seconds)
        return f"fastest: {best or 'the defaults'}, {seconds[''] / seconds[best]:.2f}x; --draft-rows {draft_rows}"


def complete(port: int, prompt: list[int], tokens: int) -> Any:
    """The receipt of one completion, from the server on this machine's `port`."""
    body = json.dumps({"prompt": prompt, "max_tokens": tokens, "ignore_eos": True, "receipt": True})
    connection = http.client.HTTPConnection("127.0.0.1", port)
    try:
        connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
        response = connection.getresponse()
        if response.status != 200:
            raise Failed(f"the server answered {response.status}: {response.read().decode()}")
        return json.load(response)["choices"][0]["receipt"]
    except http.client.HTTPException as problem:
        raise Failed(f"the server's answer broke off: {problem!r}") from None
    finally:
        connection.close()
