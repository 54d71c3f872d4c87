"""The operators whose meaning or spelling changes between the opsets that motune takes."""

import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import motune
from tests.frontends.onnx.harness import normal, save

X = normal(2, 4, 3)
GROUPS = X.reshape(2, 2, 6)
STANDARD = ((GROUPS - GROUPS.mean(-1, keepdims=True)) / np.sqrt(GROUPS.var(-1, keepdims=True) + 1e-5)).reshape(X.shape)
ONE = "one = Constant<value = int64[1] {1}>()"


def run(folder, opset, body, **inputs):
    ports = ", ".join(f"{'bool' if x.dtype == bool else 'float'}{list(x.shape)} {name}" for name, x in inputs.items())
    path = save(folder / "model.onnx", f"model ({ports}) => (float[] y) {{ {body} }}", opset)
    return motune.compile(path, inputs)(**inputs)["y"]


@pytest.mark.parametrize(
    ("opsets", "body", "expected"),
    [
        ([11, 12], "y = Softmax(x)", softmax(X, (1, 2))),
        ([13, 29], "y = Softmax(x)", softmax(X, -1)),
        ([11], "y = LogSoftmax<axis = 1>(x)", log_softmax(X, (1, 2))),
        ([13], "y = LogSoftmax<axis = 1>(x)", log_softmax(X, 1)),
        ([11, 12], "y = ReduceSum<axes = [1]>(x)", X.sum(1, keepdims=True)),
        ([13], f"{ONE} y = ReduceSum(x, one)", X.sum(1, keepdims=True)),
        ([11, 13, 17], "y = ReduceMax<axes = [1]>(x)", X.max(1, keepdims=True)),
        ([18, 20], f"{ONE} y = ReduceMax(x, one)", X.max(1, keepdims=True)),
        ([18], "y = ReduceL1<noop_with_empty_axes = 1>(x)", abs(X)),
        ([11], "wide = Unsqueeze<axes = [1, 0]>(x) y = Squeeze<axes = [1]>(wide)", X[None]),
        ([11], "rest, y = Split<axis = 1, split = [1, 3]>(x)", X[:, 1:]),
        ([11, 13], "rest, y = Split<axis = 1>(x)", X[:, 2:]),
        ([18], "rest, y = Split<axis = 2, num_outputs = 2>(x)", X[..., 2:]),
        ([11], "y = Dropout<ratio = 0.5>(x)", X),
        (
            [21],
            "s = Constant<value = float[4] {1, 2, 3, 4}>() y = GroupNormalization<num_groups = 2>(x, s, s)",
            (STANDARD + 1) * np.c_[1:5],
        ),
    ],
)
def test_an_operator_follows_its_opset(opsets, body, expected, tmp_path):
    for opset in opsets:
        np.testing.assert_allclose(run(tmp_path, opset, body, x=X), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("opset", [23, 24, 25])
@pytest.mark.parametrize("mask", [np.zeros((5, 1), np.float32), np.ones((2, 1, 1, 1), bool)])
def test_a_short_attention_mask_broadcasts_and_later_hides_keys(opset, mask, tmp_path):
    q, k, v = normal(3, 2, 2, 5, 8)
    seen = slice(None if opset == 23 else 1)
    expected = softmax(q @ k[:, :, seen].mT / 8**0.5, -1) @ v[:, :, seen]
    result = run(tmp_path, opset, "y = Attention(q, k, v, mask)", q=q, k=k, v=v, mask=mask)
    np.testing.assert_allclose(result, expected, atol=1e-5)


def test_attention_scales_before_its_product(tmp_path):
    q, k, v = normal(3, 1, 1, 5, 8)
    result = run(tmp_path, 23, "y = Attention<scale = 1e-36>(q, k, v)", q=q * 1e20, k=k * 1e19, v=v)
    np.testing.assert_allclose(result, softmax(1e3 * q @ k.mT, -1) @ v, atol=1e-4)
