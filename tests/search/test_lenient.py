import numpy as np
import pytest
from scipy.linalg import cholesky

import motune
from motune.backends.cpu import Target
from motune.errors import CheckError
from motune.ir.analysis.sites import execution_ids, sites
from motune.ir.plan import LEVEL, Choice, Plan
from motune.search import measured
from motune.search.evaluator import Cost, Profile
from motune.search.profiler import seconds_by_id
from tests.backends.harness import build, finalized

SECONDS = {"fp32": 4.0, "int16": 2.0, "int8": 1.0}


def draw(seed):
    return tuple(np.random.default_rng(seed).standard_normal((3, 32, 32), np.float32))


def residue(a, b):
    """About 1e-6 at fp32, 1e-3 at int16 and 1e-1 at int8."""
    return a @ b - (a[:, :, None] * b).sum(axis=1)


def indefinite(a, b, c):
    return cholesky(0.05 * np.eye(32, dtype=np.float32) + residue(a, b)).sum() * 0 + c @ c


def branch(a, b, c):
    return c @ c if abs(residue(a, b)).max() < 0.02 else c[0]


def out_of_range(a, b, c):
    return (c @ c)[(abs(residue(a, b)).max() * 50).astype(int) * 100]


def not_a_number(a, b, c):
    return np.linalg.svd(np.sqrt(0.02 + residue(a, b)), compute_uv=False).sum() * 0 + c @ c


PROGRAMS = [indefinite, branch, out_of_range, not_a_number]


@pytest.mark.parametrize("program", PROGRAMS)
def test_a_graph_without_errors_runs_to_its_end(program):
    graph = motune.trace(program, draw(0))
    graph = finalized(graph, Plan(tuple(Choice(LEVEL, site.key, "int8") for site in sites(graph))))
    with pytest.raises(CheckError):
        build(graph, Target.named(None), 1)(draw(0))
    seconds = seconds_by_id(build(graph, lenient=True), draw(0))
    assert all(seconds[id] > 0 for id in execution_ids(motune.trace(program, draw(0))).values())


@pytest.mark.parametrize("strategy", ["refine", "levelized"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_plan_that_fails_a_check_is_rejected_and_the_search_goes_on(program, strategy, monkeypatch):
    def steady(calls, decisions, *rest, real=measured.profile_levels):
        real(calls, decisions, *rest)
        return Profile([[Cost(SECONDS[name], 0.1) for name in d.choices] for d in decisions], 0.0)

    monkeypatch.setattr(measured, "profile_levels", steady)
    monkeypatch.setattr(
        measured.MeasuredEvaluator, "race", lambda _, plans: [1 / (1 + len(plan.choices)) for plan in plans]
    )
    tuned = motune.tune(program, map(draw, range(3, 11)), 0.1, levels=list(SECONDS), strategy=strategy, threads=1)
    sensitive, other = sorted(tuned.report.sites, key=lambda site: "a @ b" not in site.code)
    assert (sensitive.level, other.level != "fp32") == ("int16", True)
    assert not all(attempt.passed for attempt in tuned.report.attempts)
    if strategy == "refine":
        assert (sensitive.reason, other.level) == ("int8 makes the program fail one of its checks", "int8")
    np.testing.assert_allclose(tuned(*draw(2)), program(*draw(2)), atol=0.5)
