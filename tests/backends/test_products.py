"""Every level's kernels against its NumPy definition."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import hadamard

from motune.backends.cpu.gemm import plan
from motune.ir.ops.core import MatMul
from motune.levels import LEVELS, levels_for
from tests.backends.harness import LAYOUTS, compile_operator, every_target, multiply, relative_error

every_level = pytest.mark.parametrize(
    ("dtype", "level"),
    [
        pytest.param(dtype, level, id=f"{dtype}-{level.name}")
        for dtype in map(np.dtype, ("float32", "float64"))
        for level in levels_for(dtype)
    ],
)

_AVX = {"fp64": "vfmadd231pd", "fp32": "vfmadd231ps", "fp16": "vfmadd231ps", "bf16": "vfmadd231ps"}
_WIDENED = _AVX | {"int16": "vpmaddwd", "int8": "vpmaddwd", "int7": "vpmaddubsw"}
_VNNI = _AVX | {"int16": "vpdpwssd", "int8": "vpdpbusd", "int7": "vpdpbusd"}
INSTRUCTIONS = {
    "avx512-bf16": _VNNI | {"bf16": "vdpbf16ps"},
    "avx512-vnni": _VNNI,
    "avx512": _WIDENED,
    "avx2-vnni": _VNNI,
    "avx2": _WIDENED,
    "portable": dict.fromkeys(_AVX, "fmuladd") | dict.fromkeys(("int16", "int8", "int7"), "mul+add"),
}


def assert_matches_definition(result, a, b, level):
    """Integer sums are exact, so only the scaling rounds. Float sums may run in any order within a block."""
    depth = a.shape[-1]
    blocks = -(-depth // level.block)
    bound = (2 + blocks) * np.finfo(a.dtype).eps
    if not level.is_integer:
        bound += 2 * np.sqrt(min(depth, level.block)) * np.finfo(level.sums).eps
    expected = level.product(a, b)
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    assert np.all(np.abs(result - expected) <= bound * (np.abs(a) @ np.abs(b)))


@every_target
@every_level
def test_ragged_shapes_and_strides(target, dtype, level):
    random = np.random.default_rng(0)
    for rows, depth, columns, layouts, constant in [
        (7, 68, 61, ("c", "c"), ()),
        (13, 1031, 125, ("fortran", "fortran"), ()),
        (7, 257, 61, ("reversed", "spaced"), ()),
        (13, 2051, 125, ("spaced", "reversed"), (1,)),
        (7, 3, 1149, ("fortran", "c"), (0,)),
        (1, 1301, 125, ("c", "fortran"), (1,)),
    ]:
        a = LAYOUTS[layouts[0]](random.normal(size=(rows, depth)).astype(dtype))
        b = LAYOUTS[layouts[1]](random.normal(size=(depth, columns)).astype(dtype))
        executable, arguments = compile_operator(MatMul(level=level.name), a, b, constant=constant, target=target)
        (result,) = executable(arguments)

        assert_matches_definition(result, a, b, level)
        if level.is_integer and dtype == np.float32:
            np.testing.assert_array_equal(result, level.product(a, b))
        kind, *rest = executable.kernel("").split(".")
        assert kind.startswith("gemv" if rows == 1 else "gemm")
        assert rest == [level.name, target.name, INSTRUCTIONS[target.name][level.name.removesuffix("r")]]


@every_target
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_vector_products_read_the_matrix_in_place(target, dtype):
    random = np.random.default_rng(1)
    matrix, level = random.normal(size=(2, 2087, 43)).astype(dtype), levels_for(np.dtype(dtype))[0]
    column, row = random.normal(size=(43, 1)).astype(dtype), random.normal(size=(2, 1, 2087)).astype(dtype)
    for a, b, kind in [
        (matrix, column, "gemv-dot"),
        (row, matrix, "gemv-axpy"),
        (column.T, matrix.mT.copy(), "gemv-axpy"),
    ]:
        executable, _ = compile_operator(MatMul(), a, b, target=target)
        assert executable.kernel("").startswith(kind)
        for layout in LAYOUTS.values():
            assert_matches_definition(executable([layout(a), layout(b)])[0], a, b, level)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shapes", [((1, 70), (70, 45)), ((45, 70), (70, 1)), ((3, 2, 1, 70), (2, 70, 45))])
def test_an_aligned_copy_of_a_constant_gives_the_same_bits(shapes, layout):
    random = np.random.default_rng(3)
    a, b = (LAYOUTS[layout](random.standard_normal(shape, np.float32)) for shape in shapes)
    matrix = int(shapes[0][-2] == 1)
    with mock.patch("motune.backends.cpu.products.RESIDENT_BYTES", 0):
        in_place = multiply(a, b, "fp32", constant=(matrix,))
    np.testing.assert_array_equal(multiply(a, b, "fp32", constant=(matrix,)), in_place)
    assert_matches_definition(in_place, a, b, LEVELS["fp32"])


@pytest.mark.parametrize(("columns", "copies"), [(512, 1), (2048, 0)])
def test_only_a_matrix_that_stays_in_cache_is_copied(columns, copies):
    with mock.patch.object(plan, "aligned_copy", wraps=plan.aligned_copy) as copy:
        multiply(np.ones((1, 512), np.float32), np.ones((512, columns), np.float32), "fp32", constant=(1,))
    assert copy.call_count == copies


extents = st.sampled_from([1, 2, 5, 6, 17, 64, 67, 130, 300])


@settings(max_examples=120, deadline=None, derandomize=True, database=None)
@given(
    st.tuples(extents, extents | st.just(1100), extents),
    st.sampled_from([((), ()), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((2, 3), (2, 3))]),
    st.tuples(*[st.sampled_from(list(LAYOUTS))] * 2),
    st.sampled_from([(), (0,), (1,)]),
    st.sampled_from(["fp32", "int16", "int8r"]),
)
def test_any_batch_layout_and_constness(sizes, batches, layouts, constant, level):
    random = np.random.default_rng(2)
    a = LAYOUTS[layouts[0]](random.standard_normal((*batches[0], *sizes[:2]), np.float32))
    b = LAYOUTS[layouts[1]](random.standard_normal((*batches[1], *sizes[1:]), np.float32))
    assert_matches_definition(multiply(a, b, level, constant=constant, threads=2), a, b, LEVELS[level])


@pytest.mark.parametrize("level", ["fp32", "int16"])
def test_operands_larger_than_every_block(level):
    random = np.random.default_rng(3)
    a, b = random.standard_normal((4300, 1100), np.float32), random.standard_normal((1100, 700), np.float32)
    alone = multiply(a, b, level)
    assert_matches_definition(alone, a, b, LEVELS[level])
    np.testing.assert_array_equal(multiply(a, b, level, threads=3), alone)


@every_level
def test_the_result_does_not_depend_on_layout(dtype, level):
    random = np.random.default_rng(4)
    a, b = random.normal(size=(13, 600)).astype(dtype), random.normal(size=(600, 125)).astype(dtype)
    first, *others = (multiply(layout(a), layout(b), level.name) for layout in LAYOUTS.values())
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize("sizes", [(0, 3, 4), (3, 0, 4), (3, 4, 0), (1, 1, 1)])
@pytest.mark.parametrize("level", ["fp32", "int8"])
def test_sizes_zero_and_one(sizes, level):
    a, b = np.full(sizes[:2], 2, np.float32), np.full(sizes[1:], 3, np.float32)
    np.testing.assert_allclose(multiply(a, b, level), a @ b, rtol=1e-6, strict=True)


def test_integer_products_wrap_as_in_numpy():
    a, b = np.random.default_rng(5).integers(-100, 100, (2, 3, 19, 19), np.int8)
    np.testing.assert_array_equal(multiply(a, b[0], ""), a @ b[0], strict=True)


#: Relative errors of one 1024³ product with each level's arithmetic, on normal, uniform and Student t data.
EXPECTED_ERRORS = {
    "fp32": (3.4e-7, 3.4e-7, 3.4e-7),
    "int16": (1.4e-4, 1.4e-4, 1.4e-4),
    "fp16": (2.9e-4, 2.6e-4, 3.0e-4),
    "bf16": (2.4e-3, 2.1e-3, 2.4e-3),
    "int8": (1.1e-2, 5.6e-3, 3.8e-2),
}


def test_each_level_has_the_error_of_its_arithmetic():
    random, size = np.random.default_rng(6), (2, 1024, 1024)
    data = random.normal(size=size), random.uniform(-1, 1, size), random.standard_t(3, size)
    for index, (a, b) in enumerate(x.astype(np.float32) for x in data):
        exact = a.astype(float) @ b.astype(float)
        for level, expected in EXPECTED_ERRORS.items():
            assert 1 / 1.5 < relative_error(multiply(a, b, level), exact) / expected[index] < 1.5


@every_target
def test_seven_bit_sums_never_saturate(target):
    """Every product has the largest magnitude, and whole groups of them have one sign."""
    a, b = np.ones((4, 2048), np.float32), np.ones((2048, 4), np.float32)
    a[1], a[2, ::2], a[3, 4::8], b[:, 1], b[::2, 2], b[4::8, 3] = (-1,) * 6
    np.testing.assert_allclose(multiply(a, b, "int7", target=target), a @ b, rtol=1e-6)


@every_target
@pytest.mark.parametrize("size", [1e-41, 1, 1e18])
def test_rotated_seven_bit_sums_never_saturate(target, size):
    """Once rotated, each line has its largest values wherever a pattern of eight says, and both sides have all."""
    level, random = LEVELS["int7r"], np.random.default_rng(7)
    patterns = random.choice([-1, 0, 0.8, 1], (200, 8), p=[0.2, 0.3, 0.1, 0.4])
    lines = (np.tile(patterns, 2) @ hadamard(16)).astype(np.float32)
    a, b = np.tile(lines, 20) * np.float32(size), np.tile(lines, 20).T
    rounded = level.quantise(a[:, :256])[0].astype(int).reshape(200, -1, 2, 2, 2)
    assert np.maximum([rounded, -rounded], 0).sum(axis=(-1, -3)).max() <= level.quad_sum
    assert level.has_short_quads
    np.testing.assert_array_equal(multiply(a, b, "int7r", target=target), level.product(a, b))
