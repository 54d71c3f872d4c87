"""What a search leaves in its report. Errors are real; times come from a table, so plans are certain."""

import numpy as np
import pytest

import motune
from tests.driver.harness import chain, squares, tune

pytestmark = pytest.mark.usefixtures("steady_times")


@pytest.fixture
def mixed():
    return tune(chain, squares(4), 1.5e-2)


def test_the_report_stands_alone(mixed):
    report = mixed.report
    assert [site.reads for site in report.sites] == [(), (1,), (2,), (3,)]
    assert motune.Report.from_json(report.to_json()) == report


def test_the_attempts_replay_to_whole_plans(mixed):
    report = mixed.report
    plans = [list(plan.values()) for plan in report.plans()]
    assert plans[:2] == [["fp32"] * 4, ["int8"] * 4]
    assert report.attempts[plans.index([site.level for site in report.sites])].error == report.error
    alone = report.attempts[plans.index(["fp32", "int8", "fp32", "fp32"])]
    assert report.sites[1].candidates[-1].output_error == alone.error


def test_error_shares_follow_what_reaches_the_output():
    def weighted(a, b):
        return 3 * (a @ b) + b @ a + 5 * (a @ a)

    report = tune(weighted, squares(2), 7e-3).report
    assert [site.level for site in report.sites] == ["int8", "int8", "int16"]
    assert [site.error_share for site in report.sites] == pytest.approx([0.9, 0.1, 0], abs=0.04)


def test_many_sites_share_the_error_by_their_ratings():
    weights = [w / 4 for (w,) in squares(20, arrays=1, n=16)]

    def sums(x):
        return sum((x * 1.2**number) @ w for number, w in enumerate(weights))

    shares = [site.error_share for site in tune(sums, squares(2, arrays=1, n=16), 4e-3, levels=["int8"]).report.sites]
    assert len(shares) == len(weights)
    assert sum(shares) == pytest.approx(1, abs=0.01)


def test_no_share_is_made_up_where_no_site_ran_alone():
    assert [site.error_share for site in tune(chain, squares(1), 1.0).report.sites] == [None] * 4


@pytest.mark.parametrize("is_held_out", [False, True])
def test_the_comparison_is_of_the_worst_output_of_a_held_out_sample(is_held_out):
    def update(a, b):
        b[:] = a @ b
        return a + 1

    samples = squares(2, n=16)
    tuned = tune(update, samples[:1], 0.1, holdout=samples[1:] if is_held_out else None)
    a, b = squares(2, n=16)[is_held_out]
    np.testing.assert_array_equal(samples[is_held_out][1], b)
    expected = a @ b
    tuned(a, b)
    comparison = tuned.report.comparison
    assert (comparison.output, comparison.held_out) == (1, is_held_out)
    np.testing.assert_array_equal(comparison.points, np.stack([expected.ravel(), b.ravel()], axis=1))


def test_repairs_name_the_sites_that_moved():
    repair, *_ = tune(chain, squares(1), 1.2e-2, strategy="levelized").report.repairs
    assert repair.changes
    assert all(change.site <= max(repair.blamed) and change.before != change.after for change in repair.changes)


def test_the_size_is_near_linear_along_a_residual_stream():
    def size(layers):
        weights = [w / 32 for (w,) in squares(layers, arrays=1, n=16)]

        def residual(x):
            for w in weights:
                x = x + x @ w
            return x

        report = tune(residual, squares(1, arrays=1, n=16), 1e-3, levels=["int8"]).report
        assert report.attempts[1:]
        return sum(len(site.reads) for site in report.sites) + sum(len(a.changes) for a in report.attempts)

    assert size(60) < 4.5 * size(20)
