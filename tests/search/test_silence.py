"""The budget where the samples are silent: sites with no effect, decisions, and outputs that a metric does not read."""

import math

import numpy as np
import pytest

import motune
from motune.search.metrics import relative_error
from motune.search.silence import tie_density
from tests.guard.programs import vectors, weights

pytestmark = pytest.mark.usefixtures("steady_times")
K = 256
FIRST, SECOND, LABELS = weights(K, K, seed=1), weights(K, K, seed=2), weights(K, 100, seed=3)


def tune(*arguments, **options):
    return motune.tune(*arguments, threads=1, **options)


SILENCED = {
    "factor": lambda x, on: x @ FIRST + on * (x @ SECOND),
    "mask": lambda x, on: np.where(on > 0, x @ SECOND, 0) + x @ FIRST,
    "operand": lambda x, on: x @ FIRST + (x * on) @ SECOND,
    "index": lambda x, on: np.stack([x @ FIRST, x @ SECOND])[on[0].astype(int)] * 1,
    "maximum": lambda x, on: np.stack([x @ FIRST, x @ SECOND + 50 * (on - 1)]).max(axis=0),
    "rectifier": lambda x, on: x @ FIRST + np.maximum(x @ SECOND + 50 * (on - 1), 0),
}


@pytest.mark.parametrize("name", SILENCED)
@pytest.mark.parametrize("strategy", ["refine", "levelized"])
def test_a_silent_site_keeps_the_budget_when_it_speaks(name, strategy):
    program, off = SILENCED[name], np.zeros(K, np.float32)
    tuned = tune(program, [(x, off) for (x,) in vectors(4, K)], 3e-2, strategy=strategy, guard=False)
    assert all(relative_error(program(x, off + 1), tuned(x, off + 1)) < 3e-2 for (x,) in vectors(10, K, seed=9))
    (silent,) = (site for site in tuned.report.sites if site.assumption)
    assert 0 < silent.error < 3e-2
    assert all("no effect on any sample" in text for text in (str(tuned.report), tuned.report.to_html()))


@pytest.mark.parametrize("metric", ["rel", "max_abs", "cosine", lambda x, y: relative_error(x.value, y.value)])
def test_the_error_is_not_zero_when_every_site_is_silent(metric):
    tuned = tune(lambda x, on: x + on * (x @ FIRST), [(x, 0.0) for (x,) in vectors(4, K)], 5e-2, metric=metric)
    assert tuned.report.sites[0].level != "fp32"
    assert 0 < tuned.report.error <= 5e-2
    ((x,),) = vectors(1, K, seed=9)
    assert relative_error(x + x @ FIRST, tuned(x, 1.0)) < 0.3
    assert tuned.fallbacks == 0


DISCRETE = {
    "argmin": lambda x: (x @ LABELS).argmin(),
    "sort": lambda x: np.argsort(x @ LABELS)[:3],
    "threshold": lambda x: (x @ LABELS)[:5] > 0.3,
    "rounding": lambda x: np.rint((x @ LABELS)[:2]).astype(int),
    "bins": lambda x: np.digitize((x @ LABELS)[:2], np.arange(-3.0, 3)),
}


@pytest.mark.parametrize("name", DISCRETE)
@pytest.mark.parametrize("budget", [1e-6, 5e-2])
def test_a_decision_that_matches_on_the_samples_is_not_taken_for_exact(name, budget):
    tuned, calls = tune(DISCRETE[name], vectors(4, K), budget), vectors(300, K, seed=9)
    assert all(np.array_equal(tuned(*call), DISCRETE[name](*call)) for call in calls)
    assert tuned.fallbacks <= 5
    (site,) = tuned.report.sites
    assert site.level == "fp32" or (budget > 1e-6 and tuned.report.error > 0)


def test_a_decision_that_is_far_from_its_edge_lets_a_site_be_lowered():
    tuned = tune(lambda x: np.square(x @ FIRST).mean() > 0.01, vectors(8, K), 1e-2)
    assert tuned.report.sites[0].level != "fp32"


def test_a_level_is_refused_for_its_near_ties():
    tuned = tune(lambda x: LABELS[(x @ LABELS[:, :3]).argmax()], vectors(8, K), 5e-2, levels=["int16", "int8"])
    assert tuned.report.sites[0].level == "int16"
    assert "int8 would be too near a tie in" in tuned.report.sites[0].reason


def test_the_density_of_near_ties():
    gaps = np.random.default_rng(0).exponential(1000, 400)
    assert tie_density(gaps.tolist()) == pytest.approx(1e-3, rel=0.2)
    assert tie_density([1000, 1001, 999, 1002]) < 1e-9
    assert (tie_density([math.inf] * 3), tie_density([0, 0])) == (0, 1)


@pytest.mark.parametrize("budget", [3e-2, 3e-3])
def test_top1_from_a_few_rows_holds_on_many(budget):
    tuned, calls = tune(lambda x: x @ LABELS, vectors(16, K), budget, metric="top1"), vectors(2000, K, seed=9)
    assert np.mean([tuned(x).argmax() != (x @ LABELS).argmax() for (x,) in calls]) <= budget
    assert tuned.report.sites[0].level != "fp32"
    assert 0 < tuned.report.error <= budget


def two_outputs(x):
    return x @ FIRST, np.tanh(x @ SECOND)


def errors_of(tuned):
    ((x,),) = vectors(1, K, seed=9)
    return [*map(relative_error, two_outputs(x), tuned(x))]


def test_cosine_holds_for_every_output():
    assert max(errors_of(tune(two_outputs, vectors(8, K), 1e-4, metric="cosine"))) ** 2 / 2 < 1e-4


@pytest.mark.parametrize("pin", [None, {1: "int16"}])
def test_under_top1_another_output_has_at_most_twice_the_first_ones_error(pin):
    first, second = errors_of(tune(two_outputs, vectors(16, K), 0.1, metric="top1", pin=pin))
    assert 0 < second < 2.3 * first


def test_a_site_that_a_function_ignores_is_no_worse_than_one_that_it_reads():
    tuned = tune(two_outputs, vectors(8, K), 1e-3, metric=lambda x, y: relative_error(x.value[0], y.value[0]))
    read, ignored = tuned.report.sites
    assert ignored.error <= read.error < 1e-3
    assert (read.assumption, "the metric shows no effect" in ignored.assumption) == (None, True)
