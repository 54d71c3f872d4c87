"""Reading and saving branches and bodies. The rules that run them have their own tests."""

import json
import pickle
import zipfile

import numpy as np
import pytest

import motune
from motune.archive import models
from motune.archive.container import Reader, Writer
from motune.frontends.nesting import MAX_DEPTH
from motune.frontends.onnx.model import Model, Node, Subgraph
from motune.frontends.onnx.reading import read_model
from tests.frontends.onnx.harness import normal, save, save_encoder

BRANCHES = """g (float[4] x, bool c) => (float[4] y) {
    inner = Relu(x)
    unused = Det(x)
    y = If(c) <
        then_branch = yes () => (float[4] a) <float[4] own = {1, 2, 3, 4}, float[1] spare = {0}> {
            idle = Mul(unused, spare)
            a = Add(own, w)
        },
        else_branch = no () => (float[4] b) {
            b = If(c) <
                then_branch = deep () => (float[4] p) { p = Neg(inner) },
                else_branch = deeper () => (float[4] q) { q = Constant<value = float[4] {5, 6, 7, 8}>() }
            >
        }
    >
}"""


@pytest.fixture(autouse=True)
def any_control_flow(monkeypatch):
    why_not = models.support.why_not
    monkeypatch.setattr(models.support, "why_not", lambda x, *rest: None if x in ("If", "LSTM") else why_not(x, *rest))


def read(folder, text=BRANCHES):
    return read_model(save(folder / "m.onnx", text, w=normal(4), idle_weight=normal(9)))


def outline(graph):
    def attribute(value):
        return outline(value) if isinstance(value, Subgraph) else np.asarray(getattr(value, "value", value)).tolist()

    nodes = [vars(x) | {"attributes": {k: attribute(v) for k, v in x.attributes.items()}} for x in graph.nodes]
    return graph.inputs, graph.outputs, nodes, {name: attribute(weight) for name, weight in graph.weights.items()}


def reloaded(model, path):
    with path.open("wb") as file, Writer(file) as archive:
        models.write_model(archive, "model.json", model)
    with path.open("rb") as file, Reader(file) as archive:
        return models.read_model(archive, "model.json")


def test_what_a_subgraph_reads_is_kept_and_the_rest_is_not(tmp_path):
    model = read(tmp_path)
    assert [(node.number, node.operator) for node in model.nodes] == [(1, "Relu"), (3, "If")]
    assert list(model.weights) == ["w"]
    yes, no = model.nodes[1].attributes.values()
    assert ([node.number for node in yes.nodes], list(yes.weights), yes.outputs) == ([5], ["own"], ("a",))
    assert [node.number for x in (no, *no.nodes[0].attributes.values()) for node in x.nodes] == [6, 7, 8]
    assert model.stored_bytes == 3 * 16


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("p = Det(inner)", "Det: node 7"),
        ("p = DequantizeLinear(inner, x)", "already quantised"),
        ("p = Cast<to = 8>(inner)", "the type string: node 7"),
        ("p = Neg(own)", "node 7 reads 'own'"),
        ("p = Neg(y)", "node 7 reads 'y'"),
        ("p = Add(inner)", "input size 1"),
        ("x = Neg(inner) p = Neg(x)", "defines 'x' again"),
        ("other = Neg(inner)", "nothing defines the output 'p'"),
    ],
)
def test_a_fault_inside_is_found(tmp_path, node, cause):
    with pytest.raises(motune.MotuneError, match=cause):
        read(tmp_path, BRANCHES.replace("p = Neg(inner)", node))


def test_subgraphs_are_saved_and_pickled(tmp_path):
    model = read(tmp_path)
    assert outline(reloaded(model, tmp_path / "saved")) == outline(model) == outline(pickle.loads(pickle.dumps(model)))


def test_strings_are_saved(tmp_path):
    node = Node(1, "", "LSTM", 14, (), ("y",), {"activations": ("Sigmoid", "Tanh", "Tanh")})
    assert reloaded(Model("m", "m.onnx", (), ("y",), (node,), {}), tmp_path / "saved").nodes == (node,)


def test_a_plain_model_is_saved_as_earlier_releases_read_it(tmp_path):
    reloaded(read_model(save_encoder(tmp_path)), tmp_path / "saved")
    with zipfile.ZipFile(tmp_path / "saved") as archive:
        described = json.loads(archive.read("model.json"))
    assert list(described) == ["name", "file", "inputs", "outputs", "nodes", "weights"]
    assert list(described["inputs"][0]) == ["name", "dtype", "shape"]
    assert list(described["nodes"][0]) == ["number", "name", "operator", "version", "inputs", "outputs", "attributes"]


def test_nesting_is_limited(tmp_path, monkeypatch):
    nodes = ()
    for number in range(MAX_DEPTH + 1):
        nodes = (Node(number, "", "If", 16, ("c",), ("y",), {"then_branch": Subgraph((), ("y",), nodes, {})}),)
    with pytest.raises(ValueError, match="nest more than"):
        reloaded(Model("m", "m.onnx", (), ("y",), nodes, {}), tmp_path / "saved")
    monkeypatch.setattr("motune.frontends.onnx.reading.MAX_DEPTH", 1)
    with pytest.raises(motune.MotuneError, match="nest more than 1 deep"):
        read(tmp_path)
