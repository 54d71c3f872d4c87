"""The verdict, the advice, and the reasons that the search gives."""

from dataclasses import replace

import pytest

from motune.report import Attempt, Candidate, Change, advice, verdict, wording
from motune.report.plans import plans_of
from motune.search.evaluator import Errors
from motune.search.findings import Ending, _no_gain, _objection
from motune.search.state import Search, Trial
from tests.report.examples import REPORT, SITE


@pytest.mark.parametrize(
    ("fields", "headline"),
    [
        ({}, "1.90× as fast as the original, and within the budget."),
        ({"speedup": 7.94, "speedup_over": "interpreter"}, "1.80× as fast as the same program compiled at full"),
        ({"speedup": 0.8}, "Slower than the original, at 0.80× its speed"),
        ({"speedup": 1.0, "holdout_error": 1.0}, "About as fast as the original, and over the budget."),
    ],
)
def test_the_headline(fields, headline):
    assert verdict.headline(replace(REPORT, **fields)).startswith(headline)


def test_a_budget_is_written_as_errors_are_and_loses_no_digit():
    assert [*map(wording.budget, (0.05, 0.00125, 0))] == ["5.0e-02", "1.25e-03", "0"]


@pytest.mark.parametrize(
    ("fastest", "other", "limit"),
    [(0.003, 0.001, "The budget"), (None, 0.001, "The budget"), (0.005, 0.001, "The CPU"), (0.003, 0.1, "Work that")],
)
def test_what_holds_the_speed_back(fastest, other, limit):
    site = replace(SITE, candidates=(SITE.candidates[0], Candidate("int8", fastest, 0.01)))
    assert advice.limit(replace(REPORT, sites=(site,), other_seconds=other)).startswith(limit)


def test_more_samples_help_a_plan_that_failed_by_its_margin():
    near = Attempt((Change(1, "int16", "int8"),), 0.003, 9e-4, False, bound=1.2e-3)
    report = replace(REPORT, attempts=(near, REPORT.attempts[1]))
    assert list(advice.samples(report, plans_of(report))) == [
        "Plan 1 is 100% faster, and failed only by its margin. More samples narrow that."
    ]


def test_a_reason_says_how_much_slower_a_level_is():
    assert [_no_gain(seconds, 1) for seconds in (1.67, 3, 1.01, 0.9)] == [
        "is 67% slower",
        "takes 3.0 times as long",
        "is not measurably faster",
        "is 10% faster, which is within the timing's noise",
    ]


def test_a_reason_shows_the_margin():
    search = Search(type("Evaluator", (), {"decisions": [None]})(), 5e-2)
    search.trials[1,] = Trial((1,), Errors((4.4e-2,), (5.2e-2,)), (0,))
    assert _objection(search, (1,), 0, Ending.FINISHED).startswith("gives 4.4e-02, but 5.2e-02 with the margin")
