import json
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import motune
from motune.cli import app
from motune.driver.npz import as_sample, read_arrays
from motune.levels import LEVELS

A, B = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)
PROGRAM = """
def scaled(a, b, alpha, repeats):
    print("noise")
    for _ in range(repeats):
        a = alpha * (a @ b)
    return a

def worst(reference, result):
    return abs(reference.value - result.value).max()

def broken(reference, result):
    raise KeyError("oops")
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("program.py").write_text(PROGRAM)
    np.savez("a.npz", a=A, b=B, alpha=0.5, repeats=2)
    np.savez("b.npz", a=B, b=A, alpha=0.25, repeats=2)


def run(command):
    return CliRunner().invoke(app, command.split(), catch_exceptions=False)


def fails(command):
    result = run(f"tune {command} --threads 1")
    assert (result.exit_code, result.stdout) == (1, "")
    return result.stderr[result.stderr.index("error: ") :]


def test_tune_prints_the_report():
    result = run("tune program.py:scaled --input a.npz --input b.npz --budget 1e-3 --threads 1")
    assert result.exit_code == 0
    assert "program.py:5" in result.stdout


def test_options_mirror_the_api():
    result = run(
        "tune program.py:scaled --input a.npz --holdout b.npz --budget 0.5 --metric program.py:worst --json "
        "--levels int8,int16 --pin 1=int16 --strategy levelized --threads 1 --time-limit 100 --seed 3"
    )
    report = json.loads(result.stdout)
    assert (report["metric"], report["strategy"], report["threads"]) == ("worst", "levelized", 1)
    assert [(site["level"], site["executions"]) for site in report["sites"]] == [("int16", 2)]
    assert 0 < report["holdout_error"] < 0.5


def test_a_moir_file():
    Path("f.moir").write_text(str(motune.trace(lambda a, b, alpha: alpha * (a @ b), (A, B, 0.5))))
    np.savez("c.npz", a=A, b=B, alpha=0.5)
    result = run("tune f.moir --input c.npz --budget 1e-5 --threads 1 --levels int8 --json")
    assert [site["level"] for site in json.loads(result.stdout)["sites"]] == ["fp32"]


def test_entries_of_rank_0_become_the_scalars_that_were_saved():
    saved = {"x": 0.5, "n": 2, "flag": True, "mode": "fast", "single": np.float32(2), "index": np.int32(1)}
    np.savez("c.npz", **saved)
    loaded = as_sample(read_arrays(Path("c.npz"), None, warn=print), scalars=True, keys=None)
    assert [(x, type(x)) for x in loaded.values()] == [(x, type(x)) for x in saved.values()]


def write_zip(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("notes.txt", "hello")


@pytest.mark.parametrize(
    "write",
    [
        lambda path: None,
        lambda path: path.mkdir(),
        lambda path: path.write_bytes(b""),
        lambda path: path.write_text("a,b\n1,2\n"),
        lambda path: path.write_bytes(Path("a.npz").read_bytes()[:5000]),
        lambda path: path.write_bytes(Path("a.npz").read_bytes().replace(b"'shape'", b"'shape(", 1)),
        lambda path: path.write_bytes(Path("a.npz").read_bytes().replace(A.tobytes()[:8], bytes(8))),
        lambda path: np.savez(path, a=np.array([{}])),
        lambda path: np.save("x.npy", A) or Path("x.npy").rename(path),
        write_zip,
    ],
)
def test_a_damaged_or_foreign_sample_is_one_error(write):
    write(Path("bad.npz"))
    message = fails("program.py:scaled --input bad.npz --budget 1e-3")
    assert "bad.npz" in message
    assert message.count("\n") == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(:", "not valid Python"),
        ("\nimport no_such_module", "bad.py:2: ModuleNotFoundError"),
        ("raise SystemExit(0)", "bad.py:1: SystemExit"),
        ("f = 3", "has no function 'f'"),
        ("def f(**arguments):\n    raise ValueError('[/no]')", "bad.py:2"),
        ("def f(x):\n    return x", "'x'"),
    ],
)
def test_a_fault_in_the_users_file_is_one_error(source, message):
    Path("bad.py").write_text(source)
    assert message in fails("bad.py:f --input a.npz --budget 1e-3")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("program.py --budget 1", "write file.py:function"),
        ("missing.py:f --budget 1", "cannot read missing.py"),
        ("missing.moir --budget 1", "missing.moir"),
        ("program.py:scaled --budget 1 --pin fp32", "--pin 2=fp32"),
        ("program.py:scaled --budget 1 --metric program.py:broken", "program.py:12: KeyError"),
        ("program.py:scaled --budget -1", "smallest attainable"),
    ],
)
def test_a_bad_argument_is_one_error(arguments, message):
    assert message in fails(f"{arguments} --input a.npz")


def test_doctor_lists_every_level():
    rows = [line.split() for line in run("doctor").stdout.splitlines()]
    assert [row[0] for row in rows if row[1:2] in (["yes"], ["no"])] == list(LEVELS)


def test_the_module_runs_and_prints_its_version():
    result = subprocess.run([sys.executable, "-m", "motune", "--version"], capture_output=True, text=True)
    assert result.stdout == f"motune {motune.__version__}\n"


@pytest.mark.parametrize("reference", ["app/models/net.py:f", "app.models.net:f", "app/models/__init__.py:f"])
def test_a_program_is_loaded_from_inside_a_package(reference):
    Path("app/models").mkdir(parents=True)
    Path("app/__init__.py").write_text("SCALE = 2\n")
    Path("app/parts.py").write_text("from app import SCALE\ndef product(a, b):\n    return SCALE * (a @ b)\n")
    Path("app/models/__init__.py").write_text("from .net import f\n")
    Path("app/models/net.py").write_text("from ..parts import product\ndef f(a, b):\n    return product(a, b)\n")
    command = [sys.executable, "-P", "-m", "motune", "tune", reference, "--input", "a.npz", "--budget", "1e-3"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "parts.py:3" in done.stdout, done.stderr


def test_a_module_that_cannot_be_imported_is_named():
    Path("needy.py").write_text("\nimport absent_package\n")
    assert "no module nowhere.net" in fails("nowhere.net:f --input a.npz --budget 1")
    assert "needy.py:2: ModuleNotFoundError" in fails("needy:f --input a.npz --budget 1")
