"""Checks the options that say which commands to run, and where their results are."""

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

#: The seconds that a plain run may take, unless the user says otherwise.
DEFAULT_TIMEOUT = 600.0


@dataclass(frozen=True)
class Running:
    """How to run a command, and what to read afterwards."""

    files: tuple[Path, ...]
    reads_stdout: bool
    match: re.Pattern[str] | None
    timeout: float
    #: None is this process's.
    environment: Mapping[str, str] | None

    @staticmethod
    def checked(results: Any, match: Any, timeout: Any, environment: Any, folder: Path | None) -> Running:
        if timeout is not None and not (isinstance(timeout, numbers.Real) and float(timeout) > 0):
            raise ArgumentError(f"timeout is {timeout!r}, and must be more than 0 seconds")
        names = [] if results is None else _listed(results)
        paths = (Path(folder or "") / as_path(name) for name in names if str(name) != "-")
        # Two names of one file must not both put it back.
        files = tuple({os.path.realpath(path): path for path in paths}.values())
        reads_stdout = not names or "-" in map(str, names)
        seconds = math.inf if timeout is None else float(timeout)
        return Running(files, reads_stdout, _pattern(match), seconds, variables(environment))


def commands(value: Any, option: str, folder: Path | None) -> list[Command]:
    """One string is one command. Any other sequence has a command in each item."""
    if not (parsed := [Command.parse(line, folder) for line in _listed(value)]) and option == "commands":
        raise ArgumentError("commands is empty; give at least one, such as ['./solver a.dat']")
    return parsed


def folder(value: Any) -> Path | None:
    if value is not None and not as_path(value).is_dir():
        raise ArgumentError(f"cwd is {value}, which is no folder; name the one in which the commands run")
    return None if value is None else as_path(value)


def variables(value: Any) -> Mapping[str, str] | None:
    is_map = isinstance(value, Mapping) and all(isinstance(each, str) for each in (*value, *value.values()))
    if not (value is None or is_map):
        raise ArgumentError("env must be a dict of strings, such as os.environ | {'OMP_NUM_THREADS': '1'}")
    return None if value is None else dict(value)


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes | PathLike) else [value]


def _pattern(match: Any) -> re.Pattern[str] | None:
    try:
        return None if match is None else re.compile(match)
    except (re.error, TypeError) as error:
        raise ArgumentError(f"match is {match!r}, which is no regular expression: {error}; escape it") from None
