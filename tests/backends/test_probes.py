"""The guard's kernels: what they read of a product, and what follows when that is past the limits."""

import math

import numpy as np
import pytest

from motune.backends.cpu.gemm import plan
from motune.errors import GuardAlarm
from motune.ir.graph import Builder
from motune.ir.ops.core import Constant, Elementwise, MatMul, Transpose
from motune.ir.readings import Squares, probe_matrix
from motune.ir.types import TensorType
from tests.backends.harness import HOST, LAYOUTS, build, every_vector_width, multiply, relative_error, tiny_bands

ALWAYS = (0.0,) * 4
LOWERED = ["int16", "fp16", "bf16", "int8r", "int8"]


def normal(*shapes, dtype=np.float32):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def program_of(function, arrays, constant=(), target=HOST, threads=1):
    """`function(add, *ops)` gives the results and the writes."""
    builder = Builder("test")
    ops = [
        builder.add(Constant(array)) if index in constant else builder.input(f"x{index}", TensorType.of(array))
        for index, array in enumerate(arrays)
    ]
    executable = build(builder.finish(*function(builder.add, *ops)), target, threads)
    return executable, [array for index, array in enumerate(arrays) if index not in constant]


def run(executable, arguments):
    """The results, and each product's root mean squares."""
    heard = []
    results = executable(arguments, heard.append, always=True)
    cells = heard[0].cells.reshape(len(results), -1)
    return results, [Squares(*np.sqrt(row / x.size)) for row, x in zip(cells, results, strict=True)]


def probed(a, b, level, limits=(), **options):
    product = MatMul(id="1_1", level=level, limits=limits, cell=0)
    (result,), (readings,) = run(*program_of(lambda add, a, b: ([add(product, a, b)], []), [a, b], **options))
    return result, readings


def by_definition(a, b, c):
    """In float64."""
    a, b, c = (x.astype(float) for x in (a, b, c))
    u, v = probe_matrix(c.shape[-2], np.dtype(float), True), probe_matrix(c.shape[-1], np.dtype(float), False).T
    expected = (u @ a) @ (b @ v)
    pairs = [(u @ c @ v - expected, c), (expected, c), (u @ a, a), (b @ v, b)]
    return [np.linalg.norm(sketch) / math.sqrt(x.size) for sketch, x in pairs]


def check(a, b, level, **options):
    result, readings = probed(a, b, level, **options)
    np.testing.assert_array_equal(result, multiply(a, b, level, **options))
    np.testing.assert_allclose(readings, by_definition(a, b, result), rtol=0.02)
    return readings


@every_vector_width
@pytest.mark.parametrize("level", LOWERED)
def test_readings_match_their_definition_at_every_level(target, level):
    check(*normal((53, 2100), (2100, 275)), level, target=target)


@pytest.mark.parametrize("constant", [(), (0,), (1,)])
@pytest.mark.parametrize(
    "shapes",
    [
        ((1, 300), (300, 275)),
        ((5, 70), (70, 19)),
        ((403, 61), (61, 1171)),
        ((3, 1, 29, 40), (2, 40, 83)),
    ],
)
def test_readings_at_any_shape_with_constants_and_threads(shapes, constant):
    a, b = normal(*shapes)
    assert check(a, b, "int8", constant=constant, threads=2) == pytest.approx(
        probed(a, b, "int8", constant=constant)[1]
    )


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_readings_at_any_layout_and_at_the_end_of_a_page(layout, dtype):
    check(*map(LAYOUTS[layout], normal((197, 300), (300, 147), dtype=dtype)), "int16")


def test_readings_where_a_is_packed_in_shares(monkeypatch):
    monkeypatch.setattr(plan, "SHARED_BYTES", 600 << 10)
    check(*normal((700, 2100), (2100, 275)), "int8", threads=2)


def test_readings_of_a_symmetric_product():
    (a,) = normal((2, 205, 90))
    product = MatMul(id="1_1", level="int8", cell=0)
    executable, arguments = program_of(lambda add, a: ([add(product, a, add(Transpose((0, 2, 1)), a))], []), [a])
    (result,), (readings,) = run(executable, arguments)
    assert "syrk" in str(executable)
    np.testing.assert_allclose(readings, by_definition(a, a.mT, result), rtol=0.02)


def test_products_that_share_an_operand_share_its_sketch():
    a, b, c = normal((100, 90), (90, 70), (90, 70))

    def both(add, a, b, c):
        return [add(MatMul(level="int8", cell=cell), a, x) for cell, x in ((0, b), (4, c))], []

    executable, arguments = program_of(both, [a, b, c])
    results, readings = run(executable, arguments)
    assert str(executable).count("pack-a") == 1
    for found, x, result in zip(readings, (b, c), results, strict=True):
        np.testing.assert_allclose(found, by_definition(a, x, result), rtol=0.02)


@pytest.mark.parametrize("scale", [1.0, 1e-70, 1e70])
def test_the_estimate_is_near_the_true_error_at_any_scale(scale):
    a, b = (x * scale for x in normal((200, 300), (300, 150), dtype=np.float64))
    result, readings = probed(a, b, "int8")
    assert readings.error / readings.size == pytest.approx(relative_error(result, a @ b), rel=0.25)


def test_an_offset_shows_in_the_residual_reading_alone():
    a, b = normal((200, 300), (300, 150))
    relative, residual = (math.inf, math.inf, 5e-3, math.inf), (math.inf, math.inf, math.inf, 5e-2)
    probed(a, b, "bf16", residual)
    probed(a + 100, b, "bf16", relative)
    with pytest.raises(GuardAlarm):
        probed(a + 100, b, "bf16", residual)


def test_an_alarm_stops_a_call_that_has_written_nothing():
    a, b, c = normal((40, 50), (50, 30), (40, 30))

    def program(add, a, b, c):
        return [], [
            (c, add(Elementwise("tanh"), add(Transpose((0, 1)), add(MatMul(level="int8", limits=ALWAYS), a, b))))
        ]

    executable, arguments = program_of(program, [a, b, c.copy()])
    with pytest.raises(GuardAlarm):
        executable(arguments)
    np.testing.assert_array_equal(arguments[2], c)


def update(level, limits):
    def program(add, a, b, c):
        return [], [(c, add(Elementwise("subtract"), c, add(MatMul(level=level, limits=limits), a, b)))]

    return program


@pytest.mark.parametrize("constant", [(), (1,)])
@pytest.mark.parametrize("level", LOWERED)
def test_an_update_in_place_is_done_again_from_the_old_values(level, constant):
    a, b, c = normal((70, 1100), (1100, 90), (70, 90))
    a[:, 3] *= 1e8
    b[3] /= 1e8
    a[5, 7] = np.inf
    executable, arguments = program_of(update(level, (math.inf, math.inf, 1e-6, math.inf)), [a, b, c.copy()], constant)
    redone = []
    executable(arguments, redone.append)
    assert [signals.past_limits.operator.level for signals in redone] == [level]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(arguments[-1], c - a.astype(float) @ b, atol=2e-4)


def test_an_update_within_its_limits_is_done_once():
    a, b, c = normal((70, 300), (300, 90), (70, 90))
    executable, arguments = program_of(update("int8", (1e3, 1e3, 0.1, 0.1)), [a, b, c.copy()])
    executable(arguments, pytest.fail)
    np.testing.assert_array_equal(arguments[2], c - multiply(a, b, "int8"))


@pytest.mark.parametrize("has_written", [False, True])
def test_an_alarm_inside_a_band(has_written):
    q, k, v, log = normal((6, 20, 8), (6, 8, 20), (6, 20, 8), (4,))

    def program(add, q, k, v, log):
        writes = [(log, add(Elementwise("negative"), log))] if has_written else []
        scores = add(Elementwise("tanh"), add(MatMul(level="int8", limits=ALWAYS), q, k))
        return [add(MatMul(level="int8", limits=ALWAYS), scores, v)], writes

    with tiny_bands():
        executable, arguments = program_of(program, [q, k, v, log], threads=2)
    assert "band" in str(executable)
    if has_written:
        np.testing.assert_allclose(executable(arguments)[0], np.tanh(q @ k) @ v, atol=1e-5)
    else:
        with pytest.raises(GuardAlarm):
            executable(arguments)
