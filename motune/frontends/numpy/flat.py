"""`x.flat`, as two functions of `x` that a rule can stand for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from motune.ir.types import Array


def get_flat(array: Array, index: Any) -> Any:
    return array.flat[index]


def set_flat(array: Array, index: Any, value: Any) -> None:
    array.flat[index] = value


class Flat:
    def __init__(self, call: Callable[..., Any], array: Any) -> None:
        """`call` is the tracer's, and `array` a proxy."""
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
