"""Freezes a function and everything that it reaches at its first trace, so that later traces see the same program.

`FunctionProgram` keeps one `Source`, and asks it for a fresh copy for each trace and each run in Python. Plain values
(numbers, strings and containers of them) are copied at once, a constant array when it is first used (a `Snapshot`), and
an environment variable when it is first read. Each value is named by the path that reaches it, such as
`self.layers[0].weight`.

A *library's object* is one that an installed package or the standard library defines, and that holds only data, such as
a fitted scikit-learn model. The library's own code may read its arrays, so they stay real arrays in a trace.
"""

from __future__ import annotations

import contextlib
import copy
import enum
import functools
import inspect
import linecache
import os
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from motune.frontends.arguments import PLAIN_ARRAYS
from motune.frontends.numpy.snapshot import Snapshot
from motune.frontends.numpy.stack import UserCode
from motune.frontends.numpy.surroundings import ATOMS, Copier, Names, Roots, copy_surroundings
from motune.frontends.numpy.tracer import error_at
from motune.ir.graph import Location
from motune.ir.types import Array

#: The immutable types that count as plain values, beside Python's own scalars and strings (`ATOMS`).
_IMMUTABLE_TYPES = (np.generic, np.dtype, np.ufunc, enum.Enum)
#: The members of `os` that read outside state. A copy gets frozen substitutes for the first two. `urandom` is left to
#: the `other` callback of `Source.copy`, through which a trace refuses random draws.
_OUTSIDE_READS = ("environ", "getenv", "urandom")


@dataclass
class Constants:
    """The values that a function could reach when it was first traced. They are pickled with the program."""

    #: The snapshots that have been taken, by name.
    arrays: dict[str, Array] = field(default_factory=dict)
    #: By name, the plain values, and the arrays inside a library's objects.
    values: dict[str, Any] = field(default_factory=dict)
    #: By name, the length of each list or tuple that is not a plain value, and the qualified name of each function.
    #: Those objects are not pickled, so another process uses these summaries to detect that its program differs.
    outlines: dict[str, object] = field(default_factory=dict)
    #: The environment variables that the program has read, with None for one that is not set.
    environment: dict[str, str | None] = field(default_factory=dict)


class Source:
    """A frozen copy of a function and of the objects that it reaches, from which runnable copies are made."""

    def __init__(self, function: Callable[..., Any], inherited: Constants) -> None:
        """`inherited` has the values that another process froze before pickling. They override those found here."""
        self.name = name_of(function)
        self.definition = _definition(function)
        self.user_code = UserCode(function)
        #: Whether a trace saw the function change state on every call or read a clock, without effect on its result.
        #: If so, `FunctionProgram.fall_back` first checks that the state has no effect on the untraced path either.
        self.keeps_changing = False
        environment = _Environment(inherited.environment)
        #: The substitutes for `os.environ` and `os.getenv`, by the ids of the originals.
        self._readers = {id(os.environ): environment, id(os.getenv): environment.get}
        self._constants, self._snapshots = inherited, dict[int, Snapshot]()
        #: These add `#2`, `#3` and so on to a path that repeats. `_names` counts every value. A snapshot's name shows
        #: in the IR, in errors and in the keys of sites, so `_array_names` counts only the constant arrays.
        self._names, self._array_names = Names(), Names()
        # The callback holds `self` weakly, since a cycle would keep the snapshots until the next full collection.
        self._copier = Copier(self.user_code, functools.partial(Source._note, weakref.proxy(self)))
        self._function = self._frozen(function, "self")

    @property
    def constants(self) -> Constants:
        """The values frozen so far, without those that cannot be pickled."""
        taken = {each.name: each.taken for each in self._snapshots.values() if each.taken is not None}
        known, values = self._constants, {}
        for name, value in known.values.items():
            with contextlib.suppress(pickle.PicklingError, AttributeError):
                # A trial pickle raises for a value to leave out. An array is not tried, since that would copy it.
                if type(value) is not np.ndarray:
                    pickle.dumps(value)
                values[name] = value
        return Constants(known.arrays | taken, values, known.outlines, known.environment)

    def copy(
        self,
        arguments: Mapping[str, Any],
        constant: Callable[[Snapshot], Any],
        other: Callable[[Any], Any] = lambda value: value,
    ) -> Roots:
        """Returns a fresh copy of the frozen function, to run once.

        `constant` gives the substitute for each constant array, and `other` for any other object.

        `arguments` has each value inside a call's nested arguments, under a path such as `params['w'][0]`. The
        functions and classes among them are part of the program, and are copied too. In the result, `function` is the
        copied function, and `statics` has the copies of those arguments, under the same paths.
        """

        def stand_in(value: Any) -> Any:
            return self._readers[id(value)] if id(value) in self._readers else other(value)

        def replace(value: Any, path: str) -> Any:
            if id(value) in self._snapshots:
                return constant(self._snapshots[id(value)])
            if value is os:
                module = ModuleType("os")
                vars(module).update(vars(os), **{name: stand_in(vars(os)[name]) for name in _OUTSIDE_READS})
                return module
            return value if type(value) in ATOMS else stand_in(value)

        statics = {path: self._frozen(leaf, path) for path, leaf in arguments.items() if callable(leaf)}
        return copy_surroundings(Roots(self._function, statics), self.user_code, replace)

    def _frozen(self, value: Any, path: str) -> Any:
        """Returns the frozen copy of a callable. Asking again for the same object gives the same copy."""
        try:
            return self._copier.copy_whole(value, path)
        except RecursionError:
            cause = "the objects that the function can reach nest too deeply; give it just the arrays that it needs"
            raise error_at(self.definition, self.name, cause) from None

    def _note(self, value: Any, path: str) -> Any:
        """Records one value that the copier reaches while freezing, and returns the value to use in its place.

        It raises an error if a list or a function differs from the one that an earlier process saw under that name.
        """
        known, name = self._constants, self._names.of(path)
        is_array = type(value) in PLAIN_ARRAYS
        if name in known.values:
            return known.values[name]
        if _is_plain_value(value) or (type(value) is np.ndarray and self._copier.is_in_library_object):
            # An array in a library's object is copied at once. The library needs a real array and not a proxy, so a
            # trace could not tell when it is first used.
            known.values[name] = copy.deepcopy(value)
            return known.values[name]
        if is_array and not self._copier.is_in_library_object:
            name = self._array_names.of(path)
            # An array inherited from another process replaces this one, and counts as already copied.
            snapshot = Snapshot(name, source=known.arrays.get(name, value), taken=known.arrays.get(name))
            self._snapshots[id(value)] = snapshot
        elif type(value) in (list, tuple, FunctionType):
            outline = value.__qualname__ if type(value) is FunctionType else len(value)
            if known.outlines.setdefault(name, outline) != outline:
                cause = (
                    f"{path} has changed since the function was first traced, so this unpickled copy cannot compile "
                    "for new argument types or shapes; call the tuned function with such arguments before pickling it"
                )
                raise error_at(self.definition, self.name, cause)
        return value


class _Environment(MutableMapping[str, str]):
    """A substitute for `os.environ`, in which each variable keeps the value that it had when first read."""

    def __init__(self, read: dict[str, str | None]) -> None:
        self._read = read

    def __getitem__(self, name: str) -> str:
        if (value := self._read.setdefault(name, os.environ.get(name))) is None:
            raise KeyError(name)
        return value

    def __setitem__(self, name: str, value: str) -> None:
        self._read[name] = value

    def __delitem__(self, name: str) -> None:
        self._read[name] = None

    def __iter__(self) -> Iterator[str]:
        return (name for name in [*{*os.environ, *self._read}] if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _is_plain_value(value: Any, depth: int = 8) -> bool:
    """Returns whether this is an immutable value, or nested containers that hold only immutable values."""
    kind = type(value)
    if kind in (list, tuple, set, frozenset, dict):
        items = (*value, *value.values()) if kind is dict else value
        return depth > 0 and all(type(item) in ATOMS or _is_plain_value(item, depth - 1) for item in items)
    return kind in ATOMS or kind is range or issubclass(kind, _IMMUTABLE_TYPES)


def name_of(function: Any) -> str:
    function = _innermost(function)
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def _definition(function: Any) -> Location | None:
    """Returns the source line at which a function, or an object's `__call__`, is defined."""
    function = _innermost(function)
    code = getattr(function, "__code__", None) or getattr(type(function).__call__, "__code__", None)
    if not code:
        return None
    place = code.co_filename, code.co_firstlineno
    return Location(*place, linecache.getline(*place).strip())


def _innermost(function: Any) -> Any:
    """Unwraps `functools.partial` and decorators."""
    while isinstance(function, functools.partial):
        function = function.func
    return inspect.unwrap(function)
