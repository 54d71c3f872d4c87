"""A function as it was when motune first traced it, so that every later trace sees the same program."""

from __future__ import annotations

import functools
import inspect
import linecache
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from motune.frontends.arguments import PLAIN_ARRAYS
from motune.frontends.tracing.snapshot import Snapshot
from motune.frontends.tracing.stack import UserCode
from motune.frontends.tracing.surroundings import copy_surroundings
from motune.frontends.tracing.tracer import error_at
from motune.ir.graph import Location
from motune.ir.types import Array


class Source:
    def __init__(self, function: Callable[..., Any], taken: Mapping[str, Array]) -> None:
        """`taken` holds the constants, by name, of which an earlier process took snapshots."""
        self.name = name_of(function)
        self.definition = _definition(function)
        self.user_code = UserCode(function)
        self._snapshots: dict[int, Snapshot] = {}
        uses = Counter[str]()

        def note(value: Any, path: str) -> Any:
            if type(value) in PLAIN_ARRAYS:
                # Closures from one factory hold different arrays under one name.
                uses[path] += 1
                name = path if uses[path] == 1 else f"{path}#{uses[path]}"
                self._snapshots[id(value)] = Snapshot(name, taken.get(name, value), taken.get(name))
            return value

        try:
            self._function = copy_surroundings(function, self.user_code, note)
        except RecursionError:
            cause = "the objects that the function can reach nest too deeply; give it just the arrays that it needs"
            raise error_at(self.definition, self.name, cause) from None

    @property
    def taken(self) -> dict[str, Array]:
        return {each.name: each.taken for each in self._snapshots.values() if each.taken is not None}

    def copy(self, constant: Callable[[Snapshot], Any], other: Callable[[Any], Any] = lambda value: value) -> Any:
        """A copy to run once, with substitutes for the constants and for any other objects."""

        def replace(value: Any, path: str) -> Any:
            return constant(self._snapshots[id(value)]) if id(value) in self._snapshots else other(value)

        return copy_surroundings(self._function, self.user_code, replace)


def name_of(function: Any) -> str:
    function = _innermost(function)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _definition(function: Any) -> Location | None:
    function = _innermost(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if not code:
        return None
    place = code.co_filename, code.co_firstlineno
    return Location(*place, linecache.getline(*place).strip())


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(function)
