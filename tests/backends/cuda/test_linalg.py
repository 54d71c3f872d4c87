import numpy as np
import pytest
import scipy.linalg

from motune.ir.ops import Cholesky, PanelLU
from motune.ir.types import TensorType
from tests.backends.cuda.harness import assert_close, compiled, definite, run
from tests.driver.harness import draw


@pytest.mark.parametrize(("batch", "n"), [((), 300), ((2,), 270)])
def test_factorisations(gpu, batch, n):
    def program(a, b, sides):
        return np.linalg.cholesky(a), np.linalg.solve(b, sides)

    sample = definite(n, float, batch), *draw(1, (*batch, n, n), (*batch, n, 3), dtype=float)[0]
    assert_close(compiled(program, sample)(*sample), program(*sample), 1e-10)


def test_every_form_of_a_triangular_solve(gpu):
    def program(a, b):
        options = [{"lower": lower, "unit_diagonal": lower, "check_finite": False} for lower in (False, True)]
        pairs = [(x, y) for x in (a, a.T, a[::-1, ::-1]) for y in (2 * b[:, :5], 2 * b[:5].T)]
        return [scipy.linalg.solve_triangular(x, y, **each) for x, y in pairs for each in options]

    ((a, b),) = draw(1, (12, 12), (12, 12))
    sample = a / 4 + np.eye(12, dtype=a.dtype), b
    assert_close(compiled(program, sample)(*sample), program(*sample), 1e-5)


@pytest.mark.parametrize("entry", [-1, 0, np.nan])
def test_a_matrix_that_cusolver_fails_on_gets_the_interpreter_s_result(gpu, entry):
    a = definite(12, float)
    a[5], a[:, 5], a[5, 5] = 0, 0, entry
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(run(Cholesky(), a), Cholesky().evaluate(a))
    if entry == 0:
        found = run(PanelLU(), a)
        for extract, expected in zip(PanelLU().extracts(TensorType.of(a)), PanelLU().results(a), strict=True):
            np.testing.assert_allclose(extract.evaluate(found), expected)


def test_bad_matrices_raise(gpu):
    a = definite(12, float)
    for function in (np.linalg.cholesky, np.linalg.inv):
        with pytest.raises(np.linalg.LinAlgError):
            compiled(function, (a,))(gpu.to_device(a * (np.arange(12) != 5)))


def test_a_failure_that_potrf_does_not_report_still_raises(double):
    double.nvidia.potrf_reports = False
    tuned = compiled(np.linalg.cholesky, (definite(12),))
    with pytest.raises(np.linalg.LinAlgError):
        tuned(double.to_device(-definite(12)))


@pytest.mark.parametrize(("level", "tolerance"), [(None, 1e-6), ("fp16", 1e-4)])
def test_a_cholesky_of_1024_is_under_100_launches(double, level, tolerance):
    a, found = definite(1024), []
    tuned = compiled(np.linalg.cholesky, (a,), level, guard=True)
    launches = double.count(lambda: found.append(tuned(a)))
    assert len(launches) < 100
    assert {"potrf", "trsm", "gemm"} <= {*launches}
    assert (double.stalls, tuned.fallbacks, len(tuned.report.sites)) == (1, 0, 2)
    assert_close(found, [np.linalg.cholesky(a)], tolerance)


def test_an_lu_of_1024_is_under_100_launches(double):
    ((a,),) = draw(1, (1024, 1024))
    tuned = compiled(lambda a: scipy.linalg.lu_factor(a), (a,))
    launches = double.count(lambda: tuned(a))
    assert len(launches) < 100
    assert launches.count("getrf") == 4
