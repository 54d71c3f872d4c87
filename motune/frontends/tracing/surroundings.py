"""Copies a callable together with everything that it can reach, with chosen values replaced.

A program finds its constants in closures, globals, defaults, containers and attributes, its own and those of
the functions that it calls. Swapping proxies into those places would show them to other threads, and leave them
behind after an error. So a trace runs on a copy, and the user's own objects are only ever read.

The copy takes in the user's functions, modules, plain classes and their instances, and the standard containers.
Any other object is shared with the original, and what it holds stays as it is.
"""

from __future__ import annotations

import abc
import builtins
import functools
import inspect
import typing
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    NoneType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from motune.frontends.nesting import is_named_tuple
from motune.frontends.tracing.stack import UserCode

_ATOMS = frozenset([NoneType, bool, int, float, complex, str, bytes])
_MODULE_ATTRIBUTES = ("__name__", "__file__", "__package__", "__spec__", "__path__", "__builtins__")


def copy_surroundings(function: Any, user_code: UserCode, replace: Callable[[Any, str], Any]) -> Any:
    """`replace(value, path)` sees the objects in a fixed order, and returns each or a substitute."""
    copier = _Copier(user_code, replace)
    copy = copier.copy(function, "self")
    copier.fill_modules()
    return copy


class _Copier:
    def __init__(self, user_code: UserCode, replace: Callable[[Any, str], Any]) -> None:
        self.user_code = user_code
        self.replace = replace
        #: Each original, which keeps its id in use, and its copy.
        self.copies: dict[int, tuple[Any, Any]] = {}
        #: The copy of each module, by the id of its globals.
        self.modules: dict[int, ModuleType] = {}
        #: The globals of the modules that the code holds as values, and every name that it mentions.
        self.imported: list[dict[str, Any]] = []
        self.names: dict[str, None] = {}

    def copy(self, value: Any, path: str) -> Any:
        if type(value) in _ATOMS:
            return value
        if id(value) not in self.copies:
            substitute = self.replace(value, path)
            copy = self.duplicate(value, path) if substitute is value else substitute
            self.copies.setdefault(id(value), (value, copy))
        return self.copies[id(value)][1]

    def begin(self, value: Any, blank: Any) -> Any:
        """Register a copy before it is filled, so that a cycle closes on it."""
        self.copies[id(value)] = value, blank
        return blank

    def duplicate(self, value: Any, path: str) -> Any:
        kind: Any = type(value)
        if kind in (list, deque, set, dict, OrderedDict, defaultdict):
            return self.container(value, path)
        if kind in (tuple, frozenset):
            return kind(self.items(value, path))
        if is_named_tuple(kind):
            return kind._make(self.copy(item, f"{path}.{name}") for name, item in value._asdict().items())
        if kind is FunctionType:
            return self.function(value)
        if kind is ModuleType and self.user_code.owns(vars(value)):
            self.imported.append(vars(value))
            return self.module(vars(value))
        if self.is_remakable(value):
            return self.cls(value)
        if kind is SimpleNamespace or self.is_plain(kind):
            return self.instance(value, path)
        return self.wrapper(value, path)

    def items(self, values: Iterable[Any], path: str) -> list[Any]:
        return [item if type(item) in _ATOMS else self.copy(item, f"{path}[{i}]") for i, item in enumerate(values)]

    def container(self, value: Any, path: str) -> Any:
        copy = self.begin(value, value.copy())
        copy.clear()
        if isinstance(value, dict):
            for key, item in list(value.items()):
                label = repr(key) if type(key) in _ATOMS else "..."
                copy[self.copy(key, path)] = self.copy(item, f"{path}[{label}]")
        else:
            (copy.update if isinstance(value, set) else copy.extend)(self.items(list(value), path))
        return copy

    def wrapper(self, value: Any, path: str) -> Any:
        """The standard objects that bind or decorate a function. Anything else is shared."""
        kind: Any = type(value)
        if kind is MethodType:
            return MethodType(self.copy(value.__func__, path), self.copy(value.__self__, "self"))
        if kind is BuiltinMethodType and type(value.__self__) in (np.ndarray, list, dict):
            return getattr(self.copy(value.__self__, path), value.__name__)
        if kind is functools.partial:
            keywords = {name: self.copy(item, name) for name, item in value.keywords.items()}
            return kind(self.copy(value.func, path), *self.items(value.args, "args"), **keywords)
        if kind in (staticmethod, classmethod):
            return kind(self.copy(value.__func__, path))
        if kind is property:
            return property(*self.items((value.fget, value.fset, value.fdel), path))
        return value

    def function(self, value: FunctionType) -> FunctionType:
        is_users = self.user_code.owns(value.__globals__)
        # A library's decorator keeps the user's function in its closure.
        innermost = inspect.unwrap(value)
        if not is_users and not (type(innermost) is FunctionType and self.user_code.owns(innermost.__globals__)):
            return value
        code = value.__code__
        cells = dict(zip(code.co_freevars, value.__closure__ or (), strict=True))
        blanks = {name: self.begin(cell, CellType()) for name, cell in cells.items() if id(cell) not in self.copies}
        namespace = vars(self.module(value.__globals__)) if is_users else value.__globals__
        closure = tuple(self.copies[id(cell)][1] for cell in cells.values())
        copy: FunctionType = self.begin(value, FunctionType(code, namespace, value.__name__, None, closure))
        copy.__module__, copy.__qualname__ = value.__module__, value.__qualname__

        for name, blank in blanks.items():
            if cells[name] != CellType():
                blank.cell_contents = self.copy(cells[name].cell_contents, name)
        self.defaults(value, copy)
        self.attributes(value, copy, value.__name__)
        if is_users:
            names = _names(code)
            self.names |= dict.fromkeys(names)
            self.fill(value.__globals__, value.__globals__ if {"globals", "eval"} & {*names} else names)
        return copy

    def defaults(self, value: FunctionType, copy: FunctionType) -> None:
        code, positional, keyword = value.__code__, value.__defaults__ or (), value.__kwdefaults__ or {}
        names = code.co_varnames[code.co_argcount - len(positional) : code.co_argcount]
        copy.__defaults__ = tuple(map(self.copy, positional, names))
        copy.__kwdefaults__ = {name: self.copy(item, name) for name, item in keyword.items()}

    def module(self, namespace: dict[str, Any]) -> ModuleType:
        """The copy of a module. It holds only the names that the code mentions, to keep no more alive."""

        def look_up(name: str) -> Any:
            if name not in namespace:
                raise AttributeError(f"module {namespace.get('__name__')!r} has no attribute {name!r}")
            return namespace[name]

        if id(namespace) not in self.modules:
            module = self.modules[id(namespace)] = ModuleType("")
            vars(module).update({name: namespace[name] for name in _MODULE_ATTRIBUTES if name in namespace})
            # A function takes its builtins from its module when it is made.
            given = namespace.get("__builtins__", builtins)
            given = vars(given) if isinstance(given, ModuleType) else given
            vars(module)["__builtins__"] = self.replace(given, "__builtins__")
            vars(module)["__getattr__"] = namespace.get("__getattr__", look_up)
        return self.modules[id(namespace)]

    def fill(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        copied = vars(self.module(namespace))
        for name in list(names):
            if name in namespace and name not in _MODULE_ATTRIBUTES:
                copied[name] = self.copy(namespace[name], name)

    def fill_modules(self) -> None:
        """Any name in the code may be an attribute of an imported module, which may lead to more code."""
        filled = None
        while filled != (len(self.imported), len(self.names)):
            filled = len(self.imported), len(self.names)
            for namespace in list(self.imported):
                self.fill(namespace, self.names)

    def is_plain(self, kind: Any) -> bool:
        """Whether this is a class of the user's whose instances are just their attributes."""
        return kind.__new__ is object.__new__ and not hasattr(kind, "__del__") and self.user_code.owns_class(kind)

    def is_remakable(self, value: Any) -> bool:
        """Whether this is a plain class that can be defined again without running a hook."""
        if type(value) not in (type, abc.ABCMeta) or not self.is_plain(value):
            return False
        return all("__init_subclass__" not in vars(base) for base in {*value.__mro__} - {object, typing.Generic})

    def cls(self, value: type) -> type:
        bases = tuple(self.items(value.__bases__, ""))
        if id(value) in self.copies:  # A method of a base mentions this class.
            return typing.cast(type, self.copies[id(value)][1])
        storage = (MemberDescriptorType, GetSetDescriptorType)
        members = {name: member for name, member in vars(value).items() if type(member) not in storage}
        copy: type = self.begin(
            value, type(value)(value.__name__, bases, members | {"__qualname__": value.__qualname__})
        )
        for name, member in members.items():
            if (new := self.copy(member, f"{value.__name__}.{name}")) is not member:
                setattr(copy, name, new)
        return copy

    def instance(self, value: Any, path: str) -> Any:
        kind = self.copy(type(value), path)
        if id(value) in self.copies:  # A method mentions this instance.
            return self.copies[id(value)][1]
        copy = self.begin(value, kind.__new__(kind))
        self.attributes(value, copy, path)
        return copy

    def attributes(self, value: Any, copy: Any, path: str) -> None:
        # The default state is the attribute dict, paired with a dict of the slots if the class has any.
        state: Any = object.__getstate__(value) if type(value) not in (FunctionType, SimpleNamespace) else vars(value)
        entries, slots = state if isinstance(state, tuple) else (state, None)
        for name, item in list((entries or {}).items()):
            vars(copy)[name] = self.copy(item, f"{path}.{name}")
        for name, item in (slots or {}).items():
            object.__setattr__(copy, name, self.copy(item, f"{path}.{name}"))


def _names(code: CodeType) -> list[str]:
    """The globals and attributes that a function mentions, nested functions included."""
    nested = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return list(dict.fromkeys([*code.co_names, *nested]))
