"""Commands, their result files, and the errors that a plain run shows. None of this needs the library."""

import os
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

import motune
from motune.commands.process import Command, Hang
from motune.commands.result_files import ResultFile
from motune.commands.samples import Measurement, SampleCommand


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_quotes_keep_words_whole_and_shell_syntax_plain():
    assert Command.parse(r"""./a 'x > y' "|" \; --k=v f(1)""").words == ("./a", "x > y", "|", ";", "--k=v", "f(1)")


@pytest.mark.parametrize("line", ["./a > out", "./a|b", "a && b", "./a $HOME", "./a *.dat", "N=1 ./a", "~/a", "a 2>&1"])
def test_shell_syntax_gets_a_message(line):
    with pytest.raises(motune.MotuneError, match=r"no shell.*sh -c"):
        Command.parse(line)


def _is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_no_child_outlives_a_run():
    pid = int(Command.parse("sh -c 'sleep 100 & echo $!'").capture(None, 60).stdout)
    deadline = time.monotonic() + 30
    while _is_running(pid):
        assert time.monotonic() < deadline


def test_a_hang_is_killed():
    with pytest.raises(Hang):
        Command.parse("sh -c 'sleep 100 & wait'").capture(None, 0.1)


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ("sh -c 'echo no input >&2; exit 3'", {}, "exit status 3\n    no input"),
        ("sh -c 'kill -SEGV $$'", {}, "signal 11"),
        ("sleep 100", {"timeout": 0.1}, "did not end within 0.1 seconds; raise --timeout"),
        ("./absent", {}, "cannot start `./absent`"),
        ("echo 'open", {}, "check its quotes"),
        ("", {}, "is not a command"),
        ([], {}, "commands is empty"),
        ("echo done", {}, "standard output has no numbers"),
        ("echo 1.5", {"results": "out.txt"}, "did not write out.txt"),
        ("echo 1.5", {"results": ["-", "out.txt"]}, "did not write out.txt"),
        ("echo 1.5", {"results": "."}, "not a regular file"),
        ("echo x 1.25", {}, r"line 1 \(`x 1.25`\) of standard output has too few digits"),
        ("echo 1.5", {"match": "("}, "no regular expression"),
        ("echo 1.5", {"levels": ["w4"]}, "levels has w4"),
        ("echo 1.5", {"pin": {1: "int8r"}}, "pin has int8r"),
        ("echo 1.5", {"timeout": 0}, "more than 0"),
        ("echo 1.5", {"target": "cuda"}, "cuda"),
    ],
)
def test_messages(command, options, message):
    with pytest.raises(motune.MotuneError, match=message):
        motune.tune_command(command, 1e-3, **options)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("true", "was there before does not count"),
        ("sh -c 'echo 2.5 >> out.txt'", "adds to the end"),
        ("sh -c 'rm out.txt; exit 1'", "exit status 1"),
    ],
)
def test_an_earlier_result_is_neither_believed_nor_lost(command, message):
    Path("out.txt").write_text("1.234567\n")
    with pytest.raises(motune.MotuneError, match=message):
        motune.tune_command(command, 1e-3, results="out.txt")
    assert (os.listdir(), Path("out.txt").read_text()) == (["out.txt"], "1.234567\n")


def test_every_run_finds_the_users_file_and_the_same_bytes_count_as_new():
    Path("real").write_text("1")
    os.utime("real", (1, 1))
    (path := Path("link")).symlink_to("real")
    with ResultFile(path) as file:
        for text in "1", "2":
            assert (file.written(), path.read_text()) == (None, "1")
            path.write_text(text)
            assert file.written() == text.encode()
            file.restore()
        path.unlink()
        path.write_text("3")
    assert (sorted(os.listdir()), path.readlink(), path.read_text()) == (["link", "real"], Path("real"), "1")
    assert path.stat().st_mtime == 1


@pytest.mark.parametrize(
    ("calls", "in_sites", "whole", "is_kept"),
    [(4, 0.1, 3.1, True), (4, 0.19, 2.9, False), (5, 0.1, 2.9, False), (4, 0.1, 4.0, False)],
)
def test_a_gain_in_the_sites_counts_behind_a_long_start(calls, in_sites, whole, is_kept):
    def run(calls, in_sites, whole):
        return Measurement(Mock(sites=[Mock(key="dgemm-1", calls=calls, seconds=in_sites)]), seconds=whole)

    sample = Mock(baseline=run(4, 0.2, 3.0), plain_seconds=[3.0], measure=lambda plan: run(calls, in_sites, whole))
    assert SampleCommand.has_quicker_sites(sample, None) == is_kept
