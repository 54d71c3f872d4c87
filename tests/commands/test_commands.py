"""Tunes a C program and a Fortran program end to end. Times come from a table, so a busy machine changes nothing."""

import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import motune
from motune.cli import app
from motune.commands import evaluator, samples
from motune.commands.process import Command
from motune.search import attempt

PROGRAMS = Path(__file__).parent / "programs"
SECONDS = {"fp64": 4.0, "fp32": 2.0, "int16": 1.0}
LEVELS = ["fp32", "int16"]


def build(compiler, source, program, *flags):
    if not shutil.which(compiler):
        pytest.skip(f"needs {compiler}")
    command = [compiler, "-g", "-O0", PROGRAMS / source, "-o", program, *flags, "-llapack", "-lblas", "-lm"]
    done = subprocess.run(command, capture_output=True, text=True)
    if "cannot find -l" in done.stderr:
        pytest.skip("needs a BLAS and a LAPACK to link to")
    assert done.returncode == 0, done.stderr
    return program


@pytest.fixture(scope="module", autouse=True)
def table_of_costs():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(evaluator, "_seconds", lambda site, level: SECONDS.get(level.name, 1.0))
        patch.setattr(attempt, "_LEAST_SPEEDUP", 0)
        patch.setattr(samples, "_CLEARLY", math.inf)
        patch.setenv("OPENBLAS_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="module")
def micro9(tmp_path_factory):
    return build("cc", "micro9.c", tmp_path_factory.mktemp("c") / "micro9")


@pytest.fixture(scope="module")
def saved(micro9):
    commands = [[micro9, str(seed)] for seed in range(4)]
    motune.tune_command(commands, 2e-3, levels=LEVELS, cwd=micro9.parent).save(path := micro9.with_suffix(".motune"))
    return path


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def runs(monkeypatch):
    """The words of every run that tuning makes."""
    made, capture = [], Command.capture
    monkeypatch.setattr(Command, "capture", lambda self, *rest: made.append(self.words) or capture(self, *rest))
    return made


def cli(*words):
    return CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)


def output_of(*words, **options):
    return subprocess.run(words, capture_output=True, text=True, check=True, **options).stdout


def error(expected, found):
    x, y = (np.loadtxt(text.splitlines(), delimiter=",", skiprows=1)[:, 1:] for text in (expected, found))
    return (np.linalg.norm(x - y, axis=0) / np.linalg.norm(x, axis=0)).max()


def levels(tuned):
    return [site.level for site in tuned.report.sites]


def test_the_report_and_the_graph_of_a_c_program(saved):
    report = motune.load(saved).report
    assert [site.level for site in report.sites] == ["int16"] * 9
    assert [site.reads for site in report.sites] == [(), (1,), (1, 2), (), (4,), (), (), (), ()]
    assert len({site.source for site in report.sites}) == 9 or not shutil.which("addr2line")
    assert 0 < report.holdout_error < 2e-3
    assert (report.guard, report.warnings) == (True, ())
    assert "in whole runs" in cli("report", saved).stdout
    assert cli("report", saved, "--html", "report.html").exit_code == 0
    assert len(json.loads(cli("graph", saved, "--format", "json").stdout)["nodes"]) == 9


def test_a_saved_plan_and_its_export_hold_on_a_new_input(saved, micro9, recwarn):
    lowered = motune.load(saved).run([micro9, "9"], capture_output=True, text=True).stdout
    assert 1e-5 < error(output_of(micro9, "9"), lowered) < 2e-3
    assert not recwarn.list
    assert cli("export", saved, "--kind", "preload", "-o", "libtuned.so").exit_code == 0
    assert output_of(micro9, "9", env=os.environ | {"LD_PRELOAD": "./libtuned.so"}) == lowered


def test_the_guard_fires_on_inputs_unlike_the_samples(saved, micro9):
    with pytest.warns(motune.MotuneWarning, match="guard sent 9 of 9"):
        found = motune.load(saved).run([micro9, "9", "scaled"], capture_output=True, text=True).stdout
    assert error(output_of(micro9, "9", "scaled"), found) < 1e-9


def test_run_passes_streams_and_the_exit_status_through(saved, micro9):
    command = [sys.executable, "-m", "motune", "run", saved, "--command", f"sh -c 'cat; {micro9} 1 fail'"]
    done = subprocess.run(command, input="typed\n", capture_output=True, text=True)
    assert (done.returncode, done.stdout[:10], done.stderr) == (7, "typed\nrow,", "done\n")


def test_a_rebuilt_binary_gets_a_message(saved):
    build("cc", "micro9.c", "micro9", "-O1")
    result = cli("run", saved, "--command", "./micro9 1")
    assert result.exit_code == 1
    assert "micro9 has been rebuilt" in result.stderr


def test_a_mixed_plan_takes_at_most_twenty_runs_and_leaves_no_lowered_result(micro9, runs):
    Path("out.csv").write_text("the user's own")
    commands = [[micro9, str(seed), "file"] for seed in range(2)]
    tuned = motune.tune_command(commands, 3e-4, results="out.csv", levels=LEVELS)
    assert set(levels(tuned)) == set(LEVELS)
    assert tuned.report.error < 3e-4
    assert max(map(runs.count, runs)) == tuned.report.runs <= 20
    assert (sorted(os.listdir()), Path("out.csv").read_text()) == (["out.csv", "side.txt"], "the user's own")
    left = Path("side.txt").read_text()
    output_of(*runs[-1])
    assert Path("side.txt").read_text() == left


@pytest.mark.parametrize(
    ("mode", "cause"), [("crash", "signal 6"), ("extra", "another count of numbers"), ("hang", "did not end")]
)
def test_a_candidate_that_breaks_the_program_is_rejected(micro9, mode, cause, monkeypatch):
    monkeypatch.setattr(samples, "_HUNG_SECONDS", 2)
    pins = dict.fromkeys([1, 2, 3, 4, 5, 7, 8, 9], "fp64")
    tuned = motune.tune_command([[micro9, "1", mode]], 1e-2, levels=LEVELS, pin=pins)
    assert levels(tuned)[5] == "fp32"
    assert cause in tuned.report.warnings[-1]


def test_a_site_with_no_effect_is_held_to_the_others_error(micro9):
    tuned = motune.tune_command([[micro9, "1", "unused"]], 2e-5, levels=LEVELS)
    assert levels(tuned)[5] != "int16"
    assert "no effect" in tuned.report.sites[5].assumption


def test_a_plan_that_fails_on_a_held_out_command_is_searched_again(micro9):
    tuned = motune.tune_command([[micro9, "1"]], 1e-2, holdout=[[micro9, "2", "crash"]], levels=LEVELS)
    assert (tuned.report.holdout_used, levels(tuned)[5]) == (True, "fp32")


def test_a_plan_that_is_no_faster_in_whole_runs_is_dropped(micro9, monkeypatch):
    monkeypatch.setattr(attempt, "_LEAST_SPEEDUP", 1e9)
    tuned = motune.tune_command([[micro9, "1"]], 1e-2, levels=LEVELS, strategy="levelized")
    assert (set(levels(tuned)), tuned.report.guard, tuned.report.speedup) == ({"fp64"}, False, 1)


def test_the_time_limit_and_ctrl_c_keep_a_verified_plan(micro9, monkeypatch):
    assert motune.tune_command([[micro9, "1"]], 1e-2, time_limit=0).report.stopped_by == "time_limit"
    capture, count = Command.capture, iter(range(1, 99))

    def interrupted(*arguments):
        if next(count) == 6:
            raise KeyboardInterrupt
        return capture(*arguments)

    monkeypatch.setattr(Command, "capture", interrupted)
    tuned = motune.tune_command([[micro9, "1"]], 1e-4, levels=LEVELS)
    assert (tuned.report.stopped_by, set(levels(tuned))) == ("interrupt", {"fp32"})


def test_a_fortran_program_that_prints_a_timing():
    build("gfortran", "solve.f90", "solve")
    tune = ["tune", "--command", "./solve 1", "--command", "./solve 2", "--budget", "1e-5", "--levels", "fp32,int16"]
    refused = cli(*tune)
    assert refused.exit_code == 1
    assert all(part in refused.stderr for part in ("line 2 (`elapsed", "--match"))

    report = json.loads(cli(*tune, "--match", "^x", "--holdout", "./solve 3", "-o", "solve.motune", "--json").stdout)
    assert [(site["kernel"], site["level"]) for site in report["sites"]] == [
        ("motune's dgemm", "fp32"),
        ("motune's dposv", "fp32"),
    ]
    lowered = motune.load("solve.motune").run("./solve 4", capture_output=True, text=True).stdout
    x, y = (
        np.loadtxt(text.replace("D", "E").splitlines()[2:], usecols=2) for text in (output_of("./solve", "4"), lowered)
    )
    assert 0 < np.linalg.norm(x - y) / np.linalg.norm(x) < 1e-5


def test_a_program_with_nothing_to_tune_gets_the_cause(micro9):
    with pytest.raises(motune.MotuneError, match="9 calls were too small"):
        motune.tune_command([[micro9, "1", "", "4"]], 1e-3)
    with pytest.raises(motune.MotuneError, match="linked statically"):
        motune.tune_command("echo 1.234567", 1e-3)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("tune --budget 1 --command a --threads 2", "OMP_NUM_THREADS"),
        ("tune --budget 1 --command a --integer-only", "--integer-only does not apply"),
        ("tune --budget 1 --command a b.dat", "whole command in quotes"),
        ("tune --budget 1 --command a --result r -o r", "one of the command's results"),
        ("tune --budget 1 a.py:f --input a.npz --match x", "--match does not apply"),
        ("run FILE", "say what to run"),
        ("run FILE --input a.npz", "--input does not apply"),
        ("verify FILE --input a.npz", "--holdout"),
        ("export FILE --kind exe -o a", "kind 'preload'"),
        ("graph FILE --executions", "leave out --executions"),
    ],
)
def test_options_that_make_no_sense(saved, words, message):
    result = cli(*(saved if word == "FILE" else word for word in words.split()))
    assert result.exit_code == 1
    assert message in result.stderr
