"""Reads what the command line names: Python files and samples."""

from __future__ import annotations

import importlib.util
import sys
import traceback
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from types import ModuleType, TracebackType
from typing import Any, Self

import numpy as np
import typer
from numpy.lib.npyio import NpzFile

from motune.errors import ArgumentError, MotuneError
from motune.frontends.arguments import Parameters
from motune.frontends.graph_program import GraphProgram
from motune.frontends.onnx_models import ModelProgram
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


def keys_of(program: GraphProgram | ModelProgram | Callable[..., Any]) -> list[str] | None:
    """The names of a program's arguments, in order. It is None where not all go by a name of their own."""
    if isinstance(program, GraphProgram | ModelProgram):
        return program.input_names
    parameters = Parameters(program, "").declared.parameters
    is_named = all(each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters.values())
    return list(parameters) if is_named else None


def load_sample(path: Path, *, scalars: bool, keys: Sequence[str] | None = None) -> dict[str, Any] | tuple[Any, ...]:
    """The arguments in an .npz file. With `scalars`, entries of rank 0 become scalars."""
    arrays = read_arrays(path, keys)
    sample = {key: _scalar(array) if scalars and array.ndim == 0 else array for key, array in arrays.items()}
    positions = [f"arr_{index}" for index in range(len(sample))]
    return tuple(map(sample.get, positions)) if keys is None and set(positions) == set(sample) else sample


def read_arrays(path: Path, keys: Sequence[str] | None, also: Collection[str] = ()) -> dict[str, Array]:
    """The entries of an .npz file, in this machine's byte order.

    With `keys`, `arr_0` stands for the first of them. An entry that is not in `keys` or `also` is left unread.
    """
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            members = {name: name for name in archive} if keys is None else _match(path, archive.files, keys, also)
            entries = {key: archive[name] for key, name in members.items()}
    except MotuneError:
        raise
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:
        # Damage surfaces in zipfile, a decompressor or Python's tokenizer, each with errors of its own.
        raise ArgumentError(f"{path} is not a whole .npz of plain arrays ({error}); {_HOW_TO_SAVE}") from None
    for key, entry in entries.items():
        if not isinstance(entry, np.ndarray):
            raise ArgumentError(f"{path} holds {key!r}, which is not an array; {_HOW_TO_SAVE}")
    return {key: entry.astype(entry.dtype.newbyteorder("="), copy=False) for key, entry in entries.items()}


def _match(path: Path, names: Sequence[str], keys: Sequence[str], also: Collection[str]) -> dict[str, str]:
    """For each key that the file has, the name of its entry."""
    meanings = {f"arr_{index}": key for index, key in enumerate(keys)} | {key: key for key in (*keys, *also)}
    members: dict[str, str] = {}
    for name in filter(meanings.__contains__, names):
        if (other := members.setdefault(meanings[name], name)) != name:
            raise ArgumentError(f"{path} holds both {other!r} and {name!r} for one argument; keep one")
    if unknown := [name for name in names if name not in meanings]:
        taken = _listed(keys) or "no arguments"
        # With too many by position, there is no telling which ones were meant.
        if (keys and not members) or f"arr_{len(keys)}" in unknown:
            raise ArgumentError(f"{path} holds {_listed(names)}, and the program takes {taken}; {_HOW_TO_SAVE}")
        warn(f"ignoring {_listed(unknown)} in {path}, since the program takes {taken}")
    return members


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def _scalar(entry: Array) -> Any:
    """What `np.savez` was most likely given. A Python float, unlike NumPy's, leaves float32 arrays as they are."""
    value = entry.item()
    return value if np.asarray(value).dtype == entry.dtype else entry[()]


def warn(message: str) -> None:
    typer.echo(f"warning: {message}", err=True)
