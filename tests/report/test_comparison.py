import numpy as np

from motune.report.comparison import compare


def test_the_points_are_few_and_seeded_and_hold_the_worst():
    reference = np.arange(1e5).reshape(250, 400).T
    result = reference + 1
    result[7, 9] -= 11
    comparison = compare(0, reference, result, held_out=False, seed=3)
    assert len(comparison.points) <= 401
    assert [(x, y) for x, y in comparison.points if y != x + 1] == [(3607, 3597)]
    assert comparison.largest_difference == 10
    assert {bin: count for bin, count in enumerate(comparison.histogram) if count} == {0: 1, 22: 99_999}
    assert comparison == compare(0, reference, result, held_out=False, seed=3)


def test_entries_that_are_not_finite_are_left_out():
    values = np.array([np.nan, np.inf, 2.0])
    assert compare(0, values, values, held_out=False, seed=0).points == ((2, 2),)
    assert compare(0, values[:2], values[:2], held_out=False, seed=0) is None


def test_a_scalar_with_a_subnormal_difference():
    comparison = compare(0, np.array(0.0), np.array(5e-324), held_out=False, seed=0)
    assert (comparison.shape, comparison.histogram[-1]) == ((), 1)
