from collections import Counter

import pytest

from tests.frontends.numpy.differential import trial

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("start", range(0, 160, 40))
def test_random_programs_give_pythons_result_or_a_refusal(start):
    total = sum(map(trial, range(start, start + 40)), Counter())
    assert total["calls compiled"] > 100


@pytest.mark.parametrize("start", [0, 20])
def test_the_same_with_named_sizes(start):
    total = sum((trial(seed, sizes=True) for seed in range(start, start + 20)), Counter())
    assert total["calls compiled"] > 50
    assert not total["programs without"]
