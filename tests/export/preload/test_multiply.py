"""The library's product, in every layout and under its guard, against NumPy."""

import ctypes
import itertools
import math
import subprocess
from pathlib import Path

import numpy as np
import pytest

import motune
from motune.backends.cpu.blas import write_kernels
from motune.levels import LEVELS
from tests.backends.harness import HOST, relative_error
from tests.export.harness import needs

pytestmark = needs("cc")

OWN, INT16 = range(2)
RANDOM = np.random.default_rng(0)
Readings = ctypes.c_double * 5


class Call(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int) for name in ("level", "threads")),
        *(("limits", ctypes.POINTER(Readings)), ("seen", Readings), ("fired", ctypes.c_bool)),
        ("workspace", ctypes.c_void_p),
    )


class Matrix(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int64) for name in ("data", "down", "across"))


@pytest.fixture(scope="module")
def multiply(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("multiply"), Path(motune.__file__).parent / "export/preload/c/multiply.c"
    with (folder / "kernels.o").open("wb") as file:
        write_kernels(file, HOST.isa, [LEVELS["int16"]])
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wall", "-Werror", source, "kernels.o", "-lm", "-o", "m.so"], cwd=folder, check=True
    )
    library = ctypes.CDLL(folder / "m.so")

    def run(level, alpha, a, b, beta, c, limits=None, threads=1):
        call = Call(level, threads, limits and ctypes.pointer(Readings(*limits)))
        left, right, result = (Matrix(x.ctypes.data, *(n // x.itemsize for n in x.strides)) for x in (a, b, c))
        sizes, scalars = map(ctypes.c_int64, (*c.shape, a.shape[1])), [*map(ctypes.c_double, (alpha, beta))]
        library.begin_call(ctypes.byref(call))
        library.multiply(
            ctypes.byref(call), level, int(c.itemsize == 8), *sizes, scalars[0], left, right, scalars[1], result
        )
        library.end_call(ctypes.byref(call))
        return call

    return run


def normal(rows, columns, dtype="f8", order="C"):
    """Inside a larger matrix."""
    return np.array(RANDOM.standard_normal((rows + 2, columns + 3)), dtype, order=order)[:rows, :columns]


@pytest.mark.parametrize(
    ("level", "dtype", "error"), [(OWN, "f8", 2e-15), (OWN, "f4", 1e-6), (INT16, "f8", 4e-4), (INT16, "f4", 4e-4)]
)
def test_every_layout(multiply, level, dtype, error):
    shapes = (1, 1, 1), (7, 1, 40), (1, 150, 9), (45, 170, 1100), (4100, 9, 3), (70, 30, 1)
    for (m, n, k), orders, beta in itertools.product(shapes, itertools.product("CF", repeat=3), (0, -0.5)):
        a, b, c = (normal(*shape, dtype, order) for shape, order in zip([(m, k), (k, n), (m, n)], orders, strict=True))
        expected, around = 1.5 * a.astype(float) @ b + beta * c, c.base.copy()
        c[...] = c if beta else np.nan
        call = multiply(level, 1.5, a, b, beta, c, threads=1 + m % 2)
        assert relative_error(c, expected) < error * (1 if m * n > 1 else 50)
        around[:m, :n] = c
        assert np.array_equal(c.base, around)
        assert not call.fired


@pytest.mark.parametrize("level", [OWN, INT16])
def test_the_largest_block_fits_the_workspace(multiply, level):
    for m, n in (4096, 129), (129, 4096):
        a, b, c = normal(m, 1024, order="F"), normal(1024, n, order="F"), np.zeros((m, n))
        multiply(level, 1, a, b, 1, c)
        assert relative_error(c, a @ b) < 4e-4


@pytest.mark.parametrize("beta", [0, 1])
def test_a_block_past_its_limits_is_done_again(multiply, beta):
    a, b, old = normal(200, 1500), normal(1500, 150), normal(200, 150)
    seen = multiply(INT16, 1, a, b, beta, old.copy()).seen
    assert 0.7 < seen[0] < 1.4
    assert 0.7 < seen[2] / LEVELS["int16"].nominal_error < 1.4
    assert not multiply(INT16, 1, a, b, beta, old.copy(), [2 * x for x in seen]).fired
    # An offset leaves the relative error as it was, but would be subtracted again by a later step.
    assert multiply(
        INT16, 1, a + 30, b + 30, beta, c := old.copy(), [math.inf, math.inf, *(2 * x for x in seen[2:])]
    ).fired
    assert relative_error(c, (a + 30) @ (b + 30) + beta * old) < 1e-14


@pytest.mark.parametrize("beta", [0, 1])
def test_infinities_and_nans_fall_where_they_would(multiply, beta):
    a, b, c = normal(20, 30), normal(30, 40), normal(20, 40)
    a[3, 4], b[5, 6] = np.inf, np.nan
    with np.errstate(invalid="ignore"):
        expected = a @ b + beta * c
    multiply(INT16, 1, a, b, beta, c)
    np.testing.assert_allclose(c, expected, atol=1e-13)
