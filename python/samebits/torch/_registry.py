"""Goes through the dispatcher's list of ops, and decides what each does inside the block."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch._decomp import decomposition_table

from . import (
    _attention,
    _convolution,
    _elementwise,
    _isolated,
    _norms,
    _products,
    _recurrent,
    _reductions,
    _softmax,
    _stock_ops,
)
from ._dispatch import Kernel, covered, in_place, refused, stock, with_out

# PyTorch's libraries of arithmetic. The others move data between processes, or call these.
NAMESPACES = ("aten", "quantized", "_quantized", "sparse", "mkl", "mkldnn", "mkldnn_prepacked", "onednn")
DEVICES = ["CPU", "CUDA"] if torch.backends.cuda.is_built() else ["CPU"]
# Layouts and devices that have kernels of their own, which would otherwise run unnoticed.
UNCOVERED = [
    *(f"{layout}{device}" for layout in ("Sparse", "SparseCsr", "NestedTensor") for device in DEVICES),
    *("MkldnnCPU", "MPS", "XPU"),
]
# PyTorch lists these as made of other ops, but they call a library themselves.
BYPASSING = ("fbgemm_linear", "quantized_", "_wrapped_quantized_linear")
# With `out`, these compute in its type.
OUT_SETS_DTYPE = ("sum", "mean", "nansum", "prod", "cumsum", "cumprod")


def decomposed(*names: str) -> dict[str, Kernel]:
    return {name: decomposition_table[getattr(torch.ops.aten, name).default] for name in names}


_EVERYWHERE = decomposed(*_stock_ops.DECOMPOSED) | _products.KERNELS | _reductions.KERNELS | _softmax.KERNELS
_EVERYWHERE |= _norms.KERNELS | _convolution.KERNELS | _isolated.KERNELS
_ONLY_ON_CPU = (_stock_ops.FIXED_ORDER_ON_CPU | _isolated.CPU_KERNELS.keys()) - _stock_ops.FIXED_ORDER_ON_CUDA
_THROUGH_CPU = {name: _isolated.on_the_cpu(name) for name in _ONLY_ON_CPU}
KERNELS = {
    "CPU": _EVERYWHERE | _isolated.CPU_KERNELS,
    "CUDA": _EVERYWHERE | _THROUGH_CPU | _reductions.CUDA_KERNELS | decomposed("nll_loss2d_forward"),
}
"""They are registered below autograd, which keeps PyTorch's own derivatives."""
COMPOSITES = _products.COMPOSITES | _norms.COMPOSITES | _attention.COMPOSITES
"""These ops have no derivative of their own: PyTorch splits them into other ops above autograd, and so must we."""


@dataclass(frozen=True)
class Op:
    """One overload, such as `aten::add_.Tensor`."""

    full_name: str

    @functools.cached_property
    def schema(self) -> torch.FunctionSchema:
        name, _, overload = self.full_name.partition(".")
        return torch._C._get_schema(name, overload)

    @functools.cached_property
    def name(self) -> str:
        """As the tables and `allow` have it, such as `add`."""
        name = self.full_name.partition(".")[0].removeprefix("aten::")
        return name if name.endswith("__") else name.removesuffix("_")

    def has_kernel(self, *keys: str) -> bool:
        return any(torch._C._dispatch_has_kernel_for_dispatch_key(self.full_name, key) for key in keys)

    def is_view(self) -> bool:
        """Or a copy of one, or a change of a tensor's own shape."""
        aliases = any(x.alias_info and not x.alias_info.is_write for x in self.schema.returns)
        return aliases or self.has_tag(torch.Tag.view_copy) or self.has_tag(torch.Tag.inplace_view)

    def has_tag(self, tag: torch.Tag) -> bool:
        return tag in torch._C._get_operation_overload(self.schema.name, self.schema.overload_name)[2]

    def in_its_form(self, kernel: Kernel) -> Kernel:
        if outs := [x.name for x in self.schema.arguments if x.is_out]:
            return with_out(kernel, outs, self.name in OUT_SETS_DTYPE)
        return in_place(kernel) if self.schema.name.endswith("_") else kernel


class Registration(NamedTuple):
    op: str
    key: torch.DispatchKey
    kernel: Kernel


def all_ops() -> list[Op]:
    return [Op(name) for name in torch._C._dispatch_get_all_op_names() if name.partition("::")[0] in NAMESPACES]


def dense_kernel(op: Op, device: str) -> Kernel | None:
    """What replaces PyTorch's kernel for strided tensors, if anything does."""
    name, has_own = op.name, op.has_kernel(device)
    if not (has_own or op.has_kernel("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")):
        bypasses = name.startswith(BYPASSING) and op.has_kernel("CompositeImplicitAutograd")
        return refused(name, device, stock(op.full_name, device)) if bypasses else None
    # An overload that PyTorch generates only calls another.
    if name in _stock_ops.UNCHANGED[device] or (not has_own and op.has_tag(torch.Tag.generated)):
        return None
    theirs, ours = stock(op.full_name, device), KERNELS[device].get(name)
    has_out_dtype = name in _products.KERNELS and op.schema.overload_name.startswith("dtype")
    if ours and not has_out_dtype:
        # An overload without a kernel of its own calls another.
        return covered(name, op.in_its_form(ours), theirs) if has_own or not op.schema.overload_name else None
    if name in _stock_ops.ELEMENTWISE:
        return _elementwise.invariant(name, theirs, op.schema) if has_own else None
    if name in _stock_ops.SHARED_AMONG_THREADS:
        return _isolated.on_one_thread(theirs) if has_own else None
    return None if op.is_view() else refused(name, device, theirs)


def kernels_of(op: Op) -> Iterator[tuple[str, Kernel]]:
    for device in DEVICES:
        if op.name in COMPOSITES and op.has_kernel("CompositeImplicitAutograd"):
            yield from ((key, op.in_its_form(COMPOSITES[op.name])) for key in (device, f"Autograd{device}"))
        elif kernel := dense_kernel(op, device):
            yield device, kernel
    if op.name not in _stock_ops.UNCHANGED["CUDA"] or op.name in COMPOSITES:
        for key in UNCOVERED:
            if op.has_kernel(key) and not op.is_view():
                yield key, refused(op.name, key, stock(op.full_name, key))


@functools.cache
def registrations() -> list[Registration]:
    """The first call must come while none of them is in force."""
    return [
        Registration(op.full_name, torch._C._dispatch_key_parse(key), kernel)
        for op in all_ops()
        for key, kernel in kernels_of(op)
    ]


@functools.cache
def allowable() -> frozenset[str]:
    return frozenset(op.name for op in all_ops()) | {_recurrent.ALLOWED_AS}
