"""Times one side of on-policy training: with `Policy` and the engine, or with stock transformers and its `generate`.

`model` is a checkpoint, or a config whose weights are random. `profile` is absent for the stock side.
"""

import json
import resource
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

TOKENIZER = Path(__file__).resolve().parents[2] / "tests/fixtures/reference/tiny/llama/tokenizer.json"


class Stock:
    def __init__(self, model: Any, samples: int, tokens: int) -> None:
        self.model, self.samples, self.tokens = model, samples, tokens

    def logprobs(self, ids: Tensor, start: int = 1) -> Tensor:
        logits = self.model(ids[:, :-1], logits_to_keep=ids.shape[1] - start, use_cache=False).logits
        return -torch.nn.functional.cross_entropy(
            logits.float().flatten(0, 1), ids[:, start:].flatten(), reduction="none"
        )

    def rollouts(self, prompts: Tensor) -> Tensor:
        """The log-probabilities of new samples."""
        lengths = {"min_new_tokens": self.tokens, "max_new_tokens": self.tokens, "num_return_sequences": self.samples}
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "pad_token_id": 0}
        ids = self.model.generate(prompts, attention_mask=torch.ones_like(prompts), **lengths, **sampling)
        return self.logprobs(ids, prompts.shape[1])

    def publish(self) -> None:
        """Gives the sampler the new weights. This one shares them."""


class Ours(Stock):
    def __init__(self, model: Any, samples: int, tokens: int, profile: Any) -> None:
        from samebits.torch import Policy

        super().__init__(model, samples, tokens)
        self.policy = Policy(model, profile)
        self.engine: Any = None

    def load_sampler(self, device: str) -> None:
        from samebits import Model

        self.engine = None
        self.engine = Model(self.model.name_or_path, device=device, numerics=self.policy.numerics)

    def logprobs(self, ids: Tensor, start: int = 1) -> Tensor:
        return torch.cat([own[start - 1 :] for own in self.policy.logprobs(ids.tolist())])

    def rollouts(self, prompts: Tensor) -> Tensor:
        from samebits import SamplingParams

        params = SamplingParams(
            n=self.samples, temperature=1, top_k=0, top_p=1, max_tokens=self.tokens, ignore_eos=True
        )
        receipts = self.engine.generate(prompts, params)
        logprobs = torch.cat([own.logprobs for own in self.policy.replay(receipts)])
        if not torch.equal(logprobs.cpu(), torch.tensor([one for receipt in receipts for one in receipt["logprobs"]])):
            sys.exit("the trainer's log-probabilities are not the sampler's")
        return logprobs

    def publish(self) -> None:
        self.engine.load_weights(self.model)


def measure(side: Stock, device: str, prompts: Tensor, rounds: int) -> dict[str, float]:
    def seconds(job: Callable[[], object]) -> float:
        times = []
        for _ in range(1 + rounds):
            began = time.perf_counter()
            job()
            if prompts.is_cuda:
                torch.cuda.synchronize(prompts.device)
            times.append(time.perf_counter() - began)
        # The first only warms up.
        return statistics.median(times[1:])

    def backward(logprobs: Tensor) -> None:
        torch.autograd.backward(-logprobs.mean())

    def forward_and_backward() -> None:
        side.model.zero_grad()
        backward(side.logprobs(ids))

    def step() -> None:
        side.model.zero_grad()
        backward(side.rollouts(prompts))
        optimiser.step()
        side.publish()

    shape = (len(prompts) * side.samples, prompts.shape[1] + side.tokens)
    ids = torch.randint(side.model.config.vocab_size, shape, generator=torch.Generator().manual_seed(0)).to(
        prompts.device
    )
    report = {"pass_seconds": seconds(forward_and_backward), "peak_bytes": peak_bytes(prompts.device)}
    optimiser = torch.optim.AdamW(side.model.parameters(), lr=1e-6, fused=True)
    if isinstance(side, Ours):
        report["reload_seconds"] = seconds(lambda: side.load_sampler(device))
        report["load_seconds"] = seconds(side.publish)
    return report | {"step_seconds": seconds(step)}


def peak_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    # PyTorch's cache gives nothing back, and this counts our own working memory too.
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def main(
    model: str | dict[str, Any],
    devices: tuple[str, str],
    dtype: str,
    prompts: list[list[int]],
    samples: int,
    tokens: int,
    rounds: int = 3,
    profile: Any = None,
) -> None:
    device, torch_device = devices
    with tempfile.TemporaryDirectory() as folder:
        if not isinstance(model, str):
            with torch.device(torch_device):
                random: Any = AutoModelForCausalLM.from_config(AutoConfig.for_model(**model), dtype=torch.bfloat16)
            random.save_pretrained(folder)
            shutil.copy(TOKENIZER, folder)
            del random
        trained: Any = AutoModelForCausalLM.from_pretrained(model if isinstance(model, str) else folder, dtype=dtype)
        trained.to(torch_device)
        torch.cuda.empty_cache()
        side = Ours(trained, samples, tokens, profile) if profile else Stock(trained, samples, tokens)
        print(json.dumps(measure(side, device, torch.tensor(prompts, device=torch_device), rounds)))


if __name__ == "__main__":
    main(**json.load(sys.stdin))
