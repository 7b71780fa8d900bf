"""The ops on CUDA arrays, on the simulator: scripts/cuda-sim pytest python/tests/test_cuda.py."""

import pytest
import simulated
import torch
from arrays import DTYPES, layouts, left_padding, randn, same_bits
from simulated import CapsuleArray, StreamArray

from samebits import Model, SamplingParams, kernels

each_dtype = pytest.mark.parametrize("dtype", DTYPES)


@pytest.fixture(autouse=True)
def new_stream():
    simulated.start()
    StreamArray.stream = simulated.make("cuStreamCreate", 1)


def check(op, *inputs, **options):
    """The GPU gives the CPU's bits, however the inputs lie."""
    expected = op(*inputs, **options)
    for arranged in [inputs, *zip(*map(layouts, inputs), strict=True)]:
        assert same_bits(op(*map(StreamArray, arranged), **options).cpu(), expected)


@each_dtype
@pytest.mark.parametrize("rows, inputs, outputs", [(1, 1, 1), (3, 300, 17), (40, 64, 32), (2, 0, 5), (0, 4, 5)])
def test_matmul_gives_the_cpus_bits(rows, inputs, outputs, dtype):
    x, weight = randn(2, rows, inputs, dtype=dtype), randn(outputs, inputs, dtype=dtype)
    check(kernels.linear, x, weight, randn(outputs, dtype=dtype))
    check(kernels.matmul, x, randn(2, inputs, outputs, dtype=dtype))
    if dtype == torch.bfloat16:
        check(kernels.linear, x, weight, numerics="hopper")


@each_dtype
@pytest.mark.parametrize("shape", [(3, 2, 7), (2, 2052), (3, 0)])
def test_row_ops_give_the_cpus_bits(shape, dtype):
    x, row = randn(*shape, dtype=dtype), randn(shape[-1], dtype=dtype)
    check(kernels.sum, x)
    check(kernels.mean, x, axis=-1)
    check(kernels.softmax, x)
    check(kernels.log_softmax, x[..., :9], axis=0)
    check(kernels.rms_norm, x, row)
    check(kernels.layer_norm, x, row, row / 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_short_float_is_read_and_rounded_as_on_the_cpu(dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 1)
    # Exact, then ties, overflow and underflow.
    factors = torch.tensor([[1, 1.5, 0.5, 0.37]], dtype=dtype)
    assert same_bits(kernels.matmul(*map(StreamArray, (factors.T, every.T))).cpu(), kernels.matmul(factors.T, every.T))


@pytest.mark.parametrize("dtype, numerics", [*((dtype, "portable") for dtype in DTYPES), (torch.bfloat16, "hopper")])
@pytest.mark.parametrize("queries, keys", [(35, 35), (1, 530), (3, 0)])
def test_attention_gives_the_cpus_bits(queries, keys, dtype, numerics):
    q, k, v = randn(2, 2, queries, 24, dtype=dtype), *randn(2, 2, 1, keys, 24, dtype=dtype)
    check(kernels.attention, q, k, v, numerics=numerics)
    k[1, :, :3] = v[1, :, :3] = torch.nan
    for mask in [left_padding([0, 3], queries, keys), left_padding([0, 3], queries, keys).triu(-9)]:
        got = kernels.attention(*map(StreamArray, (q, k, v, mask)), numerics=numerics).cpu()
        assert same_bits(got, kernels.attention(q, k, v, mask, numerics=numerics))


def test_the_sampler_gives_the_cpus_tokens():
    logits, params = randn(5, 301, dtype=torch.bfloat16), [SamplingParams(seed=seed, top_p=0.9) for seed in range(5)]
    first = {"output_token_ids": [[]] * 5}
    assert kernels.sample(StreamArray(logits), params, **first) == kernels.sample(logits, params, **first)


def test_work_is_queued_on_the_callers_stream_and_not_waited_for():
    x, weight = randn(3, 70, dtype=torch.bfloat16), randn(5, 70, dtype=torch.bfloat16)
    kernels.linear(StreamArray(x), StreamArray(weight)).cpu()
    result = kernels.linear(StreamArray(x), StreamArray(weight))
    assert result.peek().isnan().all()
    assert same_bits(result.cpu(), kernels.linear(x, weight))


def test_a_call_on_another_stream_waits_for_the_working_memory():
    x = randn(3, 70, dtype=torch.bfloat16)
    kernels.softmax(StreamArray(x)).cpu()
    first = kernels.softmax(StreamArray(x))
    StreamArray.stream = simulated.make("cuStreamCreate", 1)
    assert same_bits(kernels.softmax(StreamArray(-x)).cpu(), kernels.softmax(-x))
    assert same_bits(first.peek(), kernels.softmax(x))


def test_arrays_that_tell_no_stream_are_finished_on_return():
    a, b = randn(3, 8), randn(8, 4)
    assert same_bits(kernels.matmul(CapsuleArray(a), CapsuleArray(b)).peek(), kernels.matmul(a, b))


def test_the_callers_current_gpu_is_kept():
    x = StreamArray(randn(3, 8))
    other = simulated.make("cuDevicePrimaryCtxRetain", 1)
    simulated.call("cuCtxSetCurrent", other)
    kernels.sum(x)
    assert simulated.make("cuCtxGetCurrent") == other


def test_arrays_on_two_devices_are_refused():
    with pytest.raises(ValueError, match="cuda:0 and cpu"):
        kernels.matmul(StreamArray(randn(2, 2)), randn(2, 2))


@pytest.mark.parametrize("numerics, hints", [("portable", 1), ("hopper", 0)])
def test_a_model_logs_the_profile_that_would_be_faster(numerics, hints, caplog):
    Model("random:tiny", device="cuda", numerics=numerics, cache_memory=8)
    assert caplog.text.count('numerics="hopper" would be faster') == hints
