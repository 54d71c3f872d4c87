"""`If`, `Scan` and `Loop`, against ONNX Runtime."""

import numpy as np
import pytest

import motune
from motune.ir.control import Control
from tests.frontends.onnx.harness import error, normal, save

onnxruntime = pytest.importorskip("onnxruntime")

WEIGHTS = {"w": normal(32, 32) / 8, "zero": np.array(0), "one": np.array(1), "yes": np.array(True)}

BRANCH = """
m (float[n, 32] x) => (float[n, 32] y, float[n, 32] z) <float level = {0}> {
    sum = ReduceSum<keepdims = 0>(x)
    is_high = Greater(sum, level)
    y, z = If<
        then_branch = a () => (float[n, 32] p, float[n, 32] q) { p = MatMul(x, w)  q = Identity(x) },
        else_branch = b () => (float[n, 32] r, float[n, 32] s) <float two = {2}> { r = Mul(x, two)  s = Relu(r) }
    >(is_high)
}
"""

SQUEEZE = """
m (float[n, 32] x) => (float[] y) <int64[1] first = {0}> {
    shape = Shape(x)
    n = Gather(shape, zero)
    is_single = Equal(n, one)
    y = If<
        then_branch = a () => (float[] p) { p = Squeeze(x, first) },
        else_branch = b () => (float[] q) { q = Identity(x) }
    >(is_single)
}
"""

SCAN = """
m (float[n, 32] x) => (float[32] last, float[32, n] all, float[n, 32] sums) {
    h = ReduceMax<axes = [0], keepdims = 0>(x)
    turned = Transpose(x)
    last, all, sums = Scan<
        num_scan_inputs = 2, scan_input_axes = [0, -1], scan_input_directions = [0, 1],
        scan_output_axes = [-1, 0], scan_output_directions = [1, 0],
        body = b (float[32] old, float[32] u, float[32] v) => (float[32] new, float[32] item, float[32] sum) {
            product = MatMul(old, w)
            sum = Add(product, u)
            item = Sub(sum, v)
            new = Tanh(item)
        }
    >(h, x, turned)
}
"""

#: A loop over the rows, with a branch and a loop inside it.
ROWS = """
m (float[n, 32] x) => (float[32] last, float[n, 32] all) <float level = {0}> {
    shape = Shape(x)
    n = Gather(shape, zero)
    h = Gather(x, zero)
    last, all = Loop<body = b (int64 i, bool c, float[32] old) => (bool d, float[32] new, float[32] item) {
        d = Identity(c)
        row = Gather(x, i)
        lead = Gather(row, zero)
        is_high = Greater(lead, level)
        new = If<
            then_branch = p () => (float[32] sum) { sum = Add(old, row) },
            else_branch = q () => (float[32] power) {
                power = Loop<body = r (int64 j, bool e, float[32] u) => (bool f, float[32] v) {
                    f = Identity(e)
                    v = MatMul(u, w)
                }>(i, yes, old)
            }
        >(is_high)
        item = Neg(new)
    }>(n, yes, h)
}
"""

WHILE = """
m (float[n, 32] x) => (float[n, 32] y, int64 count) <float level = {1}, int64 most = {MOST}> {
    peak = ReduceMax<keepdims = 0>(x)
    starts = Greater(peak, level)
    y, count = Loop<body = b (int64 i, bool c, float[n, 32] old, int64 k) => (bool d, float[n, 32] new, int64 next) {
        new = MatMul(old, w)
        next = Add(i, one)
        top = ReduceMax<keepdims = 0>(new)
        d = Greater(top, level)
    }>(most, starts, x, zero)
}
"""

GROWING = """
m (float[n, 32] x) => (float[k, 32] y) <int64 three = {3}> {
    y = Loop<body = b (int64 i, bool c, float[j, 32] old) => (bool d, float[l, 32] new) {
        d = Identity(c)
        product = MatMul(old, w)
        new = Concat<axis = 0>(old, product)
    }>(three, yes, x)
}
"""

MODELS = {
    "branch": BRANCH,
    "squeeze": SQUEEZE,
    "scan": SCAN,
    "rows": ROWS,
    "while": WHILE.replace("MOST", str(2**63 - 1)),
    "while with no count": WHILE.replace("MOST", "0").replace("(most,", '("",'),
    "break": WHILE.replace("MOST", "3"),
    "growing": GROWING,
}
INPUTS = normal(5, 32) + 1, normal(9, 32) - 1, normal(1, 32), normal(4, 32) / 100


def expected(path, x):
    session = onnxruntime.InferenceSession(path)
    return dict(zip([port.name for port in session.get_outputs()], session.run(None, {"x": x}), strict=True))


@pytest.mark.parametrize("name", MODELS)
def test_it_agrees_at_every_size_and_after_loading(tmp_path, name):
    path = save(tmp_path / "m.onnx", MODELS[name], **WEIGHTS)
    compiled = motune.compile(path, {"x": INPUTS[0]}, threads=1)
    compiled.save(tmp_path / "m.motune")
    has_control = any(isinstance(op.operator, Control) for op in compiled.graph.ops)
    assert has_control == (name not in ("squeeze", "growing"))
    for program in compiled, motune.load(tmp_path / "m.motune"):
        for x in INPUTS:
            for result, wanted in zip(program(x).values(), expected(path, x).values(), strict=True):
                np.testing.assert_allclose(result, wanted, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("name", ["branch", "scan", "rows", "growing"])
def test_a_product_inside_is_one_site(tmp_path, name):
    path = save(tmp_path / "m.onnx", MODELS[name], **WEIGHTS)
    tuned = motune.tune(path, [(x,) for x in INPUTS[:2]], budget=1e-2, threads=1)
    assert len(tuned.report.sites) == 1
    assert error(tuned(INPUTS[1]), expected(path, INPUTS[1])) < 1e-2


def test_a_check_fails_only_on_its_own_path(tmp_path):
    text = BRANCH.replace("q = Identity(x)", "k = Gather(w, far)  t = ReduceSum(k)  q = Add(x, t)")
    compiled = motune.compile(save(tmp_path / "m.onnx", text, far=np.array([0, 32]), **WEIGHTS), (INPUTS[1],))
    np.testing.assert_array_equal(compiled(INPUTS[1])["y"], 2 * INPUTS[1])
    with pytest.raises(IndexError, match="out of range"):
        compiled(INPUTS[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BRANCH.replace("Identity(x)", "Identity(w)"), r"\(If\): its branches give f32\[32,32\] and"),
        (BRANCH.replace("MatMul(x, w)", "MatMul(w, x)"), r"m.onnx:\d \(MatMul\): the inner extents"),
        (ROWS.replace("d = Identity(c)", "").replace("item = Neg", "d = Not(is_high) item = Neg"), "it stacks"),
        (MODELS["break"].replace("(most, starts", '(most, ""'), "runtimes disagree"),
        (MODELS["while"].replace("MatMul(old, w)", "Concat<axis = 0>(old, w)"), "must keep its shape and type"),
        (GROWING.replace("(three,", '("",').replace("Concat<axis = 0>", "Add"), "it never ends"),
    ],
    ids=["unlike branches", "fault inside", "open length", "no condition", "growing while", "endless"],
)
def test_refusals(tmp_path, text, message):
    with pytest.raises(motune.MotuneError, match=message):
        motune.compile(save(tmp_path / "m.onnx", text, **WEIGHTS), (INPUTS[0],), threads=1)
