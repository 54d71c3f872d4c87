"""The library's BLAS and LAPACK routines, in every form and under their guard, against NumPy and SciPy."""

import ctypes
import itertools
import math
import subprocess

import numpy as np
import pytest
import scipy.linalg

from motune.backends.cpu.blas import write_kernels
from motune.export.preload.building import SOURCES
from motune.levels import LEVELS
from tests.backends.harness import HOST
from tests.export.harness import needs
from tests.export.preload.test_multiply import INT16, OWN, Call, Readings

pytestmark = needs("cc")

FILES = "multiply", "gemm", "triangular", "factor", "blocks", "condition", "loops_single", "loops_double"
#: In the order of `enum type`.
TYPES = "fdFD"
#: What lies around every matrix.
BORDER = 77
each_real_type = pytest.mark.parametrize("dtype", "fd")


class Routines:
    def __init__(self, path):
        self._library = ctypes.CDLL(path)

    def __call__(self, name, dtype, *arguments, level=OWN, condition=math.inf, threads=1):
        """Calls `run_<name>`. A matrix is passed with its leading dimension."""
        call = Call(level, threads, ctypes.pointer(Readings(*[math.inf] * 4, condition)))
        run = getattr(self._library, f"run_{name}")
        run.restype = ctypes.c_bool
        self._library.begin_call(ctypes.byref(call))
        assert run(ctypes.byref(call), TYPES.index(dtype), *itertools.chain(*map(self._passed, arguments)))
        self._library.end_call(ctypes.byref(call))
        for x in arguments:
            if np.ndim(x) == 2:
                assert (x.base[len(x) :] == BORDER).all()
                assert (x.base[:, x.shape[1] :] == BORDER).all()
        return call

    @staticmethod
    def _passed(x):
        if isinstance(x, np.ndarray):
            return [ctypes.c_void_p(x.ctypes.data), *([ctypes.c_int64(len(x.base))] if x.ndim == 2 else [])]
        return [ord(x) if isinstance(x, str) else ctypes.c_double(x) if isinstance(x, float) else ctypes.c_int64(x)]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routines")
    with (folder / "kernels.o").open("wb") as file:
        write_kernels(file, HOST.isa, [LEVELS["int16"]])
    flags = [f"-m{feature}" for feature in HOST.isa.machine.features if feature in ("avx2", "fma", "avx512f")]
    sources = [*(SOURCES / f"{name}.c" for name in FILES), "kernels.o"]
    command = ["cc", "-shared", "-fPIC", "-O2", "-Wall", "-Werror", *flags, *sources, "-lm", "-o", "routines.so"]
    subprocess.run(command, cwd=folder, check=True)
    return Routines(folder / "routines.so")


def stored(x, dtype="d"):
    """A copy by columns, inside a larger matrix."""
    copy = np.full((x.shape[0] + 3, x.shape[1] + 1), BORDER, dtype, order="F")[: x.shape[0], : x.shape[1]]
    copy[...] = x
    return copy


def normal(rows, columns, dtype="d", seed=0):
    re, im = np.random.default_rng([rows, columns, seed]).standard_normal((2, rows, columns))
    return re + 1j * im if dtype in "FD" else re


def dominant(n):
    """It is well conditioned, and so are its triangles, also with ones on the diagonal."""
    return normal(n, n) / math.sqrt(4 * n + 1) + np.diag(np.linspace(2, 3, n))


def definite(n):
    return dominant(n) @ dominant(n).T


def nearly_singular(n):
    """It is positive definite, with a few small eigenvalues."""
    vectors = np.linalg.qr(normal(n, n)).Q
    return vectors * np.where(np.arange(n) < 10, 1e-3, 1) @ vectors.T


def half(uplo, n, diagonal=True):
    lower = np.tri(n, k=diagonal - 1, dtype=bool)
    return lower if uplo == "L" else lower.T


def turned(x, trans):
    return {"N": x, "T": x.T, "C": x.conj().T}[trans]


def assert_close(actual, expected, dtype="d", level=OWN):
    tolerance = 30 * np.finfo(dtype).eps if level == OWN else 1e-3
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected)


def gemm(run, dtype, trans, alpha, a, b, beta, c, **options):
    c, operands = stored(c, dtype), (stored(turned(x, t), dtype) for x, t in zip((a, b), trans, strict=True))
    alpha, beta = np.array([alpha], dtype), np.array([beta], dtype)
    return c, run("gemm", dtype, *trans, *c.shape, a.shape[1], alpha, *operands, beta, c, **options)


def trsm(run, dtype, form, alpha, a, b, **options):
    b = stored(b, dtype)
    return b, run("trsm", dtype, *form, *b.shape, alpha, stored(a, dtype), b, **options)


def potrf(run, dtype, uplo, a, **options):
    a, info = stored(a, dtype), np.full(1, -1)
    call = run("potrf", dtype, uplo, len(a), a, info, **options)
    return a, info[0], call


def getrf(run, dtype, a, **options):
    a, pivots, info = stored(a, dtype), np.zeros(min(a.shape), int), np.full(1, -1)
    call = run("getrf", dtype, *a.shape, a, pivots, info, **options)
    return a, pivots, info[0], call


def solve(run, dtype, name, a, b, **options):
    """`name` is "gesv", or "posv" with the half to read."""
    a, b, info = stored(a, dtype), stored(b, dtype), np.full(1, -1)
    arguments = (*b.shape, a, np.zeros(len(a), int)) if name == "gesv" else (name[4], *b.shape, a)
    call = run(name[:4], dtype, *arguments, b, info, **options)
    return b, info[0], call


def product_of_factors(lu, pivots):
    (m, n), rank = lu.shape, len(pivots)
    product = (np.tril(lu[:, :rank], -1) + np.eye(m, rank)) @ np.triu(lu[:rank, :n])
    for i in reversed(range(rank)):
        product[[i, pivots[i] - 1]] = product[[pivots[i] - 1, i]]
    return product


@pytest.mark.parametrize("dtype", TYPES)
def test_gemm(run, dtype):
    factors = [(1, 0), (-0.5, 1), (0, 2), (0, 0), *([(0.5 - 2j, 1j), (0, 1 + 1j)] if dtype in "FD" else [])]
    shapes = (0, 3, 2), (3, 2, 0), (1, 5, 9), (19, 13, 7), (520, 3, 260), (2, 2050, 3)
    for (m, n, k), trans, (alpha, beta) in itertools.product(shapes, itertools.product("NTC", repeat=2), factors):
        a, b, c = normal(m, k, dtype), normal(k, n, dtype, 1), normal(m, n, dtype, 2)
        actual, _ = gemm(run, dtype, trans, alpha, a if alpha else a * np.nan, b, beta, c if beta else c * np.nan)
        assert_close(actual, alpha * a @ b + beta * c, dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_gemm_is_lowered_unless_it_is_tiny(run, dtype):
    for n, level in (8, OWN), (70, INT16):
        a, b, c = (normal(n, n, dtype, seed) for seed in range(3))
        actual, call = gemm(run, dtype, "CT", 2, a, b, 1, c, level=INT16)
        assert_close(actual, 2 * a @ b + c, dtype, level)
        assert (call.seen[0] > 0) == (level == INT16)


def test_a_small_imaginary_part_keeps_its_digits(run):
    a, b = (abs(normal(9, 9, seed=seed)) * (1 + 1e-12j) for seed in range(2))
    assert_close(gemm(run, "D", "NN", 1, a, b, 0, a)[0].imag, (a @ b).imag)


@each_real_type
@pytest.mark.parametrize("level", [OWN, INT16])
def test_syrk(run, dtype, level):
    shapes = (0, 2), (5, 0), (1, 1), (7, 1030), (53, 130), (270, 70)
    factors = (1.0, 0.0), (-0.5, 1.0), (2.0, 0.5), (0.0, 2.0), (0.0, 0.0)
    for (n, k), uplo, trans, (alpha, beta) in itertools.product(shapes, "LU", "NTC", factors):
        a, old, inside = normal(n, k), normal(n, n, seed=1), half(uplo, n)
        c = stored(np.where(inside, old if beta else np.nan, BORDER), dtype)
        operand = stored(turned(a if alpha else a * np.nan, trans), dtype)
        call = run("syrk", dtype, uplo, trans, n, k, alpha, operand, beta, c, level=level)
        assert_close(c[inside], (alpha * a @ a.T + beta * old)[inside], dtype, level)
        assert (c[~inside] == BORDER).all()
        assert (call.seen[0] > 0) == (level == INT16 and n == 270 and alpha != 0)


@each_real_type
@pytest.mark.parametrize(
    ("n", "count", "level"), [(0, 3, OWN), (3, 0, OWN), (1, 1, OWN), (6, 101, OWN), (275, 29, OWN), (203, 130, INT16)]
)
def test_trsm(run, dtype, n, count, level):
    for form in itertools.product("LR", "LU", "NTC", "NU"):
        side, uplo, trans, diag = form
        a, x, read = dominant(n), normal(n, count), half(uplo, n, diag == "N")
        t = turned(np.where(read, a, np.eye(n)), trans)
        x, b = (x, t @ x) if side == "L" else (x.T, x.T @ t)
        actual, call = trsm(run, dtype, form, -2.0, np.where(read, a, np.nan), b, level=level)
        assert_close(actual, -2 * x, dtype, level)
        assert not call.fired
        if level == INT16:
            assert call.seen[4] == pytest.approx(np.linalg.cond(t, "fro") / n, rel=0.1)
        assert not trsm(run, dtype, form, 0.0, a * np.nan, b * np.nan, level=level)[0].any()


def test_a_pivot_with_no_reciprocal_still_divides(run):
    a = np.array([[2.0, 0], [1, 2]]) * 2.0**-1040
    assert np.array_equal(trsm(run, "d", "LLNN", 1.0, a, a)[0], np.eye(2))
    assert getrf(run, "d", a)[0][1, 0] == 0.5


@each_real_type
@pytest.mark.parametrize(("n", "level"), [(0, OWN), (1, OWN), (17, OWN), (75, OWN), (531, OWN), (301, INT16)])
def test_potrf(run, dtype, n, level):
    a = definite(n)
    for uplo in "LU":
        inside = half(uplo, n)
        actual, info, call = potrf(run, dtype, uplo, np.where(inside, a, np.nan), level=level)
        assert_close(actual[inside], np.linalg.cholesky(a, upper=uplo == "U")[inside], dtype, level)
        assert np.isnan(actual[~inside]).all()
        assert info == 0
        assert not call.fired
        assert call.seen[4] == pytest.approx(np.linalg.cond(a, "fro") / n if level else 0, rel=0.1)


@pytest.mark.parametrize("level", [OWN, INT16])
def test_potrf_names_the_first_minor_that_is_not_positive(run, level):
    for uplo, row, entry in itertools.product("LU", (0, 40, 299), (0, -1, np.nan)):
        a = definite(300)
        a[row, row] = entry
        actual, info, call = potrf(run, "d", uplo, a, level=level)
        assert info == row + 1
        assert call.fired == (level == INT16)
        assert np.array_equal(actual, potrf(run, "d", uplo, a)[0], equal_nan=True)


@each_real_type
@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (1, 1), (1, 40), (40, 1), (9, 14), (150, 37), (37, 150), (290, 290)])
def test_getrf(run, dtype, shape):
    a = normal(*shape)
    lu, pivots, info, _ = getrf(run, dtype, a)
    assert_close(product_of_factors(lu, pivots), a, dtype)
    assert info == 0
    assert (abs(np.tril(lu, -1)) <= 1).all()
    if dtype == "d" and a.size:
        assert np.array_equal(pivots - 1, scipy.linalg.lu_factor(a)[1])


@pytest.mark.parametrize("shape", [(300, 300), (400, 270), (270, 400)])
def test_a_lowered_getrf(run, shape):
    a = np.random.default_rng(0).permutation(dominant(400)[: shape[0], : shape[1]])
    lu, pivots, info, call = getrf(run, "d", a, level=INT16, condition=2)
    assert_close(product_of_factors(lu, pivots), a, level=INT16)
    assert info == 0
    assert call.seen[0] > 0
    assert not call.fired


def test_the_first_of_equal_pivots_is_taken(run):
    a = np.ones((100, 1))
    a[[37, 38, 90]] = [[-2], [2], [2]]
    assert getrf(run, "d", a)[1] == [38]


@pytest.mark.parametrize("level", [OWN, INT16])
def test_getrf_names_the_first_zero_pivot_and_goes_on(run, level):
    for column in 0, 21, 280:
        a = normal(300, 300)
        a[:, [column, 290]] = 0
        lu, pivots, info, call = getrf(run, "d", a, level=level)
        assert info == column + 1
        assert call.fired == (level == INT16)
        assert_close(product_of_factors(lu, pivots), a)


def test_a_nan_is_no_zero_pivot(run):
    a = dominant(300)
    a[5, 7] = np.nan
    lu, pivots, info, call = getrf(run, "d", a, level=INT16)
    assert info == 0
    assert call.fired
    assert np.isnan(lu[-1, -1])
    assert (pivots > np.arange(300)).all()
    assert (pivots <= 300).all()


@each_real_type
@pytest.mark.parametrize("name", ["posvL", "posvU", "gesv"])
def test_solves(run, dtype, name):
    for n, count, level, threads in (
        (0, 2, OWN, 1),
        (5, 0, OWN, 1),
        (33, 1, OWN, 1),
        (300, 70, OWN, 2),
        (300, 70, INT16, 1),
    ):
        a, x = dominant(n)[::-1] if name == "gesv" else definite(n), normal(n, count)
        actual, info, call = solve(run, dtype, name, a, a @ x, level=level, threads=threads, condition=2)
        assert_close(actual, x, dtype, level)
        assert info == 0
        assert not call.fired
    b, info, _ = solve(run, dtype, name, np.diag([1.0, 0, 1]), np.ones((3, 2)))
    assert info == 2
    assert (b == 1).all()


@pytest.mark.parametrize("name", ["posvL", "posvU", "gesv"])
def test_an_ill_conditioned_system_is_solved_at_its_own_precision(run, name):
    b = normal(300, 2)
    usual, _, calm = solve(run, "d", name, definite(300), b, level=INT16)
    a, limit = nearly_singular(300), 4 * calm.seen[4]
    exact, unguarded = solve(run, "d", name, a, b)[0], solve(run, "d", name, a, b, level=INT16)[0]
    usual_error = np.linalg.norm(usual - np.linalg.solve(definite(300), b)) / np.linalg.norm(usual)
    assert np.linalg.norm(unguarded - exact) / np.linalg.norm(exact) > 10 * usual_error
    actual, info, call = solve(run, "d", name, a, b, level=INT16, condition=limit)
    assert info == 0
    assert call.fired
    assert call.seen[4] > limit
    assert np.array_equal(actual, exact)


@pytest.mark.parametrize("pivot", [1e-4, 0, np.nan])
def test_an_ill_conditioned_triangle_is_not_lowered(run, pivot):
    a, b = dominant(200), normal(200, 130)
    a[150, 150] = pivot
    actual, call = trsm(run, "d", "LLNN", 1.0, a, b, level=INT16, condition=10)
    assert call.fired
    assert np.array_equal(actual, trsm(run, "d", "LLNN", 1.0, a, b)[0], equal_nan=True)


@pytest.mark.parametrize(("dtype", "scale"), [("f", 2.0**30), ("d", 2.0**30), ("d", 2.0**-30)])
def test_the_reading_does_not_depend_on_scale(run, dtype, scale):
    def readings(a):
        calls = potrf(run, dtype, "L", a, level=INT16), getrf(run, dtype, a, level=INT16)
        return [x[-1].seen[4] for x in (*calls, trsm(run, dtype, "RUNN", 1.0, a, a, level=INT16))]

    assert readings(definite(300) * scale) == pytest.approx(readings(definite(300)), rel=1e-3)
