"""Validates the options of `motune.tune_command` that say which commands to run, how, and where their results are."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from motune.commands.process import Command
from motune.errors import ArgumentError
from motune.tuned import as_path

#: The default limit, in seconds, on one run of a command.
DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class Running:
    """The validated options for running a command and collecting its results."""

    #: The result files to compare.
    files: tuple[Path, ...]
    #: Whether standard output is compared too.
    reads_stdout: bool
    #: Selects the lines of text to compare. None selects all.
    match: re.Pattern[str] | None
    timeout: float
    #: The command's whole environment. None inherits this process's.
    environment: Mapping[str, str] | None

    @staticmethod
    def checked(results: Any, match: Any, timeout: Any, environment: Any, folder: Path | None) -> Running:
        """Validates the user's values. Result paths are relative to `folder`, and "-" stands for standard output."""
        if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
            raise ArgumentError(f"timeout is {timeout!r}, and must be more than 0 seconds")
        names = [] if results is None else _as_list(results)
        paths = (Path(folder or "") / as_path(name) for name in names if str(name) != "-")
        # Keep one path for each real file, so that no file is backed up and restored twice.
        files = tuple({os.path.realpath(path): path for path in paths}.values())
        reads_stdout = not names or "-" in map(str, names)
        seconds = math.inf if timeout is None else float(timeout)
        return Running(files, reads_stdout, _pattern(match), seconds, variables(environment))


def commands(value: Any, option: str, folder: Path | None) -> list[Command]:
    """Parses the value of the option named `option` into commands. The value is a string, or a list of commands."""
    if not (parsed := [Command.parse(line, folder) for line in _as_list(value)]) and option == "commands":
        raise ArgumentError("commands is empty; give at least one, such as ['./solver a.dat']")
    return parsed


def folder(value: Any) -> Path | None:
    """Validates `cwd`, the commands' working directory."""
    if value is not None and not as_path(value).is_dir():
        raise ArgumentError(f"cwd is {value}, which is no folder; name the one in which the commands run")
    return None if value is None else as_path(value)


def variables(value: Any) -> Mapping[str, str] | None:
    """Validates `env`, the commands' environment variables, and returns a copy."""
    is_map = isinstance(value, Mapping) and all(isinstance(each, str) for each in (*value, *value.values()))
    if not (value is None or is_map):
        raise ArgumentError("env must be a dict of strings, such as os.environ | {'OMP_NUM_THREADS': '1'}")
    return None if value is None else dict(value)


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | PathLike) else [value]


def _pattern(match: Any) -> re.Pattern[str] | None:
    try:
        return None if match is None else re.compile(match)
    except (re.error, TypeError) as error:
        raise ArgumentError(f"match is {match!r}, which is no regular expression: {error}; escape it") from None
