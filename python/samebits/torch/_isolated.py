"""PyTorch's own kernels, called so that they can't tell the batch, its layout or the number of threads."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from ._dispatch import Kernel, is_exact, laid_out_like, one_thread, run_allowed, stock_for


def fresh(x: Tensor) -> Tensor:
    """A copy at an aligned address, since some libraries choose their code by that."""
    return x.clone(memory_format=torch.contiguous_format)


def channels_first(name: str) -> Kernel:
    """For a kernel that has other code for channels-last images. A small batch can be in both layouts at once."""

    def run(*args: Any, **options: Any) -> Tensor:
        dense = [x.flatten().view(x.shape) if isinstance(x, Tensor) else x for x in args]
        return laid_out_like(args[0], stock_for(name, args[0])(*dense, **options))

    return run


def on_one_thread(kernel: Kernel) -> Kernel:
    return one_thread()(kernel)


def on_the_cpu(name: str) -> Kernel:
    """For an op whose GPU kernel adds atomically, and so in any order."""

    def run(x: Tensor, *args: Any, **options: Any) -> Any:
        if all(is_exact(one.dtype) for one in tree_leaves((x, args, options)) if isinstance(one, Tensor)):
            return NotImplemented
        args, options = tree_map_only(Tensor, Tensor.cpu, (args, options))
        results = getattr(torch.ops.aten, name)(x.cpu(), *args, **options)
        return tree_map_only(Tensor, lambda result: result.to(x.device), results)

    return run


def each_item(name: str, x: Tensor, item_axes: int, *args: Any, **options: Any) -> Any:
    """The op on each item of the leading axes, by itself and on one thread."""
    kernel, batch = stock_for(name, x), x.shape[: x.dim() - item_axes]
    with one_thread():
        results = [run_allowed(kernel, fresh(item), *args, **options) for item in x.reshape(-1, *x.shape[len(batch) :])]

    def joined(parts: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(parts)).view((*batch, *parts[0].shape))

    return joined(results) if isinstance(results[0], Tensor) else tuple(map(joined, zip(*results, strict=True)))


def each_image(name: str) -> Kernel:
    def run(x: Tensor, *args: Any) -> Any:
        if x.numel() == 0:
            return NotImplemented
        return laid_out_like(x, each_item(name, x[:, None], x.dim(), *args)[:, 0])

    return run


def each_matrix(name: str) -> Kernel:
    def run(x: Tensor, *args: Any, **options: Any) -> Any:
        return NotImplemented if x.numel() == 0 or x.dim() < 2 else each_item(name, x, 2, *args, **options)

    return run


def each_signal(name: str) -> Kernel:
    def run(x: Tensor, axes: list[int], *args: Any) -> Any:
        if x.numel() == 0 or not axes:
            return NotImplemented
        last = list(range(x.dim() - len(axes), x.dim()))
        return each_item(name, x.movedim(axes, last), len(axes), list(range(len(axes))), *args).movedim(last, axes)

    return run


_POOLS = ["avg_pool2d", "avg_pool3d", "_adaptive_avg_pool2d", "_adaptive_avg_pool3d"]
_NEAREST = [f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)]
INTERPOLATIONS = [
    *(f"upsample_{name}" for name in ("linear1d", "bilinear2d", "bicubic2d", "trilinear3d")),
    *(f"_upsample_{name}2d_aa" for name in ("bilinear", "bicubic", "lanczos")),
]

KERNELS: dict[str, Kernel] = {
    **{name: each_signal(name) for name in ("_fft_r2c", "_fft_c2r", "_fft_c2c")},
    **{
        name: each_matrix(name)
        for name in ("linalg_inv_ex", "linalg_cholesky_ex", "linalg_qr", "_linalg_eigh", "_linalg_svd")
    },
}
# On a GPU each of these has a thread for each result.
CPU_KERNELS: dict[str, Kernel] = {
    **{name: channels_first(name) for name in _POOLS + _NEAREST},
    **{f"{name}_backward": channels_first(f"{name}_backward") for name in _POOLS + _NEAREST + INTERPOLATIONS},
    **{name: each_image(name) for name in INTERPOLATIONS},
}
