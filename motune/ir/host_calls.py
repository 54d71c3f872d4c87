"""The functions that a graph may call in NumPy and SciPy, and how such a call is spelled as data.

A graph can come from a file, so it names only functions on a fixed list, which compute and do nothing else. The
arguments are JSON: a list of the positional ones and an object of the keywords, in which `{"operand": n}` stands for
an operand and a list for a tuple.
"""

from __future__ import annotations

import importlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from motune.errors import IRError, LinAlgError
from motune.ir.types import Array, TensorType

FUNCTIONS = frozenset(f"numpy.linalg.{name}" for name in ("qr", "svd", "eigh"))


def verify(function: str, arguments: str, operands: int) -> None:
    if function not in FUNCTIONS:
        raise IRError(f"{function!r} is not a function that a graph may call")
    _decode(arguments, [None] * operands)


def run(function: str, arguments: str, operands: Sequence[Array], returns: Sequence[TensorType]) -> list[Array]:
    module, _, name = function.rpartition(".")
    args, kwargs = _decode(arguments, [np.array(operand) for operand in operands])
    try:
        value = getattr(importlib.import_module(module), name)(*args, **kwargs)
    except np.linalg.LinAlgError as error:
        raise LinAlgError(f"{function}: {error}") from None
    results = [np.asarray(result) for result in (value if isinstance(value, tuple) else (value,))]
    if [(x.dtype, x.shape) for x in results] != [(type.dtype, type.shape) for type in returns]:
        raise IRError(f"{function} did not return {', '.join(map(str, returns))}")
    return results


def _decode(arguments: str, operands: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
    def restored(value: Any) -> Any:
        if isinstance(value, dict):
            return operands[value["operand"]]
        return tuple(map(restored, value)) if isinstance(value, list) else value

    try:
        args, kwargs = json.loads(arguments)
        return restored(list(args)), {name: restored(value) for name, value in kwargs.items()}
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise IRError(f"{arguments[:80]!r} does not spell a call on {len(operands)} operands") from None
