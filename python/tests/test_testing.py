import itertools

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, BatchEncoding

from samebits.testing import Difference, NotBatchInvariant, assert_batch_invariant, assert_model_invariant
from samebits.torch import batch_invariant


def difference(*args, **options):
    with pytest.raises(NotBatchInvariant) as caught:
        assert_batch_invariant(*args, **options)
    return caught.value.difference, str(caught.value)


def test_the_first_size_element_and_distance_are_reported():
    def kernel(x):
        y = x.copy()
        if len(x) >= 33:
            y.view(np.int32)[-1, 1, 2] += 3
        return {"same": x, "changed": y}

    found, message = difference(kernel, np.ones((40, 2, 3), np.float32))
    assert found == Difference(33, 32, 32, "['changed']", (1, 2), 1.0, 1 + 3 * 2.0**-23, 3)
    assert "batch size 33" in message and "element [1, 2] of output['changed']" in message and "3 ULP" in message


def test_ulps_are_those_of_the_results_own_type_and_count_across_zero():
    found, _ = difference(lambda x: x + (len(x) > 1) / 128, torch.ones(2, dtype=torch.bfloat16))
    assert (found.batch_size, found.element, found.ulps) == (2, (), 1)
    assert difference(lambda x: x if len(x) == 1 else -x, np.full((2, 1), 5e-324))[0].ulps == 2


def test_bits_are_compared_and_not_values():
    assert_batch_invariant(lambda x, y: (x * np.nan, None, [y + 1]), np.ones((3, 2)), torch.arange(3))
    assert difference(lambda x: x if len(x) < 5 else -x, np.zeros(2))[0].batch_size == 5


def test_noise_and_a_reused_result_buffer_are_caught():
    calls, buffer = itertools.count(), torch.zeros(17)
    assert difference(lambda x: x + next(calls), np.zeros(4))[0].batch_size == 1
    assert difference(lambda x: buffer[: len(x)].fill_(len(x)), np.zeros(4))[0].batch_size == 2


@pytest.mark.parametrize(
    "function, inputs, options",
    [
        (lambda: 0, [], {}),
        (lambda x: x, [np.ones(0)], {}),
        (np.add, [np.ones(2), np.ones(3)], {}),
        (lambda x: x, [np.ones(2)], {"batch_sizes": []}),
        (lambda x: None, [np.ones(2)], {}),
        (np.sum, [np.ones(2)], {}),
    ],
)
def test_a_check_that_could_show_nothing_is_refused(function, inputs, options):
    with pytest.raises(ValueError):
        assert_batch_invariant(function, *inputs, **options)


BATCH = BatchEncoding(
    {"input_ids": [[0, 5, 6, 7], [8, 9, 10, 11]], "attention_mask": [[0, 1, 1, 1], [1] * 4]}, tensor_type="pt"
)
# When each flaw strikes, from the model's arguments.
FLAWS = {
    "batch size": lambda input_ids, **_: len(input_ids) == 8,
    "left padding": lambda attention_mask, **_: attention_mask.shape[1] > 512 and not attention_mask[:, 0].all(),
    "right padding": lambda attention_mask, **_: attention_mask.shape[1] > 512 and not attention_mask[:, -1].all(),
    "decode": lambda input_ids, attention_mask, **_: input_ids.shape[1] == 1 and attention_mask.shape[1] > 512,
}


@pytest.fixture
def llama(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32)


@pytest.mark.parametrize("check", FLAWS)
def test_a_flaw_in_a_model_is_found_and_named(llama, check):
    def flaw(_, args, arguments, output):
        if FLAWS[check](**arguments):
            output.logits.view(torch.int32)[:, :, 4] += 1

    llama.register_forward_hook(flaw, with_kwargs=True)
    with batch_invariant(), pytest.raises(NotBatchInvariant, match=check) as caught:
        assert_model_invariant(llama, BATCH)
    found = caught.value.difference
    assert (found.check, found.element[1], found.ulps, found.tokens) == (
        check,
        4,
        1,
        3 if check == "batch size" else 520,
    )


def test_a_model_passes_with_a_tokenizers_batch_only_in_the_block(llama):
    with batch_invariant():
        assert_batch_invariant(llama, BATCH, batch_sizes=[3])
        assert assert_model_invariant(llama, BATCH)[-1] == "decode against prefill, up to 520 tokens"
    with pytest.raises(NotBatchInvariant):
        assert_model_invariant(llama, BATCH)


def test_a_check_of_a_model_that_could_mislead_is_refused(llama):
    for batch, words in [({}, "input_ids"), ({"input_ids": []}, "one row"), ({**BATCH, "labels": [1]}, "labels")]:
        with pytest.raises(ValueError, match=words):
            assert_model_invariant(llama, batch)
    with pytest.raises(ValueError, match="eval"):
        assert_model_invariant(llama.train(), BATCH)
