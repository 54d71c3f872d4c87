"""Reads a sample from an .npz file."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile

from motune.errors import ArgumentError, MotuneError, out_of_memory
from motune.frontends.arguments import Parameters
from motune.frontends.graph_program import GraphProgram
from motune.frontends.onnx import ModelProgram
from motune.ir.types import Array

#: Hears of the entries that are left unread.
Warn = Callable[[str], None]

_HOW_TO_SAVE = "write one with np.savez(path, name=array, ...)"


def keys_of(program: GraphProgram | ModelProgram | Callable[..., Any]) -> list[str] | None:
    """The names of a program's arguments, in order. It is None where not all go by a name of their own."""
    if isinstance(program, GraphProgram | ModelProgram):
        return program.input_names
    parameters = Parameters(program, "").declared.parameters
    is_named = all(each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters.values())
    return list(parameters) if is_named else None


def as_sample(
    arrays: Mapping[str, Array], *, scalars: bool, keys: Sequence[str] | None
) -> dict[str, Any] | tuple[Any, ...]:
    """The arguments that a file's entries stand for. With `scalars`, entries of rank 0 become scalars."""
    sample = {key: _scalar(array) if scalars and array.ndim == 0 else array for key, array in arrays.items()}
    positions = [f"arr_{index}" for index in range(len(sample))]
    return tuple(map(sample.get, positions)) if keys is None and set(positions) == set(sample) else sample


def read_arrays(path: Path, keys: Sequence[str] | None, also: Collection[str] = (), *, warn: Warn) -> dict[str, Array]:
    """The entries of an .npz file, in this machine's byte order.

    With `keys`, `arr_0` stands for the first of them. An entry that is not in `keys` or `also` is left unread.
    """
    try:
        with path.open("rb") as file, NpzFile(file, allow_pickle=False) as archive:
            names = archive.files
            members = {name: name for name in names} if keys is None else _match(path, names, keys, also, warn)
            entries = {key: archive[name] for key, name in members.items()}
    except MotuneError:
        raise
    except MemoryError as error:
        raise out_of_memory(error, f"read {path}") from None
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:
        # Damage surfaces in zipfile, a decompressor or Python's tokenizer, each with errors of its own.
        raise ArgumentError(f"{path} is not a whole .npz of plain arrays ({error}); {_HOW_TO_SAVE}") from None
    for key, entry in entries.items():
        if not isinstance(entry, np.ndarray):
            raise ArgumentError(f"{path} holds {key!r}, which is not an array; {_HOW_TO_SAVE}")
    return {key: entry.astype(entry.dtype.newbyteorder("="), copy=False) for key, entry in entries.items()}


def _match(path: Path, names: Sequence[str], keys: Sequence[str], also: Collection[str], warn: Warn) -> dict[str, str]:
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
