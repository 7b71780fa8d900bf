import contextlib
import io
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from arrays import DTYPES, assert_near, left_padding, randn, same_bits

from samebits import kernels
from samebits.testing import NotBatchInvariant, assert_batch_invariant
from samebits.torch import batch_invariant

each_dtype = pytest.mark.parametrize("dtype", DTYPES)
sdpa = F.scaled_dot_product_attention


def test_one_row_of_a_large_product_is_the_row_of_the_whole():
    a, b = randn(2048, 4096), randn(4096, 4096)
    with batch_invariant():
        assert same_bits(torch.mm(a[:1], b), torch.mm(a, b)[:1])


def test_stock_pytorch_fails_the_check_that_it_passes_in_the_context():
    x, weight = randn(20, 70_000), randn(70_000, 8)

    def ops(x):
        return x @ weight, x.sum(1), torch.sigmoid(x[:, :7].contiguous())

    with batch_invariant(), batch_invariant():
        assert_batch_invariant(ops, x)
    with pytest.raises(NotBatchInvariant):
        assert_batch_invariant(ops, x)


def heads(x):
    return x.view(1, 2, -1, 10)


# Each takes [6 x 300], [300 x 6] and [6]. The second function is the same op on our kernels.
ROUTED = {
    "mm": (lambda a, b, c: torch.mm(a, b), lambda a, b, c: kernels.matmul(a, b)),
    "mv": (lambda a, b, c: a @ b[:, 0], lambda a, b, c: kernels.matmul(a, b[:, 0])),
    "dot": (lambda a, b, c: a[0] @ a[1], lambda a, b, c: kernels.matmul(a[0], a[1])),
    "addmm": (lambda a, b, c: torch.addmm(c, a, b), lambda a, b, c: kernels.linear(a, b.T, c)),
    "addmm_": (lambda a, b, c: c.repeat(6, 1).addmm_(a, b), lambda a, b, c: kernels.linear(a, b.T, c)),
    "bmm": (lambda a, b, c: torch.bmm(a[None], b[None])[0], lambda a, b, c: kernels.matmul(a, b)),
    "einsum": (lambda a, b, c: torch.einsum("ik,kj", a, b), lambda a, b, c: kernels.matmul(a, b)),
    "linear": (lambda a, b, c: F.linear(a, b.T, c), lambda a, b, c: kernels.linear(a, b.T, c)),
    "strided linear": (
        lambda a, b, c: F.linear(a.view(2, 3, -1)[:, :2], b.T, c),
        lambda a, b, c: kernels.linear(a.view(2, 3, -1)[:, :2], b.T, c),
    ),
    "sum": (lambda a, b, c: a.sum(), lambda a, b, c: kernels.sum(a)),
    "sum of columns": (lambda a, b, c: b.sum(0, keepdim=True), lambda a, b, c: kernels.sum(b, 0, keepdims=True)),
    "wider sum": (lambda a, b, c: a.sum(1, dtype=torch.float32), lambda a, b, c: kernels.sum(a.float(), 1)),
    "mean": (lambda a, b, c: a.mean(), lambda a, b, c: kernels.mean(a)),
    "mean of rows": (lambda a, b, c: a.mean(-1), lambda a, b, c: kernels.mean(a, -1)),
    "softmax": (lambda a, b, c: a.softmax(-1), lambda a, b, c: kernels.softmax(a)),
    "log_softmax": (lambda a, b, c: b.log_softmax(0), lambda a, b, c: kernels.log_softmax(b, 0)),
    "layer_norm": (
        lambda a, b, c: F.layer_norm(a, [300], a[0], a[1]),
        lambda a, b, c: kernels.layer_norm(a, a[0], a[1]),
    ),
    "attention": (
        lambda a, b, c: sdpa(heads(a), heads(b), heads(b), is_causal=True),
        lambda a, b, c: kernels.attention(heads(a), heads(b), heads(b), causal=True),
    ),
}
OTHER_FORMS = {
    "scaled addmm": lambda a, b, c: torch.addmm(c[:, None], a, b, alpha=0.5, beta=2),
    "ignored nan": lambda a, b, c: torch.baddbmm(c.detach() * torch.nan, a[None], b[None], beta=0),
    "addmv": lambda a, b, c: torch.addmv(c, a, b[:, 0]),
    "plain layer_norm": lambda a, b, c: F.layer_norm(a, a.shape),
    "scalar": lambda a, b, c: c[0].sum(0) + c[1].softmax(-1) + c[:0].sum(),
    "two axes": lambda a, b, c: sdpa(a[:, :9], a[:4, 9:18], a[2:, 18:27]),
    "three axes": lambda a, b, c: sdpa(*[a.view(6, 30, 10)] * 3, left_padding(range(6), 30, 30)[:, 0]),
    "five axes": lambda a, b, c: sdpa(a.view(2, 3, 2, 15, 10), *[b.view(1, 3, 1, 60, 10)] * 2, enable_gqa=True),
    "padding": lambda a, b, c: sdpa(heads(a), heads(b), heads(b), left_padding([11], 90, 90), scale=0.2),
    "activations": lambda a, b, c: F.silu(a.T) + F.gelu(b) * 2**b + F.silu(b.clone(), inplace=True) ** 3,
}


def inputs(dtype):
    return [randn(*shape, dtype=dtype, seed=seed) / 2 for seed, shape in enumerate([(6, 300), (300, 6), (6,)])]


@each_dtype
@pytest.mark.parametrize("op, ours", ROUTED.values(), ids=ROUTED)
def test_each_op_runs_on_our_kernels_in_every_mode(op, ours, dtype):
    expected = ours(*inputs(dtype))
    for mode in [torch.enable_grad, torch.no_grad, torch.inference_mode]:
        leaves = [x.requires_grad_() for x in inputs(dtype)]
        with batch_invariant(), mode():
            assert same_bits(op(*leaves), expected)


FORMS = {name: op for name, (op, _) in ROUTED.items()} | OTHER_FORMS


@pytest.mark.parametrize("op", FORMS.values(), ids=FORMS)
def test_results_and_gradients_are_pytorchs_to_rounding(op):
    def differentiate(dtype):
        leaves = [x.to(dtype).requires_grad_() for x in inputs(torch.float32)]
        result = op(*leaves)
        return result, *torch.autograd.grad(
            result, leaves, randn(*result.shape).to(result.dtype), materialize_grads=True
        )

    with batch_invariant():
        ours = differentiate(torch.float32)
    for got, exact in zip(ours, differentiate(torch.float64), strict=True):
        assert_near(got, exact)


def test_ops_that_write_to_out_run_on_our_kernels():
    a, b, c = inputs(torch.float32)
    calls = [(torch.mm, a, b), (torch.matmul, a, b), (torch.addmm, c, a, b), (F.linear, a, b.T, c)]
    with batch_invariant():
        for op, *args in [
            *calls,
            (torch.sum, a, 1),
            (torch.mean, a, 1),
            (torch.softmax, a, 1),
            (torch.log_softmax, a, 1),
        ]:
            out = torch.empty(0)
            assert op(*args, out=out) is out and same_bits(out, op(*args)), op


def test_autocast_chooses_the_type_before_our_kernels_run():
    a, b, c = inputs(torch.float32)
    with batch_invariant(), torch.autocast("cpu", torch.bfloat16):
        assert same_bits(F.linear(a, b.T, c), kernels.linear(a.bfloat16(), b.T.bfloat16(), c.bfloat16()))


def test_a_stock_transformer_layer_becomes_invariant():
    layer = torch.nn.TransformerEncoderLayer(36, 4, 50, activation="gelu", batch_first=True).eval()
    with batch_invariant(), torch.no_grad():
        assert_batch_invariant(layer, randn(5, 7, 36))


X = torch.ones(2, 2)


def test_integers_are_left_to_pytorch():
    with batch_invariant():
        assert (X.long() @ X.long()).sum() == 8 and X.bool().sum() == X.sum(dtype=torch.int32) == 4


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda: X.double() @ X.double(), "float64"),
        (lambda: F.linear(X.double(), X.double()), "float64"),
        (lambda: X.cfloat().sum(), "complex64"),
        (lambda: X.double().softmax(0), "float64"),
        (lambda: F.layer_norm(X.double(), [2]), "float64"),
        (lambda: torch.mm(X.to_sparse(), X), "Sparse"),
        (lambda: X.to_sparse().sum(), "Sparse"),
        (lambda: F.linear(X, X.to_sparse()), "Sparse"),
        (lambda: torch.mm(X[None], X), "can't multiply"),
        (lambda: sdpa(X, X, X, dropout_p=0.1), "dropout"),
        (lambda: sdpa(X, X, X, attn_mask=X), "bias"),
        (lambda: batch_invariant("hopper").__enter__(), "already"),
    ],
)
def test_what_the_kernels_do_not_cover_raises(call, words):
    with batch_invariant(), pytest.raises((ValueError, RuntimeError), match=words):
        call()
    assert (X.double() @ X.double()).sum() == 8


def test_int8_is_refused_before_anything_is_overridden():
    with pytest.raises(ValueError, match="can't be int8"), batch_invariant("int8"):
        pass
    assert (X.double() @ X.double()).sum() == 8


# All that transformers' decoders use, and the other activations whose tails differ.
ELEMENTWISE = {
    "silu": F.silu,
    "silu_": lambda x: F.silu(x.clone(), inplace=True),
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "tanh gelu": lambda x: F.gelu(x, approximate="tanh"),
    "rsqrt": lambda x: x.abs().rsqrt(),
    "powers": lambda x: torch.stack([x**2, x**3, x.abs() ** 1.7, x.abs() ** -0.5, 3.0**x], dim=-1),
    **{name: getattr(F, name) for name in ["elu", "mish", "softplus"]},
    **{name: getattr(torch, name) for name in ["cosh", "sinh", "exp2"]},
}
NEVER_DIFFER = {
    **{name: getattr(torch, name) for name in ["cos", "sin", "exp", "tanh", "erf"]},
    "arithmetic": lambda x: (x * x + 0.1) * 0.3 / (x.abs() + 1) - x,
}


@contextlib.contextmanager
def threads(count):
    usual = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(usual)


def is_the_same_in_any_place(op, dtype):
    """Pieces of 7 elements are all tail; the long runs end in a tail in each thread's share."""
    values = randn(448, dtype=dtype) * 3
    expected = op(values)
    if not same_bits(torch.cat([op(piece) for piece in values.split(7)]), expected):
        return False
    with threads(3):
        picks = [torch.arange(size) % 448 for size in (20_011, 40_009, 100_003)]
        return all(same_bits(op(values[pick]), expected[pick]) for pick in picks)


@each_dtype
def test_elementwise_ops_are_the_same_in_vector_bodies_and_tails(dtype):
    assert [name for name, op in NEVER_DIFFER.items() if not is_the_same_in_any_place(op, dtype)] == []
    with batch_invariant():
        assert [name for name, op in ELEMENTWISE.items() if not is_the_same_in_any_place(op, dtype)] == []


def test_stock_silu_and_rsqrt_differ_in_their_tails():
    assert not is_the_same_in_any_place(ELEMENTWISE["silu"], torch.float32)
    assert not is_the_same_in_any_place(ELEMENTWISE["rsqrt"], torch.bfloat16)


def test_the_number_of_threads_changes_no_bit():
    a, b = randn(100, 900), randn(900, 200)
    for count in [1, 3]:
        with batch_invariant(), threads(count):
            assert (torch.mm(a, b).numpy() == kernels.matmul(a.numpy(), b.numpy())).all()


def test_gpu_checks_stage_runs_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO('{"device": "cpu"}'))
    runpy.run_path(str(Path(__file__).parents[2] / "scripts/gpu/torch_tensors.py"), run_name="__main__")
    assert "10 ops in 3 types" in capsys.readouterr().out
