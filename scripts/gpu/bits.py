"""The stages that check the GPU's bits. Each returns a few words for the table."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from .machine import Failed, Machine, Setup, Skipped
from .sizes import TINY_MODELS, Sizes

PROMPT = "Who was Feynman?"


@dataclass
class Bits:
    machine: Machine
    sizes: Sizes
    trained_model: Path

    def setups(self) -> list[Setup]:
        return [self.machine.setup(profile) for profile in self.machine.profiles]

    def doctor_in(self, setup: Setup, flags: str) -> int:
        """The number of cases that gave the reference's bits, if all did."""
        (back_end,) = self.machine.samebits(setup, f"doctor {flags}", statuses=(0, 1))["back_ends"]
        if failures := back_end["failures"]:
            raise Failed("\n".join([f"{len(failures)} cases differ in {setup.profile}", *failures]))
        return int(back_end["cases"])

    def doctor(self, flags: str) -> str:
        return ", ".join(f"{self.doctor_in(setup, flags)} cases in {setup.profile}" for setup in self.setups())

    def tensor_cores(self) -> str:
        setup = self.tensor_core_setup()
        return f"{self.doctor_in(setup, '--op tensor_core')} cases in {setup.profile}"

    def tensor_core_setup(self) -> Setup:
        if self.machine.fastest == "portable":
            raise Skipped("no profile is for this GPU's tensor cores")
        return self.machine.setup(self.machine.fastest)

    def sanitize(self, tool: str, flags: str) -> str:
        nvcc = Path(os.environ.get("NVCC") or shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")
        sanitizer = shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=nvcc.parent)
        if self.machine.simulated or not sanitizer:
            raise Skipped("needs a real GPU and compute-sanitizer")
        prefix = [sanitizer, "--tool", tool, "--error-exitcode", "9"]
        outputs = [self.machine.run(prefix + self.machine.command(s, f"doctor {flags}"), s) for s in self.setups()]
        return outputs[-1].splitlines()[-1].strip("= ")

    def audit(self, setup: Setup) -> str:
        sizes = "--runs 20 --max-batch 8 --max-tokens 3 --raw --prompt Hello" if self.machine.small else ""
        report = self.machine.samebits(setup, f"audit {sizes}", "--model", self.sizes.small_model)
        digests = f"{report['distinct_digests']} digest; the control had {report['control']['distinct_digests']}"
        return f"{report['runs']} runs in {setup.profile}, {digests}"

    def receipts(self, models: list[tuple[str, Setup]], tokens: int) -> str:
        """Generates on the GPU, greedy and seeded in one batch, and recomputes on the CPU."""
        machine = self.machine
        seeded = {"temperature": 0.8, "top_k": 50, "top_p": 0.9, "seed": 7}
        prompts = "\n".join(json.dumps({"prompt": PROMPT} | sampling) for sampling in ({"temperature": 0}, seeded))
        generate = f"generate --prompts - --raw --max-tokens {4 if machine.small else tokens} --ignore-eos --json"
        receipts = "".join(
            machine.run(machine.command(setup, generate, "--model", model), setup, prompts) for model, setup in models
        )
        verify = [str(machine.binary), "verify", "--device", "cpu", "--json", "-"]
        return f"{json.loads(machine.run(verify, given=receipts))['verified']} receipts recomputed on the CPU"

    def in_each_profile(self, model: str, tokens: int) -> str:
        return self.receipts([(model, setup) for setup in self.setups()], tokens)

    def tiny_models(self) -> str:
        models = [
            (str(config.parent), setup)
            for config in sorted(TINY_MODELS.glob("*/config.json"))[: 1 if self.machine.small else None]
            for setup in self.setups()
            if setup.profile in ("portable", "int8") or "bfloat16" in config.read_text()
        ]
        if not models:
            raise Skipped(f"there is no model in {TINY_MODELS}")
        return self.receipts(models, 70)

    def block_types(self) -> str:
        setup = self.machine.setup("int8")
        return self.receipts([(f"{self.sizes.small_model}:{name}", setup) for name in self.sizes.block_types], 8)

    def trained(self) -> str:
        if not (self.trained_model / "config.json").is_file():
            raise Skipped(f"there is no {self.trained_model}; scripts/gpu-cut-model makes it")
        # That many tokens pass the end of attention's first span.
        return self.in_each_profile(str(self.trained_model), 600)

    def tensors(self) -> str:
        self.machine.require_torch("samebits")
        setup = self.machine.setup("portable")
        return str(self.machine.program("torch_tensors.py", setup, device=self.machine.torch_device))
