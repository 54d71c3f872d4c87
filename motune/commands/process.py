"""Parses a user's command line, and runs it as a subprocess with no shell, a timeout and captured output.

`motune.tune_command` uses this for every run of the external program that it tunes.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from motune.errors import ArgumentError, CommandError, TemporaryFolderError
from motune.report.wording import printable

#: A command as a user gives it: one string, or its words.
CommandLine = str | Sequence[str | PathLike[str]]

#: Matches a backslash escape or a quoted string, inside which shell syntax is only text.
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
#: Matches syntax that a shell would interpret: an operator or a `*`, a word that starts with `~`, or a leading `NAME=`.
#: Such syntax is refused, since with no shell it would reach the program as a plain argument.
_SHELL_SYNTAX = re.compile(r"[|&;<>`$*]+|(?<!\S)~|^\s*\w+=")
#: An error message quotes at most this many final lines of standard error, taken from this many final bytes.
_QUOTED_LINES, _QUOTED_BYTES = 5, 2000


class RunFailure(CommandError):
    """A run crashed, hung, or left no result to compare. At lowered precision, this only rejects the plan on trial."""


class Hang(RunFailure):
    """A run was killed for taking too long."""


@dataclass(frozen=True)
class Finished:
    """The standard output and wall-clock time of a successful run."""

    stdout: bytes
    seconds: float


@dataclass(frozen=True)
class Command:
    """A program with its arguments (`words`), and the directory to run it in."""

    words: tuple[str, ...]
    #: The working directory. None is the current one.
    folder: Path | None = None

    @staticmethod
    def parse(line: CommandLine, folder: Path | None = None) -> Command:
        """Builds a command from a list of words, or from a string, which is split as a shell would split it."""
        if isinstance(line, str):
            words = _split(line)
        elif isinstance(line, Sequence) and all(isinstance(word, str | PathLike) for word in line):
            words = [os.fspath(word) for word in line]
        else:
            raise ArgumentError(f"a command is a string or a list of words, and one is of type {type(line).__name__}")
        if not words or any("\0" in word for word in words):
            raise ArgumentError(f"{line!r} is not a command; give a program and its arguments, as in './solver a.dat'")
        return Command(tuple(words), folder)

    def __str__(self) -> str:
        return f"`{printable(shlex.join(self.words))}`"

    def capture(self, environment: Mapping[str, str] | None, timeout: float) -> Finished:
        """Runs the command with empty standard input, and returns its output and time.

        Raises `Hang` on a timeout, and `RunFailure` on any other failing exit. In every case, the command's whole
        process group is killed before this returns.
        """
        with contextlib.ExitStack() as files:
            try:
                # Files, unlike pipes, need no reader, and a child that outlives the command cannot hold them open.
                stdout, stderr = (files.enter_context(tempfile.TemporaryFile()) for _ in range(2))
            except OSError as error:
                raise TemporaryFolderError(
                    f"cannot keep a command's output: {error.strerror}; name another folder in $TMPDIR"
                ) from None
            start = time.perf_counter()
            with self.starting():
                process = subprocess.Popen(
                    self.words,
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    cwd=self.folder,
                    env=environment,
                    start_new_session=True,
                )
            status, seconds = _wait(process, timeout), time.perf_counter() - start
            if status and seconds >= timeout:
                raise Hang(f"{self} did not end within {timeout:.3g} seconds")
            if status:
                stderr.seek(max(stderr.seek(0, os.SEEK_END) - _QUOTED_BYTES, 0))
                last = stderr.read().decode(errors="replace").strip().splitlines()[-_QUOTED_LINES:]
                raise RunFailure("\n    ".join([f"{self} {_describe_exit(status)}", *map(printable, last)]))
            stdout.seek(0)
            return Finished(stdout.read(), seconds)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Turns an `OSError` from launching the program into a `CommandError` with advice."""
        try:
            yield
        except OSError as error:
            # A bare name is looked up only in $PATH, so a program in the working directory needs `./`.
            is_here = "/" not in self.words[0] and Path(self.folder or "", self.words[0]).is_file()
            advice = f"write ./{self.words[0]}" if is_here else "check the program's path, and that it is executable"
            raise CommandError(f"cannot start {self}: {error.strerror}; {advice}") from None


def _split(line: str) -> list[str]:
    """Splits a command line into words, and refuses unquoted shell syntax."""
    try:
        words = shlex.split(line)
    except ValueError as error:
        raise ArgumentError(f"cannot split the command {line!r}: {str(error).lower()}; check its quotes") from None
    if found := _SHELL_SYNTAX.search(_QUOTED.sub("_", line)):
        shell = shlex.join(["sh", "-c", line])
        raise ArgumentError(
            f"the command {line!r} has the shell syntax {found[0].strip()!r}, and runs with no shell. "
            f"Put that in quotes if it is an argument, or name a shell yourself: {shell}"
        )
    return words


def _wait(process: subprocess.Popen[bytes], timeout: float) -> int:
    """Waits for the process to exit or time out, kills its process group, and returns its exit status.

    A timer thread enforces the timeout, because `Popen.wait(timeout)` polls, which would blur the measured time.
    """

    def kill_group() -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), kill_group)
    try:
        timer.start()
        # Wait without reaping, so that no other process group can reuse the id before `kill_group` runs.
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    finally:
        timer.cancel()
        kill_group()
        process.wait()
    return process.returncode


def _describe_exit(status: int) -> str:
    if status > 0:
        return f"failed with exit status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"
