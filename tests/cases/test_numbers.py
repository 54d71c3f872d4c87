"""Hard numbers, from the user's function to the result. `tests/backends` has them for each kernel alone."""

import numpy as np
import pytest

import motune

A, B, FRESH = np.random.default_rng(0).standard_normal((3, 64, 64), np.float32)
#: A budget that each level can meet.
BUDGETS = {"int16": 1e-3, "fp16": 2e-3, "bf16": 1e-2, "int8r": 5e-2, "int8": 5e-2}
every_level = pytest.mark.parametrize(("level", "budget"), BUDGETS.items())


def pinned(function, sample, level, budget):
    return motune.tune(function, [sample], budget, pin={1: level}, time_limit=0, threads=1)


def error(result, expected):
    return np.linalg.norm(result - expected) / np.linalg.norm(expected)


@every_level
def test_a_bias_survives_beside_tiny_weights(level, budget):
    weights, x = B * np.float32(1e-7), A + 60
    tuned = pinned(lambda x: x @ weights + 5, (x,), level, 1e-5)
    exact = x.astype(float) @ weights
    assert np.abs(tuned(x) - (exact + 5)).max() < np.spacing(np.float32(5)) + 3 * budget * np.abs(exact).max()


@every_level
def test_values_far_from_the_samples_are_finite_and_within_budget(level, budget):
    tuned = pinned(lambda a, b: a @ b, (1 + A / 8, 1 + B / 8), level, budget)
    eights = np.full((64, 2048), 8, np.float32)
    scaled = [((1 + FRESH / 8) * np.float32(scale), 1 + B / 8) for scale in (1e30, 1e-30)]
    for a, b in [(eights, eights.T.copy()), *scaled, *(pair[::-1] for pair in scaled)]:
        assert error(tuned(a, b), a.astype(float) @ b) <= budget


@every_level
def test_subnormal_weights_are_within_budget(level, budget):
    weights = B * np.float32(1e-40)
    tuned = pinned(lambda x: x @ weights, (A,), level, budget)
    assert error(tuned(FRESH), FRESH.astype(float) @ weights) <= budget


@every_level
def test_zeros_and_non_finite_values_that_no_sample_had_stay_in_their_rows(level, budget):
    tuned, x = pinned(lambda x: x @ B, (A,), level, budget), FRESH.copy()
    x[0], x[1, 5], x[2, 63] = 0, np.nan, np.inf
    result = tuned(x)
    assert not result[0].any()
    assert not np.isfinite(result[1:3]).any()
    assert error(result[3:], x[3:] @ B) <= budget
    assert not tuned(0 * FRESH).any()
