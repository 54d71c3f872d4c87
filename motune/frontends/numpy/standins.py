"""Makes the substitutes (*stand-ins*) for NumPy, SciPy and parts of the standard library that a traced function sees.

A trace runs a private copy of the function on *proxies*, objects that report each operation on them to the tracer. But
calls such as `np.zeros(n)`, `type(x)` and `time.time()` never reach a proxy's hooks. So the copy gets stand-ins for
their modules and functions, which report to the tracer, or end the trace if the result would be wrongly frozen, such as
a random draw. The libraries themselves are never patched.

The copy's code is instrumented here too: `is` tests go to `Identities`, and loops and branches, once the trace needs
that, go to `Flow`, which can record them as ops. `RULES` has the functions that the tracer can translate to IR ops.
"""

from __future__ import annotations

import builtins
import datetime
import functools
import io
import math
import operator
import os
import random
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np

from motune.frontends.numpy.changes import Clock
from motune.frontends.numpy.control.flow import Flow
from motune.frontends.numpy.control.syntax import FLOW, rewritten
from motune.frontends.numpy.identity import Identities
from motune.frontends.numpy.instructions import is_loading_callee, with_identity_hook
from motune.frontends.numpy.proxies import ArrayProxy, Proxy
from motune.frontends.numpy.rules.table import RULES
from motune.frontends.numpy.tracer import Tracer

_MODULES = (datetime, math, operator, random, secrets, time)
_FUNCTIONS = (FunctionType, BuiltinFunctionType, type(np.dot), type(np.random.default_rng))
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
#: The classes that make or seed a random generator. Without a seed, each takes one from the operating system.
_SEEDED = (*_GENERATORS, np.random.SeedSequence)
_RANDOM_DRAW = (
    "a random draw would be frozen into the program; pass the numbers as an argument, "
    "or draw them from np.random.default_rng(seed) inside the function to make them a constant"
)
_ITERATOR = "this iterator gives other values in each call, and one would be frozen; pass the value as an argument"


class StandIns:
    """Creates and caches the stand-ins of one trace."""

    def __init__(self, tracer: Tracer, identities: Identities, flow: Flow) -> None:
        self.tracer, self.identities, self.flow = tracer, identities, flow
        self.clock = Clock()
        # The builtins to add or replace. Rewritten loops and branches find their `Flow` under the name `FLOW`.
        functions: dict[str, Any] = {
            FLOW: flow,
            "id": identities.id,
            "hasattr": _hasattr,
            # Inside a loop or branch op the trace runs paths that a real call may never take, so it prints nothing.
            "print": lambda *args, **kwargs: None if tracer.recorder.is_in_region else print(*args, **kwargs),
            # An extent can be symbolic only with symbolic dimensions, or inside a loop op.
            "len": _len if tracer.recorder.sizes or flow.decisions.rewrites else len,
        }
        special = [
            (vars(builtins), _Builtins(self, **functions)),
            (operator.is_, lambda a, b: (a, b) in identities),
            (operator.is_not, lambda a, b: (a, b) not in identities),
            (os.urandom, _Refusing(tracer, _RANDOM_DRAW)),
            (random.SystemRandom, _Refusing(tracer, _RANDOM_DRAW)),
            *self.clock.stand_ins(),
        ]
        #: By the original's id, the original and its stand-in. Holding the original keeps its id from being reused.
        self._made: dict[int, tuple[Any, Any]] = {id(pair[0]): pair for pair in special}

    def replace(self, value: Any) -> Any:
        """Returns the stand-in for a value, or the value itself if it needs none."""
        if id(value) not in self._made:
            if (stand_in := self._make(value)) is value:
                return value
            self._made[id(value)] = value, stand_in
        return self._made[id(value)][1]

    def convert(self, kind: type, frame: FrameType) -> Any:
        """Returns what a lookup of a class, such as `float` or `np.float32`, gives in the user's `frame`.

        If the frame is about to call the class, as in `float(x)`, it gets the stand-in. Other uses, as in `isinstance`
        or `dtype=`, need the real class. The classes of `datetime` get their stand-ins in any use.
        """
        if not is_loading_callee(frame):
            return self.replace(kind) if kind.__module__ == "datetime" else kind
        return _type if kind is type else _Function(self.tracer, kind) if kind in RULES else self.replace(kind)

    def forget(self) -> None:
        """Drops the cycles that would keep the trace until the next collection."""
        self._made.clear()
        self.identities.forget()
        self.tracer.recorder.forget_flow()

    def _make(self, value: Any) -> Any:
        """Creates the stand-in for a value, or returns the value if it needs none. A code object is instrumented."""
        kind = type(value)
        # A bound method, such as `rng.normal`, is judged by the class of its object.
        owner = type(value.__self__) if kind in (MethodType, BuiltinFunctionType) else kind
        if issubclass(owner, _GENERATORS):
            return _Refusing(self.tracer, _RANDOM_DRAW)
        # An iterator from outside the function would advance with each call. Files and other streams are let through.
        if issubclass(owner, Iterator) and not issubclass(owner, io.IOBase) and not hasattr(owner, "write"):
            return _Refusing(self.tracer, _ITERATOR)
        if value is np.random.default_rng or (issubclass(kind, type) and _is_seeded(value)):
            return _Seeded(self.tracer, value)
        if kind is CodeType:
            code = rewritten(value, self.flow.stack) if self.flow.decisions.rewrites else value
            return with_identity_hook(code, self.identities)
        if issubclass(kind, ModuleType) and (value in _MODULES or _is_numerical(value.__name__)):
            return _Module(self, value)
        if issubclass(kind, _FUNCTIONS):
            if str(value.__module__).startswith(("numpy.random", "secrets")):
                return _Refusing(self.tracer, _RANDOM_DRAW)
            if _is_numerical(value.__module__) or value in RULES:
                return _Function(self.tracer, value)
        return value


class _Function:
    """Stands in for a library function, and sends each call to the tracer even if no argument is a proxy."""

    def __init__(self, tracer: Tracer, function: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        self._tracer, self._function = tracer, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._tracer.call(self._function, args, kwargs)


class _Module:
    """Stands in for a library module. Reading an attribute gives its stand-in, and setting one ends the trace."""

    def __init__(self, stand_ins: StandIns, module: ModuleType) -> None:
        # Set `self.__stand_ins` and `self.__module` without going through `__setattr__`.
        vars(self).update(_Module__stand_ins=stand_ins, _Module__module=module)

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.__module, name)
        if isinstance(member, type):
            # A class is not cached, since what it resolves to depends on how the caller uses it.
            return self.__stand_ins.convert(member, sys._getframe(1))
        stand_in = vars(self)[name] = self.__stand_ins.replace(member)
        return stand_in

    def __setattr__(self, name: str, value: Any) -> NoReturn:
        cause = f"this sets {self.__module.__name__}.{name}, which a compiled program would not; return the value"
        raise self.__stand_ins.tracer.refuse(cause)


class _Builtins(dict[str, Any]):
    """Python's builtins, in which `float(x)`, `int(x)` and `type(x)` are traced and `import` gives stand-ins.

    Those classes, and `complex`, are left out of the dict, so that each lookup reaches `__missing__`, which can tell a
    call such as `float(x)` from a use such as `isinstance(x, float)`.
    """

    def __init__(self, stand_ins: StandIns, **functions: Callable[..., Any]) -> None:
        functions["__import__"] = lambda *args, **kwargs: stand_ins.replace(__import__(*args, **kwargs))
        super().__init__(vars(builtins), **functions)
        self._stand_ins = stand_ins
        self._types = {name: self.pop(name) for name in ("complex", "float", "int", "type")}

    def __missing__(self, name: str) -> Any:
        return self._stand_ins.convert(self._types[name], sys._getframe(1))


class _Seeded:
    """Stands in for a function or class that makes a random generator, and ends the trace if it is given no seed."""

    def __init__(self, tracer: Tracer, make: Any) -> None:
        self._tracer, self._make = tracer, make

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        seeds = (*args[:1], *(kwargs.get(name) for name in ("seed", "entropy", "key", "bit_generator", "x")))
        if all(seed is None for seed in seeds):
            raise self._tracer.refuse(_RANDOM_DRAW)
        return self._make(*args, **kwargs)

    def __instancecheck__(self, value: Any) -> bool:
        return isinstance(value, self._make)


class _Refusing:
    """Stands in for an object whose state outlives the call, such as a random generator. Any use ends the trace."""

    def __init__(self, tracer: Tracer, cause: str) -> None:
        self._tracer, self._cause = tracer, cause

    def __getattr__(self, name: str) -> _Refusing:
        if name.startswith("__"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self._tracer.refuse(self._cause)

    __iter__ = __next__ = __call__


def _type(*args: Any, **kwargs: Any) -> Any:
    """Python's `type`, which for a proxy gives the class that it stands for."""
    return args[0].__class__ if len(args) == 1 and isinstance(args[0], Proxy) else type(*args, **kwargs)


def _len(value: Any) -> Any:
    """Python's `len`, except that a symbolic dimension stays symbolic. The builtin would force it to a plain int."""
    return value.shape[0] if type(value) is ArrayProxy and value.ndim else len(value)


def _hasattr(value: Any, name: str) -> bool:
    """Python's `hasattr`, which for a proxy asks the class that it stands for."""
    return hasattr(value.__class__ if isinstance(value, Proxy) else value, name)


def _is_seeded(kind: type) -> bool:
    """Returns whether this is one of Python's, NumPy's or SciPy's random classes that take a seed."""
    return issubclass(kind, _SEEDED) and (kind is random.Random or _is_numerical(kind.__module__))


def _is_numerical(module: str | None) -> bool:
    return str(module).partition(".")[0] in ("numpy", "scipy")
