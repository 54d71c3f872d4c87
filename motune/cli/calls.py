"""Turns an `.npz` file into the arguments of one call of a program, for `motune run`, `verify` and `opt`.

The file is a flat table of arrays, and does not tell a float from an array of rank 0. A saved Python function supplies
the rest through its *outlines*: the arguments of each call that it was compiled for, with a typed `Slot` in the place
of each run-time value. They give the nesting, the kind of each scalar, and any static argument that the file leaves
out. An int argument that may have any value is a `Size` in an outline. A *leaf* is one value inside the nested
arguments, and its *key* is its name in the file.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from motune.cli.loading import warn
from motune.driver.npz import read_arrays
from motune.errors import ArgumentError
from motune.frontends import bind_sample
from motune.frontends.arguments import in_order
from motune.frontends.graph_program import FlatProgram
from motune.frontends.nesting import map_leaves
from motune.frontends.outlines import Outline, Slot
from motune.frontends.program import Call, Program
from motune.frontends.saved_program import SavedProgram
from motune.frontends.torch import ModuleProgram
from motune.ir.sizes import Size
from motune.ir.types import Array


def load_call(path: Path, program: Program) -> Call:
    """Reads an `.npz` file as a call of the program.

    For an ONNX model or an IR graph, the keys are the inputs' names. For a PyTorch module, they are the tensors' paths
    in the arguments of its first call. For a saved function, every outline is tried, and all the outlines that fit the
    file must give calls with the same dtypes, shapes and static arguments.
    """
    if isinstance(program, FlatProgram):
        return bind_sample(program, read_arrays(path, program.input_names, warn=warn), str(path))
    if isinstance(program, ModuleProgram):
        # The module's first ONNX export keeps that call's arguments, with `...` in place of each tensor.
        _, first = program.exports[0]
        paths = [path for path, leaf in program.parameters.leaves(first.args, first.kwargs).items() if leaf is ...]
        found = read_arrays(path, paths, warn=warn)
        return program.call_like(first, in_order(str(path), paths, (), found))
    assert isinstance(program, SavedProgram)
    outlines = program.outlines
    keys = dict.fromkeys(key for outline in outlines for key in _leaves(program, outline))
    arrays = read_arrays(path, list(keys), also=program.parameters.declared.parameters, warn=warn)

    # An outline must fit twice: `_bind` checks the keys, and `takes` checks the dtypes, shapes and static values.
    bound = [(outline, call) for outline in outlines if (call := _bind(program, outline, arrays))]
    calls = [(outline, call) for outline, call in bound if program.takes(call)]
    if not calls:
        held = ", ".join(f"{key}={_describe(array)}" for key, array in arrays.items())
        causes = [cause for _, call in bound for cause in program.mismatches(call)]
        raise program.refusal(": ".join([f"and {path} holds ({held})", *causes[:1]]))
    if len({call.signature for _, call in calls}) > 1:
        fitting = " and ".join(outline.describe(program.parameters) for outline, _ in calls)
        raise ArgumentError(f"{path} fits {fitting}; add the values in which they differ")
    # If any outline leaves an int open, the file must give that int. Another outline's fixed value would be a guess.
    free = (key for outline in outlines for key, leaf in _leaves(program, outline).items() if isinstance(leaf, Size))
    if missing := next((key for key in free if key not in arrays), None):
        raise ArgumentError(f"{path} fits calls with any {missing}; add the values in which they differ")
    return calls[0][1]


def _bind(program: SavedProgram, outline: Outline, arrays: Mapping[str, Array]) -> Call | None:
    """Returns the call that fills this outline with the arrays, or None if their keys or values do not fit it."""
    leaves = _leaves(program, outline)
    # The file must have every run-time value, and may also have static arguments.
    needed = {key for key, leaf in leaves.items() if isinstance(leaf, Slot | Size)}
    if not needed <= arrays.keys() <= leaves.keys():
        return None
    try:
        return program.bind(*_map_outline(lambda leaf, key: _converted(leaf, arrays.get(key)), program, outline))
    except ArgumentError:
        return None


def _converted(leaf: Any, array: Array | None) -> Any:
    """Converts an array to the kind of value that an outline's leaf stands for. With no array, returns the leaf."""
    if array is None:
        return leaf
    # A static argument or an int: an array of rank 0 becomes a Python scalar.
    if not isinstance(leaf, Slot):
        return array if array.ndim else array.item()
    if array.ndim or leaf.kind is np.ndarray:
        return array
    # The slot is for a Python float or a NumPy scalar.
    return float(array) if leaf.kind is float and array.dtype.kind in "iuf" else array[()]


def _map_outline(
    function: Callable[[Any, str], Any], program: SavedProgram, outline: Outline
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Returns an outline's args and kwargs with each leaf replaced by `function(leaf, key)`.

    A keyword argument's keys start with its own name, even if it goes into `**kwargs`.
    """
    names = program.parameters.named(outline.args, outline.kwargs)
    args = tuple(map_leaves(function, value, name) for name, value in zip(names, outline.args, strict=False))
    return args, {name: map_leaves(function, value, name) for name, value in outline.kwargs.items()}


def _leaves(program: SavedProgram, outline: Outline) -> dict[str, Any]:
    """Returns an outline's leaves by key."""
    found: dict[str, Any] = {}
    _map_outline(lambda leaf, key: found.setdefault(key, leaf), program, outline)
    return found


def _describe(array: Array) -> str:
    return f"{array.dtype}[{','.join(map(str, array.shape))}]" if array.ndim else repr(array.item())
