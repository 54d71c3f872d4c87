"""The same guard in saved programs, in text and in exports, and the guards of files from earlier releases."""

import pickle
import subprocess
from pathlib import Path

import numpy as np
import pytest

import motune
from motune.search.metrics import relative_error
from tests.archive.format_1 import make_guarded
from tests.archive.format_2 import make
from tests.guard.programs import N, close_fit, draw, outlier, pinned, residual, update

pytestmark = pytest.mark.usefixtures("steady_times")
FORMAT_1, FORMAT_2 = (Path(module.__file__).parent for module in (make_guarded, make))


def solve(a, b, c):
    return np.linalg.solve(a @ b / 100 + np.eye(N, dtype="f4") * 2, c)


def test_the_guard_is_saved_and_pickled(tmp_path):
    pinned(update, count=3).save(tmp_path / "update.motune")
    loaded = motune.load(tmp_path / "update.motune")
    for tuned in (pickle.loads(pickle.dumps(loaded)), loaded):
        tuned(*draw(9, 3))
        tuned(*close_fit(9))
        assert tuned.fallbacks == 1
        assert "c -= a @ b" in pickle.loads(pickle.dumps(tuned)).last_fallback


def test_a_guarded_graph_reads_back_from_its_text():
    text = str(pinned(solve, count=3)._first.finalized)
    assert all(word in text for word in ("cell=", "estimate", "solver", "kind=guard"))
    assert str(motune.parse(text)) == text


def run_exported(program, arguments):
    paths = [program.with_name(f"in{number}.npy") for number in range(len(arguments))]
    for path, array in zip(paths, arguments, strict=True):
        np.save(path, array)
    run = subprocess.run([program, *paths, "-o", program.with_name("out")], capture_output=True, text=True, check=True)
    return np.load(program.with_name("out") / "0.npy"), run.stderr


@pytest.mark.parametrize("function", [residual, update, solve])
def test_an_export_is_guarded_as_the_jit_is(tmp_path, function):
    tuned = pinned(function, count=3)
    program, (a, b, c) = tuned.export(tmp_path / "program"), draw(9, 3)
    hard = (a * 20, b, c) if function is solve else close_fit(9)
    for fires, arguments in [(False, draw(9, 3)), (True, hard), (True, (*outlier(a.copy(), b.copy()), c))]:
        exported, remarks = run_exported(program, arguments)
        assert ("guard" in remarks) == fires
        result = tuned(*arguments)
        np.testing.assert_array_equal(exported, arguments[-1] if result is None else result)


def test_an_export_warns_of_a_miss_that_it_could_not_take_back(tmp_path, monkeypatch):
    monkeypatch.setattr("motune.guard.insertion.UNDO_BYTES", 0)
    program = pinned(update, count=3).export(tmp_path / "program")
    assert run_exported(program, draw(9, 3))[1] == ""
    assert "probably miss the budget" in run_exported(program, close_fit(9))[1]


#: What release e37ed20 made of these calls: whether it fell back, and the sum of the output.
@pytest.mark.parametrize(
    ("shift", "gated", "updated"),
    [
        (lambda a, b, c: (a, b, c), (0, 1.53244), (0, -34.6516)),
        (lambda a, b, c: (a * 1000, b, c), (1, 12.0847), (1, -37961.2)),
        (lambda a, b, c: (a / 100, b, c), (0, 0.024028), (0, 2.92776)),
        (lambda a, b, c: (a + 30, b, c), (1, 5.01527), (1, -9434.81)),
        (lambda a, b, c: (a, b, c * 100), (1, 163.347), (1, 292.7705)),
    ],
)
def test_a_guard_of_format_1_acts_as_it_did(tmp_path, shift, gated, updated):
    for name, (fallbacks, total) in {"gated": gated, "update": updated}.items():
        motune.load(FORMAT_1 / f"{name}.motune").save(tmp_path / "again.motune")
        for path in (FORMAT_1 / f"{name}.motune", tmp_path / "again.motune"):
            loaded, arguments = motune.load(path), shift(*make_guarded.arguments(9))
            result = loaded(*arguments)
            assert (arguments[2] if result is None else result).sum() == pytest.approx(total, rel=1e-3)
            assert (loaded.fallbacks, bool(loaded.last_fallback)) == (fallbacks, bool(fallbacks))


def test_a_guarded_text_of_format_1_reads_back():
    text = (FORMAT_1 / "update.moir").read_text()
    assert str(motune.parse(text)) == text


def test_a_guard_of_format_2_acts_as_it_did():
    loaded, (a, b, c) = motune.load(FORMAT_2 / "residual.motune"), make.arguments(9)
    assert 1e-3 < relative_error(a @ b - c, loaded(a, b, c)) < 2e-2
    assert relative_error(-c / 10, loaded(a, b, a @ b + c / 10)) < 1e-4
    assert "make.py:12: return a @ b - c: site 1 at int8" in loaded.last_fallback
