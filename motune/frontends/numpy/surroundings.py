"""Deep-copies a callable together with everything that it can reach, with chosen values replaced.

A program finds its constants in the closures, globals, defaults, containers and attributes of its function, and of the
functions that it calls. A trace must put proxies (objects that record operations) in those places. Doing that in the
user's objects would show the proxies to other threads, and leave them behind after an error. So a trace runs on a copy,
and the user's own objects are only ever read. Each value is named by its *path*, such as `self.layers[0]`.

The copy includes the user's functions, modules, plain classes and their instances, and the standard containers. From
libraries it includes *records*, objects that hold nothing but data, such as an `argparse.Namespace` or a fitted model,
and also the data in installed packages' modules. Any other object is shared with the original, and what it holds stays
as it is.
"""

from __future__ import annotations

import abc
import builtins
import contextlib
import enum
import functools
import inspect
import typing
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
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

from motune.frontends.arguments import Parameters
from motune.frontends.nesting import is_named_tuple
from motune.frontends.numpy.stack import UserCode, is_installed

#: The immutable types that hold no other object.
ATOMS = frozenset([NoneType, bool, int, float, complex, str, bytes])
_CONTAINERS = (list, deque, set, dict, OrderedDict, defaultdict)
#: What a library's object may hold and still count as data, beside containers and other records.
_DATA = (*ATOMS, range, np.ndarray, np.generic, np.dtype, np.ufunc, enum.Enum, type, FunctionType, PurePath)
#: How deeply a library's object may nest and still count as data. Objects in cycles, such as loggers, exceed any depth.
_DATA_DEPTH = 6
#: In a container longer than this, atoms are copied without being passed to the `replace` callback.
_MAX_VISITED_ITEMS = 256
#: `Py_TPFLAGS_IMMUTABLETYPE`, which marks a built-in or extension type: no class statement sets it.
_IS_IMMUTABLE = 1 << 8
_MODULE_ATTRIBUTES = ("__name__", "__file__", "__package__", "__spec__", "__path__", "__builtins__")


@dataclass(frozen=True)
class Roots:
    """The starting points of a copy: a function, and in `statics` the callables among its arguments, by path."""

    function: Any
    statics: Mapping[str, Any]

    def with_statics(
        self, parameters: Parameters, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
        """Returns a call's arguments with each callable replaced by its copy."""
        if not self.statics:
            return args, kwargs
        return parameters.map_all(lambda leaf, path: self.statics.get(path, leaf), args, kwargs)


class Names(Counter[str]):
    """Makes paths unique. They can repeat: two closures from one factory hold different values under one name."""

    def of(self, path: str) -> str:
        """Returns the path itself the first time, and then `path#2`, `path#3` and so on."""
        self[path] += 1
        return path if self[path] == 1 else f"{path}#{self[path]}"


def copy_surroundings(roots: Roots, user_code: UserCode, replace: Callable[[Any, str], Any]) -> Roots:
    """Copies the roots and all that they reach. `replace(value, path)` returns each value or a substitute for it."""
    copier = Copier(user_code, replace)
    function = copier.copy_whole(roots.function, "self")
    return Roots(function, {path: copier.copy_whole(value, path) for path, value in roots.statics.items()})


class Copier:
    """A memoising deep copier that, unlike `copy.deepcopy`, also copies the user's functions, classes and modules."""

    def __init__(self, user_code: UserCode, replace: Callable[[Any, str], Any]) -> None:
        """`replace(value, path)` sees the objects in a fixed order, and returns each or a substitute."""
        self.user_code = user_code
        self.replace = replace
        #: By id, each original and its copy. Holding the original keeps its id from being reused.
        self.copies: dict[int, tuple[Any, Any]] = {}
        #: The copy of each module, by the id of its globals.
        self.modules: dict[int, ModuleType] = {}
        #: `imported` has the globals of each module that the copied code holds as a value, as after `import config`.
        #: `names` has every global or attribute name in that code. `fill_modules` copies those names from those
        #: modules.
        self.imported: list[dict[str, Any]] = []
        self.names: dict[str, None] = {}
        #: Whether the value being copied is held by a library's object, so that the library's code may read it.
        self.is_in_library_object = False

    def copy_whole(self, value: Any, path: str) -> Any:
        """Copies a root value, and then the attributes that its code may read from imported modules."""
        copy = self.copy(value, path)
        self.fill_modules()
        return copy

    def copy(self, value: Any, path: str) -> Any:
        """Returns the substitute that `replace` gives for a value, or else its copy. Each object is copied once."""
        if type(value) in ATOMS:
            return self.replace(value, path)
        if id(value) not in self.copies:
            substitute = self.replace(value, path)
            copy = self.duplicate(value, path) if substitute is value else substitute
            self.copies.setdefault(id(value), (value, copy))
        return self.copies[id(value)][1]

    @contextlib.contextmanager
    def within(self, is_library_object: bool) -> Iterator[None]:
        """Sets `is_in_library_object` for the duration."""
        outer, self.is_in_library_object = self.is_in_library_object, is_library_object
        try:
            yield
        finally:
            self.is_in_library_object = outer

    def begin(self, value: Any, blank: Any) -> Any:
        """Registers and returns a copy that is not filled yet, so that a cycle back to the original finds it."""
        self.copies[id(value)] = value, blank
        return blank

    def duplicate(self, value: Any, path: str) -> Any:
        """Copies one object according to its type. An object that cannot be copied is returned itself."""
        kind: Any = type(value)
        if kind in _CONTAINERS:
            return self.container(value, path)
        if kind in (tuple, frozenset):
            return kind(self.items(value, path))
        if is_named_tuple(kind):
            return kind._make(self.copy(item, f"{path}.{name}") for name, item in value._asdict().items())
        if kind is FunctionType:
            with self.within(is_library_object=False):
                return self.function(value)
        if kind is ModuleType and (self.user_code.owns(vars(value)) or is_installed(vars(value))):
            self.imported.append(vars(value))
            return self.module(vars(value))
        if self.is_remakable(value):
            return self.cls(value)
        if kind is SimpleNamespace or self.is_plain(kind):
            return self.instance(value, path)
        if _is_record(value, _DATA_DEPTH):
            with self.within(is_library_object=True):
                return self.instance(value, path)
        return self.wrapper(value, path)

    def items(self, values: Collection[Any], path: str) -> list[Any]:
        """Copies the elements of a sequence or a set."""
        hidden = ATOMS if len(values) > _MAX_VISITED_ITEMS else ()
        return [item if type(item) in hidden else self.copy(item, f"{path}[{i}]") for i, item in enumerate(values)]

    def entries(self, values: Collection[tuple[Any, Any]], path: str) -> Iterator[tuple[Any, Any]]:
        """Copies the key and value pairs of a mapping."""
        hidden = ATOMS if len(values) > _MAX_VISITED_ITEMS else ()
        for key, item in list(values):
            label, key = (repr(key), key) if type(key) in ATOMS else ("...", self.copy(key, path))
            yield key, item if type(item) in hidden else self.copy(item, f"{path}[{label}]")

    def container(self, value: Any, path: str) -> Any:
        copy = self.begin(value, value.copy())
        copy.clear()
        if isinstance(value, dict):
            copy.update(self.entries(value.items(), path))
        else:
            (copy.update if isinstance(value, set) else copy.extend)(self.items(list(value), path))
        return copy

    def wrapper(self, value: Any, path: str) -> Any:
        """Copies a bound method, partial, static or class method, or property. Anything else is returned uncopied."""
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
        """Copies a user's function with its closure, defaults, attributes and the globals that it mentions.

        A library's function is not copied, unless it wraps a function of the user's.
        """
        is_users = self.user_code.owns(value.__globals__)
        # A library's decorator keeps the user's function in its closure.
        innermost = inspect.unwrap(value)
        if not is_users and not (type(innermost) is FunctionType and self.user_code.owns(innermost.__globals__)):
            return value
        code = self.replace(value.__code__, "__code__") if is_users else value.__code__
        cells = dict(zip(code.co_freevars, value.__closure__ or (), strict=True))
        # Functions that share a closure cell must share its copy, so make blank cells only for those not yet seen.
        blanks = {name: self.begin(cell, CellType()) for name, cell in cells.items() if id(cell) not in self.copies}
        namespace = vars(self.module(value.__globals__)) if is_users else value.__globals__
        closure = tuple(self.copies[id(cell)][1] for cell in cells.values())
        copy: FunctionType = self.begin(value, FunctionType(code, namespace, value.__name__, None, closure))
        copy.__module__, copy.__qualname__ = value.__module__, value.__qualname__

        for name, blank in blanks.items():
            # An empty cell, which equals a new one, has nothing to copy.
            if cells[name] != CellType():
                blank.cell_contents = self.copy(cells[name].cell_contents, name)
        self.defaults(value, copy)
        self.attributes(value, copy, value.__name__)
        if is_users:
            names = mentioned_names(code)
            self.names |= dict.fromkeys(names)
            # Code that uses `globals` or `eval` may read any global, so it gets them all.
            self.fill(value.__globals__, value.__globals__ if {"globals", "eval"} & {*names} else names)
        return copy

    def defaults(self, value: FunctionType, copy: FunctionType) -> None:
        code, positional, keyword = value.__code__, value.__defaults__ or (), value.__kwdefaults__ or {}
        names = code.co_varnames[code.co_argcount - len(positional) : code.co_argcount]
        copy.__defaults__ = tuple(map(self.copy, positional, names))
        copy.__kwdefaults__ = {name: self.copy(item, name) for name, item in keyword.items()}

    def module(self, namespace: dict[str, Any]) -> ModuleType:
        """Returns the copy of the module with these globals. It starts empty, and `fill` adds to it.

        The copy gets only the names that the code mentions, so that it keeps no unused object alive. Reading any other
        attribute falls through to the original.
        """

        def look_up(name: str) -> Any:
            if name in namespace:
                return namespace[name]
            if "__getattr__" in namespace:
                return namespace["__getattr__"](name)
            raise AttributeError(f"module {namespace.get('__name__')!r} has no attribute {name!r}")

        if id(namespace) not in self.modules:
            module = self.modules[id(namespace)] = ModuleType("")
            vars(module).update({name: namespace[name] for name in _MODULE_ATTRIBUTES if name in namespace})
            # A function takes its builtins from its module when it is made.
            given = namespace.get("__builtins__", builtins)
            given = vars(given) if isinstance(given, ModuleType) else given
            vars(module)["__builtins__"] = self.replace(given, "__builtins__")
            vars(module)["__getattr__"] = look_up
        return self.modules[id(namespace)]

    def fill(self, namespace: dict[str, Any], names: Iterable[str]) -> None:
        """Copies the named globals into the module's copy. Of a library's module, only data and modules are copied."""
        copied, is_users = vars(self.module(namespace)), self.user_code.owns(namespace)
        # If the module is itself a copy, as its `__getattr__` shows, take every name: a trace may have set a name that
        # no code mentions.
        names = namespace if getattr(namespace.get("__getattr__"), "__module__", None) == __name__ else names
        for name in [name for name in names if name in namespace and name not in _MODULE_ATTRIBUTES]:
            value = namespace[name]
            if name not in copied and (is_users or type(value) is ModuleType or _is_data(value, _DATA_DEPTH)):
                with self.within(is_library_object=not is_users):
                    copied[name] = self.copy(value, name)

    def fill_modules(self) -> None:
        """Copies from every imported module each attribute whose name occurs in the copied code.

        Such an attribute may be a function that mentions more names, so this repeats until nothing is added.
        """
        filled = None
        while filled != (len(self.imported), len(self.names)):
            filled = len(self.imported), len(self.names)
            for namespace in list(self.imported):
                self.fill(namespace, self.names)

    def is_plain(self, kind: Any) -> bool:
        """Returns whether this is a class of the user's whose instances consist of just their attributes."""
        return kind.__new__ is object.__new__ and not hasattr(kind, "__del__") and self.user_code.owns_class(kind)

    def is_remakable(self, value: Any) -> bool:
        """Returns whether this is a plain class that can be defined again without side effects.

        A custom metaclass or an `__init_subclass__` hook would run for the copy, so either rules a class out.
        """
        if type(value) not in (type, abc.ABCMeta) or not self.is_plain(value):
            return False
        return all("__init_subclass__" not in vars(base) for base in {*value.__mro__} - {object, typing.Generic})

    def cls(self, value: type) -> type:
        """Defines a copy of a class, with copies of its bases and members."""
        bases = tuple(self.items(value.__bases__, ""))
        if id(value) in self.copies:  # A method of a base mentions this class.
            return typing.cast(type, self.copies[id(value)][1])
        # Leave out the descriptors for slots, `__dict__` and `__weakref__`, since the new class makes its own.
        storage = (MemberDescriptorType, GetSetDescriptorType)
        members = {name: member for name, member in vars(value).items() if type(member) not in storage}
        copy: type = self.begin(
            value, type(value)(value.__name__, bases, members | {"__qualname__": value.__qualname__})
        )
        for name, member in members.items():
            # Skip a name that `type` itself manages, such as `__name__`: setting it would change the class object.
            if inspect.isdatadescriptor(inspect.getattr_static(type, name, None)):
                continue
            if (new := self.copy(member, f"{value.__name__}.{name}")) is not member:
                setattr(copy, name, new)
        return copy

    def instance(self, value: Any, path: str) -> Any:
        """Copies an object without calling `__init__`: its attributes, and its items if it is a list or a dict."""
        kind = self.copy(type(value), path)
        if id(value) in self.copies:  # A method mentions this instance.
            return self.copies[id(value)][1]
        copy = self.begin(value, kind.__new__(kind))
        self.attributes(value, copy, path)
        base: Any = _base(kind)
        if base is list:
            list.extend(copy, self.items(list.copy(value), path))
        elif base in (dict, OrderedDict):
            for key, item in self.entries(base.items(value), path):
                base.__setitem__(copy, key, item)
        return copy

    def attributes(self, value: Any, copy: Any, path: str) -> None:
        entries, slots = _attributes(value)
        for name, item in list(entries.items()):
            vars(copy)[name] = self.copy(item, f"{path}.{name}")
        for name, item in slots.items():
            object.__setattr__(copy, name, self.copy(item, f"{path}.{name}"))


def _attributes(value: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns an object's attribute dict, and a dict of its slots."""
    state: Any = object.__getstate__(value) if type(value) not in (FunctionType, SimpleNamespace) else vars(value)
    entries, slots = state if type(state) is tuple else (state, None)
    return entries or {}, slots or {}


def _base(kind: type) -> type:
    """Returns the nearest base class not written in Python, which decides what an instance holds beside attributes."""
    return next(base for base in kind.__mro__ if base.__flags__ & _IS_IMMUTABLE)


def _is_record(value: Any, depth: int) -> bool:
    """Returns whether this is an instance of a class written in Python that holds data and only data."""
    kind: Any = type(value)
    base: Any = _base(kind)
    if kind is base or base not in (object, dict, OrderedDict, list) or kind.__new__ is not base.__new__:
        return False
    if hasattr(kind, "__del__") or _is_ours(kind):
        return False
    held = [item for part in _attributes(value) for item in part.values()]
    held += list.copy(value) if base is list else [] if base is object else dict.values(value)
    # An object that holds nothing is a sentinel. It is compared by identity, so it must not be copied.
    return (base is not object or bool(held)) and all(_is_data(item, depth - 1) for item in held)


def _is_data(value: Any, depth: int) -> bool:
    """Returns whether a value is one of `_DATA`, or containers and records of those, at most `depth` deep."""
    kind = type(value)
    # This front end's proxies and substitutes count as data too, since in a copy they stand where data was.
    if issubclass(kind, _DATA) or _is_ours(kind) or depth < 0:
        return depth >= 0
    if kind in (*_CONTAINERS, tuple, frozenset, SimpleNamespace):
        items = vars(value).values() if kind is SimpleNamespace else value.values() if issubclass(kind, dict) else value
        return all(_is_data(item, depth - 1) for item in items)
    return _is_record(value, depth)


def _is_ours(kind: type) -> bool:
    """Returns whether a class belongs to this front end, as the proxy classes do."""
    return str(kind.__module__).startswith(f"{__package__}.")


def mentioned_names(code: CodeType) -> list[str]:
    """Returns the names of the globals and attributes that a function mentions, nested functions included."""
    nested = (
        name for constant in code.co_consts if isinstance(constant, CodeType) for name in mentioned_names(constant)
    )
    return list(dict.fromkeys([*code.co_names, *nested]))
