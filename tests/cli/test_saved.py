import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import motune
from motune.cli import app
from tests.archive.format_1 import make

A, B = np.random.default_rng(0).standard_normal((2, 16, 16), np.float32)
PROGRAM = """
def scaled(a, b, alpha, repeats=1):
    for _ in range(repeats):
        a = alpha * (a @ b)
    return a

def cosine(reference, result):
    return abs(reference.value - result.value).max() / result.inputs["alpha"]
"""
TUNE = "tune program.py:scaled --input a.npz --threads 1 --pin 1=int8"


@pytest.fixture(autouse=True)
def tuned(tmp_path, monkeypatch, compiled):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("program.py").write_text(PROGRAM)
    np.savez("a.npz", a=A, b=B, alpha=0.5, repeats=2)
    compiled.save("f.motune")
    return compiled


@pytest.fixture(scope="module")
def compiled():
    exec(PROGRAM, namespace := {})
    return motune.compile(namespace["scaled"], (A, B, 0.5, 2), "int8", threads=1)


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


def succeeds(command):
    result = run(command)
    assert result.exit_code == 0, result.output
    return result


def fails(command):
    result = run(command)
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr[result.stderr.index("error: ") :]


def outputs(arguments):
    succeeds(f"run {arguments} -o out.npz")
    with np.load("out.npz") as archive:
        return dict(archive)


def test_tune_saves_what_report_shows_and_verify_checks():
    printed = succeeds(f"{TUNE} --budget 0.05 --no-guard -o g.motune").stdout
    Path("program.py").unlink()
    assert succeeds("report g.motune").stdout == printed
    report = json.loads(succeeds("report g.motune --json --html page.html").stdout)
    assert Path("page.html").read_text() == motune.load("g.motune").report.to_html()
    assert (
        f"under rel is {report['error']:.3g}, within the budget of 0.05"
        in succeeds("verify g.motune --input a.npz").stdout
    )

    # One column of a is large and its row of b is small, so that int8 loses the others.
    scales = np.float32([1000] + [1] * 15)
    np.savez("odd.npz", a=A * scales, b=B / scales[:, None], alpha=0.5)
    result = run("verify g.motune --input a.npz --input odd.npz")
    assert (result.exit_code, result.stdout.count(".npz"), "OVER the budget" in result.stdout) == (1, 2, True)
    succeeds("verify g.motune --input odd.npz --budget 100")
    assert "no budget under the metric 'max_abs'" in fails("verify g.motune --input a.npz --metric max_abs")


def test_a_custom_metric_must_be_named_again_even_if_it_has_a_built_in_name():
    report = json.loads(succeeds(f"{TUNE} --budget 9 --metric program.py:cosine --json -o g.motune").stdout)
    assert "name it again" in fails("verify g.motune --input a.npz")
    assert (
        f"is {report['error']:.3g}, within"
        in succeeds("verify g.motune --input a.npz --metric program.py:cosine").stdout
    )


@pytest.mark.parametrize("output", ["missing/g.motune", ".", "program.py", "a.npz"])
def test_tune_checks_its_output_before_it_does_anything(output):
    Path("program.py").write_text("raise SystemExit('too early')")
    assert fails(f"{TUNE} --budget 1 -o {output}").startswith(("error: cannot write", f"error: {output} is one of"))


SAVERS = {
    "compressed": lambda: np.savez_compressed("b.npz", a=A, b=B, alpha=0.5, repeats=2),
    "fortran": lambda: np.savez("b.npz", a=np.asfortranarray(A), b=np.asfortranarray(B), alpha=0.5, repeats=2),
    "big-endian": lambda: np.savez(
        "b.npz", a=A.astype(">f4"), b=B, alpha=np.array(0.5, ">f8"), repeats=np.array(2, ">i8")
    ),
    "positional": lambda: np.savez("b.npz", A, B, 0.5, 2),
    "mixed": lambda: np.savez("b.npz", A, B, repeats=2, alpha=0.5),
    "extra": lambda: np.savez("b.npz", notes={"seed": 0}, b=B, a=A, alpha=0.5, repeats=2),
}


@pytest.mark.parametrize("style", SAVERS)
def test_samples_as_people_save_them(tuned, style):
    SAVERS[style]()
    np.testing.assert_array_equal(outputs("f.motune --input b.npz")["result"], tuned(A, B, 0.5, 2))
    result = succeeds(f"{TUNE.replace('a.npz', 'b.npz')} --budget 1 --time-limit 0 -o g.motune")
    assert ("ignoring 'notes' in b.npz" in " ".join(result.stdout.split())) == (style == "extra")
    np.testing.assert_array_equal(motune.load("g.motune")(A, B, 0.5, 2), tuned(A, B, 0.5, 2), strict=True)


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda: np.savez("b.npz", a=A[:3], b=B, alpha=0.5), "b.npz holds (a=float32[3,16], b="),
        (lambda: np.savez("b.npz", a=A, b=B, alpha=0.5, repeats=3), "alpha=float, repeats=2)\nand b.npz"),
        (lambda: np.savez("b.npz", a=A, b=B, alpha="half"), "alpha='half'"),
        (lambda: np.savez("b.npz", a=A, b=B), "only these signatures"),
        (lambda: np.savez("b.npz", A, a=A), "both 'a' and 'arr_0'"),
        (lambda: np.savez("b.npz", A, B, 0.5, 2, A), "the program takes 'a', 'b', 'alpha', 'repeats'"),
        (lambda: np.savez("b.npz", x=A), "b.npz holds 'x'"),
    ],
)
def test_a_sample_that_does_not_fit_is_an_error(save, message):
    save()
    assert message in fails("run f.motune --input b.npz")
    assert message in fails("verify f.motune --input a.npz --input b.npz --budget 1")


def test_a_static_argument_may_be_left_out_only_if_that_is_unambiguous():
    tuned = motune.compile(runpy.run_path("program.py")["scaled"], (A, B, 0.5, 2), threads=1)
    expected = tuned(A, B, 0.5, 3)
    tuned.save("g.motune")
    np.savez("b.npz", a=A, b=B, alpha=0.5)
    assert "add the values in which they differ" in fails("run g.motune --input b.npz")
    np.savez("b.npz", a=A, b=B, alpha=0.5, repeats=3)
    np.testing.assert_array_equal(outputs("g.motune --input b.npz")["result"], expected)


def test_nested_arguments_results_and_mutations_go_by_their_paths():
    saved, (state, weights, *_) = Path(make.__file__).with_name("function.motune"), make.arguments(4)
    Path("g.motune").write_bytes(saved.read_bytes())
    np.savez("b.npz", **{"state.h": state.h, "state.c": state.c, "weights['out']": weights["out"], "rate": 2})
    written, expected = outputs("g.motune --input b.npz"), motune.load(saved)(state, weights, 2.0, 2)
    paths = ["['state'].h", "['state'].c", "['total']", "['notes'][0]", "['notes'][1]"]
    assert list(written) == [*(f"result{path}" for path in paths), "state.c"]
    np.testing.assert_array_equal(written["result['state'].h"], expected["state"].h)
    np.testing.assert_array_equal(written["state.c"], state.c)
    assert "result['total']: float32 of shape ()" in succeeds("run g.motune --input b.npz").stdout
    assert "within" in succeeds("verify g.motune --input b.npz").stdout


def test_a_mutated_argument_may_have_any_name():
    def program(result, file):
        result += 1
        file *= 2
        return result + file

    motune.compile(motune.trace(program, (A, B)), (A, B)).save("g.motune")
    np.savez("b.npz", A, B)
    expected = {"_result": A + 1 + B * 2, "result": A + 1, "file": B * 2}
    np.testing.assert_equal(outputs("g.motune --input b.npz"), expected)


def test_export_gives_the_same_bytes_and_warns_of_another_cpu(tuned):
    assert succeeds("export f.motune -o solver").stderr == ""
    for name, value in {"a": A, "b": B, "alpha": 0.5}.items():
        np.save(name, value)
    subprocess.run(["./solver", "a.npy", "b.npy", "alpha.npy", "-o", "out"], check=True)
    np.testing.assert_array_equal(np.load("out/0.npy"), tuned(A, B, 0.5, 2))
    warning = succeeds("export f.motune -o solver.ll --kind llvm --target x86-64").stderr
    assert warning.startswith("warning: The plan was compiled on")
    assert "exported for x86-64" in Path("solver.h").read_text()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run a.npz --input a.npz", "a.npz is not a whole .motune file"),
        ("run f.motune --input a.npz -o a.npz", "one of this command's inputs"),
        ("verify missing.motune --input a.npz", "cannot read missing.motune"),
        ("verify f.motune --input a.npz", "give one with --budget"),
        ("verify f.motune --input a.npz --budget nan", "a finite number of at least 0"),
        ("export f.motune -o f.motune", "one of this command's inputs"),
        ("export f.motune -o solver --kind dll", "choose from exe"),
        ("export f.motune -o solver --target z80", "no target 'z80'"),
        ("report f.motune --html missing/page.html", "cannot write missing/page.html"),
    ],
)
def test_a_bad_argument_is_one_error(command, message):
    assert message in fails(command)
