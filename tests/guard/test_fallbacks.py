"""What a user hears of fallbacks, and the audit."""

import re
import warnings

import numpy as np
import pytest

import motune
from motune.search.metrics import relative_error
from tests.guard.programs import close_fit, draw, outlier, pinned, product, residual, update

pytestmark = [pytest.mark.usefixtures("steady_times"), pytest.mark.filterwarnings("error::motune.MotuneWarning")]


def test_the_last_fallback_names_the_line_that_added_most():
    def program(a, b, c):
        first = a @ b
        second = c @ c
        return first + second

    tuned, (a, b, c) = pinned(program, count=3), draw(9, 3)
    tuned(*outlier(a, b), c)
    pattern = (
        r"test_fallbacks.py:\d+: first = a @ b: site 1 at int8: the error of output 0 is predicted at \d+\S* times"
    )
    assert re.search(pattern, tuned.last_fallback)


def test_another_branch_is_a_cause_too():
    tuned = motune.compile(lambda a, b: a @ b if a[0, 0] > 0 else b, (abs(draw(0)[0]), draw(0)[1]))
    tuned(-abs(draw(0)[0]), draw(0)[1])
    assert "test_fallbacks.py" in tuned.last_fallback


def test_a_warning_comes_once_when_most_recent_calls_fall_back():
    tuned = pinned(residual, count=3)
    for _ in range(10):
        tuned(*draw(9, 3)), tuned(*close_fit(9))
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(20):
            tuned(*close_fit(9))
    (warning,) = caught
    assert (warning.category, warning.filename, tuned.fallbacks) == (motune.MotuneWarning, __file__, 30)
    assert "return a @ b - c" in str(warning.message)


def worst_row(reference, result):
    return max(map(relative_error, reference.value, result.value))


def test_an_audit_finds_what_no_estimate_sees(tmp_path):
    pinned(product, 0.1, metric=worst_row).save(tmp_path / "f.motune")
    loaded = motune.load(tmp_path / "f.motune", audit=3, metric=worst_row)
    a, b = draw(9)
    a[0], b[0] = a[0] / 100, 0
    a[0, 0] = 3
    for tuned in (pinned(product, 0.1, metric=worst_row, audit=3), loaded):
        for _ in range(3):
            tuned(*draw(8))
        assert min(max(map(relative_error, a @ b, tuned(a, b))) for _ in range(2)) > 0.3
        assert tuned.fallbacks == 0
        with pytest.warns(motune.MotuneWarning, match="an audit found an error of .* under worst_row") as caught:
            assert max(map(relative_error, a @ b, tuned(a, b))) < 1e-5
        assert (caught[0].filename, tuned.fallbacks) == (__file__, 1)


def test_an_audited_call_writes_once():
    tuned, (a, b, c) = pinned(update, count=3, audit=1, guard=False), draw(9, 3)
    expected = c - a @ b
    tuned(a, b, c)
    assert relative_error(expected, c) < 1e-5
    with pytest.warns(motune.MotuneWarning, match="over the budget of 0.05"):
        tuned(*close_fit(9))


def test_an_audit_of_top1_takes_the_share_over_many_calls():
    tuned = pinned(product, 0.1, metric="top1", audit=1, guard=False)
    a, b = draw(9)
    for row in np.concatenate([a, draw(8)[0]]):
        tuned(row[None], b)
    assert tuned.fallbacks == 0
    with pytest.warns(motune.MotuneWarning, match="under top1"):
        tuned(*outlier(a, b))


def test_an_audit_needs_a_count_a_budget_and_its_metric(tmp_path):
    with pytest.raises(motune.MotuneError, match="audit is 0, and must be an int of at least 1"):
        pinned(product, audit=0)
    motune.compile(product, draw(0)).save(path := tmp_path / "f.motune")
    with pytest.raises(motune.MotuneError, match="no budget to audit it against"):
        motune.load(path, audit=1)
    pinned(product, 0.1, metric=worst_row).save(path)
    with pytest.raises(motune.MotuneError, match=r"'worst_row'.*pass that function as metric="):
        motune.load(path, audit=1)
