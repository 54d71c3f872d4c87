"""Reads what the command line names: functions in Python files, samples and pins."""

from __future__ import annotations

import importlib.util
import re
import sys
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any, Self

import numpy as np
from numpy.lib.npyio import NpzFile

from motune.errors import ArgumentError, MotuneError
from motune.ir.types import Array

_HOW_TO_SAVE = "write one with np.savez(path, name=array, ...)"


class UserCode:
    """Loads the user's files. As a context, it turns an exception from one into an error that names the line."""

    def __init__(self) -> None:
        self._modules: dict[Path, ModuleType] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: TracebackType | None) -> None:
        if isinstance(error, Exception | SystemExit) and not isinstance(error, MotuneError):
            frames = [frame for frame in traceback.extract_tb(trace) if Path(frame.filename) in self._modules]
            if frames:
                place = f"{frames[-1].filename}:{frames[-1].lineno}"
                raise ArgumentError(f"{place}: {type(error).__name__}: {error}") from error

    def function(self, reference: str) -> Callable[..., Any]:
        """The callable that `file.py:function` names."""
        file, _, name = reference.rpartition(":")
        if not file.endswith(".py") or not name:
            raise ArgumentError(f"{reference!r} does not name a function; write file.py:function")
        function = getattr(self._module(Path(file)), name, None)
        if not callable(function):
            raise ArgumentError(f"{file} has no function {name!r}; name one that it defines at its top level")
        return function  # type: ignore[no-any-return]

    def _module(self, file: Path) -> ModuleType:
        path = file.resolve()
        if path not in self._modules:
            # The prefix keeps a file such as random.py from hiding the module of that name.
            spec = importlib.util.spec_from_file_location(f"_motune_{path.stem}", path)
            assert spec
            module = self._modules[path] = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
            try:
                code = compile(path.read_bytes(), path, "exec", dont_inherit=True)
            except OSError as error:
                raise ArgumentError(f"cannot read {file}: {error.strerror}") from None
            except (SyntaxError, ValueError) as error:
                raise ArgumentError(f"{file} is not valid Python: {error}") from None
            # It imports its neighbours as it would under `python file.py`.
            sys.path.append(str(path.parent))
            exec(code, vars(module))
        return self._modules[path]


def load_sample(path: Path, *, scalars: bool) -> dict[str, Any]:
    """The keyword arguments in an .npz file. With `scalars`, entries of rank 0 become scalars."""
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            entries = dict(archive)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:
        # Damage surfaces in zipfile, a decompressor or Python's tokenizer, each with errors of its own.
        raise ArgumentError(f"{path} is not a whole .npz of plain arrays ({error}); {_HOW_TO_SAVE}") from None
    for name, entry in entries.items():
        if not isinstance(entry, np.ndarray):
            raise ArgumentError(f"{path} holds {name!r}, which is not an array; {_HOW_TO_SAVE}")
    return {name: _scalar(entry) if scalars and entry.ndim == 0 else entry for name, entry in entries.items()}


def _scalar(entry: Array) -> Any:
    """What `np.savez` was most likely given. A Python float, unlike NumPy's, leaves float32 arrays as they are."""
    value = entry.item()
    return value if np.asarray(value).dtype == entry.dtype else entry[()]


def parse_pins(pins: Iterable[str]) -> dict[int, str]:
    levels = {}
    for pin in pins:
        if not (match := re.fullmatch(r"(\d{1,9})=(.+)", pin)):
            raise ArgumentError(f"--pin {pin} must be a site's id and a level, such as --pin 2=fp32")
        levels[int(match[1])] = match[2]
    return levels
