"""Inputs and comparisons that the tests share."""

import contextlib

import torch

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def randn(*shape, dtype=torch.float32, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def same_bits(a, b):
    integers = {2: torch.int16, 4: torch.int32}[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.detach().view(integers), b.detach().view(integers))


def assert_near(got, exact):
    """`got` is the float64 result to the precision of its type."""
    tolerance = max(4 * torch.finfo(got.dtype).eps, 2e-5)
    torch.testing.assert_close(got.double(), exact.double(), rtol=tolerance, atol=tolerance, equal_nan=True)


def layouts(x):
    """The same values, lying in other ways."""
    backwards = list(range(x.dim()))[::-1]
    yield x.permute(backwards).contiguous().permute(backwards)
    yield torch.stack([x, torch.full_like(x, torch.nan)], dim=-1)[..., 0]
    if x.dim() > 0:
        yield torch.nn.functional.pad(x, (1, 2), value=torch.nan)[..., 1:-2]


def left_padding(pads, queries, keys):
    """The causal mask of the last `queries` positions, for items with this much padding."""
    key, position = torch.arange(keys), torch.arange(keys - queries, keys)[:, None]
    return (key <= position) & (key >= torch.tensor(pads)[:, None, None, None])


@contextlib.contextmanager
def threads(count):
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)
