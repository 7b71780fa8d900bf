"""Checks that the Python package gives PyTorch's tensors on a device the CPU's bits."""

import contextlib
import json
import sys
from collections.abc import Callable

import torch
from samebits import SamplingParams, kernels
from samebits.testing import assert_batch_invariant
from samebits.torch import batch_invariant
from torch import Tensor
from torch.nn import functional


def attend(x: Tensor, _: Tensor) -> Tensor:
    heads = x[:, :576].view(2, 35, 9, 64).transpose(1, 2)
    keys = torch.arange(35, device=x.device)
    mask = (keys <= keys[:, None]) & (keys >= keys[:10:9, None, None, None])
    return functional.scaled_dot_product_attention(heads, heads[:, :3], heads[:, 6:], mask, enable_gqa=True)


OPS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mm": lambda x, w: torch.mm(x, w.T.contiguous()),
    "bmm": lambda x, w: torch.bmm(x.view(2, 35, -1), w.view(2, 50, -1).mT),
    "linear": lambda x, w: functional.linear(x, w, w[:, 0]),
    "sum": lambda x, w: x.sum(0),
    "mean": lambda x, w: x.mean(),
    "softmax": lambda x, w: x.softmax(-1),
    "log_softmax": lambda x, w: x[:, 1:].log_softmax(-1),
    "layer_norm": lambda x, w: functional.layer_norm(x, x.shape[1:], w[0], w[1]),
    "attention": attend,
    "sampler": lambda x, w: torch.tensor(
        kernels.sample(x, SamplingParams(seed=1, top_p=0.9), output_token_ids=[[]] * len(x))
    ),
}


def check(device: torch.device, dtype: torch.dtype) -> None:
    x, w = torch.randn(70, 1000).to(dtype), torch.randn(100, 1000).to(dtype)
    weight = w.to(device)
    for name, op in OPS.items():
        source, late = x.to(device), torch.zeros_like(x, device=device)
        # The input arrives only after a pause on this stream, so a kernel on another would read zeros.
        if device.type == "cuda":
            torch.cuda._sleep(20_000_000)
        if not torch.equal(op(late.copy_(source), weight).cpu(), op(x, w)):
            sys.exit(f"{name} in {dtype} differs from the CPU's")
    assert_batch_invariant(lambda rows: functional.silu(functional.linear(rows, weight)).mean(-1), x.to(device))
    leaf = x.to(device, copy=True).requires_grad_()
    (attend(leaf, weight).sum() + functional.linear(leaf, weight).sum()).backward()
    if leaf.grad is None or not leaf.grad.isfinite().all():
        sys.exit(f"there is no finite gradient in {dtype}")


def main() -> None:
    device, dtypes = torch.device(json.load(sys.stdin)["device"]), (torch.float32, torch.bfloat16, torch.float16)
    torch.manual_seed(0)
    stream = torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else contextlib.nullcontext()
    with stream, batch_invariant():
        for dtype in dtypes:
            check(device, dtype)
    print(json.dumps(f"{len(OPS)} ops in {len(dtypes)} types gave the CPU's bits"))


if __name__ == "__main__":
    main()
