import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
from typer.testing import CliRunner

import motune
from motune.cli import app
from motune.frontends import open_program
from motune.ir.ops.core import Constant
from tests.frontends.onnx.harness import encode, error, normal, save, save_encoder, tokens


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def exact(path):
    return motune.compile(path, tokens(), threads=1)


@pytest.fixture(scope="module")
def lowered(path):
    return motune.compile(path, tokens(), {3: "int8"}, threads=1)


def test_inputs_go_by_name_or_position_and_outputs_by_name(exact):
    sample = tokens(seed=1)
    ids, mask = sample.values()
    for results in (exact(mask=mask, ids=ids), exact(ids, mask), exact(ids, mask=np.asfortranarray(mask))):
        assert error(results, encode(ids, mask)) < 1e-5


def test_tuning_meets_the_budget_on_samples_of_several_shapes(path):
    samples = [tokens(length=8 + seed % 2, seed=seed) for seed in range(4)]
    tuned = motune.tune(str(path), samples, 1e-2, levels=["int16"], pin={3: "int16"}, threads=1)
    assert 1e-6 < error(tuned(**tokens(seed=9)), encode(**tokens(seed=9))) < 1e-2


def test_a_site_is_a_node(exact):
    first, _, last = exact.report.sites
    assert (first.source, first.code) == ("encoder.onnx:11", "MatMul scores")
    assert (last.source, last.code) == ("encoder.onnx:21", "MatMul project")


def test_shape_arithmetic_leaves_nothing_to_run(exact):
    integers = [op for op in exact.graph.ops if op.type.dtype.kind == "i" and not isinstance(op.operator, Constant)]
    assert {op.location.code for op in integers} == {"Gather lookup"}


@pytest.mark.parametrize("shape", [(1, 1), (5, 16), (2, 3)])
def test_a_new_shape_keeps_the_plan_and_runs_no_interpreter(lowered, shape, monkeypatch):
    monkeypatch.delattr("motune.frontends.program.interpret_to_copies")
    sample = tokens(*shape)
    assert 1e-3 < error(lowered(**sample), encode(**sample)) < 5e-2


def test_graphs_share_their_weights_and_what_is_computed_from_them(path):
    program = open_program(path)
    graphs = [program.capture(program.bind((), tokens(length=length))).graph for length in (4, 9)]
    first, second = (
        {op.operator for op in graph.ops if isinstance(op.operator, Constant) and op.type.size > 500}
        for graph in graphs
    )
    assert first == second
    assert len(first) == 3


@pytest.mark.parametrize("id", [50, -51, 2**40])
def test_an_id_out_of_range_is_an_error(exact, id):
    sample = tokens()
    sample["ids"][1, 2] = id
    with pytest.raises(IndexError, match=r"encoder.onnx:5 \(Gather lookup\): an index is out of range .* 50"):
        exact(**sample)


def test_a_sequence_longer_than_the_model_is_an_error(exact):
    with pytest.raises(motune.MotuneError, match=r"encoder.onnx:6 \(Add\): .*ids: i64\[3,17\]"):
        exact(**tokens(length=17))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": np.zeros((3, 10), np.int32)}, r"ids is i32\[3,10\], and the model takes i64\[batch,length\]; convert"),
        ({"mask": normal(10)}, r"mask is f32\[10\], and the model takes f32\[batch,length\]"),
        ({"ids": [[1, 2]]}, "ids is of type list"),
        ({"mask": np.ma.array(normal(3, 10))}, "MaskedArray"),
        ({"types": normal(3, 10)}, r"takes the inputs \(ids, mask\)"),
    ],
)
def test_wrong_inputs_are_named(exact, change, message):
    with pytest.raises(motune.MotuneError, match=message):
        exact(**tokens() | change)


def test_a_fixed_axis_takes_no_other_extent(tmp_path):
    path = save(tmp_path / "m.onnx", "g (float[1, 4] x) => (float[1, 4] y) { y = Relu(x) }")
    with pytest.raises(motune.MotuneError, match="dynamic axes"):
        motune.compile(path, (normal(2, 4),))


def test_a_shape_cannot_depend_on_data(tmp_path):
    path = save(tmp_path / "m.onnx", "g (float[4] x, int64[2] s) => (float[a, b] y) { y = Reshape(x, s) }")
    with pytest.raises(motune.MotuneError, match="'shape' depends on an input's data"):
        motune.compile(path, (normal(4), np.array([2, 2])))


def test_a_copy_takes_new_shapes_and_gives_the_same_bits(lowered, tmp_path):
    lowered.save(tmp_path / "first.motune")
    motune.load(tmp_path / "first.motune").save(tmp_path / "second.motune")
    assert (tmp_path / "first.motune").read_bytes() == (tmp_path / "second.motune").read_bytes()
    for copy in (motune.load(tmp_path / "second.motune"), pickle.loads(pickle.dumps(lowered))):
        for sample in (tokens(), tokens(4, 7)):
            assert error(copy(**sample), lowered(**sample)) == 0


WITHOUT_ONNX = """
import sys
sys.modules["onnx"] = None
import motune, numpy as np
print(motune.load(sys.argv[1])(np.ones((1, 2), int), np.ones((1, 2), "f"))["sum"].shape)
motune.compile(sys.argv[2], ())
"""


def test_only_reading_a_model_needs_the_onnx_package(exact, path, tmp_path):
    exact.save(saved := tmp_path / "encoder.motune")
    run = subprocess.run([sys.executable, "-c", WITHOUT_ONNX, saved, path], capture_output=True, text=True)
    assert run.stdout == "(1, 24)\n"
    assert "needs the onnx package; run pip install onnx" in run.stderr


def test_an_executable(path, tmp_path):
    sample = tokens()
    tuned = motune.compile(path, sample, "int16", threads=1)
    for name, value in sample.items():
        np.save(tmp_path / name, value)
    subprocess.run([tuned.export(tmp_path / "encoder"), "ids.npy", "mask.npy", "-o", "out"], cwd=tmp_path, check=True)
    written = {name: np.load(tmp_path / f"out/{number}.npy") for number, name in enumerate(["hidden", "sum"])}
    assert error(written, tuned(**sample)) == 0


def test_the_command_line(path, tmp_path, monkeypatch):
    def motune_(command):
        result = CliRunner().invoke(app, [os.fspath(path) if word == "MODEL" else word for word in command.split()])
        assert result.exit_code == 0, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    np.savez("a.npz", **tokens())
    np.savez("b.npz", *tokens(2, 5).values())
    assert "MatMul project" in motune_("graph MODEL --input a.npz")
    motune_("tune MODEL --input a.npz --budget 1e-2 --levels int16 --threads 1 -o e.motune")
    assert "within" in motune_("verify e.motune --input b.npz")
    motune_("run e.motune --input b.npz -o out.npz")
    assert error(dict(np.load("out.npz")), encode(**tokens(2, 5))) < 1e-2


def test_an_output_is_never_the_callers_own_array(tmp_path):
    path, x = save(tmp_path / "m.onnx", "g (float[4] x) => (float[4] y) { y = Identity(x) }"), normal(4)
    assert not np.shares_memory(motune.compile(path, (x,))(x)["y"], x)
