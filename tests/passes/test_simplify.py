import contextlib
import importlib
import random

import numpy as np
import pytest

from motune.errors import IRError
from motune.ir.graph import Builder
from motune.ir.interpreter import interpret
from motune.ir.ops.core import Broadcast, Cast, Constant, Elementwise, Reduce, Reshape, Slice, Transpose, Update
from motune.ir.text.parser import parse
from motune.ir.types import DTYPES, TensorType
from motune.ir.verifier import verify
from motune.passes.simplify import simplify


def simplified(*lines, result):
    graph = simplify(parse("\n".join(["moir 1", "graph f(%x: f32[4,4]) {", *lines, f"return {result}", "}"])))
    verify(graph)
    return [getattr(op.operator, "function", op.operator.mnemonic) for op in graph.ops]


def test_products_merge_across_keys_but_not_across_levels():
    lines = "%a = matmul %x, %x key=a", "%b = matmul %x, %x key=b", "%c = matmul %x, %x level=int8"
    assert simplified(*lines, result="%a, %b, %c") == ["matmul", "matmul"]


def test_zeros_of_either_sign_stay_apart():
    lines = "%a = constant value=f32[](0.0)", "%b = constant value=f32[](-0.0)", "%c = constant value=f32[](0)"
    assert simplified(*lines, result="%a, %b, %c") == ["constant", "constant"]


def test_a_result_that_outgrows_its_sources_is_not_folded():
    lines = "%a = constant value=f32[9999,1](1)", "%b = constant value=f32[1,9999](2)", "%c = add %a, %b"
    assert simplified(*lines, result="%c") == ["constant", "constant", "add"]


def test_a_huge_broadcast_is_never_evaluated():
    lines = (
        "%a = constant value=f32[](1)",
        "%b = broadcast %a shape=[999999,999999]",
        "%c = reduce %b function=add axes=[0,1]",
    )
    assert simplified(*lines, result="%c") == ["constant", "broadcast", "add"]


def large_constant():
    builder, weights = Builder("f"), np.arange(64.0 * 64).reshape(64, 64)
    return builder, weights, builder.add(Constant(weights))


def test_views_of_a_large_constant_stay_views_and_arithmetic_on_them_folds():
    builder, weights, constant = large_constant()
    flipped = builder.add(Transpose((1, 0)), constant)
    view, folded = simplify(builder.finish([flipped, builder.add(Elementwise("negative"), flipped)])).results
    assert view.operands[0].operator.value is weights
    np.testing.assert_array_equal(folded.operator.value, -weights.T)


def test_folding_stops_at_its_allowance(monkeypatch):
    builder, weights, constant = large_constant()
    monkeypatch.setattr(importlib.import_module(simplify.__module__), "ALLOWANCE", weights.nbytes)
    factors = [builder.add(Constant(np.array(float(i)))) for i in range(20)]
    graph = simplify(builder.finish([builder.add(Elementwise("multiply"), constant, x) for x in factors]))
    assert sum(isinstance(result.operator, Constant) for result in graph.results) == 3


def random_op(rng, builder):
    pool = [*builder.inputs, *builder.ops]
    x, y = rng.choice(pool[-3:]), rng.choice(pool)
    shape = x.type.shape

    def region():
        ranges = [range(n)[:: rng.choice([1, 1, -1, 2])][rng.choice([0, 0, 1]) :] for n in shape]
        return Slice(tuple(r.start for r in ranges), tuple(map(len, ranges)), tuple(r.step for r in ranges))

    match rng.randrange(9):
        case 0:
            builder.add(region(), x)
        case 1:
            builder.add(Transpose(tuple(rng.sample(range(len(shape)), len(shape)))), x)
        case 2:
            builder.add(Reshape(rng.choice([shape[::-1], (x.type.size,), (1, *shape)])), x)
        case 3:
            builder.add(Broadcast(rng.choice([shape, (2, *shape), (4, 4)])), y)
        case 4:
            builder.add(Elementwise(rng.choice(["add", "multiply", "minimum"])), x, y)
        case 5:
            builder.add(Cast(DTYPES[rng.choice(["f32", "f64"])]), x)
        case 6:
            builder.add(Reduce("maximum", (0,)), x)
        case _:
            part = region()
            value = builder.add(part, x)
            value = builder.add(Elementwise("negative"), value) if rng.random() < 0.7 else value
            updated = builder.add(Update(part.starts, part.steps), x, value)
            builder.add(rng.choice([part, region()]), updated)


@pytest.mark.parametrize("seed", range(4))
def test_no_bit_of_any_output_changes(seed):
    rng, data = random.Random(seed), np.random.default_rng(seed).standard_normal((4, 4))
    before = after = 0
    for _ in range(60):
        builder = Builder("f")
        x = builder.input("x", TensorType.of(data))
        builder.add(Constant(np.array(-1.5)))
        builder.add(Constant(data[0].copy()))
        for _ in range(12):
            with contextlib.suppress(IRError):
                random_op(rng, builder)
        graph = builder.finish(rng.sample(builder.ops, len(builder.ops) // 2), [(x, x)])
        simple = simplify(graph)
        verify(simple)
        for ours, theirs in zip(interpret(simple, [data]), interpret(graph, [data]), strict=True):
            assert (ours.dtype, ours.shape, ours.tobytes()) == (theirs.dtype, theirs.shape, theirs.tobytes())
        before, after = before + len(graph.pruned().ops), after + len(simple.ops)
    assert after < 0.8 * before
