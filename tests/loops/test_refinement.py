import subprocess

import numpy as np
import pytest
import scipy.linalg

import motune
from motune.ir.control import Control
from motune.ir.ops import MatMul
from motune.ir.plan import REFINEMENT
from motune.search.measured import MeasuredEvaluator
from tests.loops.iterations import conditioned

N = 150


def by_cholesky(a, b):
    factor = np.linalg.cholesky(a)
    return scipy.linalg.solve_triangular(factor.T, scipy.linalg.solve_triangular(factor, b, lower=True))


SOLVERS = {
    "solve": lambda a, b: np.linalg.solve(a, b),
    "lu_solve": lambda a, b: scipy.linalg.lu_solve(scipy.linalg.lu_factor(a), b),
    "pos": lambda a, b: scipy.linalg.solve(a, b, assume_a="pos"),
    "cho_solve": lambda a, b: scipy.linalg.cho_solve(scipy.linalg.cho_factor(np.tril(a), lower=True), b),
    "by_cholesky": by_cholesky,
}


@pytest.fixture(autouse=True)
def refinement_wins(monkeypatch):
    def race(_, plans):
        return np.array([1 / (1 + len(plan.of_kind(REFINEMENT))) for plan in plans])

    monkeypatch.setattr(MeasuredEvaluator, "race", race)


def system(condition, seed=0, columns=()):
    rng = np.random.default_rng(seed)
    a = conditioned(rng, N, condition, symmetric=True)
    return (a + a.T) / 2, rng.normal(size=(N, *columns))


def backward(a, x, b):
    return np.abs(b - a.astype(np.longdouble) @ x).max() / (np.linalg.norm(a, np.inf) * np.abs(x).max())


def refined(function, columns=()):
    tuned = motune.tune(function, [system(1e3, seed, columns) for seed in range(2)], 1e-10, levels=["fp32"], threads=1)
    assert "factorises at fp32" in tuned.report.sites[0].correction
    return tuned


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("name", SOLVERS)
def test_a_refined_solve_is_backward_stable_at_any_condition(name):
    tuned = refined(SOLVERS[name], columns=(3,) if name == "pos" else ())
    outside = (op for op in tuned._first.finalized.ops if not isinstance(op.operator, Control))
    assert {x.type.dtype for op in outside for x in op.walk() if isinstance(x.operator, MatMul)} == {np.dtype("f4")}
    for condition in (1, 1e3, 1e6, 1e7, 1e8, 1e12):
        a, b = system(condition, 5, (3,) if name == "pos" else ())
        assert backward(a, tuned(a, b), b) <= max(10 * backward(a, SOLVERS[name](a, b), b), 2e-16)
    assert tuned.fallbacks == 0


def test_it_holds_outside_the_range_of_float32_and_where_rows_differ_in_scale():
    tuned, (a, b) = refined(SOLVERS["solve"]), system(1e3, 5)
    small = np.where(np.arange(N) < N // 2, 1, 1e-14)
    blocks = scipy.linalg.block_diag(np.eye(N // 2), conditioned(np.random.default_rng(0), N // 2, 1e6))
    for matrix, side in ((a * 1e200, b), (a * 1e-200, b * 1e-250), (a, b * 0), (blocks * small[:, None], b * small)):
        np.testing.assert_allclose(tuned(matrix, side), np.linalg.solve(matrix, side), rtol=1e-7)


@pytest.mark.filterwarnings("ignore::motune.MotuneWarning")
def test_a_singular_matrix_raises_as_in_numpy():
    a, b = system(1e3)
    a[5] = a[:, 5] = 0
    with pytest.raises(np.linalg.LinAlgError):
        refined(SOLVERS["solve"])(a, b)


def test_it_is_saved_and_exported(tmp_path):
    tuned, (a, b) = refined(SOLVERS["solve"]), system(1e4, 5)
    tuned.save(tmp_path / "solve.motune")
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)
    subprocess.run([tuned.export(tmp_path / "solve"), "a.npy", "b.npy", "-o", "out"], cwd=tmp_path, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "out" / "0.npy"), tuned(a, b))
    np.testing.assert_array_equal(motune.load(tmp_path / "solve.motune")(a, b), tuned(a, b))
