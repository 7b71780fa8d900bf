"""Batch invariance for unmodified PyTorch code.

>>> import torch
>>> a, b = torch.randn(64, 512), torch.randn(512, 512)
>>> with batch_invariant():
...     torch.equal(torch.mm(a[:1], b), torch.mm(a, b)[:1])
True
"""

import torch

if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
    raise ImportError(f"samebits.torch needs PyTorch 2.10 or later, not {torch.__version__}")

from ._block import batch_invariant
from .policy import Logprobs, Policy

__all__ = ["Logprobs", "Policy", "batch_invariant"]
