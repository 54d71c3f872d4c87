"""`LSTM`, `GRU` and `RNN`, against ONNX Runtime."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import motune
from tests.export.harness import needs, run, save_all
from tests.frontends.onnx.harness import error, normal, save

onnxruntime = pytest.importorskip("onnxruntime")

GATES, FEATURES, SIZE = {"RNN": 1, "GRU": 3, "LSTM": 4}, 24, 32


def layer(path, operator, given="b", **attributes):
    """`given` has a letter for each optional input: bias, lengths, the two states and peepholes."""
    passes, width = 1 + (attributes.get("direction") == "bidirectional"), GATES[operator] * SIZE
    shapes = {"w": (width, FEATURES), "r": (width, SIZE), "b": (2 * width,), "p": (3 * SIZE,)}
    weights = {name: normal(passes, *shape) / 6 for name, shape in shapes.items() if name in "wr" + given}
    step = -1 if attributes.get("layout") else 1
    state = [*[passes, "batch"][::step], SIZE]
    ports = {"x": (1, [*["time", "batch"][::step], FEATURES]), "n": (6, ["batch"]), "h": (1, state), "c": (1, state)}
    names = [name if name in "xwr" + given else "" for name in "xwrbnhcp"[: 8 if operator == "LSTM" else 6]]
    outputs = {"y": 4, "last": 3, "memory": 3} if operator == "LSTM" else {"y": 4, "last": 3}
    graph = helper.make_graph(
        [helper.make_node(operator, names, [*outputs], **{"hidden_size": SIZE} | attributes)],
        "layer",
        [helper.make_tensor_value_info(name, *port) for name, port in ports.items() if name in names],
        [helper.make_tensor_value_info(name, 1, [None] * rank) for name, rank in outputs.items()],
        [numpy_helper.from_array(value, name) for name, value in weights.items()],
    )
    onnx.save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)
    return path


def feed(given="", time=7, batch=3, passes=2, seed=0):
    lengths = np.array([time, 0, *range(1, batch)], np.int32)[:batch] % (time + 1)
    arrays = {"n": lengths, "h": normal(passes, batch, SIZE, seed=1), "c": normal(passes, batch, SIZE, seed=2)}
    return {"x": normal(time, batch, FEATURES, seed=seed)} | {name: x for name, x in arrays.items() if name in given}


def expected(path, inputs):
    session = onnxruntime.InferenceSession(path)
    return dict(zip([x.name for x in session.get_outputs()], session.run(None, inputs), strict=True))


@pytest.mark.parametrize(
    ("operator", "given", "attributes"),
    [
        ("LSTM", "b", {}),
        ("LSTM", "bnhcp", {"clip": 0.5}),
        ("LSTM", "c", {"input_forget": 1, "direction": "reverse"}),
        (
            "LSTM",
            "b",
            {
                "activations": ["HardSigmoid", "LeakyRelu", "Softsign", "Sigmoid", "ScaledTanh", "Elu"],
                "activation_alpha": [0.3, 0.1, 0.9, 0.7],
                "activation_beta": [0.4, 1.2],
            },
        ),
        ("GRU", "bnh", {"clip": 0.5}),
        ("GRU", "bnh", {"linear_before_reset": 1, "clip": 0.5}),
        ("GRU", "", {"linear_before_reset": 1, "direction": "forward"}),
        ("RNN", "bnh", {"clip": 0.5}),
        ("RNN", "b", {"activations": ["Relu", "Tanh"]}),
    ],
)
def test_one_program_serves_every_length_and_batch(tmp_path, operator, given, attributes):
    attributes = {"direction": "bidirectional"} | attributes
    path = layer(tmp_path / "layer.onnx", operator, given, **attributes)
    passes = 1 + (attributes["direction"] == "bidirectional")
    compiled = motune.compile(path, feed(given, passes=passes), threads=1)
    for time, batch in (7, 3), (12, 5), (1, 1):
        inputs = feed(given, time, batch, passes)
        assert error(compiled(**inputs), expected(path, inputs)) < 1e-5


def test_the_batch_may_come_first(tmp_path):
    first, usual = (layer(tmp_path / f"{n}.onnx", "LSTM", "bnhc", direction="bidirectional", layout=n) for n in (1, 0))
    inputs = feed("nhc")
    swapped = {name: x.swapaxes(0, 1) if x.ndim == 3 else x for name, x in inputs.items()}
    wanted = {name: np.moveaxis(x, -2, 0) for name, x in expected(usual, inputs).items()}
    assert error(motune.compile(first, swapped, threads=1)(**swapped), wanted) < 1e-5


def test_no_steps_leave_the_state(tmp_path):
    inputs = feed("h", time=0, passes=1)
    results = motune.compile(layer(tmp_path / "layer.onnx", "GRU", "h"), inputs, threads=1)(**inputs)
    assert results["y"].shape == (0, 1, 3, SIZE)
    np.testing.assert_array_equal(results["last"], inputs["h"])


def test_the_lengths_may_be_constants(tmp_path):
    inputs, model = feed("n"), onnx.load(path := layer(tmp_path / "layer.onnx", "GRU", "n", direction="reverse"))
    model.graph.input.pop()
    model.graph.initializer.append(numpy_helper.from_array(inputs.pop("n"), "n"))
    onnx.save(model, path)
    assert error(motune.compile(path, inputs, threads=1)(**inputs), expected(path, inputs)) < 1e-5


def test_a_layer_is_tuned_and_saved(tmp_path):
    path = layer(tmp_path / "layer.onnx", "LSTM", direction="bidirectional")
    tuned = motune.tune(path, [feed(time=time, batch=4) for time in (9, 16)], budget=1e-2, threads=1)
    assert len(tuned.report.sites) == 3
    tuned.save(tmp_path / "layer.motune")
    inputs = feed(time=21, batch=2, seed=1)
    for program in tuned, motune.load(tmp_path / "layer.motune"):
        assert error(program(**inputs), expected(path, inputs)) < 1e-2


@needs("cc")
@pytest.mark.parametrize(("given", "level"), [("b", "int16"), ("bnhcp", "fp32")])
def test_an_lstm_exports_to_an_executable_for_every_length_and_batch(tmp_path, given, level):
    path = layer(tmp_path / "layer.onnx", "LSTM", given, direction="bidirectional")
    samples = [feed(given, time, batch) for time, batch in ((9, 4), (16, 3))]
    motune.tune(path, samples, budget=1e-2, pin={"*": level}, threads=1).save(tmp_path / "layer.motune")
    subprocess.run([sys.executable, "-m", "motune", "export", "layer.motune", "-o", "lstm"], cwd=tmp_path, check=True)
    for time, batch in (9, 4), (21, 2), (1, 1):
        inputs = feed(given, time, batch, seed=1)
        result = run(tmp_path / "lstm", *save_all(tmp_path, inputs.values()), "-o", tmp_path / "out")
        assert (result.returncode, result.stderr) == (0, "")
        wanted = expected(path, inputs)
        results = {name: np.load(tmp_path / "out" / f"{number}.npy") for number, name in enumerate(wanted)}
        assert error(results, wanted) < (1e-5 if level == "fp32" else 1e-3)


def test_a_length_past_the_end_is_an_error(tmp_path):
    inputs = feed("n")
    compiled = motune.compile(layer(tmp_path / "layer.onnx", "RNN", "n"), inputs, threads=1)
    with pytest.raises(IndexError, match="a length is not from 0 to"):
        compiled(**inputs | {"n": inputs["n"] + 1})


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"direction": "sideways"}, "there is no direction 'sideways'"),
        ({"hidden_size": 5}, "hidden_size disagrees with R"),
        ({"activations": ["Tanh"]}, "it needs 2 activations"),
        ({"activations": ["Gelu", "Tanh"]}, "there is no activation 'Gelu'"),
        ({"activations": ["Sigmoid", "ScaledTanh"]}, "ScaledTanh needs an alpha and a beta"),
    ],
)
def test_bad_attributes_are_refused(tmp_path, attributes, message):
    with pytest.raises(motune.MotuneError, match=message):
        motune.compile(layer(tmp_path / "layer.onnx", "GRU", **attributes), feed(), threads=1)


@pytest.mark.parametrize(("before", "after", "is_silent"), [(1, 1, False), (0, 1, True), (1, 0, True)])
def test_a_product_that_feeds_the_loop_is_silent_only_behind_a_zero(tmp_path, before, after, is_silent):
    text = """g (float[time, 3, 24] x, float before, float after) => (float[time, 1, 3, 32] y) {
        ["first"] mixed = MatMul(x, m)
        gated = Mul(mixed, before)
        sum = Add(gated, x)
        states = RNN<hidden_size = 32>(sum, w, r)
        y = Mul(states, after)
    }"""
    weights = {"m": normal(24, 24) / 6, "w": normal(1, 32, 24) / 6, "r": normal(1, 32, 32) / 9}
    path = save(tmp_path / "layer.onnx", text, **weights)
    samples = [(normal(40, 3, 24, seed=seed), np.float32(before), np.float32(after)) for seed in range(2)]
    first, *_ = motune.tune(path, samples, budget=1e-2, pin={"*": "int16"}, threads=1).report.sites
    assert ("no effect on any sample" in (first.assumption or "")) == is_silent
