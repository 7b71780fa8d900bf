import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from arrays import DTYPES, assert_near, layouts, left_padding, randn, same_bits

from samebits import SamplingParams, kernels
from samebits.testing import assert_batch_invariant

each_dtype = pytest.mark.parametrize("dtype", DTYPES)


def check(ours, theirs, *inputs):
    """The op is accurate, and its bits don't depend on how any input lies."""
    result = ours(*inputs)
    assert result.dtype == inputs[0].dtype
    assert_near(result, theirs(*(x.double() for x in inputs)))
    for index, x in enumerate(inputs):
        for other in layouts(x):
            assert same_bits(ours(*inputs[:index], other, *inputs[index + 1 :]), result)


@each_dtype
@pytest.mark.parametrize(
    "left, right",
    [
        *[((m, k), (k, n)) for m, k, n in [(1, 1, 1), (3, 17, 5), (13, 257, 33), (300, 600, 70), (2, 5000, 3)]],
        *[((m, k), (k, n)) for m, k, n in [(0, 4, 3), (2, 0, 3), (2, 4, 0)]],
        *[((7,), (7,)), ((7,), (2, 7, 3)), ((2, 3, 7), (7,)), ((2, 3, 7), (7, 4)), ((2, 1, 3, 7), (5, 7, 4))],
        *[((3, 7), (1, 1, 7, 2)), ((0, 3, 7), (1, 7, 2))],
    ],
)
def test_matmul_is_right_in_any_shape_and_layout(left, right, dtype):
    check(kernels.matmul, torch.matmul, randn(*left, dtype=dtype) / 8, randn(*right, dtype=dtype, seed=1))


@each_dtype
@pytest.mark.parametrize("shape", [(1, 1), (3, 5, 7), (2, 4100), (0, 5), (3, 0), (130, 2, 129)])
def test_row_ops_are_right_in_any_shape_and_layout(shape, dtype):
    x, row = randn(*shape, dtype=dtype), randn(shape[-1], dtype=dtype)
    for axis in [0, -1, (0, -1), None]:
        check(lambda x, axis=axis: kernels.sum(x, axis), lambda x, axis=axis: x.sum(axis), x)
        check(lambda x, axis=axis: kernels.mean(x, axis, keepdims=True), lambda x, axis=axis: x.mean(axis, True), x)
    check(lambda x: kernels.softmax(x, 0), lambda x: x.softmax(0), x)
    check(kernels.log_softmax, lambda x: x.log_softmax(-1), x)
    check(kernels.rms_norm, lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-6), x, row)
    check(kernels.layer_norm, lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias), x, row, row / 2)
    check(kernels.linear, F.linear, x / 8, randn(3, shape[-1], dtype=dtype), randn(3, dtype=dtype))


def test_a_product_too_large_for_working_memory_is_right():
    a, b = randn(600, 3, dtype=torch.bfloat16), randn(3, 20_000, dtype=torch.bfloat16)
    assert same_bits(kernels.matmul(a, b), kernels.matmul(a.float(), b.float()).bfloat16())


def test_numpy_arrays_give_the_bits_of_tensors():
    a, b = randn(5, 300), randn(300, 7)
    expected = kernels.matmul(a, b).numpy()
    reversed_twice = b.numpy()[::-1, ::-1].copy()[::-1, ::-1]
    read_only = np.broadcast_to(a.numpy(), (2, 5, 300))
    assert (kernels.matmul(read_only, reversed_twice) == expected).all()
    assert kernels.sum(np.array(2, np.float16)) == 2


def test_contiguous_inputs_are_not_copied_by_python():
    x = np.ones((1000, 1000), np.float32)
    tracemalloc.start()
    assert kernels.sum(x) == 1e6 and kernels.matmul(x[:1], x)[0, 0] == 1000
    assert tracemalloc.get_traced_memory()[1] < x.nbytes / 100
    tracemalloc.stop()


@each_dtype
def test_weights_changed_in_place_are_seen_by_the_next_call(dtype):
    x, weight = torch.ones(2, 300, dtype=dtype), torch.zeros(40, 300, dtype=dtype)
    for value in [1, 2, 3]:
        weight.data[17, 299] = value
        assert kernels.linear(x, weight)[1, 17] == value


def test_nan_left_in_working_memory_reaches_no_later_call():
    for fill in [torch.nan, 1.0]:
        x = torch.full((3, 32 if fill != 1 else 17), fill, dtype=torch.bfloat16)
        product, attended = kernels.matmul(x, x.T), kernels.attention(*[x[None, None, : 3 if fill != 1 else 2, :8]] * 3)
    assert (product == 17).all() and (attended == 1).all()


@each_dtype
def test_rows_are_unchanged_by_their_batch(dtype):
    x, weight = randn(40, 700, dtype=dtype), randn(50, 700, dtype=dtype)
    ops = [kernels.softmax, lambda x: kernels.linear(x, weight), lambda x: kernels.rms_norm(x, weight[0])]
    assert_batch_invariant(lambda x: [kernels.mean(x, 1), *(op(x) for op in ops)], x)


def test_calls_from_many_threads_give_the_same_bits():
    a, b = randn(50, 600).numpy(), randn(600, 90).numpy()
    with ThreadPoolExecutor(4) as pool:
        rows = list(pool.map(lambda row: kernels.matmul(row, b), a))
    assert (np.stack(rows) == kernels.matmul(a, b)).all()


@pytest.mark.parametrize(
    "let_go", [torch.Tensor.set_, lambda x: setattr(x, "data", torch.ones(1))], ids=["set_", "data"]
)
def test_memory_that_a_tensor_lets_go_of_during_a_call_lasts_until_its_end(let_go):
    memory = np.ones((40, 300), np.float32)
    lent = memory[:]
    weakref.finalize(lent, memory.fill, np.nan)
    x, weight = torch.ones(2, 300), torch.from_numpy(lent)
    del lent

    # The call makes its result once it has borrowed its inputs. Another thread could do this at any time after that.
    def new_empty(shape):
        let_go(weight)
        return torch.empty(shape)

    x.new_empty = new_empty
    assert (kernels.linear(x, weight) == 300).all()
    assert np.isnan(memory).all(), "the call gives the memory back"


def test_a_call_keeps_no_tensor_alive():
    x = torch.ones(2, 3)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, kernels.softmax(x))]
    del x
    assert [storage() for storage in storages] == [None, None]


CAUSAL = torch.ones(70, 70, dtype=torch.bool).tril()
MASKS = {
    "none": None,
    "left padding": left_padding([0, 37], 70, 70),
    "right padding": CAUSAL & (torch.arange(70) < torch.tensor([70, 9])[:, None, None, None]),
    "both ways": (torch.arange(70) >= torch.tensor([3, 70])[:, None, None, None]),
    "window": left_padding([0, 5], 70, 70).triu(-19),
    "window with right padding": CAUSAL.triu(-19) & (torch.arange(70) < torch.tensor([70, 41])[:, None, None, None]),
    "backwards": CAUSAL.T,
    "window both ways": torch.ones(70, 70, dtype=torch.bool).triu(-9).tril(9),
    "documents": CAUSAL & torch.block_diag(torch.ones(33, 33), torch.ones(1, 1), torch.ones(36, 36)).bool(),
}


@each_dtype
@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_attention_is_right_under_each_mask(mask, dtype):
    q, k, v = (randn(2, heads, 70, 24, dtype=dtype, seed=seed) for seed, heads in enumerate([6, 2, 2]))
    check(
        lambda *qkv: kernels.attention(*qkv, mask),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, mask, enable_gqa=True),
        *(q, k, v),
    )
    if mask is not None:
        added = torch.where(mask, 0.0, torch.finfo(dtype).min).to(dtype)
        assert same_bits(kernels.attention(q, k, v, added), kernels.attention(q, k, v, mask))


@pytest.mark.parametrize("queries, keys", [(1, 1), (5, 1100), (600, 600), (9, 4), (0, 3), (3, 0)])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_is_right_at_any_lengths(queries, keys, causal):
    check(
        lambda *qkv: kernels.attention(*qkv, causal=causal, scale=0.3),
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=causal, scale=0.3),
        *(randn(1, 2, length, 5, seed=seed) for seed, length in enumerate([queries, keys, keys])),
    )


@each_dtype
def test_padding_and_decoding_change_no_bit_of_attention(dtype):
    q, k, v = (randn(1, 2, 530, 16, dtype=dtype, seed=seed) for seed in range(3))
    alone = kernels.attention(q, k, v, causal=True)
    for pad in [1, 15, 100]:
        padded = [F.pad(x, (0, 0, pad, 0), value=fill) for x, fill in [(q, 0), (k, torch.nan), (v, torch.inf)]]
        assert same_bits(kernels.attention(*padded, left_padding([pad], 530 + pad, 530 + pad))[:, :, pad:], alone)
        last = kernels.attention(q[:, :, -1:], *padded[1:], left_padding([pad], 1, 530 + pad))
        assert same_bits(last, alone[:, :, -1:])


@pytest.mark.parametrize("numerics, other", [("hopper", "portable"), ("ampere", "portable"), ("ampere", "hopper")])
def test_a_profile_of_tensor_cores_has_bits_of_its_own(numerics, other):
    a, b = randn(64, 2000, dtype=torch.bfloat16), randn(2000, 256, dtype=torch.bfloat16)
    product = kernels.matmul(a, b, numerics=numerics)
    assert not same_bits(product, kernels.matmul(a, b, numerics=other))
    assert same_bits(product[:1], kernels.matmul(a[:1], b, numerics=numerics))


def test_the_sampler_follows_its_parameters_and_not_the_batch():
    logits = np.log(np.tile(np.array([0.5, 0.3, 0.2], np.float32), (2000, 1)))
    params = [SamplingParams(seed=seed, top_k=2) for seed in range(2000)]
    first = [[]] * 2000
    tokens = kernels.sample(logits, params, output_token_ids=first)
    assert set(tokens) == {0, 1} and abs(np.mean(tokens) - 0.375) < 0.04
    assert kernels.sample(logits[:50], params[49::-1], output_token_ids=first[:50]) == tokens[49::-1]
    assert kernels.sample(logits, params, output_token_ids=[[0]] * 2000) != tokens
    assert kernels.sample(logits, params, prompt_token_ids=[[0]] * 2000, output_token_ids=first) != tokens
    greedy = SamplingParams(temperature=0, presence_penalty=2)
    assert kernels.sample(torch.tensor(logits[:2]).bfloat16(), greedy, output_token_ids=[[], [0]]) == [0, 1]


X, HEADS = torch.ones(2, 3), torch.ones(1, 2, 3, 4)


@pytest.mark.parametrize(
    "call, kind, words",
    [
        (lambda: kernels.matmul(X, X), ValueError, r"\[2, 3\] can't be multiplied by \[2, 3\]"),
        (lambda: kernels.matmul(X, X.T.half()), ValueError, "differ in type"),
        (lambda: kernels.matmul(X, X.T, numerics="hopper"), ValueError, "only bf16"),
        (lambda: kernels.matmul(X, X.T, numerics="int8"), ValueError, "can't be int8"),
        (lambda: kernels.linear(X, X, X), ValueError, "bias"),
        (lambda: kernels.sum(X.double()), NotImplementedError, "float64"),
        (lambda: kernels.sum(np.arange(3)), NotImplementedError, "int64"),
        (lambda: kernels.sum(X.bool()), ValueError, "booleans"),
        (lambda: kernels.sum([1.0]), TypeError, "list"),
        (lambda: kernels.sum(X, 2), IndexError, "axis 2"),
        (lambda: kernels.sum(X, (0, -2)), ValueError, "distinct"),
        (lambda: kernels.sum(X.to_sparse()), RuntimeError, "storage|data pointer"),
        (lambda: kernels.sum(X.clone().requires_grad_()), TypeError, "gradients"),
        (lambda: kernels.sum(torch.ones(2, dtype=torch.cfloat).conj().imag), TypeError, "resolve_neg"),
        (lambda: kernels.sum(np.frombuffer(bytes(9), np.float32, offset=1)), BufferError, "aligned"),
        (lambda: kernels.sum(torch.ones(1).expand(2**50)), MemoryError, "bytes"),
        (lambda: kernels.rms_norm(X, X[:, 0]), ValueError, "weight"),
        (lambda: kernels.attention(HEADS, HEADS, HEADS[..., :2]), ValueError, "head_dim"),
        (lambda: kernels.attention(*[torch.ones(1, 1, 1, 513)] * 3), ValueError, "512"),
        (lambda: kernels.attention(*[HEADS] * 3, scale=-1), ValueError, "scale"),
        (lambda: kernels.attention(*[HEADS] * 3, torch.ones(4)), ValueError, "doesn't fit"),
        (lambda: kernels.attention(*[HEADS] * 3, torch.ones(3)), ValueError, "bias"),
        (lambda: kernels.attention(*[HEADS] * 3, torch.tensor([True, False, True])), ValueError, "unbroken"),
        (lambda: kernels.attention(*[HEADS] * 3, CAUSAL[:2, None, :3]), ValueError, "every head"),
        (lambda: kernels.sample(X, SamplingParams(), output_token_ids=[[], []]), ValueError, "seed"),
        (lambda: kernels.sample(X, SamplingParams(seed=0)), ValueError, "same noise"),
        (lambda: kernels.sample(X * torch.nan, SamplingParams(temperature=0)), ValueError, "row 0"),
        (lambda: kernels.sample(X[0], SamplingParams(seed=0)), ValueError, "vocabulary"),
    ],
)
def test_bad_input_raises_with_its_cause(call, kind, words):
    with pytest.raises(kind, match=words):
        call()
