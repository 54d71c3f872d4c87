"""Values at the edges of each level's range."""

import ctypes
import ctypes.util
import platform

import numpy as np
import pytest

from motune.levels import LEVELS, levels_for
from tests.backends.harness import every_target, multiply, relative_error

F32 = np.dtype(np.float32)
every_level = pytest.mark.parametrize("level", [level.name for level in levels_for(F32)])


def operands(dtype=F32):
    random = np.random.default_rng(0)
    return random.normal(size=(7, 300)).astype(dtype), random.normal(size=(300, 61)).astype(dtype)


def assert_accurate(result, a, b, level):
    assert relative_error(result, a.astype(float) @ b.astype(float)) < 2 * LEVELS[level].nominal_error


@every_target
def test_int8_at_full_scale_does_not_saturate(target):
    random = np.random.default_rng(0)
    a, b = (random.choice([-127, 127], shape).astype(F32) for shape in ((7, 1024), (1024, 61)))
    a[0], a[1], b[:, 0], b[:, 1] = 127, -127, 127, -127
    np.testing.assert_array_equal(multiply(a, b, "int8", target=target), a.astype(int) @ b.astype(int))


@every_target
@pytest.mark.parametrize("level", ["int16", "int8r", "int8"])
@pytest.mark.parametrize("constant", [(), (1,)])
def test_long_sums_do_not_wrap(target, level, constant):
    a, b = np.ones((1, 140_000), F32), np.ones((140_000, 61), F32)
    np.testing.assert_allclose(multiply(a, b, level, target=target, constant=constant), 140_000, rtol=4e-4)


@every_target
def test_int16_sums_of_parallel_vectors_do_not_wrap(target):
    a = np.random.default_rng(0).standard_t(1, (61, 256)).astype(F32)
    a[0], a[1, 2:] = 1, 0
    np.testing.assert_allclose(np.diag(multiply(a, a.T, "int16", target=target)), (a * a).sum(1), rtol=1e-3)


@every_target
@every_level
@pytest.mark.parametrize("scales", [(8, 8000), (1e30, 1), (1, 1e-30), (1e30, 1e-30), (60, 1e-7), (1e10, 1e-40)])
def test_every_level_has_the_range_of_float32(target, level, scales):
    a, b = (np.abs(x) * F32.type(scale) for x, scale in zip(operands(), scales, strict=True))
    assert_accurate(multiply(a, b, level, target=target), a, b, level)
    assert_accurate(multiply(b.T, a.T, level, target=target), b.T, a.T, level)


@pytest.mark.parametrize("level", list(LEVELS))
@pytest.mark.parametrize("scales", [(1e30, 1e30), (1e200, 1e-200), (1e-170, 1e100), (1e-310, 1e100)])
def test_every_level_has_the_range_of_float64(level, scales):
    a, b = (np.abs(x) * scale for x, scale in zip(operands(float), scales, strict=True))
    result = multiply(a, b, level)
    assert relative_error(result, a @ b) < 8 * LEVELS[level].nominal_error
    assert relative_error(result, LEVELS[level].product(a, b)) < 1e-6


@every_target
@every_level
def test_zeros_are_exact(target, level):
    a, b = operands()
    a[2], b[:, 60] = 0, 0
    result = multiply(a, b, level, target=target)
    assert not result[2].any()
    assert not result[:, 60].any()
    assert_accurate(result, a, b, level)
    assert not multiply(0 * a, 0 * b, level, target=target).any()


@every_target
@every_level
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_stays_in_its_row_and_column(target, level, bad):
    a, b = operands()
    clean = multiply(a, b, level, target=target)
    a[3, 299], b[0, 17] = bad, bad
    result = multiply(a, b, level, target=target)
    with np.errstate(invalid="ignore"):
        finite = np.isfinite(a @ b)
    np.testing.assert_array_equal(np.isfinite(result), finite)
    np.testing.assert_array_equal(result[finite], clean[finite])


@every_level
def test_a_row_is_as_accurate_beside_a_larger_one(level):
    a, b = operands()
    a[1] *= 1000
    np.testing.assert_allclose(
        multiply(a, b, level, constant=(1,))[:1],
        multiply(a[:1], b, level, constant=(1,)),
        atol=1e-4 * (level == "fp32"),
        rtol=0,
    )


@pytest.mark.skipif(platform.machine() != "x86_64" or platform.system() != "Linux", reason="sets MXCSR through glibc")
@every_level
def test_the_callers_float_modes_neither_matter_nor_change(level):
    a, b = operands()
    a, b = a * F32.type(1e10), b * F32.type(1e-40)
    expected = multiply(a, b, level)
    libm, usual, odd, after = ctypes.CDLL(ctypes.util.find_library("m")), *[(ctypes.c_uint32 * 8)() for _ in "abc"]
    libm.fegetenv(usual)
    odd[:] = usual
    # MXCSR is the last word: flush to zero, read subnormals as zero, and round upward.
    odd[7] |= 0xC040
    libm.fesetenv(odd)
    try:
        result = multiply(a, b, level)
        libm.fegetenv(after)
    finally:
        libm.fesetenv(usual)
    assert after[7] & 0xFFC0 == odd[7] & 0xFFC0
    np.testing.assert_array_equal(result, expected)
    assert_accurate(result, a, b, level)
