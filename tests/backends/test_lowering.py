"""Whole graphs: fusion, views, in-place updates and the handing over of outputs."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import motune
from motune.backends.cpu.encoding import encode
from motune.backends.cpu.lowering import lower
from motune.backends.tensors import Tensor
from motune.cache import Cache
from motune.errors import ArgumentError
from motune.ir.graph import Builder
from motune.ir.interpreter import interpret
from motune.ir.ops import core as ir
from motune.ir.types import DTYPES, TensorType
from motune.passes.fuse import MAX_FUSED
from tests.backends.harness import HOST, LAYOUTS, build, every_vector_width, finalized, multiply, tiny_bands

SQUARE = TensorType(DTYPES["f64"], (6, 6))


def region_of(draw, shape, sizes):
    steps = [
        draw(st.sampled_from([1, 1, -1, 2] if 2 * size <= n else [1, -1])) for n, size in zip(shape, sizes, strict=True)
    ]
    spans = [(size - 1) * abs(step) for size, step in zip(sizes, steps, strict=True)]
    lows = [draw(st.integers(0, n - 1 - span)) for n, span in zip(shape, spans, strict=True)]
    starts = [low + span * (step < 0) for low, span, step in zip(lows, spans, steps, strict=True)]
    return ir.Slice(tuple(starts), tuple(sizes), tuple(steps))


@st.composite
def graphs(draw):
    """Random programs over matrices, rich in views of values that are then overwritten."""
    builder = Builder("random")
    values = [builder.input(name, SQUARE) for name in "abc"]
    values.append(builder.add(ir.Constant(np.arange(36.0).reshape(6, 6).T / 36)))

    def pick(shape=None):
        if shape is None:
            return draw(st.sampled_from(values[::-1]))
        large = [x for x in values if all(n >= size for n, size in zip(x.type.shape, shape, strict=True))]
        if not large:
            return builder.add(ir.Broadcast(shape), pick((1, 1)))
        x = draw(st.sampled_from(large[::-1]))
        return x if x.type.shape == shape else builder.add(region_of(draw, x.type.shape, shape), x)

    for _ in range(draw(st.integers(1, 12))):
        x = pick()
        rows, columns = shape = x.type.shape
        part = (draw(st.integers(1, rows)), draw(st.integers(1, columns)))
        region = region_of(draw, shape, part)
        match draw(
            st.sampled_from(["update", "subtract in place", "subtract a product", "add", "view", "matmul", "reduce"])
        ):
            case "update":
                new = builder.add(ir.Update(region.starts, region.steps), x, pick(part))
            case "subtract in place":
                difference = builder.add(ir.Elementwise("subtract"), builder.add(region, x), pick(part))
                new = builder.add(ir.Update(region.starts, region.steps), x, difference)
            case "subtract a product":
                depth, half = draw(st.integers(1, 6)), builder.add(ir.Constant(np.array(0.5)))
                a = builder.add(ir.Elementwise("multiply"), half, pick((part[0], depth)))
                term = builder.add(ir.MatMul(), a, pick((depth, part[1])))
                values.append(builder.add(ir.Elementwise("subtract"), builder.add(region, x), term))
                new = builder.add(ir.Update(region.starts, region.steps), x, values[-1])
            case "add":
                new = builder.add(ir.Elementwise("add"), x, pick(draw(st.sampled_from([shape, (1, columns)]))))
            case "view":
                views = [
                    region,
                    ir.Transpose((1, 0)),
                    ir.Reshape((columns, rows)),
                    ir.Broadcast((6 if rows == 1 else rows, columns)),
                ]
                new = builder.add(draw(st.sampled_from(views)), x)
            case "matmul":
                new = builder.add(ir.MatMul(), x, pick((columns, draw(st.sampled_from([1, 2, 6])))))
            case _:
                new = builder.add(ir.Reduce("add", (draw(st.integers(0, 1)),)), x)
        values.append(new)
    results = [pick() for _ in range(draw(st.integers(0, 3)))]
    writes = [(target, pick(SQUARE.shape)) for target in values[:3] if draw(st.booleans())]
    return builder.finish(results, writes)


@settings(max_examples=1000, deadline=None, derandomize=True, database=None)
@given(graphs(), st.sampled_from(list(LAYOUTS)))
def test_a_compiled_graph_matches_the_interpreter(graph, layout):
    originals = np.random.default_rng(0).normal(size=(3, 6, 6))
    arguments = [LAYOUTS[layout](x) for x in originals]
    with tiny_bands():
        results = build(graph, HOST, 1)(arguments)

    expected = interpret(graph, originals)
    written = {target: expected[len(results) + n] for n, (target, _) in enumerate(graph.writes)}
    finals = [written.get(op, x) for op, x in zip(graph.inputs, originals, strict=True)]
    for actual, wanted in zip([*results, *arguments], [*expected[: len(results)], *finals], strict=True):
        np.testing.assert_allclose(actual, wanted, 1e-9, 1e-9, strict=True)
    held = [value for _, value in graph.writes]
    assert all(result.flags.owndata for result, op in zip(results, graph.results, strict=True) if op not in held)


def lowered(graph):
    return lower(finalized(graph), HOST.isa, [Tensor.allocate(op.type).strides for op in graph.inputs], Cache())


def test_pointwise_operators_fuse_into_their_reduction():
    builder = Builder("softmax")
    x = builder.input("x", SQUARE)
    shifted = builder.add(ir.Elementwise("subtract"), x, builder.add(ir.Reduce("maximum", (1,)), x))
    total = builder.add(ir.Reduce("add", (1,)), builder.add(ir.Elementwise("exp"), shifted))
    kernels = [str(step.kernel) for step in lowered(builder.finish([total])).steps]
    assert kernels == ["reduce-maximum()", "reduce-add(subtract exp)"]


def test_a_long_chain_shares_one_kernel_and_runs_in_place():
    builder = Builder("chain")
    x = builder.input("x", TensorType(DTYPES["f64"], (8, 8)))
    for _ in range(50 * MAX_FUSED):
        x = builder.add(ir.Elementwise("tanh"), x)
    program = lowered(builder.finish([x]))
    assert len(program.steps) == 50
    assert len({step.kernel for step in program.steps}) == 1
    assert encode(program.steps, program.externals).arena_bytes == 0


def test_updating_a_mutated_argument_copies_nothing():
    builder = Builder("rows")
    x = target = builder.input("x", SQUARE)
    for row in range(1, 6):
        this, above = (builder.add(ir.Slice((n, 0), (1, 6), (1, 1)), x) for n in (row, row - 1))
        x = builder.add(ir.Update((row, 0), (1, 1)), x, builder.add(ir.Elementwise("add"), this, above))
    program = lowered(builder.finish([], [(target, x)]))
    assert len(program.steps) == 5
    assert encode(program.steps, program.externals).arena_bytes == 0


def test_a_scaled_product_is_subtracted_from_a_tile_by_one_kernel():
    builder, size, ones = Builder("tile"), (40, 40), (1, 1)
    x, alpha = builder.input("x", SQUARE.with_shape((80, 80))), builder.input("alpha", SQUARE.with_shape(()))
    c, a, b = (builder.add(ir.Slice(start, size, ones), x) for start in ((40, 40), (40, 0), (0, 0)))
    product = builder.add(ir.MatMul(), a, builder.add(ir.Transpose((1, 0)), b))
    difference = builder.add(ir.Elementwise("subtract"), c, builder.add(ir.Elementwise("multiply"), alpha, product))
    graph = builder.finish([], [(x, builder.add(ir.Update((40, 40), ones), x, difference))])
    program = lowered(graph)
    assert [str(step.kernel) for step in program.steps] == ["loop(negative)", "multiply"]
    assert encode(program.steps, program.externals).arena_bytes == 64

    arguments = [np.random.default_rng(0).normal(size=(80, 80)), np.array(0.3)]
    (expected,) = interpret(graph, arguments)
    build(graph, HOST, 1)(arguments)
    np.testing.assert_allclose(arguments[0], expected, atol=1e-13)


@every_vector_width
@pytest.mark.parametrize("level", ["fp32", "int8"])
@pytest.mark.parametrize("shape", [(2, 131, 70), (300, 2100), (4200, 512)])
def test_a_product_with_its_own_transpose_is_mirrored(target, level, shape):
    a, builder = np.random.default_rng(0).standard_normal(shape, np.float32), Builder("gram")
    x = builder.input("a", TensorType.of(a))
    product = builder.add(
        ir.MatMul(level=level), x, builder.add(ir.Transpose((*range(a.ndim - 2), a.ndim - 1, a.ndim - 2)), x)
    )
    executable = build(builder.finish([product]), target, 2)
    (result,) = executable([a])
    assert executable.kernel("").startswith("syrk")
    np.testing.assert_array_equal(result, result.mT)
    np.testing.assert_array_equal(np.tril(result), np.tril(multiply(a, a.mT.copy(), level, target=target)))


@pytest.fixture
def add_into():
    builder = Builder("add_into")
    x, y = builder.input("x", SQUARE), builder.input("y", SQUARE)
    return build(builder.finish([], [(x, builder.add(ir.Elementwise("add"), x, y))]), HOST, 1)


def test_odd_arrays_are_read_and_written(add_into, tmp_path):
    mapped = np.memmap(tmp_path / "x", float, "w+", shape=(6, 6))
    unaligned = np.zeros(289, np.uint8)[1:].view(float).reshape(6, 6)
    for x in (mapped, unaligned, np.zeros((6, 6), ">f8")):
        add_into([x, np.broadcast_to(np.arange(6.0), (6, 6))])
        assert x.tolist() == [[0, 1, 2, 3, 4, 5]] * 6


def test_disjoint_views_of_one_array_are_allowed(add_into):
    both = np.ones((6, 12))
    add_into([both[:, ::2], both[:, 1::2]])
    assert both.tolist() == [[2, 1] * 6] * 6


def test_arguments_that_cannot_be_used_are_named(add_into):
    x = np.ones((7, 6))
    for arguments, message in [
        ([x[:6], x[1:]], "writes to argument 'x', which shares memory with argument 'y'"),
        ([np.broadcast_to(1.0, (6, 6)), x[:6]], "writes to argument 'x', which is read-only"),
        ([x[:6], x], r"argument 'y' is float64 of shape \(7, 6\)"),
        ([x[:6], np.ones((6, 6), int)], "argument 'y' is int64"),
    ]:
        with pytest.raises(ArgumentError, match=message):
            add_into(arguments)
    assert math.prod(x.flat) == 1


def test_a_profile_times_every_loop(add_into):
    (seconds,) = add_into.profile([np.ones((6, 6)), np.ones((6, 6))]).values()
    assert seconds > 0


@pytest.mark.parametrize("level", ["fp32", "int16"])
@pytest.mark.parametrize("rows", [25, 400])
def test_a_batch_of_columns_that_is_then_interleaved(level, rows):
    def interleaved(a, b):
        return (a @ b.mT).transpose(1, 0, 2).reshape(5, -1, 2).transpose(2, 0, 1) + 0

    a, b = (np.random.default_rng(0).standard_normal((2, n, 9), np.float32) for n in (rows, 1))
    np.testing.assert_allclose(motune.compile(interleaved, (a, b), level)(a, b), interleaved(a, b), atol=1e-2)
