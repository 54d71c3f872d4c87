"""Reads what the command line names: Python files and samples."""

from __future__ import annotations

import importlib.util
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any, Self

import typer

from motune.driver import npz
from motune.driver.npz import keys_of as keys_of
from motune.errors import ArgumentError, MotuneError
from motune.ir.types import Array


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
        function = getattr(self.module(Path(file)), name, None)
        if not callable(function):
            raise ArgumentError(f"{file} has no function {name!r}; name one that it defines at its top level")
        return function  # type: ignore[no-any-return]

    def metric(self, reference: str) -> str | Callable[..., Any]:
        """A built-in metric's name as it is, or the function that `file.py:function` names."""
        return self.function(reference) if ":" in reference else reference

    def module(self, file: Path) -> ModuleType:
        path = file.resolve()
        if path not in self._modules:
            # The prefix keeps a file such as random.py from hiding the module of that name.
            spec = importlib.util.spec_from_file_location(f"_motune_{path.stem}", path)
            if not spec:
                raise ArgumentError(f"{file} is not a Python file; its name must end in .py")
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


def load_sample(path: Path, *, scalars: bool, keys: Sequence[str] | None = None) -> dict[str, Any] | tuple[Any, ...]:
    return npz.as_sample(read_arrays(path, keys), scalars=scalars, keys=keys)


def read_arrays(path: Path, keys: Sequence[str] | None, also: Collection[str] = ()) -> dict[str, Array]:
    return npz.read_arrays(path, keys, also, warn=warn)


def warn(message: str) -> None:
    typer.echo(f"warning: {message}", err=True)
