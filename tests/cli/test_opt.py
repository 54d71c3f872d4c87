"""What the programs in the top-level `ir/` do not show."""

import re
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from motune.cli import app
from motune.passes import manager

TEXT = 'moir 1\n\ngraph f(%x: f32[2]) {\n  %0 = exp %x : f32[2] @ "ü.py":1 "*/ <script>"\n  return %0\n}\n'
PLUGIN = """from dataclasses import dataclass, replace
from motune.plugin import Pass, register

@register
@dataclass(frozen=True)
class Mine(Pass):
    name = {name!r}

    def run(self, graph, context):
        print("noise")
        return {result}
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(manager, "PASSES", dict(manager.PASSES))
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("f.moir").write_text(TEXT, "utf-8")


def opt(arguments, stdin=None):
    return CliRunner().invoke(app, ["opt", *arguments.split()], stdin, catch_exceptions=False)


def test_text_saved_on_windows_reads_from_a_file_and_from_standard_input():
    saved = TEXT.replace("\n", "\r\n").encode("utf-8-sig")
    Path("f.moir").write_bytes(saved)
    assert opt("-", saved).stdout == TEXT
    assert opt("f.moir -o f.moir").stdout == ""
    assert Path("f.moir").read_text("utf-8") == TEXT


def test_only_the_result_goes_to_standard_output():
    Path("mine.py").write_text(PLUGIN.format(name="mine", result="graph"))
    result = opt("f.moir --load mine.py --load ./mine.py --passes mine --print-after-all --time-passes")
    assert result.stdout == TEXT
    assert result.stderr.startswith(f"noise\n// IR after mine\n{TEXT}")


@pytest.mark.parametrize(
    ("name", "returned", "message"),
    [
        ("mine", "1 / 0", "mine.py:11: ZeroDivisionError"),
        ("mine", "None", "'mine' left an invalid graph: it returned NoneType"),
        ("mine", "replace(graph, ops=())", "'mine' left an invalid graph"),
        ("mine", "replace(graph, results=())", "a pass must keep the inputs"),
        ("mark", "graph", "already a pass named 'mark'"),
        ("my pass", "graph", "Mine needs a name"),
    ],
)
def test_a_faulty_plugin_is_one_error_and_writes_nothing(name, returned, message):
    Path("mine.py").write_text(PLUGIN.format(name=name, result=returned))
    result = opt("f.moir --load mine.py --passes mine -o f.moir")
    assert (result.exit_code, Path("f.moir").read_text("utf-8")) == (1, TEXT)
    assert message in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.moir", "cannot read missing.moir"),
        ("-", "<stdin>:1: this is not motune IR"),
        ("f.moir --load f.moir", "f.moir is not a Python file"),
        ("f.moir --input f.moir", "f.moir is not a whole .npz"),
    ],
)
def test_a_bad_argument_is_one_error(arguments, message):
    result = opt(arguments, "")
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_the_manuals_pass_works():
    manual = (Path(__file__).parents[2] / "docs/passes.md").read_text("utf-8")
    Path("mine.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    text = TEXT.replace("%0 = exp %x", "%c = constant value=f32[](4)\n%0 = divide %x, %c")
    printed = opt("- --load mine.py --passes reciprocal{exact=true}", text).stdout
    assert re.search(r"%0 = constant value=f32\[\]\(0.25\).*\n  %1 = multiply %x, %0", printed)
