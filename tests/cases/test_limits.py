"""Each row of `docs/limits.md`: what is at a limit works, and what is past it is refused before it costs anything."""

import contextlib
import os
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
import scipy.linalg

import motune
from motune.frontends import nesting
from motune.frontends.onnx import builder as onnx_builder
from motune.ir import limits
from motune.ir.ops.core import Constant
from tests.frontends.onnx.harness import save

X = np.arange(4, dtype=np.float32)


@contextlib.contextmanager
def cheaply(megabytes=16):
    tracemalloc.start()
    try:
        yield
        assert tracemalloc.get_traced_memory()[1] < megabytes << 20
    finally:
        tracemalloc.stop()


def assert_refused(program, *sample, match):
    with cheaply(), pytest.raises(motune.MotuneError, match=match):
        motune.compile(program, sample)


def moir(folder, *lines):
    (path := folder / "f.moir").write_text("\n".join(["moir 1", "graph f(%x: f32[4]) {", *lines, "return %y", "}"]))
    return path


def model(folder, body, opset=18, functions="", **weights):
    weights = {name: np.array(value) for name, value in weights.items()}
    return save(folder / "f.onnx", f"f (float[4] x) => (y) {{ {body} }} {functions}", opset, **weights)


def nested(value, depth):
    for _ in range(depth):
        value = [value]
    return value


def test_the_manual_states_the_figures():
    manual = (Path(motune.__file__).parents[1] / "docs/limits.md").read_text()
    for figure in (limits.MAX_OPS, limits.MAX_OPERANDS, limits.MAX_RANK, nesting.MAX_DEPTH, nesting.MAX_ENTRIES):
        assert f"| {figure:,} " in manual
    assert f"| {limits.MAX_FILE_BYTES >> 30} GiB " in manual


# Operators


def test_operators_in_a_text(tmp_path, monkeypatch):
    monkeypatch.setattr("motune.ir.text.parser.MAX_OPS", 3)
    lines = "%a = negative %x", "%b = negative %a", "%y = negative %b"
    np.testing.assert_array_equal(motune.compile(moir(tmp_path, *lines), (X,))(X), -X)
    assert_refused(moir(tmp_path, *lines, "%z = negative %y"), X, match=r"f.moir:6: .*limit of 3 operators; ")


def test_operators_that_nodes_expand_to(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_builder, "MAX_OPS", 3)
    np.testing.assert_array_equal(motune.compile(model(tmp_path, "y = Sum(x, x, x, x)"), (X,))(X)["y"], 4 * X)
    assert_refused(model(tmp_path, "y = Sum(x, x, x, x, x)"), X, match=r"f.onnx:1 \(Sum\): the model passes 3 oper")


def calling(folder, bodies):
    """A model that calls the first of these functions. `{}` in a body stands for the next."""
    header = '<domain: "vendor", opset_import: ["": 18, "vendor": 1]>'
    functions = (f"{header} g{n} (a) => (b) {{ {body.format(f'vendor.g{n + 1}')} }}" for n, body in enumerate(bodies))
    return model(folder, "y = vendor.g0(x)", functions="\n".join(functions))


def test_functions_are_counted_before_they_are_inlined(tmp_path):
    chain = calling(tmp_path, [*["b = {}(a)"] * 31, "b = Neg(a)"])
    np.testing.assert_array_equal(motune.compile(chain, (X,))(X)["y"], -X)
    doubling = calling(tmp_path, [*["c = {0}(a) b = {0}(c)"] * 30, "b = Neg(a)"])
    assert_refused(doubling, X, match="f.onnx has 1,073,741,824 nodes, and the limit is 100,000")
    for bodies in ([*["b = {}(a)"] * 32, "b = Neg(a)"], ["b = vendor.g0(a)"]):
        assert_refused(calling(tmp_path, bodies), X, match="f.onnx: its functions call themselves, or each other more")


def test_operands():
    def blocks(x, count):
        return scipy.linalg.block_diag(*[x[:1]] * count)

    np.testing.assert_array_equal(motune.compile(blocks, (X + 1, 1000))(X + 2, 1000), 2 * np.eye(1000))
    with pytest.raises(
        motune.MotuneError, match=r"test_limits.py:\d+: .* at most 1,000 arrays, and this one has 1,001"
    ):
        motune.compile(blocks, (X, 1001))


# Tensors


@pytest.mark.parametrize("dtype", ["f4", "i8"])
def test_the_highest_rank_runs(dtype):
    def function(x):
        return (x @ x.mT + x).sum(0, keepdims=True).T.copy(), x.cumsum(-1)

    x = np.arange(64, dtype=dtype).reshape(2, 2, *[1] * 26, 2, 2, 2, 2)
    np.testing.assert_equal(motune.compile(function, (x,))(x), function(x))


def test_a_higher_rank_is_refused(tmp_path):
    cause = "a tensor has at most 32 axes, and this one has 33"
    assert_refused(lambda x: x + 1, np.ones([1] * 33), match=f"the argument x cannot be traced: {cause}")
    assert_refused(lambda x: x.reshape(4, *[1] * 32) + 1, X, match=rf"test_limits.py:\d+: .*{cause}")
    assert_refused(lambda x: x + np.arange(4).reshape(*[1] * 32, 4), X, match=rf"test_limits.py:\d+: .*{cause}")
    assert_refused(model(tmp_path, "y = Expand(x, s)", s=[1] * 33), X, match=rf"f.onnx:1 \(Expand\): {cause}")
    assert_refused(model(tmp_path, "y = Add(x, w)", w=np.ones([1] * 33, "f4")), X, match=rf"f.onnx \(w\): {cause}")


def test_too_many_elements_are_refused(tmp_path):
    cause = r"at most 2\^48 elements"
    assert_refused(lambda x: np.broadcast_to(x, (2**47, 4)).sum(), X, match=rf"test_limits.py:\d+: .*{cause}")
    assert_refused(model(tmp_path, "y = Expand(x, s)", s=[2**47, 4]), X, match=f"f.onnx:1 .*{cause}")


HUGE = 2**40
FILLED = "c = ConstantOfShape(n)"


@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("y = Expand(x, s)", {"s": [HUGE, 4]}),
        ("y = Tile(x, n)", {"n": [HUGE]}),
        (f"{FILLED} d = Exp(c) y = ReduceSum(d)", {"n": [HUGE]}),
        (f"{FILLED} y = Concat<axis = 0>(c, c)", {"n": [HUGE]}),
        (f"{FILLED} y = MatMul(c, c)", {"n": [2**20] * 2}),
        (f"{FILLED} y = Trilu(c)", {"n": [1, HUGE]}),
        (f"{FILLED} y = ArgMax(c)", {"n": [HUGE]}),
        ("y = Range(one, n, one)", {"one": 1, "n": HUGE}),
        ('y = Pad<mode = "reflect">(x, n)', {"n": [0, HUGE]}),
        (f"c = Reshape(x, s) y = AveragePool<kernel_shape = [2], pads = [0, {HUGE}]>(c)", {"s": [1, 1, 4]}),
    ],
)
def test_a_tiny_model_cannot_ask_for_more_memory_than_there_is(tmp_path, body, weights):
    assert_refused(
        model(tmp_path, body, **weights), X, match=r"f.onnx:\d: .* takes [\d,.]+ GiB, and this process may use"
    )


def test_a_tiny_model_cannot_make_endless_lists(tmp_path):
    assert_refused(model(tmp_path, f"y = Split<num_outputs = {HUGE}>(x)"), X, match="num_outputs is 1099511627776")
    shape = "c = ConstantOfShape<value = int64[1] {1}>(n) y = Reshape(x, c)"
    assert_refused(model(tmp_path, shape, n=[HUGE]), X, match="'shape' has 1,099,511,627,776 entries")


def test_a_weight_that_is_only_declared_takes_no_memory(tmp_path):
    proto = onnx.load(path := model(tmp_path, "y = Add(x, w)", w=X))
    proto.graph.initializer[0].dims[:] = [2**30]
    onnx.save(proto, path)
    assert_refused(path, X, match="f.onnx is not a valid ONNX model")


def test_a_function_or_a_text_cannot_ask_for_more_memory_than_there_is(tmp_path):
    cause = r"f32\[1099511627776,4\] takes 16,384.0 GiB, and this process may use .*; work on smaller parts"
    assert_refused(lambda x: np.broadcast_to(x, (HUGE, 4)), X, match=rf"test_limits.py:\d+: {cause}")
    assert_refused(lambda x: np.exp(np.broadcast_to(x, (HUGE, 4)))[0], X, match=rf"test_limits.py:\d+: {cause}")
    assert_refused(moir(tmp_path, f"%y = constant value=f32[{HUGE},4](1)"), X, match=f"f.moir:3: {cause}")


def test_a_view_may_be_larger_than_memory():
    np.testing.assert_array_equal(motune.compile(lambda x: np.broadcast_to(x, (HUGE, 4))[5] + 1, (X,))(X), X + 1)


def test_a_failed_allocation_names_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MEMORY", 2**63)
    path = moir(tmp_path, f"%a = broadcast %x shape=[{2**46},4]", "%b = cast %a dtype=f64", "%y = exp %b")
    with pytest.raises(motune.MotuneError, match=r"f.moir:4: there is not enough memory to compute f64\["):
        motune.compile(path, (X,))


def test_constants_past_the_allowance_are_computed_in_each_call(tmp_path, monkeypatch):
    monkeypatch.setattr(onnx_builder, "_ALLOWANCE", 1 << 20)
    monkeypatch.setattr("motune.passes.simplify.ALLOWANCE", 0)
    chain = " ".join(f"c{n + 1} = Add(c{n}, one)" for n in range(200))
    path = model(tmp_path, f"c0 = Range(one, n, one) {chain} y = ReduceMax(c200)", one=1, n=2**15)
    with cheaply():
        graph = motune.trace(path, (X,))
    assert sum(op.type.nbytes for op in graph.ops if isinstance(op.operator, Constant)) < 1 << 20
    assert motune.compile(graph, (X,))(X) == 2**15 - 1 + 200


# Nesting


def test_the_deepest_nest_is_saved_and_loaded(tmp_path):
    motune.compile(lambda deep: deep, (nested(X, 32),)).save(tmp_path / "f.motune")
    np.testing.assert_equal(motune.load(tmp_path / "f.motune")(nested(X + 1, 32)), nested(X + 1, 32))


def test_a_deeper_nest_is_refused():
    assert_refused(lambda deep: 0, nested(X, 33), match="the arguments hold .* nests more than 32 deep; flatten it")
    assert_refused(lambda x: nested(x, 33), X, match=r"test_limits.py:\d+: the result holds .* nests more than 32")


def test_too_many_entries_are_refused_even_if_they_share_their_memory():
    def doubled(value):
        for _ in range(30):
            value = [value, value]
        return value

    cause = "more than 100,000 entries in tuples, lists and dicts; join them into arrays"
    assert_refused(lambda many: 0, [0.5] * 100_000, match=f"the arguments hold {cause}")
    assert_refused(lambda many: 0, doubled(1), match=f"the arguments hold {cause}")
    assert_refused(doubled, X, match=f"the result holds {cause}")


# Files


@pytest.mark.parametrize("name", ["f.moir", "f.onnx"])
def test_an_oversized_program_is_not_read(tmp_path, name):
    (path := tmp_path / name).touch()
    os.truncate(path, 3 << 30)
    assert_refused(path, X, match=f"{name} has 3.0 GiB, and the limit is 2.0 GiB; ")


def test_an_archive_larger_than_memory_is_not_read(tmp_path, monkeypatch):
    motune.compile(np.negative, (X,)).save(path := tmp_path / "f.motune")
    monkeypatch.setattr(limits, "MEMORY", 100)
    with pytest.raises(
        motune.MotuneError, match=r"f.motune takes .* GiB, and this process may use .*; load it on a larger"
    ):
        motune.load(path)
