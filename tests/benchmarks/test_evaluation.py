import numpy as np
import pytest

import motune
from benchmarks import workloads
from benchmarks.baselines import Replay, exhaust, prior_k
from tests.search.strategies.cost_table import CostTable, Row, chain


def table():
    return CostTable([Row(gain=gain) for gain in (30, 1, 1, 0.1)], chain(4))


@pytest.mark.parametrize("budget", [1e-4, 1.2e-2, 1])
def test_exhaust_runs_everything_and_keeps_the_fastest(budget):
    replay = Replay(costs := table())
    for _ in range(2):
        exhaust(search := replay.search(budget))
        assert replay.runs == costs.runs == 3**4
        assert costs.seconds(search.best().setting) == costs.exhaustive_seconds(budget)


def test_prior_k_stops_at_one_of_the_fastest_that_qualify():
    replay = Replay(table())
    exhaust(everything := replay.search(2e-2))
    times = sorted(everything.seconds(setting) for setting, trial in everything.trials.items() if trial.is_valid)
    prior_k(search := replay.search(2e-2), everything, 0.1, np.random.default_rng(0))
    assert search.best().is_valid
    assert search.seconds(search.best().setting) <= times[len(times) // 10]
    assert replay.runs == len(search.trials) < 3**4


@pytest.mark.parametrize(
    ("sites", "edges"), [(3, {(1, 2)}), (6, {(1, 2), (2, 3), (1, 3)}), (9, {(1, 2), (2, 3), (1, 3), (4, 5)})]
)
def test_micro_has_the_papers_data_edges(sites, edges):
    program = workloads.MICRO[sites]
    flow = motune.related(motune.trace(program, workloads.squares(program, 4, "normal", 0)))
    assert (len(flow), set(flow.edges)) == (sites, edges)


@pytest.mark.parametrize("matrix", [workloads.symmetric_dominant, workloads.covariance])
def test_the_tiled_cholesky_is_lapacks(matrix):
    workloads.tiled_cholesky(a := matrix(100, 0), 32)
    np.testing.assert_allclose(a, np.linalg.cholesky(matrix(100, 0)), atol=1e-4)


def test_refinement_reaches_float64_accuracy_from_float32_factors():
    a, b = workloads.dominant(100, 0), np.linspace(-1, 1, 100)
    factors = workloads.tiled_lu(a, 32)
    x, iterations = workloads.gmres(a, factors, b)
    np.testing.assert_allclose(x, np.linalg.solve(a, b), atol=1e-13)
    assert iterations <= 3
    assert (
        workloads.scaled_residual(a, x, b) < 16 < workloads.scaled_residual(a, workloads.gmres(a, factors, b, 1)[0], b)
    )
