import json
import runpy
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from typer.testing import CliRunner

import motune
from motune.cli import app
from tests.report.examples import MARKUP

A = np.eye(4, dtype=np.float32)
PROGRAM = f"""
def loop(a, steps):
    print("noise")
    side = a @ a.T
    for _ in range(steps):
        b = a @ a  # {MARKUP}
        a = b @ b
    return a + side

def plain(a, steps):
    return a + steps
"""
LOOP = "program.py:loop --input a.npz"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("program.py").write_text(PROGRAM)
    np.savez("a.npz", a=A, steps=2)


def run(arguments):
    return CliRunner().invoke(app, ["graph", *arguments.split()], catch_exceptions=False)


def nodes(arguments, field):
    return {node["id"]: node[field] for node in json.loads(run(f"{arguments} --format json").stdout)["nodes"]}


def loop():
    return runpy.run_path(str(Path("program.py").resolve()))["loop"]


def test_text_has_a_line_for_each_site():
    title, _, _, *rows = run(LOOP).stdout.splitlines()
    assert title == "loop, 3 sites"
    assert rows[1].split()[:6] == ["2", "fp32", "2", "4×4×4", "3", "program.py:6"]
    assert rows[1].endswith(MARKUP)


def test_sites_and_executions():
    assert nodes(LOOP, "reads") == {"1": [], "2": ["3"], "3": ["2"]}
    executions = nodes(f"{LOOP} --executions", "reads")
    assert list(executions.items()) == [("1_1", []), ("2_1", []), ("3_1", ["2_1"]), ("2_2", ["3_1"]), ("3_2", ["2_2"])]


def test_one_site_and_those_related_to_it():
    assert list(nodes(f"{LOOP} --site 2", "site")) == ["2", "3"]
    assert list(nodes(f"{LOOP} --site 2 --executions", "site")) == ["2_1", "3_1", "2_2"]


def test_a_moir_file_needs_no_input():
    Path("f.moir").write_text(str(motune.trace(loop(), (A, 2))))
    assert nodes("f.moir", "reads") == nodes(LOOP, "reads")


def test_a_saved_program_has_its_levels():
    motune.compile(loop(), (A, 2), {3: "int8"}).save("f.motune")
    assert nodes("f.motune", "level") == {"1": "fp32", "2": "fp32", "3": "int8"}
    assert [id for id, level in nodes("f.motune --executions", "level").items() if level == "int8"] == ["3_1", "3_2"]


@pytest.mark.parametrize("program", ["loop", "plain"])
@pytest.mark.parametrize(("suffix", "format"), [("txt", "text"), ("dot", "dot"), ("json", "json"), ("svg", "svg")])
def test_the_suffix_picks_the_format(program, suffix, format):
    arguments = f"program.py:{program} --input a.npz"
    assert run(f"{arguments} -o out.{suffix}").stdout == ""
    written = Path(f"out.{suffix}").read_text(encoding="utf-8")
    assert program in written
    assert written == run(f"{arguments} --format {format}").stdout


def test_the_svg_numbers_executions_in_order():
    texts = list(ElementTree.fromstring(run(f"{LOOP} --executions --format svg").stdout).itertext())
    assert texts.index("fp32 #3") < texts.index("2_2") < texts.index("fp32 #4")


def test_too_many_executions_are_refused_with_a_way_out(monkeypatch):
    monkeypatch.setattr("motune.report.flow.MAX_EXECUTIONS", 4)
    assert "leave out --executions" in run(f"{LOOP} --executions").stderr
    assert run(LOOP).exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("program.py:loop", "--input"),
        ("notes.txt", "a .motune, .onnx or .moir file, or file.py:function"),
        ("missing.moir", "missing.moir"),
        ("missing.motune", "missing.motune"),
        ("f.moir --input a.npz", "leave out --input"),
        (f"{LOOP} --site 0", "choose from 1 to 3"),
        ("program.py:plain --input a.npz --site 1", "no float product"),
        (f"{LOOP} -o out.png", "--format"),
        (f"{LOOP} -o missing/out.svg", "cannot write missing/out.svg"),
    ],
)
def test_a_bad_argument_is_one_error(arguments, message):
    result = run(arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr.splitlines()[-1]
