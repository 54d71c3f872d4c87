"""Searches through the public API. Kernels and errors are real; times come from a table, so plans are certain."""

import copy
import gc
import itertools
import math
import re

import numpy as np
import pytest

import motune
from benchmarks.steady import SECONDS
from motune.frontends.numpy import FunctionProgram
from motune.search.measured import MeasuredEvaluator
from tests.driver.harness import chain, draw, squares, tune

pytestmark = pytest.mark.usefixtures("steady_times")


def levels(tuned):
    return [site.level for site in tuned.report.sites]


def error_of(tuned, program, sample):
    expected = program(*sample).astype(float)
    return np.linalg.norm(tuned(*sample) - expected) / np.linalg.norm(expected)


def product(a, b):
    return a @ b


@pytest.mark.parametrize("strategy", ["refine", "levelized"])
@pytest.mark.parametrize(("budget", "level"), [(5e-2, "int8"), (1e-3, "int16"), (1e-5, "fp32")])
def test_the_budget_sets_the_level_and_holds_on_fresh_inputs(strategy, budget, level):
    tuned = tune(chain, squares(4), budget, strategy=strategy)
    assert levels(tuned) == [level] * 4
    assert max(tuned.report.error, tuned.report.holdout_error) <= budget
    assert all(error_of(tuned, chain, sample) <= budget for sample in squares(10, seed=1))


def test_a_budget_in_between_gives_a_mixed_plan():
    report = tune(chain, squares(3), 1.5e-2).report
    assert {site.level for site in report.sites} == {"int8", "int16"}
    assert report.runs <= 2 * 4 + 10
    assert report.holdout_error is None
    assert all(site.reason.startswith(("int8 ", "int8r ")) for site in report.sites if site.level == "int16")
    assert report.precision_speedup == 16 / sum(SECONDS[site.level] for site in report.sites)
    assert min(a.seconds for a in report.attempts if a.passed) == 1 + sum(s.seconds for s in report.sites)


def test_the_reported_error_is_the_real_one():
    samples = squares(3)
    tuned = tune(chain, samples, 5e-2)
    assert tuned.report.error == pytest.approx(max(error_of(tuned, chain, sample) for sample in samples))


@pytest.mark.parametrize("budget", np.geomspace(8e-3, 2.5e-2, 4))
def test_one_sample_leaves_a_margin_for_fresh_inputs(budget):
    tuned = tune(chain, squares(1), budget)
    assert all(error_of(tuned, chain, sample) <= budget for sample in squares(30, seed=1))


def test_the_published_levels_in_the_published_number_of_runs():
    tuned = tune(chain, squares(1), 5e-2, strategy="levelized", levels=["int8", "fp16", "fp32"])
    # One more looks for silent sites.
    assert tuned.report.runs == 4 + 3 + 1
    assert [c.level for c in tuned.report.sites[0].candidates] == ["fp32", "fp16", "int8"]


def test_a_loop_is_one_site_per_line():
    def loop(a, b):
        for _ in range(2):
            c = a @ b
            d = c @ b
            a = np.tanh(d @ b / 512)
        return a

    tuned = tune(loop, squares(1), 1e-2, strategy="levelized")
    assert re.findall(r"\b\d_\d\b", str(tuned.graph)) == ["1_1", "2_1", "3_1", "1_2", "2_2", "3_2"]
    assert set(motune.related(tuned.graph).edges) == {(1, 2), (2, 3), (3, 1)}
    assert [site.executions for site in tuned.report.sites] == [2, 2, 2]


def test_a_difference_of_nearly_equal_products_keeps_its_precision():
    def distances(x, y, w):
        squared = (x * x).sum(axis=1)[:, None] + (y * y).sum(axis=1) - 2 * (x @ y.T)
        return squared @ w @ w

    samples = [(x + 30, y + 30, w) for x, y, w in squares(4, arrays=3)]
    tuned = tune(distances, samples[:3], 5e-2)
    assert levels(tuned)[0] != "int8"
    assert levels(tuned)[1:] == ["int8", "int8"]
    assert error_of(tuned, distances, samples[3]) <= 5e-2


@pytest.mark.parametrize("strategy", ["refine", "levelized"])
def test_a_factorisation_that_turns_indefinite_is_rejected(strategy):
    def cholesky_diagonal(x):
        gram, total = x @ x.T, 0
        for _ in range(len(x)):
            pivot = np.sqrt(gram[:1, :1])
            column = gram[1:, :1] / pivot
            gram, total = gram[1:, 1:] - column * column.T, total + pivot
        return total

    def nearly_singular(x):
        y = x.copy()
        y[1:] = x[0] + 1e-4 * x[1:]
        return y

    x = nearly_singular(draw(1, (6, 64), dtype=np.float64)[0][0])
    tuned = tune(cholesky_diagonal, [(x,)], 1e-2, strategy=strategy)
    assert any(math.isinf(attempt.error) for attempt in tuned.report.attempts)
    assert error_of(tuned, cholesky_diagonal, (x,)) <= 1e-2


@pytest.mark.parametrize("masked", [-1e10, -3.4e38, -np.inf])
def test_masked_scores_then_softmax(masked):
    mask = np.triu(np.full((64, 64), masked, np.float32), 1)

    def attention(q, k):
        scores = q @ k.T / 8 + mask
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return weights / weights.sum(axis=-1, keepdims=True)

    tuned, (fresh,) = tune(attention, squares(2), 5e-2), squares(1, seed=1)
    assert levels(tuned) == ["int8"]
    assert error_of(tuned, attention, fresh) <= 5e-2
    assert not np.triu(tuned(*fresh), 1).any()


@pytest.mark.parametrize("scale", [1e-100, 1e100])
def test_results_near_the_ends_of_float64(scale):
    samples = [(a * scale, b * scale) for a, b in squares(2, dtype=np.float64)]
    assert levels(tune(product, samples, 1e-3)) == ["int16"]


def test_all_zeros_have_a_defined_error():
    assert tune(product, [(np.zeros((8, 8), np.float32),) * 2], 0).report.error == 0


def test_a_nan_in_a_sample_is_left_out_of_the_error():
    ((a, b),) = squares(1)
    a[3, 5] = np.nan
    assert 0 < tune(product, [(a, b)], 5e-2).report.error <= 5e-2


@pytest.mark.parametrize("strategy", ["refine", "levelized"])
@pytest.mark.parametrize("budget", [0, -1e-3, math.nan, 1e-12])
def test_an_unreachable_budget_names_one_that_works(budget, strategy):
    samples = squares(4)
    with pytest.raises(motune.MotuneError, match="smallest attainable budget is") as caught:
        tune(chain, samples, budget, strategy=strategy)
    assert levels(tune(chain, samples, float(str(caught.value).split()[-1]))) == ["fp32"] * 4


@pytest.mark.parametrize("strategy", ["refine", "levelized"])
def test_a_program_without_products(strategy):
    tuned = tune(lambda a, b: a + b, squares(1), 0, strategy=strategy)
    assert (tuned.report.sites, tuned.report.error) == ((), 0)


def test_an_output_that_must_match_exactly_keeps_its_product_precise():
    def signs(a, b):
        return (a @ b > 0), b @ a

    assert levels(tune(signs, squares(1), 5e-2, levels=["int8"])) == ["fp32", "int8"]


@pytest.mark.parametrize(
    ("metric", "budget", "level"),
    [("max_abs", 1, "int8"), ("max_abs", 2e-2, "int16"), ("cosine", 1e-3, "int8"), ("cosine", 1e-6, "int16")],
)
def test_other_metrics(metric, budget, level):
    tuned = tune(product, squares(2), budget, metric=metric)
    assert (levels(tuned), tuned.report.metric) == ([level], metric)


def test_top1():
    samples = draw(2, (512, 64), (64, 10))
    assert levels(tune(product, samples, 0.1, metric="top1")) == ["int8"]
    tuned = tune(product, samples, 0, metric="top1")
    assert all((tuned(a, b).argmax(-1) == (a @ b).argmax(-1)).all() for a, b in samples)
    assert levels(tuned) != ["int8"]


def accumulate(c, a, b):
    c += a @ b
    return {"trace": c.sum()}


@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_custom_metric_sees_outcomes_and_cannot_touch_the_samples(by_keyword):
    (sample,) = squares(1, arrays=3)
    first = "c" if by_keyword else 0
    sample = dict(zip("cab", sample, strict=True)) if by_keyword else sample
    before = copy.deepcopy(sample)

    def drift(reference, result):
        np.testing.assert_equal(result.inputs, before)
        assert result.value["trace"] == pytest.approx(result.arguments[first].sum(), abs=1e-2)
        error = np.abs(result.arguments[first] - reference.arguments[first]).max()
        result.inputs[first][:] = reference.arguments[first][:] = np.nan
        return error

    tuned = tune(accumulate, [sample], 2e-2, metric=drift)
    assert (levels(tuned), tuned.report.metric) == (["int16"], "drift")
    np.testing.assert_equal(sample, before)


@pytest.mark.parametrize("strategy", ["refine", "levelized"])
def test_mutated_arguments_count_as_outputs(strategy):
    def update(c, a, b):
        c[:32] -= a[:32] @ b

    samples = squares(4, arrays=3)
    before = copy.deepcopy(samples)
    assert levels(tune(update, samples, 1e-3, strategy=strategy)) == ["int16"]
    np.testing.assert_equal(samples, before)


def test_a_candidate_that_breaks_a_custom_metric_is_rejected():
    def brittle(reference, result):
        if np.abs(reference.value - result.value).max() > 2e-2:
            raise np.linalg.LinAlgError("singular")
        return 0.0

    assert levels(tune(product, squares(1), 1, metric=brittle)) == ["int16"]


def test_levels_limit_the_candidates():
    assert levels(tune(product, squares(1), 1, levels=["bf16"])) == ["bf16"]
    assert levels(tune(product, squares(1), 1, levels=[])) == ["fp32"]
    assert tune(product, squares(1), 1, levels=["fp16"]).report.sites[0].reason.startswith(("fp16 is ", "fp16 takes "))
    assert levels(tune(product, squares(1, dtype=np.float64), 1e-5)) == ["fp32"]


def test_pins_hold_and_count_against_the_budget():
    tuned = tune(chain, squares(1), 5e-2, pin={2: "fp32", 3: "fp16"})
    assert levels(tuned) == ["int8", "fp32", "fp16", "int8"]
    assert tuned.report.sites[1].reason == "the site is pinned"
    with pytest.raises(motune.MotuneError, match="with the pinned levels"):
        tune(chain, squares(1), 1e-3, pin={1: "int8"})


def with_outlier(a, b):
    a, b = a.copy(), b.copy()
    a[:, 0] *= 100
    b[0] /= 100
    return a, b


def test_a_plan_that_fails_on_held_out_samples_is_tightened():
    hard = with_outlier(*squares(1, seed=1)[0])
    tuned = tune(product, squares(2), 5e-2, holdout=[hard])
    assert error_of(tuned, product, hard) <= 5e-2
    assert (tuned.report.holdout_error, tuned.report.holdout_used) == (None, True)
    assert "held-out" in str(tuned.report)


def test_the_seed_picks_a_quarter_that_the_search_never_sees():
    samples = [(a + index, b) for index, (a, b) in enumerate(squares(8, n=16))]

    def seen_once(seed):
        seen = []
        tune(product, samples, 1, metric=lambda r, _: seen.append(round(r.inputs[0].mean())) or 0, seed=seed)
        return {index for index in range(8) if seen.count(index) == 1}

    assert len(seen_once(0)) == 2
    assert seen_once(0) == seen_once(0) != seen_once(1)


def test_samples_of_different_shapes_are_all_used():
    hard = with_outlier(*draw(1, (20, 48), (48, 30))[0])
    tuned = tune(product, [*squares(2), hard], 5e-2)
    assert levels(tuned) == ["int16"]
    assert error_of(tuned, product, hard) <= 5e-2


@pytest.mark.parametrize("holdout", [False, True])
def test_a_site_that_only_a_later_sample_reaches_is_reported(holdout):
    def branching(a, b):
        if len(a) < 64:
            b = b.T @ b
        return a @ b

    first, later = squares(1), squares(1, n=32)
    tuned = tune(
        branching, first if holdout else first + later, 5e-2, holdout=later if holdout else None, levels=["int8"]
    )
    assert [site.code for site in tuned.report.sites] == ["return a @ b", "b = b.T @ b"]
    assert levels(tuned) == ["int8", "fp32" if holdout else "int8"]


def test_the_trace_is_checked_on_every_sample(monkeypatch):
    checked, check, samples = set(), FunctionProgram.check, squares(6)

    def spy(program, capture, call):
        checked.add(id(call.args[0]))
        return check(program, capture, call)

    monkeypatch.setattr(FunctionProgram, "check", spy)
    tune(product, samples[:5], 1, holdout=samples[5:])
    assert checked == {id(a) for a, _ in samples}


def test_no_time_gives_the_verified_full_precision_plan():
    tuned = tune(chain, squares(4), 5e-2, time_limit=0)
    assert (levels(tuned), tuned.report.stopped_by) == (["fp32"] * 4, "time_limit")
    assert tuned.report.error < 1e-5


def interrupting(*calls):
    count = itertools.count(1)

    def metric(reference, result):
        if next(count) in calls:
            raise KeyboardInterrupt
        return np.linalg.norm(reference.value - result.value) / np.linalg.norm(reference.value)

    return metric


@pytest.mark.parametrize(("call", "level"), [(1, "fp32"), (2, "fp32"), (4, "int16")])
def test_ctrl_c_returns_the_best_valid_plan_so_far(call, level):
    tuned = tune(chain, squares(1), 1.5e-2, metric=interrupting(call))
    assert (levels(tuned), tuned.report.stopped_by) == ([level] * 4, "interrupt")


def test_a_second_ctrl_c_gets_out():
    with pytest.raises(KeyboardInterrupt):
        tune(chain, squares(1), 1.5e-2, metric=interrupting(1, 2))


def test_a_plan_that_does_not_speed_up_the_whole_program_is_dropped(monkeypatch):
    monkeypatch.setattr(MeasuredEvaluator, "race", lambda _, plans: [1 + len(plan.choices) for plan in plans])
    report = tune(chain, squares(1), 5e-2).report
    assert {(s.level, s.reason) for s in report.sites} == {("fp32", "int16 does not speed up the whole program")}
    assert (report.precision_speedup, report.error < 1e-5) == (1, True)


def test_the_garbage_collector_is_left_as_it_was():
    before = gc.get_threshold(), gc.get_freeze_count()
    with pytest.raises(motune.MotuneError, match="samples is empty"):
        motune.tune(product, [], 1e-3)
    assert (gc.get_threshold(), gc.get_freeze_count()) == before
