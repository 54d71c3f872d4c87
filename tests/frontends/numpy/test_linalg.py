import numpy as np
import pytest
import scipy.linalg as sl

from motune.errors import BadValueError, LinAlgError
from motune.frontends import open_program
from motune.ir.interpreter import interpret
from motune.ir.ops.effects import Check
from tests.frontends.harness import assert_refused, assert_traces, graph_of, keys_of, normal

SIZES = [1, 5, 65, 150]


def definite(*shape, dtype=np.float64):
    """Its triangles differ, so that reading the wrong one shows. Either makes a well-conditioned matrix."""
    n = shape[-1]
    return (normal(*shape, n) / (20 * n**0.5) + np.eye(n)).astype(dtype)


def general(*shape, dtype=np.float64):
    """Well conditioned, but in need of pivoting."""
    return definite(*shape, dtype=dtype)[..., np.random.default_rng(0).permutation(shape[-1]), :]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", SIZES)
def test_cholesky_reads_the_triangle_that_the_library_does(n, dtype):
    def f(a):
        numpys = np.linalg.cholesky(a), np.linalg.cholesky(a, upper=True)
        return numpys, sl.cholesky(a), sl.cholesky(a, lower=True), sl.cho_factor(a), sl.cho_factor(a, lower=True)

    assert_traces(f, definite(n, dtype=dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("n", SIZES)
def test_general_systems(n, dtype):
    def f(a, b):
        factors = sl.lu_factor(a)
        return (
            (np.linalg.solve(a, b), np.linalg.solve(a, b[:, 0]), np.linalg.inv(a), np.linalg.slogdet(a)),
            (sl.solve(a, b), sl.solve(a, b, transposed=True), sl.inv(a), sl.det(a).astype(dtype), np.linalg.det(a)),
            (factors, sl.lu_solve(factors, b), sl.lu_solve(factors, b[:, 0], trans=1)),
        )

    assert_traces(f, general(n, dtype=dtype), normal(n, 3, dtype=dtype))


@pytest.mark.parametrize("shape", [(70, 40), (40, 70), (3, 100)])
def test_lu_of_a_rectangle(shape):
    assert_traces(lambda a: sl.lu_factor(a), general(max(shape))[: shape[0], : shape[1]] + 0.1 * np.eye(*shape))


@pytest.mark.parametrize("trans", [0, "T"])
@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize("unit", [False, True])
def test_triangular_systems(trans, lower, unit):
    def f(a, b):
        return [sl.solve_triangular(a, x, trans, lower, unit) for x in (b, b[:, 1])]

    assert_traces(f, 1.5 * definite(140), normal(140, 2))


@pytest.mark.parametrize("lower", [False, True])
@pytest.mark.parametrize(
    "structure", ["pos", "sym", "her", "gen", "diagonal", "tridiagonal", "upper triangular", "lower triangular"]
)
def test_assumed_structures(structure, lower):
    def f(a, b):
        return [sl.solve(a, b, lower=lower, assume_a=structure, transposed=t) for t in (False, True)]

    assert_traces(f, definite(70), normal(70, 2))


def test_batches_broadcast():
    def f(a, b):
        numpys = np.linalg.cholesky(a), np.linalg.inv(a), np.linalg.det(a), np.linalg.solve(a, b[0, 0, :, 0])
        scipys = sl.cho_solve(sl.cho_factor(a), b), sl.solve_triangular(a, b), sl.lu_solve(sl.lu_factor(a), b, 1)
        return numpys, scipys, np.linalg.solve(a, b), np.linalg.solve(a[0], b), sl.solve(a, b)

    assert_traces(f, definite(2, 67), normal(3, 1, 67, 2))


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3)])
def test_empty_matrices(shape):
    assert_traces(lambda a: (np.linalg.cholesky(a), np.linalg.inv(a), np.linalg.slogdet(a)), np.zeros(shape))


@pytest.mark.parametrize("first", ["?", "i2", "i8", "f4"])
@pytest.mark.parametrize("second", ["i1", "f4", "f8"])
def test_dtypes(first, second):
    def f(a, b):
        return np.linalg.solve(a, b), np.linalg.inv(a), sl.solve(a, b), sl.solve_triangular(a, b), sl.inv(a), sl.det(a)

    assert_traces(f, np.triu(np.ones((3, 3))).astype(first), np.arange(3).astype(second))


def test_numpy_solves_float32_in_float64():
    a = sl.hilbert(6).astype(np.float32)
    assert_traces(np.linalg.inv, a)


def test_an_ill_conditioned_system_passes_the_trace_check():
    program = open_program(lambda a, b: (sl.solve(a, b, assume_a="pos"), np.linalg.solve(a, b)))
    call = program.bind((sl.hilbert(100) + 1e-12 * np.eye(100), normal(100)), {})
    assert len(program.check(program.capture(call), call)) == 2


def test_sites_are_roles_and_hold_at_other_sizes():
    def f(a):
        return np.linalg.solve(a, a), np.linalg.cholesky(a)

    small, large = (graph_of(f, general(n)) for n in (300, 700))
    assert len(set(keys_of(small))) == 5
    assert set(keys_of(small)) == set(keys_of(large))
    assert sum(isinstance(op.operator, Check) for op in large.ops) == 2


@pytest.mark.parametrize(
    ("function", "error", "cause"),
    [
        (lambda a: np.linalg.cholesky(-a), LinAlgError, "not positive definite"),
        (lambda a: sl.solve(a * 0, a, assume_a="pos"), LinAlgError, "not positive definite"),
        (lambda a: np.linalg.inv(a * (np.arange(70) != 68)), LinAlgError, "singular"),
        (lambda a: sl.solve_triangular(a * (np.arange(70) != 68), a), LinAlgError, "singular"),
        (lambda a: sl.cho_solve((a, False), a / 0), BadValueError, "infinity or a NaN"),
    ],
)
def test_bad_data_raises_the_librarys_error_at_the_line(function, error, cause):
    a = definite(70)
    with pytest.raises(error, match=rf"test_linalg.py:\d+: .*{cause}"):
        interpret(graph_of(function, a), [a])
    with pytest.raises(error.__bases__[1]), np.errstate(all="ignore"):
        function(a)


def test_nan_passes_where_nothing_checks_for_it():
    assert_traces(lambda a: (np.linalg.cholesky(a), np.linalg.inv(a)), np.full((2, 2), np.nan))


def test_a_singular_matrix_has_a_determinant():
    assert_traces(lambda a: (np.linalg.det(a), np.linalg.slogdet(a), sl.det(a)), np.ones((3, 3)))


def test_permission_to_overwrite_is_not_used():
    program = open_program(lambda a: sl.cholesky(a, overwrite_a=True))
    call = program.bind((np.asfortranarray(definite(5)),), {})
    capture = program.capture(call)
    program.check(capture, call)
    assert not capture.graph.writes


def test_wrong_shapes_are_refused():
    assert_refused(lambda a: np.linalg.inv(a), normal(2, 3), match="not that of a square matrix")
    assert_refused(lambda a: np.linalg.solve(a, a[:1]), normal(3, 3), match="not aligned")


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
@pytest.mark.parametrize("ord", [None, 1, -1, 2, np.inf, -np.inf])
def test_norms_of_vectors_and_matrices(ord, dtype):
    def f(a):
        whole = [library.norm(x, ord) for library in (np.linalg, sl) for x in (a[0, 0], a[0])]
        along = [np.linalg.norm(a, ord, axis, keepdims=axis == 1) for axis in (1, (2, 0), (0, 1))]
        return whole[:2], [np.astype(x + a[0, 0, 0], np.float32) for x in whole], along, np.linalg.norm(a)

    assert_traces(f, (10 * normal(2, 3, 4)).astype(dtype))


@pytest.mark.parametrize("ord", [0, 3, 0.5])
def test_other_norms_of_vectors(ord):
    def f(a):
        return np.linalg.norm(a, ord, axis=0), np.linalg.vector_norm(a, ord=ord), np.linalg.matrix_norm(a)

    assert_traces(f, normal(3, 4))


@pytest.mark.parametrize("scale", [0, 1e-200, 1e200])
def test_scipys_length_of_a_vector_stays_in_range(scale):
    assert_traces(lambda x: sl.norm(x) / (scale or 1), scale * normal(5))
