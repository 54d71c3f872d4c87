"""Pointwise operators and reductions against their NumPy meaning."""

import itertools

import numpy as np
import pytest

from motune.ir.ops.core import Cast, Elementwise, Reduce, Select
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.types import DTYPES
from tests.backends.harness import LAYOUTS, at_page_end, every_vector_width, run_operator

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
ULPS = 4


def corner_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        return np.array([0, 1, 2, 7, 100, -1, -2, -7, np.iinfo(dtype).min, np.iinfo(dtype).max // 2]).astype(dtype)
    limits = np.finfo(dtype)
    magnitudes = [0, limits.smallest_subnormal, limits.tiny, 1e-9, 0.5, 1, 1.5, 2.5, 41, 88.7, 100, 709, 740, 1e9]
    positive = np.array([*magnitudes, limits.max, np.inf], dtype)
    return np.concatenate([positive, -positive, [dtype.type(np.nan)]])


def operands_for(function, dtype):
    corners = np.array(list(itertools.product(corner_values(dtype), repeat=function.ufunc.nin))).T
    random, shape = np.random.default_rng(0), (function.ufunc.nin, 3001)
    spread = random.normal(size=shape) * 10 ** random.uniform(-3, 6.5 if dtype.kind == "f" else 2, shape)
    return [at_page_end(x) for x in np.concatenate([corners, spread.astype(dtype)], axis=1)]


@every_vector_width
@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(target, name):
    function = FUNCTIONS[name]
    for dtype in (DTYPES[short] for short in ("f32", "f64", "i64", "u8", "bool")):
        if dtype.kind not in function.kinds:
            continue
        operands = operands_for(function, dtype)
        result, expected = run_operator(Elementwise(name), *operands, target=target), function.evaluate(*operands)
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(result, expected, strict=True)
            continue
        limits = np.finfo(dtype)
        # logaddexp cancels near 0, in NumPy too.
        floor = limits.eps if name == "logaddexp" else 2 * limits.smallest_subnormal
        np.testing.assert_allclose(result, expected, ULPS * limits.eps, floor, strict=True)
        if name not in ("maximum", "minimum", "logaddexp"):
            zeros = (expected == 0) & (result == 0)
            np.testing.assert_array_equal(np.signbit(result[zeros]), np.signbit(expected[zeros]))


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("source", DTYPES)
def test_cast(source):
    x = corner_values(DTYPES[source])
    for dtype in DTYPES.values():
        # C leaves a float beyond the integer type's range undefined.
        is_narrowing = x.dtype.kind in "fc" and dtype.kind in "iu"
        defined = x[(x.real > np.iinfo(dtype).min - 1) & (x.real < 127)] if is_narrowing else x
        np.testing.assert_array_equal(run_operator(Cast(dtype), defined), defined.astype(dtype), strict=True)


@every_vector_width
@pytest.mark.parametrize("layout", LAYOUTS)
def test_broadcasting_over_any_strides(target, layout):
    random = np.random.default_rng(1)
    for shapes in [((3, 1, 71), (5, 1), (3, 5, 71)), ((1,), (2, 300, 67), (300, 1)), ((40_003,), (1,), (40_003,))]:
        condition, x, y = (LAYOUTS[layout](random.normal(size=shape)) for shape in shapes)
        condition = LAYOUTS[layout](condition > 0)
        result = run_operator(Select(), condition, x, y, target=target, threads=2)
        np.testing.assert_array_equal(result, np.where(condition, x, y), strict=True)


@every_vector_width
@pytest.mark.parametrize(
    ("function", "dtype"),
    [("add", "f32"), ("add", "i32"), ("multiply", "f64"), ("maximum", "f32"), ("minimum", "u8"), ("maximum", "bool")],
)
def test_reduction(target, function, dtype):
    random, dtype = np.random.default_rng(2), DTYPES[dtype]
    values = random.uniform(0.99, 1.01, (3, 5, 2203)) if dtype.kind == "f" else random.integers(0, 200, (3, 5, 2203))
    values = values < 20 if dtype.kind == "b" else values.astype(dtype)
    for layout, count in itertools.product(LAYOUTS.values(), range(4)):
        for axes in itertools.combinations(range(3), count):
            reduce = Reduce(function, axes)
            result = run_operator(reduce, layout(values), target=target, threads=2)
            np.testing.assert_allclose(result, reduce.evaluate(values), 1e-6 * (dtype.kind == "f"), strict=True)


def test_a_maximum_keeps_nan_and_minus_infinity():
    x = np.full((3, 37), -np.inf, np.float32)
    x[1, 36], x[2, 0] = np.nan, np.nan
    for axis in (0, 1):
        np.testing.assert_array_equal(run_operator(Reduce("maximum", (axis,)), x), x.max(axis, keepdims=True))


@pytest.mark.parametrize("dtype", ["f32", "f64"])
def test_a_long_sum_keeps_its_accuracy(dtype):
    x = np.full(5_000_000, 0.1, DTYPES[dtype])
    np.testing.assert_allclose(run_operator(Reduce("add", (0,)), x), x[0] * 5e6, max(np.finfo(x.dtype).eps, 1e-13))


@pytest.mark.parametrize(("function", "identity"), [("add", 0), ("multiply", 1)])
def test_an_empty_reduction_gives_the_identity(function, identity):
    assert run_operator(Reduce(function, (0,)), np.zeros((0, 3))).tolist() == [[identity] * 3]
