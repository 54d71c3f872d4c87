"""Saved programs and exports, at shapes that tuning never saw."""

import ctypes

import numpy as np
import pytest
from typer.testing import CliRunner

import motune
from motune.cli import app
from tests.export.harness import needs, run, run_on_arm, save_all
from tests.frontends.onnx.harness import encode, error, save_encoder, tokens
from tests.sizes import programs
from tests.sizes.programs import GENERAL, arguments, assert_close, dynamic, layer, outputs, product, step


def compiled(program, *options, sizes=(6, 7, 9), **more):
    return motune.compile(program, arguments(program, *sizes), *options, dynamic=dynamic(program), **more)


def reloaded(tuned, folder):
    tuned.save(folder / "saved.motune")
    return motune.load(folder / "saved.motune")


def results_of(executable, given, *options):
    folder = executable.parent
    result = run(executable, *save_all(folder, given), "-o", folder / "out", *options)
    assert (result.returncode, result.stderr) == (0, "")
    return [np.load(path) for path in sorted((folder / "out").iterdir())]


@pytest.mark.parametrize("program", GENERAL)
def test_a_loaded_function_takes_new_shapes(program, tmp_path):
    given = arguments(program, 19, 4, 33)
    assert_close(outputs(reloaded(compiled(program), tmp_path), given), outputs(program, given))


@pytest.mark.parametrize("program", [product, layer, programs.contraction, programs.attention])
def test_a_sample_of_one_row_does_not_hold_a_file_to_one(program, tmp_path):
    given = arguments(program, 19, 4, 33)
    assert_close(outputs(reloaded(compiled(program, sizes=(1, 1, 1)), tmp_path), given), outputs(program, given))


def test_a_loaded_function_names_what_it_cannot_take(tmp_path):
    with pytest.raises(motune.MotuneError, match=r"programs.py:\d+ needs 95 >= position, and position is 96"):
        reloaded(compiled(step), tmp_path)(*arguments(step, 96, 0, 0))
    with pytest.raises(motune.MotuneError, match="axis 0 of y must equal axis 1 of x, and axis"):
        reloaded(compiled(product), tmp_path)(np.ones((2, 3), "f4"), np.ones((4, 5), "f4"))


def test_the_command_line(tmp_path):
    for name, position in (("sample", 3), ("new", 50)):
        np.savez(tmp_path / name, **dict(zip(("x", "cache", "position"), arguments(step, position, 0, 0), strict=True)))
    (tmp_path / "decoder.py").write_text("from tests.sizes.programs import step")
    saved, new = tmp_path / "step.motune", tmp_path / "new.npz"
    for command in (
        [
            "tune",
            f"{tmp_path}/decoder.py:step",
            "--input",
            tmp_path / "sample.npz",
            "--budget",
            "1e-3",
            "-o",
            saved,
            "--dynamic",
            "position=p",
        ],
        ["run", saved, "--input", new, "-o", tmp_path / "out.npz"],
        ["verify", saved, "--input", new],
    ):
        result = CliRunner().invoke(app, [*map(str, command)])
        assert result.exit_code == 0, result.output
    assert_close([np.load(tmp_path / "out.npz")["result"]], [step(*arguments(step, 50, 0, 0))], 1e-2)


@needs("cc")
def test_an_executable_reads_its_sizes_from_its_inputs(tmp_path):
    tuned = compiled(layer, "int16", guard=True)
    executable = reloaded(tuned, tmp_path).export(tmp_path / "layer")
    for sizes in [(6, 7, 0), (1, 1, 0), (40, 130, 0)]:
        assert_close(results_of(executable, given := arguments(layer, *sizes)), [layer(*given)], 1e-3)
    assert "x: float32 (m, n, 96)" in run(executable, "--help").stdout
    wrong = run(executable, *save_all(tmp_path, [np.ones((2, 3, 95), "f4")]), "-o", tmp_path / "none")
    assert wrong.returncode == 1
    assert wrong.stderr.endswith("in0.npy holds float32 (2, 3, 95)\nlayer: axis 2 of x must be 96\n")


@needs("cc")
def test_an_executable_takes_an_int(tmp_path):
    executable, (x, cache, position) = compiled(step).export(tmp_path / "step"), arguments(step, 40, 0, 0)
    expected = outputs(step, (x, cache, position))
    assert_close(results_of(executable, (x, cache), "--set", "position=40"), expected[::2])
    for options, message in (
        (["--set", "position=96"], "95 >= position"),
        (["--set", "p=1"], "--set position=N"),
        (["--set", "position=-1"], "negative"),
    ):
        result = run(executable, *save_all(tmp_path, (x, cache)), "-o", tmp_path / "none", *options)
        assert result.returncode
        assert message in result.stderr


@needs("cc")
def test_a_model_tuned_on_one_text_is_exported_for_any_batch(tmp_path):
    loaded = reloaded(motune.compile(save_encoder(tmp_path), tokens(1, 10)), tmp_path)
    executable, sample = loaded.export(tmp_path / "encoder"), tokens(5, 13)
    results = dict(zip(("hidden", "sum"), results_of(executable, sample.values()), strict=True))
    assert error(results, encode(**sample)) < 1e-5
    wrong = run(executable, *save_all(tmp_path, tokens(2, 17).values()), "-o", tmp_path / "none")
    assert "encoder.onnx:4 needs 16 >= length (length is axis 1 of ids)" in wrong.stderr


@needs("qemu-aarch64")
def test_on_arm(tmp_path):
    executable, given = (
        compiled(product).export(tmp_path / "product", target="neoverse-n1"),
        arguments(product, 29, 3, 70),
    )
    assert_close(run_on_arm(executable, given), product(*given))


@needs("cc")
def test_the_c_interface(tmp_path):
    tuned = compiled(product)
    tuned(*(second := arguments(product, 3, 2, 11)))
    library = ctypes.CDLL(reloaded(tuned, tmp_path).export(tmp_path / "libp.so", "lib"))
    assert run("cc", "-fsyntax-only", "-Wall", "-Werror", tmp_path / "libp.h").returncode == 0
    library.p_status_message.restype, context = ctypes.c_char_p, ctypes.c_void_p()
    assert library.p_context_create(ctypes.byref(context), 2) == 0

    def call(function, *arrays):
        pointers = (ctypes.c_void_p(x.ctypes.data) for x in arrays)
        return library.p_status_message(function(*[context] * (function is not library.p_infer_shapes), *pointers))

    results = [np.empty((3, 2), "f4"), np.empty((2, 3), "f4")]
    assert call(library.p_run_2, *second, *results) == b"success"
    assert_close(results, product(*second))
    for sizes in [(700, 900, 800), (2, 1, 5)]:
        x, y = arguments(product, *sizes)
        shapes = np.array([x.shape, y.shape, (0, 0), (0, 0)])
        assert b"infer them first" in call(library.p_run_sized, shapes, x, y, *results)
        assert call(library.p_infer_shapes, shapes) == b"success"
        results = [np.empty(shape, "f4") for shape in shapes[2:]]
        assert call(library.p_run_sized, shapes, x, y, *results) == b"success"
        assert_close(results, product(x, y))
    for given, message in [
        ([2, 3, 4, 5], b"axis 0 of y must equal axis 1 of x"),
        ([2**40, 2**40, 2**40, 2], b"so large"),
        ([-2, 3, 3, 5], b"negative"),
    ]:
        assert message in call(library.p_run_sized, np.array([*given, 0, 0, 0, 0]), x, y, *results)
    library.p_context_destroy(context)
