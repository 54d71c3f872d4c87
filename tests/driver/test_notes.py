import json

import numpy as np
import pytest

import motune

X = np.random.default_rng(0).standard_normal((8, 8), np.float32)


def attention(q, k):
    scores = q @ k.T / np.sqrt(64)
    return np.exp(scores) + 1


def test_the_report_names_the_line_that_promotes(tmp_path):
    motune.compile(attention, (X, X)).save(tmp_path / "attention.motune")
    report = motune.load(tmp_path / "attention.motune").report
    (note,) = report.notes
    line = attention.__code__.co_firstlineno + 1
    assert (note.source, note.code) == (f"{__file__}:{line}", "scores = q @ k.T / np.sqrt(64)")
    assert json.loads(report.to_json())["notes"][0]["text"] == note.text
    for text in (str(report), report.to_html()):
        assert f"test_notes.py:{line}" in text
        assert "float32 meets float64" in text


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x: x @ np.ones(8), 1),
        (lambda x: np.where(x > 0, x, np.float64(0)), 1),
        (lambda x: x / 64**0.5, 0),
        (lambda x: x.sum(dtype=np.float64) * 2, 0),
        (lambda x: np.exp(x.astype(np.float64)), 0),
    ],
)
def test_only_a_meeting_of_the_two_dtypes_is_noted(function, count):
    assert len(motune.compile(function, (X,)).report.notes) == count


def test_the_report_lists_the_calls_that_python_runs():
    (note,) = motune.compile(lambda x: np.linalg.qr(x @ x)[1], (X,)).report.notes
    assert note.text.startswith("numpy.linalg.qr has no native form")
