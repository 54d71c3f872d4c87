import io
import json
from dataclasses import replace

import numpy as np
import pytest

import motune
from motune.report.progress import progress_bar
from tests.report.examples import MARKUP, REPORT, SITE, saying
from tests.report.programs import transformer


def test_the_text_has_every_figure():
    text = str(REPORT)
    row = ["1", "solver.py:12", "1024×512×256", "3", "int16", "5.2", "ms", "1.4e-04"]
    assert row in [line.split() for line in text.splitlines()]
    assert all(part in text for part in ["2.0e-04", "3.0e-04", "1.90×", "1.80×", "7 runs", SITE.kernel, SITE.reason])


def test_the_text_leads_with_the_verdict_and_folds_the_layers():
    lines = str(transformer()).splitlines()
    assert lines[1] == "1.42× as fast as ONNX Runtime, and within the budget."
    assert "encoder.layer.* ×4" in map(str.strip, lines)
    (query,) = [line for line in lines if "query" in line]
    assert query.split()[:3] == ["1,", "9…25", "attention.query"]


def test_warnings_show_in_every_form():
    assert all(REPORT.warnings[0] in text for text in (str(REPORT), REPORT.to_json(), REPORT.to_html()))


def test_no_field_reaches_the_terminal_as_an_escape_or_as_markup():
    assert "\x1b" not in str(saying("\x1b[2J"))
    assert MARKUP in " ".join(str(saying(MARKUP)).split())


def test_the_text_fits_100_columns():
    sites = [replace(SITE, id=id, source="x" * 150, shape=(64, 12, 4096, 4096, 4096)) for id in range(1, 201)]
    assert max(map(len, str(replace(REPORT, program="f" * 200, sites=sites)).splitlines())) <= 100


def test_the_json_is_strict_and_versioned():
    data = json.loads(REPORT.to_json(), parse_constant=pytest.fail)
    assert (data["version"], data["error"], data["sites"][0]["shape"]) == (1, 2e-4, [1024, 512, 256])
    changes = [{"site": 1, "before": "int16", "after": "int8"}]
    assert data["attempts"][0] == {
        "changes": changes,
        "seconds": 0.003,
        "error": None,
        "passed": False,
        "storage": None,
        "bound": None,
        "infinite": ["error"],
    }


def test_the_users_text_stays_text(tmp_path):
    line = """return a @ a  # [/bold] <script>"'*/ :smile: \\"""
    path = tmp_path / "[red]:cat:.py"
    path.write_text(f"def f(a):\n    {line}\n")
    namespace = {}
    exec(compile(path.read_text(), str(path), "exec"), namespace)
    report = motune.compile(namespace["f"], (np.eye(4),)).report
    assert json.loads(report.to_json())["sites"][0]["code"] == line
    assert "[red]:cat:.py:2" in str(report)
    assert str(replace(report, program="[/x]\x1b[2J\n")).startswith(r"[/x]\x1b[2J\n on ")


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_only_on_a_terminal(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr("rich.console.Console._environ", {"TERM": "xterm"})
    with progress_bar() as update:
        update("timing levels", 3, 10)
    assert "timing levels" in stream.getvalue() if is_terminal else stream.getvalue() == ""
