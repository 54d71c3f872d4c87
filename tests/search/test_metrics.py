import math

import numpy as np
import pytest

from motune import MotuneError, Outcome
from motune.search.metrics import METRICS, Custom, Sample, Score, max_abs_error, relative_error

NAN, INF = np.nan, np.inf


def errors(metric, reference, outputs):
    sample = Sample((), [np.asarray(x) for x in reference], lambda values: Outcome(values[0], (), ()))
    metric = METRICS[metric] if isinstance(metric, str) else Custom(metric)
    return [score.error for score in metric.scores(sample, [np.asarray(x) for x in outputs])]


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200, 1e-305, 4e307])
def test_rel_does_not_depend_on_the_scale(scale):
    x = np.tile([3.0, 4.0], 50) * scale
    assert relative_error(x, x * (1 - 1e-3)) == pytest.approx(1e-3)


def test_rel_is_computed_in_float64_on_any_layout():
    x = np.random.default_rng(0).random((300, 200), np.float32) * np.float32(1e30)
    y = np.asfortranarray(x * np.float32(1.001)).astype(">f4")
    expected = np.linalg.norm(x.astype(float) - y) / np.linalg.norm(x.astype(float))
    assert relative_error(x, y) == pytest.approx(expected, rel=1e-12)


def test_a_tiny_difference_is_not_lost():
    assert relative_error(np.array([1, 1e-200]), np.array([1, 2e-200])) == pytest.approx(1e-200, abs=0)


@pytest.mark.parametrize(
    ("reference", "result", "rel", "max_abs"),
    [
        ([0.0, 0.0], [0.0, -0.0], 0, 0),
        ([0.0, 0.0], [0.0, 1e-300], INF, 1e-300),
        ([], [], 0, 0),
        (2.0, 2.5, 0.25, 0.5),
        ([NAN, INF, -INF, 2], [NAN, INF, -INF, 3], 0.5, 1),
        ([NAN, 2], [1, 2.0], INF, INF),
        ([1, 2.0], [NAN, 2], INF, INF),
        ([INF, 2], [-INF, 2], INF, INF),
        ([INF, 2], [NAN, 2], INF, INF),
        ([1, 2], [1, 2], 0, 0),
        ([2**62, 2], [2**62 + 1, 2], INF, INF),
        ([True, False], [True, True], INF, INF),
    ],
)
def test_zeros_non_finite_entries_and_integers(reference, result, rel, max_abs):
    reference, result = np.array(reference), np.array(result)
    assert (relative_error(reference, result), max_abs_error(reference, result)) == (rel, max_abs)


def test_each_output_has_its_own_figure():
    assert errors("rel", [[1e6], [1.0]], [[1e6], [1.5]]) == [0, 0.5]


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_cosine_is_that_of_the_worst_row(scale):
    reference, result = np.array([[1.0, 0], [0, 0], [1, 0]]), np.array([[5.0, 0], [0, 0], [1, 1]])
    assert errors("cosine", [reference * scale], [result * scale]) == [pytest.approx(1 - 0.5**0.5)]


def test_cosine_of_a_zero_row_and_another_is_zero():
    assert errors("cosine", [[[0.0, 0.0]]], [[[0.0, 1.0]]]) == [1]


def test_top1_pools_rows_over_samples():
    assert errors("top1", [[[1.0, 2], [4, 3]]], [[[2.0, 1], [9, 3]]]) == [0.5]
    assert METRICS["top1"].pool([Score(0.5, 2), Score(0.0, 98)]) == 0.01


@pytest.mark.parametrize("metric", ["cosine", "top1", lambda reference, result: 0.0])
def test_a_new_nan_in_any_output_is_an_infinite_error(metric):
    assert errors(metric, [[1.0, 2], [1.0]], [[1.0, 2], [NAN]])[-1] == INF


@pytest.mark.parametrize(
    "metric",
    [lambda *_: NAN, lambda *_: 1 / 0, lambda _, result: np.linalg.cholesky(-result.value).sum()],
)
def test_a_custom_metric_that_fails_numerically_is_an_infinite_error(metric):
    assert errors(metric, [np.eye(2)], [np.eye(2)]) == [INF]


def test_a_custom_metric_must_return_one_number():
    with pytest.raises(MotuneError, match="return one float"):
        errors(lambda reference, result: result.value, [[1.0, 2]], [[1.0, 2]])


def test_a_bug_in_a_custom_metric_is_not_swallowed():
    with pytest.raises(AttributeError):
        errors(lambda reference, result: result.vaule, [[1.0]], [[1.0]])


def test_the_margin_grows_with_the_spread_and_shrinks_with_evidence():
    def margin(values, count=10**6):
        return METRICS["rel"].bound([Score(value, count) for value in values]) / max(values)

    assert 1 < margin([1.0] * 8) < margin([1.0]) < 1.25
    assert margin([1.0, 0.6, 0.8]) > margin([1.0, 0.99, 0.98])
    assert margin([1.0], count=1) > 3
    assert margin([1e200, 0.9e200]) == pytest.approx(margin([1.0, 0.9]))
    assert METRICS["rel"].bound([Score(0.0)]) == 0
    assert METRICS["rel"].bound([Score(1.0), Score(math.inf)]) == math.inf


def test_errors_that_differ_by_factors_get_a_longer_margin():
    def margin(errors, count):
        return METRICS["cosine"].bound([Score(error, count) for error in errors]) / max(errors)

    assert margin([1.0, 1.02, 0.98, 1.01], 1000) < 1.3
    assert 3 < margin([3.3, 2.1, 2.9, 7.2], 1000) < 4
    assert margin([1e-9, 1.0, 1.0, 1.0], 1000) < 7.5
