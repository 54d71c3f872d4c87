"""Loops that converge, under plans. The levels are given, since which is fastest depends on the machine."""

import subprocess
from dataclasses import replace

import numpy as np
import pytest

import motune
from motune.ir.control import Loop
from motune.ir.ops import MatMul
from motune.ir.plan import SCHEDULE, Choice, Plan
from motune.search.corrections import Corrections
from motune.search.measured import MeasuredEvaluator
from tests.loops.iterations import PROBLEMS, conditioned, mcweeny, newton_schulz, sinkhorn

pytestmark = pytest.mark.filterwarnings("ignore::motune.MotuneWarning")
N = 48


def relative(x, expected):
    return np.linalg.norm(x - expected) / np.linalg.norm(expected)


def problems(function, *hardness, seed=0):
    rng = np.random.default_rng(seed)
    return [PROBLEMS[function](rng, N, each) for each in hardness]


@pytest.fixture
def corrections_win(monkeypatch):
    """A race is won by the plan with the most levels in its schedules."""
    monkeypatch.setattr(MeasuredEvaluator, "race", lambda _, plans: np.array([_pace(plan) for plan in plans]))
    monkeypatch.setattr(Corrections, "_in_float32", lambda _, best: best)


def _pace(plan):
    return 1 / (1 + sum(1 + each.name.count(",") for each in plan.choices if each.kind == SCHEDULE))


@pytest.mark.parametrize("function", PROBLEMS)
def test_an_iteration_holds_its_budget_at_other_trip_counts(function, tmp_path, monkeypatch):
    tuned = motune.tune(function, problems(function, 1, 2, 3), 1e-3, levels=["fp32", "int16"], threads=1)
    assert any(isinstance(op.operator, Loop) for op in tuned.graph.ops)
    tuned.save(tmp_path / "it.motune")
    loaded, executable = motune.load(tmp_path / "it.motune"), tuned.export(tmp_path / "it")
    monkeypatch.setattr("motune.frontends.numpy.program.trace", None)
    for arguments in problems(function, 0.5, 6, 20, seed=1):
        for number, array in enumerate(arguments):
            np.save(tmp_path / f"{number}.npy", array)
        subprocess.run(
            [executable, *(f"{n}.npy" for n in range(len(arguments))), "-o", "out"], cwd=tmp_path, check=True
        )
        for result in (tuned(*arguments), loaded(*arguments), np.load(tmp_path / "out" / "0.npy")):
            assert relative(result, function(*arguments)) <= 1e-3


@pytest.mark.parametrize("level", ["fp32", "int16", "int8"])
@pytest.mark.parametrize("function", PROBLEMS)
def test_a_level_that_cannot_pass_the_test_still_ends(function, level):
    sample, call = problems(function, 1, 1)
    error = relative(motune.compile(function, sample, level=level, guard=False)(*call), function(*call))
    assert error < max(1e3 * motune.levels.level_named(level).nominal_error, 1e-3)


def test_a_loop_with_no_measure_of_progress_ends_too():
    def settle(a, x):
        while not np.array_equal(np.round(y := a @ x + 1, 9), np.round(x, 9)):
            x = y
        return x

    a, x = conditioned(np.random.default_rng(0), N, 10) * 0.9, np.zeros(N)
    compiled = motune.compile(settle, (a, x), level="int8")
    np.testing.assert_allclose(compiled(a, x), settle(a, x), atol=0.2)


def test_a_schedule_gives_full_accuracy_and_is_saved(corrections_win, tmp_path):
    tuned = motune.tune(newton_schulz, problems(newton_schulz, 1, 2, 3), 1e-9, levels=["fp32", "int16"], threads=1)
    assert {site.correction for site in tuned.report.sites} == {
        "its loop runs at int16, then fp32, and ends at its own precision"
    }
    levels = {op.operator.level for op in tuned._first.finalized.walk() if isinstance(op.operator, MatMul)}
    assert levels == {"int16", "fp32", "fp64"}
    assert str(motune.parse(text := str(tuned._first.finalized))) == text
    tuned.save(tmp_path / "inverse.motune")
    loaded = motune.load(tmp_path / "inverse.motune")
    for (a,) in problems(newton_schulz, 0.5, 5, seed=1):
        assert relative(loaded(a), np.linalg.inv(a)) < 1e-9
    assert loaded.fallbacks == 0

    a = conditioned(np.random.default_rng(0), N, 1e9)
    np.testing.assert_array_equal(loaded(a), motune.compile(newton_schulz, (a,))(a))
    assert "iterations.py:14: this loop does not converge" in loaded.last_fallback


def test_an_iteration_that_keeps_its_errors_gets_no_schedule(corrections_win):
    tuned = motune.tune(mcweeny, problems(mcweeny, 1, 2), 1e-2, levels=["fp32", "int16"], threads=1)
    assert not any(site.correction for site in tuned.report.sites)


def test_a_false_fixed_point_of_a_low_level_does_not_end_a_schedule():
    def jacobi(a, b):
        x = np.zeros_like(b)
        while True:
            x, old = a @ x + b, x
            if np.abs(x - old).max() < 1e-13:
                return x

    a, b = conditioned(np.random.default_rng(0), N, 10) * 0.3, np.ones((N, 2))
    variant = motune.compile(jacobi, (a, b))._first
    (loop,) = (op.operator for op in variant.prepared.ops if isinstance(op.operator, Loop))
    compiler = replace(variant.compiler, plan=Plan((Choice(SCHEDULE, loop.key, "int8,fp32"),)))
    assert relative(compiler.compile(variant.capture).executable([a, b])[0], jacobi(a, b)) < 1e-12


def test_a_count_of_iterations_that_is_returned_keeps_the_loop_exact(corrections_win):
    def counted(a):
        x = a.T / (np.linalg.norm(a, 1) * np.linalg.norm(a, np.inf))
        for iteration in range(100):  # noqa: B007
            residual = np.eye(len(a)) - a @ x
            if np.linalg.norm(residual) < 1e-10:
                break
            x = x + x @ residual
        return x, iteration

    tuned = motune.tune(counted, problems(newton_schulz, 1, 2), 1e-6, levels=["fp32"], threads=1)
    assert all(tuned(*call)[1] == counted(*call)[1] for call in problems(newton_schulz, *np.linspace(1, 9, 12)))


def test_a_loop_may_take_no_iteration_at_all():
    cost, p, q = problems(sinkhorn, 1)[0]

    def shrink(x):
        while np.linalg.norm(x) > 1:
            x = cost @ x / 1000
        return x

    compiled = motune.compile(shrink, (p * 1e6,), level="fp32", guard=True)
    np.testing.assert_allclose(compiled(q), q)
    assert compiled.fallbacks == 0


def recur(w, inputs):
    h = np.zeros((len(w), 4))
    for x in inputs:
        h = np.tanh(w @ h + x)
    return h


def test_the_guard_follows_errors_through_the_iterations_of_a_counted_loop():
    rng = np.random.default_rng(0)
    w, inputs = rng.normal(size=(N, N)) / N**0.5, rng.normal(size=(3, 1500, N, 4))
    compiled = motune.compile(recur, (w * 0.5, inputs[0]), level="int16", guard=True)
    assert [site.executions for site in compiled.report.sites] == [1]
    assert 1e-6 < relative(compiled(w * 0.5, inputs[1]), recur(w * 0.5, inputs[1])) < 1e-3
    assert compiled.fallbacks == 0
    # With such weights the recurrence is chaotic.
    np.testing.assert_array_equal(compiled(w * 9, inputs[2]), motune.compile(recur, (w, inputs[2]))(w * 9, inputs[2]))
    assert compiled.fallbacks == 1


def test_a_branch_near_a_tie_falls_back_and_a_clear_one_does_not():
    def clipped(a, x, limit):
        y = a @ x
        if np.linalg.norm(y) > limit:
            y = a.T @ y
        return y

    a, x = np.random.default_rng(0).normal(size=(2, N, N))
    compiled, length = motune.compile(clipped, (a, x, 1.0), level="int8", guard=True), float(np.linalg.norm(a @ x))
    assert relative(compiled(a, x, length * 2), a @ x) < 0.03
    assert compiled.fallbacks == 0
    assert relative(compiled(a, x, length * (1 - 1e-9)), a.T @ a @ x) < 1e-12
    assert compiled.fallbacks == 1


def test_a_tolerance_that_is_itself_a_choice_is_still_watched():
    def iterate(a, b):
        x = np.zeros_like(b)
        for _ in range(500):
            x, old = a @ x + b, x
            is_done = np.linalg.norm(x - old) <= 1e-4 * max(1.0, np.linalg.norm(old))
            if is_done:
                break
        return x

    a, b = conditioned(np.random.default_rng(0), N, 10) * 0.5, np.ones((N, 4))
    compiled = motune.compile(iterate, (a, b), level="fp32", guard=True)
    assert [op.operator.watch for op in compiled._first.finalized.ops if isinstance(op.operator, Loop)] == [
        "converging"
    ]
    assert relative(compiled(a, b), iterate(a, b)) < 1e-5
    assert compiled.fallbacks == 0
