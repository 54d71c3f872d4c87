import enum
import pickle
import subprocess
import sys
from collections import OrderedDict, namedtuple
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import motune
from motune import archive
from motune.backends.cpu import Target
from motune.export.interface import parameters_of
from tests.archive.editing import edit_manifest, manifest, members
from tests.archive.format_1 import make

FORMAT_1 = Path(make.__file__).parent
X, W = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)


def layer(x, scale=1):
    return x @ W * scale


@pytest.fixture
def path(tmp_path):
    return tmp_path / "saved.motune"


@pytest.fixture
def reloaded(path):
    def reloaded(tuned):
        tuned.save(path)
        return motune.load(path)

    return reloaded


def assert_close(result, expected, tolerance):
    assert np.linalg.norm(result - expected) <= tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize(("rows", "keywords"), [(4, {}), (3, {"activation": np.sin})])
def test_a_function_saved_in_format_1_still_runs(rows, keywords):
    loaded, ours, theirs = motune.load(FORMAT_1 / "function.motune"), make.arguments(rows), make.arguments(rows)
    result, expected = loaded(*ours, **keywords), make.step(*theirs, **keywords)
    assert (list(result), result["notes"], type(result["total"])) == (list(expected), expected["notes"], np.float32)
    assert_close(result["state"].h, expected["state"].h, 1e-2)
    assert not np.allclose(result["state"].h, expected["state"].h, rtol=1e-6)
    assert_close(ours[0].c, theirs[0].c, 1e-2)
    assert result["state"].c.base is ours[0].c
    np.testing.assert_array_equal(result["state"].c, ours[0].c[::-1])
    report = loaded.report
    assert (report.budget, report.sites[0].level, report.sites[0].source) == (1e-2, "int16", "make.py:27")


def test_a_graph_saved_in_format_1_still_runs():
    loaded = motune.load(FORMAT_1 / "graph.motune")
    assert (loaded.report.target, loaded.report.sites[0].level) == ("x86-64", "fp32")
    if Target.named(None).isa.machine.architecture == Target.named("x86-64").isa.machine.architecture:
        np.testing.assert_array_equal(loaded(x=np.eye(2) + 1e-12), np.float32([[1, 2], [3, 4]]))


def test_a_copy_gives_the_same_bits_report_graph_and_file(reloaded, path):
    tuned = motune.tune(layer, [(X,)], 0.1, pin={1: "int8"}, threads=1)
    loaded, first = reloaded(tuned), path.read_bytes()
    for copy in (loaded, reloaded(loaded), pickle.loads(pickle.dumps(loaded))):
        np.testing.assert_array_equal(copy(x=X.T), tuned(X.T))
        assert (copy.report, str(copy.graph)) == (tuned.report, str(tuned.graph))
    assert path.read_bytes() == first


def test_it_takes_the_signatures_so_far_and_lists_them(reloaded):
    tuned = motune.compile(layer, (X,))
    tuned(X[:3], scale=2)
    loaded = reloaded(tuned)
    np.testing.assert_array_equal(loaded(X[:3], 2), tuned(X[:3], 2))
    for args in [(X[:4],), (X.astype(np.float64),), (X[:3], 3), (X[:3], 2.0), ([X],)]:
        with pytest.raises(motune.MotuneError, match=r"\(x=f32\[16,16\]\)\n  \(x=f32\[3,16\], scale=2\)\nand got \(x="):
            loaded(*args)
    with pytest.raises(motune.MotuneError, match="missing a required argument: 'x'"):
        loaded(scale=2)


def test_every_kind_of_parameter_and_scalar(reloaded):
    def program(x, /, alpha, *rest, beta=1, **more):
        return x * alpha + rest[0] * beta + more.get("z", 0), alpha * 2, beta * 2

    args = (X, 0.5, np.array(2, np.float32))
    tuned = motune.compile(program, args)
    expected = tuned(*args, beta=np.float32(3), z=W)
    result = reloaded(tuned)(*args, z=W, beta=np.float32(3))
    assert [type(value) for value in result] == [np.ndarray, float, np.float32]
    np.testing.assert_equal(result, expected)


STATICS = [None, True, -(2**70), "a\ud800'", b"\0", ..., range(1, 9, 2), np.dtype("f4"), np.float32, float, np.exp]


def test_static_values_and_nesting_come_back_as_they_were(reloaded):
    def program(x, options):
        return OrderedDict({(1, "k"): x + 1, 2.5: [options, (), {}], "floats": (-0.0, float("inf"), 1e-3j)})

    loaded = reloaded(motune.compile(program, (X[0], STATICS)))
    assert repr(loaded(X[0], STATICS)) == repr(program(X[0], STATICS))
    with pytest.raises(motune.MotuneError, match="only these signatures"):
        loaded(X[0], [None, 1, *STATICS[2:]])


def test_a_named_tuple_goes_by_its_name_and_fields(reloaded):
    pair = namedtuple("Pair", "a b")
    loaded = reloaded(motune.compile(lambda p: pair(p.b - p.a, p.a), (pair(X, W),)))
    result = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(loaded))(namedtuple("Pair", "a b")(X, W))))
    assert (type(result).__name__, result._fields) == ("Pair", ("a", "b"))
    np.testing.assert_array_equal(loaded(result).a, X - (W - X))
    with pytest.raises(motune.MotuneError, match="only these signatures"):
        loaded(namedtuple("Pair", "b a")(X, W))


class Mode(enum.IntEnum):
    FAST = 1


@pytest.mark.parametrize("value", [Mode.FAST, layer, Mode])
def test_what_is_no_data_is_refused_at_save(path, value):
    with pytest.raises(motune.MotuneError, match=r"the argument options\['mode'\] is of type .* functools.partial"):
        motune.compile(lambda x, options: x + 1, (X, {"mode": value})).save(path)
    assert not list(path.parent.iterdir())


def test_a_result_that_is_no_data_is_refused_at_save(path):
    with pytest.raises(motune.MotuneError, match=r"result\[1\] is of type Mode"):
        motune.compile(lambda x: (x + 1, Mode.FAST), (X,)).save(path)


def test_a_kind_of_program_that_the_format_lacks_is_not_saved_as_a_bare_graph(path):
    contents = replace(archive.read(FORMAT_1 / "graph.motune"), program=SimpleNamespace(name="model"))
    with pytest.raises(motune.MotuneError, match="cannot save model"):
        archive.write(contents, path)


def test_a_plan_keeps_its_float32_storage(reloaded, path):
    x = X.astype(np.float64)
    motune.compile(layer, (x,), "fp32").save(path)
    edit_manifest(path, plan=[*manifest(path)["plan"], {"kind": "storage", "key": "", "choice": "fp32"}])
    result = reloaded(motune.load(path))(x / 3)
    assert_close(result, layer(x / 3), 1e-6)
    np.testing.assert_array_equal(result, result.astype(np.float32).astype(np.float64), strict=True)


def test_each_constant_is_one_npy_member_across_signatures(reloaded, path):
    wide, columns = np.broadcast_to(W[0], (1 << 20, 16)), np.asfortranarray(X)
    tuned = motune.compile(lambda x: x @ (W + 1) @ columns + wide[: len(x)], (X[:5],))
    tuned(X[:7])
    np.testing.assert_array_equal(reloaded(tuned)(X[:7]), tuned(X[:7]))
    with np.load(path) as npz:
        stored = [npz[name] for name in npz if name.startswith("constants/")]
    assert [array.tolist() for array in stored] == [(W + 1).tolist(), X.tolist(), W[:1].tolist()]
    assert b"base64" not in members(path)["graphs/0.moir"]


def test_this_cpu_and_all_cores_mean_the_loaders(reloaded, path, monkeypatch):
    reloaded(motune.compile(layer, (X,), threads=3))
    assert manifest(path)["threads"] == 3
    assert not reloaded(motune.compile(layer, (X,), "int8")).report.warnings
    assert (manifest(path)["target"], manifest(path)["threads"]) == (None, None)

    origin = {"cpu": "faraway", "instruction_set": "wide"}
    edit_manifest(path, origin=origin)
    monkeypatch.setattr("motune.system.available_threads", lambda: 5)
    loaded = motune.load(path)
    assert loaded._first.compiler.threads == 5
    assert_close(loaded(X), layer(X), 3e-2)
    (warning,) = reloaded(loaded).report.warnings
    assert f"on faraway with wide, and is loaded on {Target.named(None).name}" in warning
    assert manifest(path)["origin"] == origin
    assert b"faraway" not in members(path)["report.json"]


def test_a_target_that_cannot_run_here_loads_and_exports(path):
    is_arm = Target.named(None).isa is Target.named("neoverse-v1").isa
    motune.compile(layer, (X,)).save(path)
    edit_manifest(path, target="haswell" if is_arm else "neoverse-v1")
    loaded = motune.load(path)
    with pytest.raises(motune.MotuneError, match="cannot run here"):
        loaded(X)
    assert loaded.export(path.with_name("saved.ll"), "llvm").stat().st_size > 0


def test_an_export_takes_the_signatures_like_the_first_and_warns_of_another_cpu(reloaded, path, monkeypatch):
    tuned = motune.compile(layer, (X, 2), "int16")
    tuned(X[:3], 3), tuned(X[:5], scale=2)
    exports = []
    monkeypatch.setattr("motune.tuned.export", lambda *arguments: exports.append(arguments))
    other = "haswell" if Target.named(None).isa is not Target.named("haswell").isa else "x86-64"
    for program in (reloaded(tuned), tuned):
        program.export("solver")
        name, contents, *rest = exports.pop()
        assert (name, rest) == ("layer", [Path("solver"), "exe", Target.named(None), None, []])
        assert [parameters_of(x.chain[0], x.sizes)[0].type.shape for x in contents.calls] == [(16, 16), (5, 16)]
        assert all("level=int16" in str(call.chain[0]) for call in contents.calls)
        program.export("solver", "lib", other), program.export("solver", "lib", other)
        assert tuple(exports.pop()[-1]) == program.report.warnings
        assert f"exported for {other}" in str(program.report)


def test_a_fresh_process_needs_no_source(path):
    tuned = motune.compile(layer, (np.eye(16, dtype=np.float32),), "int8", threads=1)
    tuned.save(path)
    script = "import sys, motune, numpy; print(motune.load(sys.argv[1])(numpy.eye(16, dtype='f4')).tobytes().hex())"
    printed = subprocess.run([sys.executable, "-c", script, path], cwd=path.parent, capture_output=True, check=True)
    assert bytes.fromhex(printed.stdout.decode()) == tuned(np.eye(16, dtype=np.float32)).tobytes()
