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
