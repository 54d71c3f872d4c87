import numpy as np
import onnx
import pytest

import motune
from motune.frontends import open_program
from tests.frontends.onnx.harness import encode, error, normal, save, save_encoder, tokens


def refusal(path):
    with pytest.raises(motune.MotuneError) as caught:
        open_program(path)
    return str(caught.value)


def test_everything_unsupported_is_listed_at_once(tmp_path):
    text = """g (float[4] x, string[4] h) => (float[4] y) {
        ["first"] a = NonZero(x)
        b = vendor.Magic(a)
        ["second"] c = NonZero(b)
        unused = Det(x)
        d = Cast<to = 17>(c)
        y = Relu<slope = 2.0>(d)
    }"""
    assert refusal(save(tmp_path / "m.onnx", text)).splitlines()[1:-1] == [
        "  the type string: input h",
        "  NonZero: node 1 first, node 3 second",
        "  vendor.Magic: node 2",
        "  the type float8e4m3fn: node 5",
        "  Relu with the attribute slope: node 6",
    ]


@pytest.mark.parametrize("operator", ["DequantizeLinear", "MatMulInteger", "vendor.MatMulNBits", "QLinearConv"])
def test_a_quantised_model_is_sent_back_for_the_float_one(tmp_path, operator):
    path = save(tmp_path / "m.onnx", f"g (int8[4] x, float s) => (float[4] y) {{ y = {operator}(x, s) }}")
    assert "already quantised" in refusal(path)


@pytest.mark.parametrize("opset", [9, 1000])
def test_an_operator_from_outside_the_opsets_is_refused(tmp_path, opset):
    path = save(tmp_path / "m.onnx", "g (float[4] x) => (float[4] y) { y = Clip(x) }", opset)
    assert "convert the model to one from 11 to" in refusal(path)


@pytest.mark.parametrize(("opset", "axes"), [(11, (1, 2)), (13, 1)])
def test_softmax_changed_its_meaning(tmp_path, opset, axes):
    path = save(tmp_path / "m.onnx", "g (float[2,3,4] x) => (float[2,3,4] y) { y = Softmax<axis = 1>(x) }", opset)
    x = normal(2, 3, 4)
    np.testing.assert_allclose(motune.compile(path, (x,))(x)["y"], np.exp(x) / np.exp(x).sum(axes, keepdims=True), 1e-5)


def test_attributes_of_opset_11_that_later_became_inputs(tmp_path):
    text = """g (float[2,6] x) => (float[1,2] y) {
        a, b = Split<axis = 1, split = [1, 5]>(x)
        c = Squeeze<axes = [1]>(a)
        d = ReduceSum<axes = [-1], keepdims = 0>(b)
        e = Sub(c, d)
        y = Unsqueeze<axes = [0]>(e)
    }"""
    x = normal(2, 6)
    tuned = motune.compile(save(tmp_path / "m.onnx", text, 11), (x,))
    np.testing.assert_allclose(tuned(x)["y"], [x[:, 0] - x[:, 1:].sum(1)], 1e-5)


def test_a_models_own_functions_are_inlined(tmp_path):
    text = """g (float[4] x) => (float[4] y) { y = vendor.Square(x) }
    <domain: "vendor", opset_import: ["": 17]> Square (a) => (b) { b = Mul(a, a) }"""
    x = normal(4)
    np.testing.assert_array_equal(motune.compile(save(tmp_path / "m.onnx", text), (x,))(x)["y"], x * x)


def test_every_truncation_is_one_error(tmp_path):
    path = save(tmp_path / "m.onnx", "g (float[4] x) => (float[4] y) { y = Add(x, w) }", w=normal(4))
    model = onnx.load(path)
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for data in [*(whole[:end] for end in range(len(whole))), b"<html>Not found</html>", b"PK\x03\x04" * 9]:
        path.write_bytes(data)
        assert "is not a whole ONNX model" in refusal(path)
    assert "cannot read the model" in refusal(tmp_path / "absent.onnx")


def test_a_damaged_file_is_an_error_or_a_model(tmp_path):
    path, random = save_encoder(tmp_path), np.random.default_rng(0)
    whole, errors = path.read_bytes(), 0
    for _ in range(400):
        data = bytearray(whole)
        data[random.choice([random.integers(1000), -random.integers(300)])] = random.integers(256)
        path.write_bytes(data)
        try:
            motune.trace(path, tokens())
        except motune.MotuneError:
            errors += 1
    assert errors > 200


@pytest.mark.parametrize(
    ("body", "cause"),
    [("y = Add(x, z)", "reads 'z'"), ("y = Add(x)", "input size 1"), ("z = Relu(x)", "nothing defines the output")],
)
def test_an_invalid_graph(tmp_path, body, cause):
    assert cause in refusal(save(tmp_path / "m.onnx", f"g (float[4] x) => (float[4] y) {{ {body} }}"))


@pytest.fixture
def external(tmp_path):
    (folder := tmp_path / "model").mkdir()
    path = save_encoder(folder)
    onnx.save(onnx.load(path), path, save_as_external_data=True, location="weights.bin")
    return path


def test_external_weights(external):
    assert external.stat().st_size < 2000
    assert error(motune.compile(external, tokens())(**tokens()), encode(**tokens())) < 1e-5


@pytest.mark.parametrize("fault", ["absent", "short", "outside", "linked"])
def test_external_weights_must_be_whole_and_in_the_folder(external, fault):
    weights = external.with_name("weights.bin")
    moved = weights.rename(external.parent.parent / "weights.bin")
    if fault == "short":
        weights.write_bytes(moved.read_bytes()[:-1])
    elif fault == "linked":
        weights.symlink_to(moved)
    elif fault == "outside":
        external.write_bytes(external.read_bytes().replace(b"weights.bin", b"../weig.bin"))
        moved.rename(moved.with_name("weig.bin"))
    assert "cannot read the external weight" in refusal(external)
