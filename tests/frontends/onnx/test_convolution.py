"""What the `onnx` package's cases leave out: many channels, groups, and layers in a row."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import motune
from motune.backends.cpu import Target
from tests.backends.harness import build
from tests.frontends.onnx.harness import error, normal, save

#: The input's shape, the weights' shape, and the attributes.
CONVOLUTIONS = [
    ((2, 6, 9, 8), (10, 6, 3, 2), "pads = [1, 0, 2, 1], strides = [2, 1]"),
    ((2, 6, 9, 8), (10, 6, 1, 1), "strides = [2, 2]"),
    ((2, 6, 9, 8), (9, 2, 3, 3), "group = 3, dilations = [2, 1], pads = [1, 1, 1, 1]"),
    ((2, 6, 9, 8), (6, 1, 3, 3), "group = 6, strides = [2, 2], pads = [1, 1, 1, 1]"),
    ((2, 6, 9, 8), (12, 1, 3, 3), "group = 6"),
    ((1, 3, 8, 8), (5, 3, 4, 4), "strides = [4, 4]"),
    ((3, 4, 11), (5, 4, 4), 'auto_pad = "SAME_LOWER"'),
    ((1, 2, 4, 5, 6), (3, 2, 2, 3, 2), 'auto_pad = "VALID"'),
]


@pytest.mark.parametrize(("shape", "kernel", "attributes"), CONVOLUTIONS)
def test_a_convolution(tmp_path, shape, kernel, attributes):
    text = f"g (float[] x) => (float[] y) {{ y = Conv<{attributes}>(x, w, b) }}"
    path, x = save(tmp_path / "m.onnx", text, w=normal(*kernel), b=normal(kernel[0])), normal(*shape)
    (expected,) = ReferenceEvaluator(str(path)).run(None, {"x": x})
    result = motune.compile(path, (x,), threads=1)(x)
    assert result["y"].shape == expected.shape
    assert error(result, {"y": expected}) < 1e-6


BLOCK = """g (float[n, 3, h, w] x) => (float[n, 16] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, stem)
    b = BatchNormalization(a, scale, shift, shift, variance)
    c = Relu(b)
    d = MaxPool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(c)
    e = Conv(d, mix, shift)
    f = Add(d, e)
    pooled = GlobalAveragePool(f)
    y = Flatten(pooled)
}"""


def test_a_residual_block_has_a_site_for_each_convolution(tmp_path):
    vectors = {"scale": normal(16), "shift": normal(16, seed=1), "variance": normal(16, seed=2) ** 2}
    path = save(tmp_path / "m.onnx", BLOCK, stem=normal(16, 3, 3, 3), mix=normal(16, 16, 1, 1), **vectors)
    exact, lowered = (motune.compile(path, (normal(1, 3, 8, 8),), level, threads=1) for level in (None, "int8"))
    assert [site.level for site in lowered.report.sites] == ["int8", "int8"]
    for x in (normal(1, 3, 8, 8), normal(2, 3, 13, 10)):
        expected = {"y": ReferenceEvaluator(str(path)).run(None, {"x": x})[0]}
        assert error(exact(x), expected) < 1e-5 < error(lowered(x), expected) < 3e-2


def test_pointwise_convolutions_copy_nothing_between_layers(tmp_path):
    def steps(layers):
        body = "".join(f"c{n} = Conv(x{n}, w) x{n + 1} = Relu(c{n}) " for n in range(layers))
        text = f"g (float[2, 16, 5, 5] x0) => (float[] x{layers}) {{ {body} }}"
        graph = motune.trace(save(tmp_path / "m.onnx", text, w=normal(16, 16, 1, 1)), (normal(2, 16, 5, 5),))
        return len(str(build(graph, Target.named(None), 1)).splitlines())

    # A product and an activation, at most.
    assert steps(3) - steps(2) <= 2


def test_a_kernel_larger_than_the_image_is_an_error(tmp_path):
    path = save(tmp_path / "m.onnx", "g (float[] x) => (float[] y) { y = Conv(x, w) }", w=normal(2, 3, 5, 5))
    with pytest.raises(motune.MotuneError, match=r"m.onnx:1 \(Conv\): a window of 5 does not fit"):
        motune.compile(path, (np.ones((1, 3, 4, 4), np.float32),))
