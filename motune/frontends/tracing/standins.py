"""What NumPy and SciPy become in the traced copy of a program.

`np.zeros` and `np.asarray` fire no hook of a proxy. So the copy sees stand-ins for their modules and
functions, which send every call to the tracer. NumPy itself is never patched.
"""

from __future__ import annotations

import builtins
import functools
import math
import random
import sys
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np

from motune.frontends.tracing.rules import RULES
from motune.frontends.tracing.stack import is_loading_callee
from motune.frontends.tracing.tracer import Tracer

_FUNCTIONS = (FunctionType, BuiltinFunctionType, type(np.dot), type(np.random.default_rng))
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_RANDOM_DRAW = (
    "a random draw would be frozen into the program; pass the numbers as an argument, "
    "or draw them from np.random.default_rng(seed) inside the function to make them a constant"
)


class StandIns:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._made: dict[Any, Any] = {}

    def replace(self, value: Any) -> Any:
        """The stand-in for a value, or the value itself if it needs none."""
        owner = value.__self__ if isinstance(value, MethodType | BuiltinFunctionType) else value
        if isinstance(owner, _GENERATORS):
            return _Generator(self._tracer)
        if value is vars(builtins):
            return _Builtins(self)
        if isinstance(value, ModuleType) and (value in (math, random) or _is_numerical(value.__name__)):
            return self._made.setdefault(value, _Module(self, value))
        if isinstance(value, _FUNCTIONS) and (_is_numerical(value.__module__) or value in RULES):
            if value not in self._made:
                self._made[value] = self._function(value)
            return self._made[value]
        return value

    def convert(self, value: Any, frame: FrameType) -> Any:
        """A stand-in for a scalar type that the frame is about to call. Elsewhere it must stay the type it is."""
        is_conversion = isinstance(value, type) and value in RULES and is_loading_callee(frame)
        return _Function(self._tracer, value) if is_conversion else value

    def _function(self, function: Any) -> Any:
        tracer = self._tracer

        def default_rng(seed: Any = None) -> np.random.Generator:
            if seed is None:
                raise tracer.refuse(_RANDOM_DRAW)
            return np.random.default_rng(seed)

        if function.__module__.startswith("numpy.random"):
            return default_rng if function is np.random.default_rng else _Generator(tracer)
        return _Function(tracer, function)


class _Function:
    def __init__(self, tracer: Tracer, function: Any) -> None:
        functools.update_wrapper(self, function, updated=())
        self._tracer, self._function = tracer, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._tracer.call(self._function, args, kwargs)


class _Module:
    def __init__(self, stand_ins: StandIns, module: ModuleType) -> None:
        self.__stand_ins, self.__module = stand_ins, module

    def __getattr__(self, name: str) -> Any:
        member = getattr(self.__module, name)
        if isinstance(member, type):
            return self.__stand_ins.convert(member, sys._getframe(1))
        stand_in = vars(self)[name] = self.__stand_ins.replace(member)
        return stand_in


class _Builtins(dict[str, Any]):
    """Python's builtins, in which `float(x)` and `int(x)` are traced and `import numpy` gives the stand-in."""

    def __init__(self, stand_ins: StandIns) -> None:
        super().__init__(
            vars(builtins), __import__=lambda *args, **kwargs: stand_ins.replace(__import__(*args, **kwargs))
        )
        self._stand_ins = stand_ins
        self._types = {name: self.pop(name) for name in ("float", "int")}

    def __missing__(self, name: str) -> Any:
        return self._stand_ins.convert(self._types[name], sys._getframe(1))


class _Generator:
    """A random generator whose state outlives the call, or one of its methods."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def __getattr__(self, name: str) -> _Generator:
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self._tracer.refuse(_RANDOM_DRAW)


def _is_numerical(module: str | None) -> bool:
    return str(module).partition(".")[0] in ("numpy", "scipy")
