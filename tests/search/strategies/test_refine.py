import math
import random
from dataclasses import replace

import pytest

from motune.search.strategies import levelized, refine
from tests.search.strategies.cost_table import CostTable, Row, chain

MICRO = {3: [(0, 1)], 6: [(0, 1), (1, 2), (0, 2)]}


def random_table(seed, count, edges, roughness=0.0):
    """`roughness` is how far a setting's error strays from the sum in quadrature."""
    rng = random.Random(seed)
    rows = []
    for _ in range(count):
        size, error = rng.uniform(0.3, 3), rng.uniform(0.5, 2)
        rows.append(Row((4 * size, 2.1 * size, 1.1 * size), (0, 3e-4 * error, 1e-2 * error), 3 ** rng.gauss(0, 1)))

    def distort(setting, error):
        return error * (1 + random.Random(hash((seed, setting))).uniform(-roughness, roughness))

    return CostTable(rows, edges, distort), 10 ** rng.uniform(-3.8, -1)


@pytest.mark.parametrize("roughness", [0, 0.02])
@pytest.mark.parametrize(("count", "edges"), [(3, MICRO[3]), (6, MICRO[6]), (6, chain(6))])
def test_it_is_within_3_percent_of_exhaustive_search(count, edges, roughness):
    for seed in range(25):
        table, budget = random_table(seed, count, edges, roughness)
        best = table.search(refine, budget).best()
        assert best.errors.worst <= budget
        assert table.runs <= 2 * count + 10
        # Only exhaustive search finds a setting that passes by luck.
        rival = table.exhaustive_seconds(budget * (1 - 2 * roughness))
        assert table.seconds(best.setting) <= 1.03 * rival, seed


@pytest.mark.parametrize("count", [1, 2, 5, 12])
def test_the_budget_and_the_run_limit_hold_where_the_model_is_useless(count):
    for seed in range(25):
        table, budget = random_table(seed, count, chain(count), roughness=1)
        assert table.search(refine, budget).best().errors.worst <= budget
        assert table.runs <= 2 * count + 10


def test_only_the_amplified_site_stays_precise():
    rows = [Row(), Row(), Row(gain=1e3), Row(), Row()]
    assert CostTable(rows, chain(5)).search(refine, 5e-2).best().setting == (2, 2, 0, 2, 2)
    assert CostTable(rows, chain(5)).search(levelized, 5e-2).best().setting == (0, 0, 0, 0, 0)


def test_independent_outputs_each_have_the_whole_budget():
    rows = [Row(), Row(), Row(), Row(gain=2)]
    assert CostTable(rows).search(refine, 1.1e-2).best().setting == (2, 2, 2, 1)


def test_a_loose_budget_takes_three_runs():
    table = CostTable([Row()] * 20, chain(20))
    assert table.search(refine, 1).best().setting == (2,) * 20
    assert table.runs == 3


def test_a_level_that_is_no_faster_is_never_tried():
    table = CostTable([Row(seconds=(4, 3.9, 5))] * 3, chain(3))
    assert list(table.search(refine, 1).trials) == [(0, 0, 0)]


@pytest.mark.parametrize(("last_error", "choice"), [(1.02e-2, 2), (2e-2, 1)])
def test_of_two_levels_about_as_fast_the_plainer_wins_unless_it_is_less_accurate(last_error, choice):
    table = CostTable([Row((4, 1.02, 1), (0, 1e-2, last_error))])
    assert table.search(refine, 1).best().setting == (choice,)


def test_a_choice_with_an_infinite_error_is_rejected_and_the_next_one_kept():
    table = CostTable([Row()] * 3, chain(3), lambda setting, error: math.inf if setting[1] == 2 else error)
    assert table.search(refine, 5e-2).best().setting == (2, 1, 2)


def test_a_saturated_error_does_not_mislead_it_about_slower_choices():
    rows = [Row(), Row(gain=1e4), Row()]
    table = CostTable(rows, chain(3), lambda setting, error: min(error, 0.5))
    assert table.search(refine, 5e-2).best().setting == (2, 0, 2)


def test_a_failure_that_no_site_causes_alone_is_repaired():
    table = CostTable([Row()] * 5, chain(5), lambda setting, _: math.inf if setting[1] == setting[3] == 2 else 0)
    search = table.search(refine, 1e-3)
    assert search.repairs
    assert table.seconds(search.best().setting) == table.exhaustive_seconds(1e-3)


def test_a_budget_of_zero_is_spent_on_a_metric_that_steps():
    table = CostTable([Row()] * 6, chain(6), lambda _, error: float(error > 1.8e-2))
    assert table.seconds(table.search(refine, 0).best().setting) == table.exhaustive_seconds(0)


def test_it_stops_at_once_when_full_precision_fails():
    table = CostTable([Row(errors=(1e-6, 1e-4, 1e-2))] * 3)
    assert not table.search(refine, 1e-9).best().is_valid
    assert table.runs == 1


def test_many_sites_fill_the_budget():
    table = CostTable([Row()] * 60, chain(60))
    assert table.search(refine, 5.1e-2).best().setting.count(2) >= 24


def test_sites_that_share_no_output_are_probed_in_one_run():
    table = CostTable([Row(gain=gain) for gain in (0.1, 10) * 8], [(site, site + 1) for site in range(0, 16, 2)])
    search = table.search(refine, 5e-3)
    assert search.best().setting == (2, 1) * 8
    assert table.runs <= 8


@pytest.mark.parametrize(("seconds", "choice"), [(1.9, 1), (1.0, 2)])
def test_most_of_the_budget_is_not_spent_on_a_gain_too_small_to_notice(seconds, choice):
    rows = [Row((4, 2, seconds), (0, 1e-4, 8e-4)), *[Row((4, 2, 1), (0, 1e-4, 1e-2))] * 9]
    assert CostTable(rows, chain(10)).search(refine, 1e-3).best().setting == (choice, *[1] * 9)


def test_a_faster_setting_that_loses_by_its_fallbacks_is_not_proposed_for_ever():
    class FallingBack(CostTable):
        def errors(self, setting):
            return replace(super().errors(setting), fallbacks=0.5 * (2 in setting))

    table = FallingBack([Row()] * 3, chain(3))
    assert table.search(refine, 1.5e-2).best().setting == (1, 1, 1)
