"""Runs the `RUN:` lines of each program in the top-level `ir/`, as LLVM's `lit` would, but in this process."""

import itertools
import re
import shlex
import sys
from pathlib import Path

import pytest
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options
from typer.testing import CliRunner

from motune.cli import app
from motune.passes import manager

FOLDER = Path(__file__).parents[2] / "ir"


def run_lines(path):
    text = "\n".join(re.findall(r"^// RUN: (.*)$", path.read_text(), re.MULTILINE))
    assert text, f"{path} has no RUN line"
    lines = text.replace("\\\n", " ").splitlines()
    return [pytest.param(path, line, id=f"{path.name}-{index}") for index, line in enumerate(lines)]


def motune(words, stdin):
    must_fail, joins_errors = words[0] == "not", words[-1] == "2>&1"
    program, *arguments = words[must_fail : len(words) - joins_errors]
    assert program == "motune"
    result = CliRunner().invoke(app, arguments, stdin, catch_exceptions=False)
    assert result.exit_code == must_fail, result.stderr
    return result.output if joins_errors else result.stdout


@pytest.mark.parametrize(("path", "line"), [run for path in sorted(FOLDER.rglob("*.moir")) for run in run_lines(path)])
def test_the_check_lines_hold(path, line, tmp_path, monkeypatch):
    monkeypatch.setattr(manager, "PASSES", dict(manager.PASSES))
    monkeypatch.setattr(sys, "path", list(sys.path))
    words = [word.replace("%s", str(path)).replace("%S", str(path.parent)) for word in shlex.split(line)]
    *commands, check = [list(group) for is_pipe, group in itertools.groupby(words, "|".__eq__) if not is_pipe]
    text = ""
    for command in commands:
        text = motune(command, text)
    (tmp_path / "output").write_text(text)
    assert check[0] == "filecheck"
    assert Matcher.from_opts(parse_argv_options([*check, "--input-file", str(tmp_path / "output")])).run() == 0
