import itertools

import numpy as np
import pytest

from motune.search.strategies.knapsack import fastest_fit


def total(table, picks):
    return sum(row[pick] for row, pick in zip(table, picks, strict=True))


def problem(seed, items, capacities):
    rng = np.random.default_rng(seed)
    seconds = [np.sort(rng.random(3))[::-1] for _ in range(items)]
    loads = [np.outer([0, rng.random() / 4, rng.random()], rng.random(capacities) < 0.7) for _ in range(items)]
    return seconds, loads, np.ones(capacities)


@pytest.mark.parametrize("capacities", [1, 3])
@pytest.mark.parametrize("seed", range(5))
def test_small_problems_are_solved_exactly(seed, capacities):
    seconds, loads, limits = problem(seed, 6, capacities)
    fitting = [p for p in itertools.product(range(3), repeat=6) if (total(loads, p) <= limits).all()]
    assert tuple(fastest_fit(seconds, loads, limits)) == min(fitting, key=lambda picks: total(seconds, picks))


def test_a_large_problem_is_near_its_linear_bound():
    gains, weights = np.random.default_rng(0).random((2, 200))
    picks = np.array(
        fastest_fit([np.array([g, 0]) for g in gains], [np.array([[0], [w]]) for w in weights], np.array([20]))
    )
    order = np.argsort(-gains / weights)
    bound = np.interp(20, np.cumsum(weights[order]), np.cumsum(gains[order]))
    assert picks @ weights <= 20
    assert picks @ gains >= 0.995 * bound


def test_no_capacity_admits_only_options_without_load():
    seconds, loads = [np.array([2.0, 1.0])] * 3, [np.array([[0], [w]]) for w in (0, 1e-300, np.inf)]
    assert fastest_fit(seconds, loads, np.zeros(1)) == [1, 0, 0]
