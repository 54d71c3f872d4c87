"""Reads a sample, the arguments of one call of a program, from an .npz file.

Entries are matched to the program's parameters by name, or by position for those called `arr_0`, `arr_1` and so on.
"""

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

#: A callback that gets a message about the entries that are left unread.
Warn = Callable[[str], None]

_HOW_TO_SAVE = "write one with np.savez(path, name=array, ...)"


def keys_of(program: GraphProgram | ModelProgram | Callable[..., Any]) -> list[str] | None:
    """Returns the names of a program's arguments in order, or None if some cannot be passed by name, like `*args`."""
    if isinstance(program, GraphProgram | ModelProgram):
        return program.input_names
    parameters = Parameters(program, "").declared.parameters
    is_named = all(each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY) for each in parameters.values())
    return list(parameters) if is_named else None


def as_sample(
    arrays: Mapping[str, Array], *, scalars: bool, keys: Sequence[str] | None
) -> dict[str, Any] | tuple[Any, ...]:
    """Returns the arguments that a file's entries stand for: a dict by name, or a tuple by position.

    `keys` is the result of `keys_of`. The sample is a tuple only if `keys` is None and the entries are `arr_0`, `arr_1`
    and so on. With `scalars`, entries of rank 0 become scalars.
    """
    sample = {key: _scalar(array) if scalars and array.ndim == 0 else array for key, array in arrays.items()}
    positions = [f"arr_{index}" for index in range(len(sample))]
    return tuple(map(sample.get, positions)) if keys is None and set(positions) == set(sample) else sample


def read_arrays(path: Path, keys: Sequence[str] | None, also: Collection[str] = (), *, warn: Warn) -> dict[str, Array]:
    """Returns the entries of an .npz file in native byte order, or raises `ArgumentError` if it is unreadable.

    `keys` are the program's argument names, and an entry `arr_0` is returned under the first of them. An entry that is
    not in `keys` or `also` is left unread. If `keys` is None, every entry is read.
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
    """Maps each of `keys` and `also` that the file has to its entry's name. `names` are the file's entries.

    An entry that matches nothing causes a warning, or an error if the file seems to be for another program.
    """
    meanings = {f"arr_{index}": key for index, key in enumerate(keys)} | {key: key for key in (*keys, *also)}
    members: dict[str, str] = {}
    for name in filter(meanings.__contains__, names):
        if (other := members.setdefault(meanings[name], name)) != name:
            raise ArgumentError(f"{path} holds both {other!r} and {name!r} for one argument; keep one")
    if unknown := [name for name in names if name not in meanings]:
        taken = _listed(keys) or "no arguments"
        # It is an error if no entry matches, or if there are more `arr_N` entries than arguments. In the second case
        # there is no telling which entries were meant.
        if (keys and not members) or f"arr_{len(keys)}" in unknown:
            raise ArgumentError(f"{path} holds {_listed(names)}, and the program takes {taken}; {_HOW_TO_SAVE}")
        warn(f"ignoring {_listed(unknown)} in {path}, since the program takes {taken}")
    return members


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def _scalar(entry: Array) -> Any:
    """Converts a rank-0 entry to what `np.savez` was most likely given: a Python scalar if that has the same dtype.

    The difference matters because a Python float, unlike NumPy's float64, does not promote float32 arrays.
    """
    value = entry.item()
    return value if np.asarray(value).dtype == entry.dtype else entry[()]
