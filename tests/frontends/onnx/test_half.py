"""Models in float16 and bfloat16, which are computed in float32."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import motune
from motune.frontends.device_arrays import GpuArguments
from motune.frontends.onnx.reading import read_model
from tests.backends.cuda.double import DeviceArray, Double
from tests.frontends.onnx.harness import normal, save

LAYER = """g (HALF[batch, 16] x, HALF s) => (HALF[batch, 8] y, float[batch, 8] wide) {
    product = MatMul(x, w)
    shape = Shape(product)
    ones = ConstantOfShape<value = HALF[1] {ONE}>(shape)
    shifted = Add(product, ones)
    wide = Cast<to = 1>(shifted)
    narrow = Cast<to = TYPE>(wide)
    y = Mul(narrow, s)
}"""


@pytest.fixture(params=[np.float16, ml_dtypes.bfloat16])
def half(request):
    return np.dtype(request.param)


@pytest.fixture
def path(tmp_path, half):
    number, one = onnx.helper.np_dtype_to_tensor_dtype(half), np.ones((), half).view(np.uint16)
    text = LAYER.replace("HALF", half.name).replace("TYPE", str(number)).replace("ONE", str(one))
    return save(tmp_path / "m.onnx", text, 21, w=normal(16, 8).astype(half))


def check(tuned, x, half, rtol=1e-5):
    wide = x.astype(float) @ normal(16, 8).astype(half).astype(float) + 1
    for result, expected in zip(tuned(x, half.type(2)).values(), (2 * wide, wide), strict=True):
        assert result.dtype == np.float32
        assert np.linalg.norm(result - expected) < rtol * np.linalg.norm(expected)


def test_inputs_are_half_or_float32_and_nothing_is_rounded(path, half):
    x = normal(5, 16)
    tuned = motune.compile(path, (x.astype(half), half.type(1)))
    check(tuned, x.astype(half), half)
    check(tuned, x, half)


def test_it_is_tuned_and_saved(path, half):
    x = normal(64, 16).astype(half)
    motune.tune(path, [(x, half.type(1))], budget=1e-3, threads=1).save(path.with_suffix(".motune"))
    check(motune.load(path.with_suffix(".motune")), x[:7], half, 2e-3)


def test_the_declared_types_are_kept(path, half):
    model = read_model(path)
    assert (model.halves, model.inputs[0].half) == ((half.name,), half.name)


def test_external_weights(path, half):
    onnx.save(onnx.load(path), path, save_as_external_data=True, size_threshold=0)
    check(motune.compile(path, (normal(5, 16), half.type(1))), normal(5, 16), half)


def test_half_inside_a_float32_model(tmp_path):
    text = "g (float[2] x) => (float[2] y) { h = Cast<to = 10>(x) p = Mul(h, w) y = Cast<to = 1>(p) }"
    path, x = save(tmp_path / "m.onnx", text, w=np.float16([2, 2])), np.float32([0.1, 1e6])
    tuned = motune.compile(path, (x,))
    np.testing.assert_array_equal(tuned(x)["y"], 2 * x)
    assert read_model(path).halves == ("float16",)
    with pytest.raises(motune.MotuneError, match="the input x"):
        tuned(np.ones(2, np.float16))


@pytest.mark.parametrize("dtype", [np.float64, np.uint16])
def test_other_inputs_are_refused(path, half, dtype):
    with pytest.raises(motune.MotuneError, match="the input x"):
        motune.compile(path, (np.ones((5, 16), dtype), half.type(1)))


def test_a_half_array_on_the_gpu_is_refused_and_not_read_as_zeros(half):
    with pytest.raises(motune.MotuneError, match=rf"on the GPU has dtype {half}; convert it to float32"):
        GpuArguments(Double(), ((DeviceArray((5, 16), half),), {}))


def test_a_broadcast_half_zero_is_taken(path, half):
    check(motune.compile(path, (normal(5, 16), half.type(0))), np.broadcast_to(half.type(0), (5, 16)), half)
