"""GRPO with no gap between the sampler and the trainer. It teaches a model to answer sums in digits, not in words.

python examples/grpo.py --steps 10
"""

import argparse
import statistics
from typing import Any

import torch
from samebits import Model, Receipt, SamplingParams
from samebits.torch import Policy, batch_invariant
from transformers import AutoModelForCausalLM


def reward(receipt: Receipt) -> float:
    """The share of the answer's characters that are digits."""
    return sum(map(str.isdigit, receipt["text"])) / max(len(receipt["text"]), 1)


def advantages(rewards: list[float], samples: int) -> list[float]:
    """Each reward against those of the same prompt."""
    groups = [rewards[first : first + samples] for first in range(0, len(rewards), samples)]
    return [(one - statistics.mean(group)) / (statistics.pstdev(group) + 1e-4) for group in groups for one in group]


def train(args: argparse.Namespace) -> None:
    torch.set_num_threads(args.threads)
    sampler = Model(args.model, device=args.device, threads=args.threads)
    # The master weights are float32. Policy and load_weights both round them to the checkpoint's type.
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    policy = Policy(model.to(args.device))
    optimiser = torch.optim.Adam(model.parameters(), lr=args.learning_rate)

    for step in range(args.steps):
        prompts = [f"What is {step + 2} plus {other + 3}?" for other in range(args.prompts)]
        params = SamplingParams(
            n=args.samples, temperature=0.9, top_p=0.99, max_tokens=args.tokens, seed=step, processed_logprobs=True
        )
        receipts = sampler.generate(prompts, params)
        rewards = [reward(receipt) for receipt in receipts]

        # The policy needs no help, but PyTorch's own sums and optimisers would vary with the count of threads.
        with batch_invariant():
            gaps, losses = [], []
            replays = policy.replay(receipts)
            for receipt, replay, advantage in zip(receipts, replays, advantages(rewards, args.samples), strict=True):
                assert replay.processed_logprobs is not None
                gap = replay.processed_logprobs - torch.tensor(receipt["processed_logprobs"], device=args.device)
                # The ratio is exactly 1, so there is nothing to clip.
                losses.append(-advantage * gap.exp().mean())
                gaps.append(gap.abs().max().item())
            optimiser.zero_grad()
            torch.autograd.backward(torch.stack(losses).mean())
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimiser.step()
        sampler.load_weights(model, save=args.save if step == args.steps - 1 else None)
        print(f"step {step}: reward {statistics.mean(rewards):.4f}, gap {max(gaps)}", flush=True)

    (receipt,) = sampler.generate("What is 20 plus 22?", SamplingParams(temperature=0, max_tokens=args.tokens))
    print(f"answer {receipt['text']!r}\nweights {receipt['model']['weights']}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="cpu", help="cpu or cuda:N")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--prompts", type=int, default=2, help="in each step")
    parser.add_argument("--samples", type=int, default=8, help="of each prompt")
    parser.add_argument("--tokens", type=int, default=12, help="the most in an answer")
    parser.add_argument("--learning-rate", type=float, default=2e-5)
    parser.add_argument("--save", metavar="FOLDER", help="a new folder for the final checkpoint")
    train(parser.parse_args(arguments))


if __name__ == "__main__":
    main()
