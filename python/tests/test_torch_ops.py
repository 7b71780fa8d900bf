"""Every op that PyTorch lists, inside the block. OpInfo is PyTorch's own table of its functions, with sample inputs."""

import contextlib
import functools
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from arrays import assert_near, randn, same_bits, threads
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from samebits.testing import assert_batch_invariant
from samebits.torch import _convolution, _reductions, _registry, _stock_ops, batch_invariant

# Their results are memory that was never written, or they need a GPU.
NOT_FUNCTIONS = ("empty", "new_empty", "resize", "as_strided", "jiterator")
# The block runs these on one thread, item by item, which is slow for a large batch of tiny items.
ONE_BY_ONE = ("fft", "linalg", "svd", "qr", "pinverse", "norm.nuc")
REFUSED = (
    "linalg",
    "lu",
    "cholesky",
    "geqrf",
    "ormqr",
    "logdet",
    "matrix_exp",
    "triangular_solve",
    "special",
    "histogram",
)
REFUSED += ("_segment_reduce", "_batch_norm_with_update")
# Elements in a batch: enough for vector loops, and enough for three threads.
SMALL, LARGE = 700, 70_000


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

    def results(self, arguments):
        return self.run(arguments, derive=False)[0]

    def ways_to_lengthen(self):
        """Each adds other rows, up to about some elements: to all the arguments as long as the first, or to that alone."""
        rows = len(self.first)

        def lengthen(is_chosen, elements):
            copies = max(elements // self.first.numel(), 2) | 1

            def longer(x):
                repeated = x.repeat(copies, *[1] * (x.dim() - 1))
                factors = torch.linspace(1, 0.5, copies).repeat_interleave(rows).view(-1, *[1] * (x.dim() - 1))
                return (repeated * factors).to(x.dtype) if x.is_floating_point() else repeated

            return tree_map_only(torch.Tensor, lambda x: longer(x) if is_chosen(x) else x, self.arguments)

        yield functools.partial(lengthen, lambda x: x.dim() == self.first.dim() and len(x) == rows)
        yield functools.partial(lengthen, lambda x: x is self.first)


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
    return bool(torch.isclose(a, b, rtol=tolerance, atol=tolerance * max(scale, 1e-3), equal_nan=True).all())


def spaced(x):
    """No vector loop takes these elements."""
    return torch.stack([x, x], -1)[..., 0] if x.is_floating_point() and x.dim() and x.layout == torch.strided else x


def differences(sample, with_threads):
    """What changes a bit of the sample's results."""
    for lengthen in sample.ways_to_lengthen():
        batch = lengthen(SMALL)
        # Not every way gives arguments that fit each other.
        with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError):
            results = sample.results(batch)
            break
    else:
        return
    alone = sample.results(sample.arguments)
    firsts = [x[: len(one)] if x.dim() and one.dim() else x for x, one in zip(results, alone, strict=False)]
    # The first axis is a batch if more rows leave the first ones about as they were.
    has_batch = len(results) == len(alone) and all(
        x.shape == one.shape != whole.shape and is_close(x, one, 1e-2 if x.dtype == torch.bfloat16 else 1e-5)
        for x, one, whole in zip(firsts, alone, results, strict=False)
    )
    if has_batch and not is_same(firsts, alone):
        yield "batch"
    takes_any_layout = has_batch and sample.name != "view_as_complex"
    if takes_any_layout and not is_same(results, sample.results(tree_map_only(torch.Tensor, spaced, batch))):
        yield "layout"
    # The others, such as an outer product, would be too large.
    if with_threads and sum(x.numel() for x in results) < 10 * SMALL and not sample.name.startswith(ONE_BY_ONE):
        batch, runs = lengthen(LARGE), []
        for count in (1, 3):
            with threads(count):
                runs.append(tree_leaves(sample.run(batch)))
        if not is_same(*runs):
            yield "threads"


def variant(chosen):
    found, seen = {}, set()
    for sample in chosen:
        with contextlib.suppress(NotImplementedError):
            for cause in differences(sample, with_threads=sample.name not in seen):
                found.setdefault(sample.name, set()).add(cause)
        seen.add(sample.name)
    return found


def test_no_function_is_silently_variant():
    chosen = samples()
    assert len({sample.name for sample in chosen}) > 550
    with batch_invariant():
        assert variant(chosen) == {}


def test_stock_pytorch_fails_that_test_in_each_way():
    names = ("logaddexp", "nn.functional.silu", "nn.functional.gelu", "sum", "nansum", "add", "sigmoid", "mv", "matmul")
    found = variant([sample for sample in samples() if sample.name in names])
    assert set().union(*found.values()) == {"batch", "layout", "threads"}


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
    assert {name for name in refused if not name.startswith(REFUSED)} == set()


def weights(x, *shape):
    return (randn(*shape) / shape[-1] ** 0.5).to(x.dtype)


def image(x):
    return x.view(len(x), 6, 25, 28)


def channels_last(x):
    return x.view(len(x), 25, 28, 6).permute(0, 3, 1, 2)


def recurrent(kind):
    def run(x):
        torch.manual_seed(0)
        return kind(300, 21, batch_first=True, bidirectional=True).to(x.dtype)(x.view(len(x), 14, 300))[0]

    return run


def experts(x):
    rows = x.view(len(x), 2, -1)[..., :2096].transpose(0, 1).flatten(0, 1)
    ends = torch.tensor([1, 1, 2], dtype=torch.int32) * len(x)
    return torch._grouped_mm(rows, weights(x, 3, 8, 2096).mT, ends).view(2, len(x), 8).transpose(0, 1)


PICKS = torch.arange(9000) ** 2 % 41
# OpInfo's rows are too short for most kernels to change their order. These take rows of 4,200 elements.
LONG_ROWS = {
    "statistics": lambda x: torch.stack([x.var(1), x.norm(dim=1), x.norm(3, 1), x.nansum(1), x.logsumexp(1)], 1),
    "running totals": lambda x: x.cumsum(1) / 64 + x.logcumsumexp(1),
    "activations": lambda x: F.gelu(x) + F.silu(x) + torch.logaddexp(x, x.flip(1)) + F.logsigmoid(x),
    "multi_dot": lambda x: torch.linalg.multi_dot([x, weights(x, 4, 4200).T, weights(x, 4, 2)]),
    "tensordot": lambda x: torch.tensordot(x, weights(x, 4200), 1),
    "grouped_mm": experts,
    "convolution": lambda x: F.conv2d(image(x), weights(x, 4, 3, 3, 5), weights(x, 4), (2, 1), 2, (1, 2), groups=2),
    "depthwise": lambda x: F.conv2d(channels_last(x), weights(x, 6, 1, 3, 3), padding=1, groups=6),
    "strided depthwise": lambda x: F.conv2d(x.view(-1, 60, 7, 10), weights(x, 60, 1, 3, 2), None, 2, 2, (1, 3), 60),
    "causal depthwise": lambda x: F.conv1d(x.view(-1, 60, 70), weights(x, 60, 1, 4), weights(x, 60), 1, 3, 1, 60),
    "transposed": lambda x: F.conv_transpose1d(x.view(len(x), 6, -1), weights(x, 6, 3, 8), None, 4, 2, 1),
    "norms": lambda x: F.instance_norm(F.group_norm(channels_last(x), 2, weights(x, 6), weights(x, 6))),
    "batch norm": lambda x: F.batch_norm(image(x), weights(x, 6), weights(x, 6).exp(), weights(x, 6)),
    "row norms": lambda x: F.layer_norm(x, [4200], weights(x, 4200)) + F.rms_norm(x, [4200], weights(x, 4200)),
    "pooling": lambda x: F.adaptive_avg_pool2d(F.max_pool2d(F.avg_pool2d(channels_last(x), 3, 1), 3, 1), 5),
    "interpolation": lambda x: F.interpolate(image(x)[:, :3], (70, 77), mode="bilinear"),
    "fold": lambda x: F.fold(F.unfold(image(x), 3), (25, 28), 3),
    "lstm": recurrent(torch.nn.LSTM),
    "gru": recurrent(torch.nn.GRU),
    "stft": lambda x: torch.stft(x.float(), 400, 160, window=torch.hann_window(400), return_complex=True).abs(),
    "cross-entropy": lambda x: F.cross_entropy(x, torch.full([len(x)], 7), reduction="none", label_smoothing=0.1),
    "indexing": lambda x: x[:, PICKS] + x.index_select(1, PICKS) + x.gather(1, PICKS.expand(len(x), -1)),
    "embedding": lambda x: F.embedding(PICKS, x.T).T,
    "index_add": lambda x: x[:, :41].index_add(1, PICKS[:4200], x),
}


def with_gradient(op, x):
    """Each row's result, and the gradient of its input."""
    leaf = x.detach().requires_grad_()
    result = op(leaf)
    (gradient,) = torch.autograd.grad(result, leaf, randn(*result.shape[1:]).to(result.dtype).expand_as(result))
    return result, gradient


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("op", LONG_ROWS.values(), ids=LONG_ROWS)
def test_long_rows_and_their_gradients_are_the_same_in_any_batch_and_on_any_threads(op, dtype):
    x, run = randn(2, 4200, dtype=dtype), functools.partial(with_gradient, op)
    with batch_invariant():
        ours = run(x)
        assert_batch_invariant(run, x, batch_sizes=[2, 9])
        with threads(3):
            assert all(same_bits(many[:2], few) for many, few in zip(run(x.repeat(9, 1)), ours, strict=True))
    if dtype == torch.float32:
        assert all(is_close(got, stock, 1e-4) for got, stock in zip(ours, run(x), strict=True))


@pytest.mark.parametrize("name", ["convolution", "depthwise", "transposed"])
def test_a_convolution_that_is_cut_into_pieces_is_right_and_invariant(name, monkeypatch):
    monkeypatch.setattr(_convolution, "PIECE", 3000)
    test_long_rows_and_their_gradients_are_the_same_in_any_batch_and_on_any_threads(LONG_ROWS[name], torch.float32)


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("shape", [(6, 30), (2, 9, 40), (40, 9, 7), (20, 5, 6, 7)], ids=str)
def test_a_depthwise_convolution_and_its_gradients_are_right_and_the_same_on_any_threads(shape, is_transposed):
    channels, rank = shape[0], len(shape) - 1
    inputs = [randn(3, *shape), randn(channels, 1, *(3, 2, 3)[:rank], seed=1), randn(channels, seed=2)]

    def run():
        leaves = [x.clone().requires_grad_() for x in inputs]
        result = torch.convolution(*leaves, (2, 1, 2)[:rank], [1], (1, 2, 1)[:rank], is_transposed, [0], channels)
        return result, *torch.autograd.grad(result, leaves, randn(*result.shape))

    with batch_invariant():
        ours = run()
        with threads(3):
            assert all(map(same_bits, run(), ours))
    torch.testing.assert_close(ours, run(), rtol=1e-4, atol=1e-4)


def test_the_kernels_that_only_a_gpu_uses_are_right_and_invariant():
    x, on_gpu = randn(3, 300) / 9, _reductions.CUDA_KERNELS
    scans = {"cumsum": torch.cumsum, "cumprod": torch.cumprod, "_logcumsumexp": torch.logcumsumexp}
    for name, stock in scans.items():
        with batch_invariant():
            result = on_gpu[name](x + 1, 1)
            assert same_bits(on_gpu[name](x[:1, :77] + 1, -1), result[:1, :77])
        assert_near(result, stock(x.double() + 1, 1))
    ties = torch.tensor([[1.0, 2, 2, 0, 2]])
    assert on_gpu["topk"](ties, 2)[1].tolist() == [[1, 2]] and on_gpu["sort"](ties)[1].tolist() == [[3, 0, 1, 2, 4]]
    arguments = (x, 1, PICKS[:300].expand(3, -1), x, "sum")
    assert same_bits(_registry.KERNELS["CUDA"]["scatter_reduce"](*arguments), torch.scatter_reduce(*arguments))
    for name in ("_foreach_norm", "_foreach_powsum"):
        torch.testing.assert_close(on_gpu[name]([x, ties], 3), list(getattr(torch, name)([x, ties], 3)))
