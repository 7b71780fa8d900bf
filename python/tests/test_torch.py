import io
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from arrays import DTYPES, assert_near, left_padding, randn, same_bits, threads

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
    "bias": lambda a, b, c: sdpa(heads(a), heads(b), heads(b), a[:2, None, :90] * torch.arange(90)[:, None] / 90),
    "gaps": lambda a, b, c: sdpa(heads(a), heads(b), heads(b), randn(2, 90, 90) > 0.5),
    "narrow values": lambda a, b, c: sdpa(heads(a), heads(b), heads(b)[..., :3], is_causal=True),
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
        (lambda: X.cfloat() @ X.cfloat(), "complex64"),
        (lambda: F.conv1d(X.double(), X.double()[..., None]), r'float64.*allow=\["convolution"\]'),
        (lambda: torch.linalg.matrix_exp(X), r'allow=\["linalg_matrix_exp"\]'),
        (lambda: batch_invariant(allow=["convolutoin"]).__enter__(), "did you mean 'convolution'"),
        (lambda: F.layer_norm(X.double(), [2]), "float64"),
        (lambda: torch.mm(X.to_sparse(), X), "Sparse"),
        (lambda: X.to_sparse().sum(), "Sparse"),
        (lambda: F.linear(X, X.to_sparse()), "Sparse"),
        (lambda: torch.mm(X[None], X), "can't multiply"),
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


def test_an_allowed_op_runs_until_its_own_block_ends():
    image, weight = randn(2, 3, 9).double().requires_grad_(), randn(4, 3, 3).double()
    with batch_invariant():
        with batch_invariant(allow=["convolution", "linalg_matrix_exp"]):
            result = F.conv1d(image, weight)
            result.sum().backward()
            assert torch.linalg.matrix_exp(X * 0).trace() == 2
        with pytest.raises(NotImplementedError):
            F.conv1d(image, weight)
    torch.testing.assert_close(result, F.conv1d(image, weight))


def test_leaving_puts_pytorchs_settings_back():
    def settings():
        deterministic = (
            torch.are_deterministic_algorithms_enabled(),
            torch.utils.deterministic.fill_uninitialized_memory,
        )
        return *deterministic, torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled

    before = settings()
    with pytest.raises(KeyError), batch_invariant():
        assert settings() != before
        raise KeyError
    assert settings() == before


def test_float64_and_complex_statistics_work_and_are_invariant():
    rewards = randn(5, 3001).double() / 3

    def statistics(x):
        return x.mean(1), x.std(1), x.softmax(1), x.norm(dim=1), x.cumsum(1), (x * (1 + 2j)).sum(1), x[:, :50].prod(1)

    with batch_invariant():
        assert_batch_invariant(statistics, rewards, batch_sizes=[2, 5, 23])
        ours = statistics(rewards)
    torch.testing.assert_close(ours, statistics(rewards), rtol=1e-12, atol=1e-12)


def test_a_lazily_negated_tensor_keeps_its_sign():
    negated = torch.complex(randn(1, 2, 5, 5), randn(1, 2, 5, 5, seed=1)).conj().imag
    ops = [F.linear, torch.matmul, lambda x, w: sdpa(x, x, x), lambda x, w: x.sum(-1), lambda x, w: F.silu(x)]
    with batch_invariant():
        for op in ops:
            assert same_bits(op(negated, randn(5, 5)), op(negated.resolve_neg(), randn(5, 5)))


def test_a_half_is_scaled_alike_by_one_integer_and_by_a_column_of_them():
    x, counts = randn(3, 50, dtype=torch.bfloat16), torch.tensor([[257], [259], [1001]])
    with batch_invariant():
        assert_batch_invariant(lambda x, counts: (x * counts, x / counts), x, counts, batch_sizes=[3])


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64, torch.uint8, torch.int64, torch.bool, torch.cfloat])
def test_arithmetic_with_numbers_is_pytorchs(dtype):
    def results():
        ops = [torch.add, torch.mul, torch.div, lambda x, number: number * x, lambda x, number: torch.add(number, x)]
        tensors = [(randn(128).abs() * 9).to(dtype), torch.tensor(3).to(dtype)]
        return [op(x, number) for op in ops for x in tensors for number in (True, 300, 0.1, 0.0, -0.0)]

    with batch_invariant():
        ours = results()
    tolerance = 1e-6 if dtype.is_complex else 0
    torch.testing.assert_close(ours, results(), rtol=tolerance, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype, numerics", [(torch.float32, "portable"), (torch.bfloat16, "hopper")])
def test_under_a_window_a_query_alone_gets_its_bits_in_the_prefill(dtype, numerics):
    q, k, v = (randn(1, 2, 600, 16, dtype=dtype, seed=seed) for seed in range(3))
    window = left_padding([0], 600, 600).triu(-127)
    with batch_invariant(numerics):
        prefill = sdpa(q, k, v, window)
        for end in [200, 513, 600]:
            query, last = q[:, :, end - 1 : end], prefill[:, :, end - 1 : end]
            assert same_bits(sdpa(query, k, v, window[:, :, end - 1 : end]), last)
            assert same_bits(sdpa(query, k[:, :, end - 128 : end], v[:, :, end - 128 : end]), last)


def eager(q, k, v, mask):
    """With a sink, as in gpt-oss."""
    scores = q @ k.mT + mask
    return F.pad(scores, (0, 1), value=0.5).softmax(-1)[..., :-1] @ v


@pytest.mark.parametrize("attend", [sdpa, eager])
@pytest.mark.parametrize("window, slope", [(2000, 0), (40, 0), (2000, 0.01)], ids=["causal", "window", "bias"])
def test_padding_on_either_side_or_in_the_middle_changes_no_bit_of_attention(attend, window, slope):
    q, k, v = (randn(1, 2, 300, 8, seed=seed) for seed in range(3))

    def run(is_token):
        positions = is_token.cumsum(1)[:, None] - 1
        distance = positions[..., None] - positions[..., None, :]
        shown = is_token[:, None, None] & (distance >= 0) & (distance < window)
        inputs = (x[0][:, positions[:, 0]].transpose(0, 1) for x in (q, k, v))
        result = attend(*inputs, torch.where(shown, -slope * distance, torch.finfo().min))
        return [row[:, tokens] for row, tokens in zip(result, is_token, strict=True)]

    is_token = torch.ones(3, 333, dtype=torch.bool)
    is_token[0, :33] = is_token[1, -33:] = is_token[2, 290:323] = False
    with batch_invariant():
        (alone,) = run(torch.ones(1, 300, dtype=torch.bool))
        # A written-out product can't skip a gap.
        for padded in run(is_token[: 2 if attend is eager else 3]):
            assert same_bits(padded, alone)


def test_an_earlier_softmax_changes_no_product():
    x, weight = randn(2, 4, 300).relu(), randn(300, 300).requires_grad_()
    with batch_invariant():
        for multiply in [torch.matmul, F.linear, lambda x, weight: x @ weight.expand(2, -1, -1)]:
            first = multiply(x, weight)
            for mode in [torch.enable_grad, torch.no_grad]:
                x.softmax(-1)
                with mode():
                    assert same_bits(multiply(x, weight), first)


# PyTorch would choose between mm and bmm, or swap the sides, by the batch's size or by what requires a gradient.
ROUTES = {
    "slice": lambda x, w: x[:, :3] @ w,
    "matrix first": lambda x, w: w.T @ x.mT,
    "vector": lambda x, w: x[:, :3] @ w[:, 0],
    "batch of one": lambda x, w: x @ w[None],
    "einsum": lambda x, w: torch.einsum("bk,kn->nb", x[:, 0], w).T,
}


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_weights_that_start_with_zeros_have_one_order_in_any_batch_and_mode(route):
    x, w = randn(3, 4, 300).softmax(-1) * (torch.arange(300) > torch.arange(12).view(3, 4, 1)), randn(300, 7)
    with batch_invariant():
        assert_batch_invariant(lambda x: route(x, w), x, batch_sizes=[2, 3])
        ours = route(x, w)
        assert same_bits(route(x, w.clone().requires_grad_()), ours)
    assert_near(ours, route(x.double(), w.double()))


@pytest.mark.parametrize("length", [5, 300])
@pytest.mark.parametrize("window, slope", [(2000, 0), (40, 0), (2000, 0.01)], ids=["causal", "window", "bias"])
@pytest.mark.parametrize("is_causal, value_width", [(True, 8), (False, 8), (True, 5)])
def test_padding_changes_no_bit_of_attentions_gradients(length, window, slope, is_causal, value_width):
    widths = [8, 8, value_width, value_width]
    q, k, v, gradient = (randn(1, 2, length, width, seed=seed) for seed, width in enumerate(widths))

    def run(is_token):
        positions = is_token.cumsum(1)[:, None] - 1
        distance = positions[..., None] - positions[..., None, :]
        shown = is_token[:, None, None] & (distance >= (0 if is_causal else -window)) & (distance < window)
        *leaves, of_result = (x[0][:, positions[:, 0]].transpose(0, 1) for x in (q, k, v, gradient))
        result = sdpa(*(x.requires_grad_() for x in leaves), torch.where(shown, -slope * distance.abs(), -torch.inf))
        gradients = torch.cat(torch.autograd.grad(result, leaves, of_result * is_token[:, None, :, None]), -1)
        return [row[:, tokens] for row, tokens in zip(gradients, is_token, strict=True)]

    is_token = torch.ones(3, length + 33, dtype=torch.bool)
    is_token[0, :33] = is_token[1, -33:] = is_token[2, 3:36] = False
    with batch_invariant():
        (alone,), padded = run(torch.ones(1, length, dtype=torch.bool)), run(is_token)
    assert [same_bits(row, alone) for row in padded] == [True] * 3
    torch.testing.assert_close(padded, run(is_token), rtol=1e-3, atol=1e-4)


def test_derivatives_of_attention_are_right_by_every_route():
    x = randn(1, 2, 6, 4)

    def loss(x):
        return sdpa(x, x * 2, x, is_causal=True).pow(3).sum()

    def derivatives():
        leaf = x.clone().requires_grad_()
        (first,) = torch.autograd.grad(loss(leaf), leaf, create_graph=True)
        second = torch.autograd.grad(first.pow(2).sum(), leaf)
        return first, second, torch.func.grad(loss)(x), torch.func.jvp(loss, (x,), (x,))

    with batch_invariant():
        ours = derivatives()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        torch.testing.assert_close(ours, derivatives(), rtol=1e-3, atol=1e-4)


def test_compiled_code_runs_as_it_is_written():
    def layer(x):
        return sdpa(x, x, x).sum(-1)

    x, graphs = randn(2, 2, 5, 300), []
    compiled = torch.compile(layer, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    with batch_invariant():
        assert same_bits(compiled(x), layer(x)) and not graphs


def test_a_profile_of_tensor_cores_takes_bfloat16_products_and_leaves_the_rest_portable():
    a, b = randn(64, 2000), randn(2000, 256)
    with batch_invariant("hopper"):
        assert same_bits(a.bfloat16() @ b.bfloat16(), kernels.matmul(a.bfloat16(), b.bfloat16(), numerics="hopper"))
        assert same_bits(a @ b, kernels.matmul(a, b))


def test_gpu_checks_stage_runs_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO('{"device": "cpu"}'))
    runpy.run_path(str(Path(__file__).parents[2] / "scripts/gpu/torch_tensors.py"), run_name="__main__")
    assert "10 ops in 3 types" in capsys.readouterr().out
