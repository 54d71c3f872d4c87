"""Seeded comparisons with ONNX Runtime, on what the `onnx` package's cases leave out, and at more than one size."""

import itertools

import numpy as np
import pytest

import motune
from motune.driver.variants import Compiler
from tests.frontends.onnx.harness import normal, save

onnxruntime = pytest.importorskip("onnxruntime")

IMAGE = "float[n, 4, h, w] x"
IMAGES = [{"x": normal(2, 4, 6, 8)}, {"x": normal(3, 4, 10, 4)}]


@pytest.fixture
def compare(tmp_path):
    def run(inputs, body, feeds, outputs="float[] y", opset=19, **weights):
        path = save(tmp_path / "m.onnx", f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **weights)
        compiled, session = motune.compile(path, feeds[0], threads=1), onnxruntime.InferenceSession(path)
        for feed in feeds:
            for result, expected in zip(compiled(**feed).values(), session.run(None, feed), strict=True):
                np.testing.assert_allclose(result, expected, rtol=1e-4, atol=3e-5, strict=True)
        return path

    return run


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("scales", [(2, 3), (0.5, 1.7)])
@pytest.mark.parametrize("transformation", ["half_pixel", "asymmetric", "half_pixel_symmetric"])
@pytest.mark.parametrize("mode", ['"nearest"', '"nearest", nearest_mode = "floor"', '"linear"', '"cubic"'])
def test_resize_by_scales(compare, mode, transformation, scales):
    body = f'y = Resize<mode = {mode}, coordinate_transformation_mode = "{transformation}">(x, "", scales)'
    compare(IMAGE, body, IMAGES, scales=floats(1, 1, *scales))


@pytest.mark.parametrize("attributes", ['coordinate_transformation_mode = "align_corners"', "exclude_outside = 1"])
@pytest.mark.parametrize("mode", ["linear", "cubic"])
def test_resize_to_another_input(compare, mode, attributes):
    attributes += ", antialias = 1" * ("exclude" in attributes)
    body = f'sizes = Shape(like) y = Resize<mode = "{mode}", {attributes}>(x, "", "", sizes)'
    feeds = [feed | {"like": normal(len(feed["x"]), 4, side, 3)} for feed, side in zip(IMAGES, (13, 7), strict=True)]
    compare(f"{IMAGE}, float[n, 4, a, b] like", body, feeds)


def test_a_resize_of_constants_is_computed_at_import(compare):
    body = 'r = Resize<mode = "cubic">(table, "", "", sizes) y = Add(x, r)'
    path = compare("float[n, 4, 6, 8] x", body, IMAGES[:1], table=normal(1, 4, 9, 9), sizes=np.array([1, 4, 6, 8]))
    assert "take" not in str(motune.trace(path, IMAGES[0]))


@pytest.mark.parametrize(
    ("kernel", "attributes"),
    [
        ((4, 5, 2, 2), "strides = [2, 2]"),
        ((4, 5, 4, 4), "strides = [2, 2], pads = [1, 1, 1, 1]"),
        ((4, 5, 3, 3), "strides = [2, 2], pads = [1, 1, 1, 1], output_padding = [1, 1]"),
        ((4, 5, 1, 3), "strides = [3, 2], pads = [4, 0, 2, 5], dilations = [1, 3]"),
        ((4, 3, 3, 2), "group = 2, dilations = [2, 1], pads = [5, 0, 1, 1]"),
        ((4, 1, 4, 4), "group = 4, strides = [2, 2]"),
        ((4, 1, 3, 3), "group = 2"),
        ((4, 5, 3, 4), 'strides = [2, 3], auto_pad = "SAME_LOWER"'),
        ((4, 5, 3, 4), 'strides = [2, 3], auto_pad = "SAME_UPPER"'),
    ],
)
def test_a_transposed_convolution(compare, kernel, attributes):
    filters = kernel[1] * (int(attributes[8]) if attributes.startswith("group") else 1)
    path = compare(IMAGE, f"y = ConvTranspose<{attributes}>(x, k, b)", IMAGES, k=normal(*kernel), b=normal(filters))
    assert str(motune.trace(path, IMAGES[0])).count("matmul") == (attributes != "group = 2")


@pytest.mark.parametrize(
    ("equation", "shapes", "sites"),
    [
        ("nchw,dc->ndhw", [(5, 4)], 1),
        ("nchw,cd,de->nhwe", [(4, 5), (5, 3)], 1),
        ("...chw,cc->...hw", [(4, 4)], 1),
        ("nchw,nc->wn", [(1, 4)], 1),
    ],
)
def test_einsum(compare, equation, shapes, sites):
    weights = {f"k{i}": normal(*shape) for i, shape in enumerate(shapes)}
    path = compare(IMAGE, f'y = Einsum<equation = "{equation}">(x, {", ".join(weights)})', IMAGES, **weights)
    assert str(motune.trace(path, IMAGES[0])).count("matmul") == sites


@pytest.mark.parametrize("body", ["SpaceToDepth<blocksize = 2>", "LRN<size = 3, alpha = 0.5>"])
def test_layers_of_one_input(compare, body):
    compare(IMAGE, f"y = {body}(x)", IMAGES)


@pytest.mark.parametrize("interleaved", [0, 1])
def test_rotary_embedding(compare, interleaved):
    body = f"y = RotaryEmbedding<interleaved = {interleaved}, rotary_embedding_dim = 6>(x, cos, sin, ids)"
    feeds = [{"x": normal(n, 2, t, 8), "ids": np.arange(n * t).reshape(n, t)} for n, t in ((2, 5), (3, 1))]
    compare("float[n, 2, t, 8] x, int64[n, t] ids", body, feeds, opset=23, cos=normal(10, 3), sin=normal(10, 3, seed=1))


@pytest.mark.parametrize(("k", "largest"), [*itertools.product([1, 5, 30], [0, 1])])
def test_top_k_keeps_the_order_of_ties(compare, k, largest):
    feeds = [{"x": normal(n, 40, 3).round()} for n in (2, 3)]
    feeds[0]["x"][0, 2:] = -np.inf if largest else np.inf
    body = f"y, i = TopK<axis = 1, largest = {largest}>(x, k)"
    compare("float[n, 40, 3] x", body, feeds, "float[] y, int64[] i", k=np.array([k]))


@pytest.mark.parametrize("reduction", ["add", "mul", "max", "min"])
def test_scatter_elements_with_repeated_indices(compare, reduction):
    rng = np.random.default_rng(0)
    feeds = [{"x": normal(5, 3), "i": rng.integers(-5, 4, (n, 2)), "u": normal(n, 2)} for n in (37, 4)]
    body = f'y = ScatterElements<reduction = "{reduction}">(x, i, u)'
    compare("float[5, 3] x, int64[n, 2] i, float[n, 2] u", body, feeds)


def test_one_hot_leaves_an_index_out_of_range_off(compare):
    feeds = [{"i": np.arange(-n, n).reshape(n, 2)} for n in (7, 2)]
    compare("int64[n, 2] i", "y = OneHot<axis = 1>(i, depth, pair)", feeds, depth=np.array(5), pair=floats(-1, 2))


@pytest.mark.parametrize("align", [0, 1])
@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(compare, mode, padding, align):
    body = f'y = GridSample<mode = "{mode}", padding_mode = "{padding}", align_corners = {align}>(x, grid)'
    feeds = [feed | {"grid": 1.5 * normal(len(feed["x"]), 5, 7, 2)} for feed in IMAGES]
    compare(f"{IMAGE}, float[n, 5, 7, 2] grid", body, feeds, opset=20)


DECODER = f"""g ({IMAGE}) => (float[] y) {{
    a = ConvTranspose<strides = [2, 2], pads = [1, 1, 1, 1]>(x, k)
    b = Resize(a, "", twice)
    c = Resize<mode = "linear">(b, "", twice)
    d = Resize<mode = "linear", coordinate_transformation_mode = "align_corners">(c, "", twice)
    y, i = TopK<axis = 1>(d, two)
}}"""


def test_a_decoder_is_compiled_once_for_all_batches(tmp_path, monkeypatch):
    path = save(tmp_path / "m.onnx", DECODER, k=normal(4, 5, 4, 4), twice=floats(1, 1, 2, 2), two=np.array([2]))
    compiled = motune.compile(path, IMAGES[0], threads=1)
    monkeypatch.delattr(Compiler, "finalize")
    assert compiled(normal(5, 4, 6, 8))["y"].shape == (5, 2, 96, 128)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('y = Resize<coordinate_transformation_mode = "tf_crop_and_resize">(x, roi, scales)', "give the sizes"),
        ('y = Resize<coordinate_transformation_mode = "align_corners">(x, "", scales)', "disagree"),
        ('i = Cast<to = 6>(x) r = Resize<mode = "linear">(i, "", scales) y = Cast<to = 1>(r)', "only on floats"),
        ("y = ConvTranspose<strides = [3, 3], output_shape = [18, 24]>(x, k)", "negative pads"),
        ('y = DepthToSpace<blocksize = 2, mode = "dcr">(x)', "there is no mode"),
    ],
)
def test_refusals(tmp_path, body, message):
    weights = {"roi": floats(0, 0, 0, 0, 1, 1, 1, 1), "scales": floats(1, 1, 0.6, 0.6), "k": normal(4, 2, 1, 1)}
    path = save(tmp_path / "m.onnx", f"g ({IMAGE}) => (float[] y) {{ {body} }}", 19, **weights)
    with pytest.raises(motune.MotuneError, match=message):
        motune.compile(path, IMAGES[0])
