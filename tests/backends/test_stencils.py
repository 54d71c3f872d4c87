"""Depthwise convolutions and the steps around them, against NumPy."""

import numpy as np
import pytest

import motune
from tests.backends.harness import LAYOUTS, at_page_end, build, every_vector_width, relative_error
from tests.frontends.onnx.harness import save

#: The input's shape, the taps, the stride, the dilation and the padding.
CASES = [
    ((1, 32, 20, 23), (3, 3), 1, 1, 1),
    ((2, 19, 30, 17), (3, 3), 2, 1, 1),
    ((1, 5, 9, 7), (7, 7), 1, 1, 3),
    ((1, 21, 12, 25), (2, 5), 3, 2, 2),
    ((1, 1100, 2, 17), (3, 3), 1, 1, 1),
    ((2, 9, 40), (19,), 1, 1, 9),
    ((1, 6, 4, 5, 6), (3, 2, 3), 1, 1, 1),
]


def normal(shape, dtype=np.float32):
    return np.random.default_rng(len(shape)).standard_normal(shape).astype(dtype)


def depthwise(x, w, b, stride, dilation, pad):
    space = tuple(range(2, x.ndim))
    padded = np.pad(x.astype(float), [(0, 0)] * 2 + [(pad, pad)] * len(space))
    windows = np.lib.stride_tricks.sliding_window_view(padded, [(n - 1) * dilation + 1 for n in w.shape[2:]], space)
    windows = windows[..., *[slice(None, None, stride)] * len(space), *[slice(None, None, dilation)] * len(space)]
    sums = (windows * np.expand_dims(w[:, 0], [axis - 1 for axis in space])).sum(tuple(range(-len(space), 0)))
    return sums + b.reshape(-1, *[1] * len(space))


def model(folder, w, b, stride=1, dilation=1, pad=1, shape="", then="y = Relu(c)"):
    rank, kind = w.ndim - 2, "float" if w.dtype == np.float32 else "double"
    geometry = f"strides = {[stride] * rank}, dilations = {[dilation] * rank}, pads = {[pad] * 2 * rank}"
    text = f"g ({kind}[{shape}] x) => ({kind}[] y) {{ c = Conv<group = {len(b)}, {geometry}>(x, w, b) {then} }}"
    return save(folder / "m.onnx", text, w=w, b=b)


@every_vector_width
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("shape", "taps", "stride", "dilation", "pad"), CASES)
def test_bias_and_activation_join_the_sum(tmp_path, target, dtype, shape, taps, stride, dilation, pad):
    x, w, b = (normal(each, dtype) for each in (shape, (shape[1], 1, *taps), shape[1:2]))
    executable = build(motune.trace(model(tmp_path, w, b, stride, dilation, pad), (x,)), target, threads=2)
    assert "(add maximum)" in next(line for line in str(executable).splitlines() if line.startswith("stencil"))
    expected = np.maximum(depthwise(x, w, b, stride, dilation, pad), 0)
    assert relative_error(executable([x])[0], expected) < 4 * np.finfo(dtype).eps


@pytest.mark.parametrize(
    ("then", "function"),
    [
        ("s = Sigmoid(c) y = Mul(c, s)", lambda c, x: c / (1 + np.exp(-c))),
        ("r = Relu(c) y = Add(r, x)", lambda c, x: np.maximum(c, 0) + x),
        ("r = Relu(c) t = Transpose<perm = [0, 1, 3, 2]>(c) y = Sub(r, t)", lambda c, x: np.maximum(c, 0) - c.mT),
    ],
)
def test_what_follows_may_read_the_sums_again(tmp_path, then, function):
    x, w, b = normal((1, 12, 12, 12)), normal((12, 1, 3, 3)), normal((12,))
    result = motune.compile(model(tmp_path, w, b, then=then), (x,), threads=1)(x)["y"]
    assert relative_error(result, function(depthwise(x, w, b, 1, 1, 1), x)) < 1e-6


@pytest.mark.parametrize("stride", [1, 2])
def test_named_sizes(tmp_path, stride):
    w, b = normal((11, 1, 3, 3)), normal((11,))
    program = motune.compile(model(tmp_path, w, b, stride, shape="n, 11, h, w"), (normal((2, 11, 30, 30)),), threads=1)
    for n, height, width in [(2, 30, 30), (3, 5, 7), (2, 9, 41), (1, 1, 1), (1, 4, 2), (0, 4, 4)]:
        x = normal((n, 11, height, width))
        np.testing.assert_allclose(program(x)["y"], np.maximum(depthwise(x, w, b, stride, 1, 1), 0), atol=1e-5)


@every_vector_width
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_arguments_are_read_within_their_bounds(target, layout):
    def program(x, w, skip):
        return (x * w).sum(axis=1) * skip

    x, w, skip = normal((11, 4, 13)), normal((4, 13)), normal((11, 13))
    executable = build(motune.trace(program, (x, w, skip)), target)
    assert "stencil-6x4(multiply)" in str(executable)
    for arrays in ([layout(x), layout(w), layout(skip)], [at_page_end(x), layout(w), layout(skip)]):
        np.testing.assert_allclose(executable(arrays)[0], program(x, w, skip), atol=1e-5)


def test_only_the_margins_of_a_padded_array_are_filled():
    def program(x):
        padded = np.full((40, 33, 20), 7, x.dtype)
        padded[2:, 1:-3, :-1] = x
        return padded

    x = normal((38, 29, 19))
    np.testing.assert_array_equal(motune.compile(program, (x,), threads=1)(x), program(x))


@pytest.mark.parametrize("last", ["y = Identity(d)", "y = Add(d, r)"])
@pytest.mark.parametrize("level", [None, "int16"])
def test_a_product_writes_inside_the_padding_unless_it_is_read_again(tmp_path, last, level):
    x, mix, w, b = normal((2, 5, 13, 25)), normal((19, 5, 1, 1)), normal((19, 1, 3, 3)), normal((19,))
    body = f"c = Conv(x, mix, b) r = Relu(c) d = Conv<group = 19, pads = [1, 1, 1, 1]>(r, w, b) {last}"
    path = save(tmp_path / "m.onnx", f"g (float[2, 5, 13, 25] x) => (float[] y) {{ {body} }}", mix=mix, w=w, b=b)
    r = np.maximum(np.einsum("nchw,fc->nfhw", x, mix[..., 0, 0]) + b[:, None, None], 0)
    expected = depthwise(r, w, b, 1, 1, 1) + r * ("Add" in last)
    assert relative_error(motune.compile(path, (x,), level, threads=1)(x)["y"], expected) < (1e-3 if level else 1e-6)
    # Four margins, and perhaps the inside.
    assert str(build(motune.trace(path, (x,)))).count("f32[2,15,27,19]") == 4 + ("Add" in last)


def test_the_guard_follows_an_error_through_the_sum(tmp_path):
    x, mix, w, b = normal((1, 40, 25, 25)), normal((19, 40, 1, 1)), normal((19, 1, 3, 3)), normal((19,))
    body = "c = Conv(x, mix, b) r = Relu(c) d = Conv<group = 19, pads = [1, 1, 1, 1]>(r, w, b) y = Relu(d)"
    path = save(tmp_path / "m.onnx", f"g (float[1, 40, 25, 25] x) => (float[] y) {{ {body} }}", mix=mix, w=w, b=b)
    r = np.maximum(np.einsum("nchw,fc->nfhw", x, mix[..., 0, 0]) + b[:, None, None], 0)
    result = motune.compile(path, (x,), "int16", guard=True, threads=1)(x)["y"]
    assert 1e-6 < relative_error(result, np.maximum(depthwise(r, w, b, 1, 1, 1), 0)) < 1e-3
