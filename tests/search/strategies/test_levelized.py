import pytest

from motune.search.state import Repair
from motune.search.strategies import levelized
from tests.search.strategies.cost_table import CostTable, Row, chain


@pytest.mark.parametrize("count", [1, 3, 6, 9])
@pytest.mark.parametrize("budget", [5e-2, 1.2e-2, 5e-4, 5e-5])
def test_the_walk_takes_n_plus_3_runs_before_the_output_check(count, budget):
    table = CostTable([Row()] * count, chain(count))
    search = table.search(levelized, budget)
    assert (table.runs - table.output_checks, table.output_checks) == (count + 3, 1)
    assert search.best().errors.worst <= budget


def test_each_site_takes_the_fastest_level_within_the_threshold():
    rows = [Row(), Row(errors=(0, 3e-4, 1e-1)), Row(errors=(0, 1e-1, 1)), Row(seconds=(4, 1, 2))]
    assert CostTable(rows).search(levelized, 2e-2).best().setting == (2, 1, 0, 1)


def test_errors_are_cumulative():
    assert CostTable([Row()] * 2, chain(2)).search(levelized, 1.2e-2).best().setting == (2, 1)


def test_a_level_must_win_by_more_than_the_noise():
    assert CostTable([Row(seconds=(4, 2, 1.95))]).search(levelized, 1).best().setting == (1,)


class Amplifying(CostTable):
    """Site 3 multiplies the error that reaches it."""

    def at_site(self, setting, site):
        return super().at_site(setting, site) * (10 if site == 3 else 1)


def test_a_repair_raises_only_related_sites():
    table = Amplifying([Row()] * 5, [(0, 2), (2, 3)])
    search = table.search(levelized, 2e-2)
    assert search.repairs == [Repair(blamed=(3,), before=(2, 2, 2, 0, 0), after=(1, 2, 1, 0, 0))]
    assert search.best().setting == (1, 2, 1, 0, 2)
    assert table.runs - table.output_checks == 5 + 3


def test_a_site_rises_once_a_round_and_is_never_lowered_again():
    search = Amplifying([Row()] * 4, [(0, 3), (1, 3), (0, 1)]).search(levelized, 2e-2)
    assert all(0 <= b - a <= 1 for r in search.repairs for b, a in zip(r.before, r.after, strict=True))
    assert search.best().setting[3] == 0


def test_the_closing_rounds_repair_what_one_raise_does_not():
    rows = [Row(errors=(0, 5e-3, 1e-2)), Row(), Row(), Row()]
    search = Amplifying(rows, [(0, 3)]).search(levelized, 2e-2)
    assert [repair.after[0] for repair in search.repairs] == [1, 0]


def test_a_raise_goes_to_full_precision_where_the_next_level_is_slower():
    rows = [Row(seconds=(4, 5, 1)), Row(), Row(), Row()]
    assert Amplifying(rows, [(0, 3)]).search(levelized, 2e-2).repairs[0].after[0] == 0


def test_a_later_site_can_push_an_earlier_one_over_through_a_loop():
    table = CostTable([Row(), Row(), Row()], [(0, 1), (1, 0)])
    table.at_site = lambda setting, site: 1.0 if site == 0 and setting[:2] == (2, 2) else 0.0
    search = table.search(levelized, 2e-2)
    assert search.repairs == [Repair(blamed=(0,), before=(2, 2, 2), after=(1, 1, 2))]


def test_the_output_check_repairs_the_sites_that_feed_the_failing_output():
    table = CostTable([Row(gain=10), Row(), Row()], [(0, 1)])
    search = table.search(levelized, 2e-2)
    assert search.best().setting == (1, 1, 2)
    assert table.output_checks == 2
