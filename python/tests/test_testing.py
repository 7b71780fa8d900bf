import itertools

import numpy as np
import pytest
import torch

from samebits.testing import Difference, NotBatchInvariant, assert_batch_invariant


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
