import math

import pytest

from motune.search.strategies import refine
from tests.search.strategies.cost_table import CostTable, Row, chain


def test_many_sites_are_measured_in_groups_and_the_sensitive_ones_stay_precise():
    rows = [Row(gain=30 if 100 <= site < 110 else 1) for site in range(200)]
    table = CostTable(rows, chain(200))
    best = table.search(refine, 0.2).best()
    assert table.runs < 70
    assert best.errors.worst <= 0.2
    assert max(best.setting[100:110]) < 2
    assert best.setting.count(2) > 170


def test_ratings_give_a_good_first_plan_before_any_site_is_measured():
    rows = [Row(gain=gain, rating=gain) for gain in (0.1, 1, 10) * 20]
    table = CostTable(rows, chain(60))
    search = table.search(refine, 5e-2)
    first = next(trial for trial in search.trials.values() if trial.is_valid and any(trial.setting))
    assert list(search.trials).index(first.setting) == 2
    assert table.seconds(first.setting) < 1.25 * table.seconds(search.best().setting)
    assert search.best().setting[::3] == (2,) * 20
    assert table.runs < 15


@pytest.mark.parametrize("site", [0, 17, 63])
@pytest.mark.parametrize("gain", [20, 1e3, math.inf])
def test_a_site_that_is_amplified_beyond_its_rating_is_found_by_halving(site, gain):
    rows = [Row(errors=(0, 1e-6, 1e-2), gain=min(gain, 1e3) if n == site else 1, rating=1) for n in range(64)]
    table = CostTable(rows, chain(64), lambda setting, error: gain if gain > 1e3 and setting[site] == 2 else error)
    best = table.search(refine, 0.1).best()
    assert best.setting == tuple(1 if n == site else 2 for n in range(64))
    assert table.runs < 30


def test_a_first_plan_that_fails_is_tried_again_with_more_caution():
    """The slower level's error is larger than its rating says, so the first plan misses the budget."""

    def distort(setting, error):
        return error * (1.3 if 1 in setting and 2 in setting else 1)

    table = CostTable([Row(rating=1)] * 60, chain(60), distort)
    trials = list(table.search(refine, 5e-2).trials.values())
    failed, retried = trials[2:4]
    assert (failed.is_valid, retried.is_valid) == (False, True)
    assert 0 < retried.setting.count(2) < failed.setting.count(2)
    assert table.seconds(retried.setting) < table.seconds((1,) * 60)
