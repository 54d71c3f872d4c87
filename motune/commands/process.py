"""Splits a command into words, and runs it with no shell."""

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

_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
#: What a shell would act on, and a program would take for an argument.
_SHELL_SYNTAX = re.compile(r"[|&;<>`$*]+|(?<!\S)~|^\s*\w+=")
#: How many of the last lines on standard error a message quotes, and from how many bytes.
_QUOTED_LINES, _QUOTED_BYTES = 5, 2000


class RunFailure(CommandError):
    """A run crashed, hung, or left no result to compare. Under a candidate plan, that only rejects the plan."""


class Hang(RunFailure):
    """A run was killed for taking too long."""


@dataclass(frozen=True)
class Finished:
    stdout: bytes
    seconds: float


@dataclass(frozen=True)
class Command:
    words: tuple[str, ...]
    #: Where it runs. None is the current folder.
    folder: Path | None = None

    @staticmethod
    def parse(line: CommandLine, folder: Path | None = None) -> Command:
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
        """Runs it with no input, to a successful end. However that goes, no process of its group is left."""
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
                raise RunFailure("\n    ".join([f"{self} {_ending(status)}", *map(printable, last)]))
            stdout.seek(0)
            return Finished(stdout.read(), seconds)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """Explains a failure to start the program."""
        try:
            yield
        except OSError as error:
            is_here = "/" not in self.words[0] and Path(self.folder or "", self.words[0]).is_file()
            way_out = f"write ./{self.words[0]}" if is_here else "check the program's path, and that it is executable"
            raise CommandError(f"cannot start {self}: {error.strerror}; {way_out}") from None


def _split(line: str) -> list[str]:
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
    """`Popen.wait` polls if it has a timeout, which would blur the run's time. So a timer does the killing."""

    def kill_group() -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)

    timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), kill_group)
    try:
        timer.start()
        # Until the process is reaped, no other group can take its id.
        with contextlib.suppress(ChildProcessError):
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    finally:
        timer.cancel()
        kill_group()
        process.wait()
    return process.returncode


def _ending(status: int) -> str:
    if status > 0:
        return f"failed with exit status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"
