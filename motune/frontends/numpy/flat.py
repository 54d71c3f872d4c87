"""Supports `x.flat` on a traced array.

Indexing it is traced as a call of `get_flat` or `set_flat`. They are plain functions, so that `rules/` can register a
tracing rule for each, and so that NumPy can run them on an array that is a constant.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from motune.ir.types import Array


def get_flat(array: Array, index: Any) -> Any:
    return array.flat[index]


def set_flat(array: Array, index: Any, value: Any) -> None:
    array.flat[index] = value


class Flat:
    """The object that `x.flat` returns for a traced array, in place of `np.flatiter`."""

    def __init__(self, call: Callable[..., Any], array: Any) -> None:
        """`call` is `Tracer.call`, which traces one function call. `array` is the proxy for `x`."""
        self._call, self._array = call, array

    def __len__(self) -> int:
        return int(self._array.size)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        return self._call(get_flat, (self._array, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        self._call(set_flat, (self._array, index, value), {})

    def __eq__(self, other: object) -> Any:
        return self[:] == other

    def __ne__(self, other: object) -> Any:
        return self[:] != other
