"""Every op that PyTorch lists, inside the block. OpInfo is PyTorch's own table of its functions, with sample inputs."""

import contextlib
import functools
import itertools
import warnings

import pytest
import torch
from arrays import threads
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from samebits.torch import _registry, _stock_ops, batch_invariant

# Their results are memory that was never written, or they need a GPU.
NOT_FUNCTIONS = ("empty", "new_empty", "resize", "as_strided", "jiterator")


def test_an_op_that_nobody_classified_raises_and_says_how_to_allow_it():
    x = torch.ones(2)
    with torch.library._scoped_library("aten", "FRAGMENT") as library:
        library.define("newly_added(Tensor x) -> Tensor")
        library.impl("newly_added", lambda x: torch.linalg.matrix_exp(x.diag()), "CPU")
        with pytest.MonkeyPatch.context() as patch:
            for name in ("registrations", "allowable"):
                patch.setattr(_registry, name, getattr(_registry, name).__wrapped__)
            with batch_invariant(), pytest.raises(NotImplementedError, match=r'allow=\["newly_added"\]'):
                torch.ops.aten.newly_added(x)
            with batch_invariant(allow=["newly_added"]):
                assert torch.ops.aten.newly_added(x).shape == (2, 2)


def test_each_cpu_kernel_in_the_dispatcher_is_replaced_unless_it_is_listed_as_safe():
    ops = [op for op in _registry.all_ops() if op.has_kernel("CPU")]
    with batch_invariant():
        kept = [op for op in ops if "CPU (inactive)" not in torch._C._dispatch_dump(op.full_name)]
    assert len(ops) > 1000
    assert {op.name for op in kept if not op.is_view()} <= _stock_ops.UNCHANGED["CPU"]
    tables = [*_stock_ops.UNCHANGED.values(), *_registry.KERNELS.values(), _registry.COMPOSITES]
    assert set().union(*tables) <= _registry.allowable(), "a name is misspelt"


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.is_random = set(), False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.names.add(_registry.Op(op.name()).name)
        self.is_random |= op.overloadpacket.__name__.rstrip("_") in _stock_ops.RANDOM
        return op(*args, **kwargs or {})


class Sample:
    """One call of a function, with what stock PyTorch gives for it."""

    def __init__(self, info, sample):
        self.name, self.function = info.full_name, info.op
        self.arguments = (sample.input, *sample.args), sample.kwargs
        self.first = tree_leaves(sample.input)[0]
        self.is_differentiable = info.supports_autograd and self.first.dtype == torch.float32
        with Recorder() as self.recorder:
            self.expected = self.run(self.arguments)

    def run(self, arguments, derive=True):
        """The results, and then the gradients of the float32 inputs."""
        derive &= self.is_differentiable
        copy = lambda x: x.detach().requires_grad_(derive and x.dtype == torch.float32 and x.dim() == self.first.dim())
        args, kwargs = tree_map_only(torch.Tensor, copy, arguments)
        results = [x for x in tree_leaves(self.function(*args, **kwargs)) if isinstance(x, torch.Tensor)]
        leaves = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.requires_grad]
        outputs = [x for x in results if x.requires_grad and x.layout == torch.strided]
        if not (outputs and leaves):
            return results, []
        weights = [(torch.arange(x.numel()) % 7 / 5 - 0.5).view(x.shape).to(x.dtype) for x in outputs]
        return results, list(torch.autograd.grad(outputs, leaves, weights, materialize_grads=True))

    def batches(self, elements):
        """The arguments with more rows after the first's, and then with more after those of all that are as long."""
        rows = len(self.first)
        copies = max(elements // self.first.numel(), 2) | 1

        def longer(x, is_chosen):
            if not is_chosen(x):
                return x
            repeated = x.repeat(copies, *[1] * (x.dim() - 1))
            factors = torch.linspace(1, 0.5, copies).repeat_interleave(rows).view(-1, *[1] * (x.dim() - 1))
            return (repeated * factors).to(x.dtype) if x.is_floating_point() else repeated

        for is_chosen in (lambda x: x.dim() == self.first.dim() and len(x) == rows, lambda x: x is self.first):
            yield tree_map_only(torch.Tensor, functools.partial(longer, is_chosen=is_chosen), self.arguments)


@functools.cache
def samples():
    found = []
    for info, dtype in itertools.product(op_db, [torch.float32, torch.bfloat16]):
        if dtype in info.supported_dtypes("cpu") and not info.name.startswith(NOT_FUNCTIONS):
            torch.manual_seed(0)
            inputs = itertools.islice(info.sample_inputs_func(info, "cpu", dtype, False), 12)
            firsts = [(tree_leaves(one.input)[0], one) for one in inputs if tree_leaves(one.input)]
            dense = [one for x, one in firsts if isinstance(x, torch.Tensor) and x.layout == torch.strided and x.dim()]
            largest = sorted(dense, key=lambda one: -tree_leaves(one.input)[0].numel())
            for one in largest[: 3 if dtype == torch.float32 else 1]:
                # Some functions have no derivative for some of their arguments.
                with contextlib.suppress(RuntimeError):
                    found.append(Sample(info, one))
    return [one for one in found if one.first.numel() and not one.recorder.is_random]


@pytest.fixture(autouse=True)
def quiet():
    with warnings.catch_warnings(action="ignore"):
        yield


def is_same(first, second):
    return all(a.shape == b.shape and is_close(a, b, 0) for a, b in zip(first, second, strict=True))


def is_close(a, b, tolerance):
    a, b = (x.detach().to_dense() for x in (a, b))
    scale = b.abs().nan_to_num(0, 0, 0).max().item() if b.numel() and b.is_floating_point() else 1
    return bool(torch.isclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True).all())


def spaced(x):
    """No vector loop takes these elements."""
    return torch.stack([x, x], -1)[..., 0] if x.is_floating_point() and x.dim() and x.layout == torch.strided else x


def differences(sample):
    """What changes a bit of the sample's result. A function has a batch if more rows leave the first ones' values."""
    alone, _ = sample.run(sample.arguments, derive=False)
    for batch in sample.batches(1500):
        try:
            results, _ = sample.run(batch, derive=False)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            continue
        firsts = [x[: len(one)] if x.dim() and one.dim() else x for x, one in zip(results, alone, strict=False)]
        has_rows = len(results) == len(alone) and all(
            x.shape == one.shape != whole.shape and is_close(x, one, 1e-5 if x.dtype != torch.bfloat16 else 1e-2)
            for x, one, whole in zip(firsts, alone, results, strict=False)
        )
        if has_rows and not is_same(firsts, alone):
            yield "batch"
        if has_rows and not is_same(results, sample.run(tree_map_only(torch.Tensor, spaced, batch), derive=False)[0]):
            yield "layout"
        return


def differs_with_threads(sample):
    for batch in sample.batches(70_000):
        try:
            with threads(1):
                one = sample.run(batch)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            continue
        with threads(3):
            return not is_same(tree_leaves(one), tree_leaves(sample.run(batch)))
    return False


def variant(chosen):
    found, threaded = {}, set()
    for sample in chosen:
        with contextlib.suppress(NotImplementedError):
            for cause in differences(sample):
                found.setdefault(sample.name, set()).add(cause)
            if (
                sample.name not in threaded
                and max(x.numel() for x in [sample.first, *sample.expected[0]]) < 20 * sample.first.numel()
            ):
                threaded.add(sample.name)
                if differs_with_threads(sample):
                    found.setdefault(sample.name, set()).add("threads")
    return found


def test_no_function_is_silently_variant():
    chosen = samples()
    assert len({sample.name for sample in chosen}) > 550
    with batch_invariant():
        assert variant(chosen) == {}


def test_stock_pytorch_fails_that_test_in_each_way():
    names = ("logaddexp", "nn.functional.silu", "sum", "nansum", "add", "nn.functional.conv2d", "nn.functional.linear")
    found = variant([sample for sample in samples() if sample.name in names])
    assert set().union(*found.values()) >= {"layout", "threads"} and len(found) >= 3


def test_each_function_gives_stock_results_and_gradients_or_is_refused():
    chosen, wrong, refused = samples(), set(), set()
    with batch_invariant():
        for sample in chosen:
            try:
                got = sample.run(sample.arguments)
            except NotImplementedError as error:
                assert "allow=" in str(error)
                refused.add(sample.name)
                continue
            tolerance = 1e-3 if sample.first.dtype != torch.bfloat16 else 5e-2
            pairs = zip(tree_leaves(got), tree_leaves(sample.expected), strict=True)
            if not all((a.dtype, a.shape) == (b.dtype, b.shape) and is_close(a, b, tolerance) for a, b in pairs):
                wrong.add(sample.name)
    assert wrong == set()
    assert refused == set()
