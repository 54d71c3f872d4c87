"""Splits a Python call's arguments into the arrays that a graph takes as inputs, and the signature that selects it.

Arguments may nest in tuples, lists and dicts. Each *leaf* has a *path*, such as `params['w'][0]`. Arrays, NumPy scalars
and floats are run-time inputs. Ints, strings and the like are *static*: the graph is specialised to their values. The
*signature* is a hashable tuple of the nesting, dtypes, shapes and static values. *Binding* turns arguments into a
`Call`, which holds the signature and the arrays. It runs on every call of a tuned program, so it must be fast.
"""

from __future__ import annotations

import enum
import inspect
import types
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from motune.errors import ArgumentError
from motune.frontends.nesting import MAPPINGS, MAX_DEPTH, MAX_ENTRIES, is_named_tuple, leaves, map_leaves, why_too_large
from motune.frontends.program import Call
from motune.ir.types import DTYPE_NAMES, Array, TensorType

#: The name of each dtype that a graph can take, in either byte order.
ELEMENT_NAMES = DTYPE_NAMES | {dtype.newbyteorder(): name for dtype, name in DTYPE_NAMES.items()}
#: The accepted array classes. Other subclasses of `ndarray` change what operators mean.
PLAIN_ARRAYS = (np.ndarray, np.memmap)

#: The types of static values, and the types of NumPy's functions, which are static too.
_STATIC = (int, str, bytes, range, types.NoneType, types.EllipsisType, enum.Enum, type, np.dtype)
_FUNCTIONS = (np.ufunc, type(np.dot))


class _Unsupported(Exception):
    """Aborts `_flatten` at an unsupported leaf, or at nesting past the limits. `bind` then builds the message."""


class Parameters:
    """Binds calls to a function's parameters. Arguments come out in parameter order, however they were passed."""

    def __init__(self, declared: Callable[..., Any] | inspect.Signature, name: str) -> None:
        self._name = name
        self.declared = declared if isinstance(declared, inspect.Signature) else _bare_signature(declared)
        self._names_cache: dict[Hashable, tuple[tuple[str, ...], tuple[str, ...]]] = {}

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Call:
        """Returns the `Call` for these arguments, or raises an `ArgumentError` that names an unsupported leaf."""
        names, keywords = self._argument_names(args, kwargs)
        values = (*args, *[kwargs[keyword] for keyword in keywords]) if kwargs else args
        signature: list[Hashable] = [names]
        arrays: list[Array] = []
        try:
            _flatten(values, signature, arrays)
        except _Unsupported as error:
            if cause := why_too_large(values):
                raise ArgumentError(f"{self._name}: the arguments hold {cause}") from None
            (leaf,) = error.args
            path = next(path for path, other in self.leaves(args, kwargs).items() if other is leaf)
            raise ArgumentError(f"{self._name}: the argument {path} {why_unsupported(leaf)}") from None
        return Call(args, kwargs, tuple(signature), arrays)

    def named(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the arguments as a dict by parameter name."""
        names, keywords = self._argument_names(args, kwargs)
        return dict(zip(names, (*args, *(kwargs[keyword] for keyword in keywords)), strict=True))

    def leaves(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns every leaf of the arguments, by its path."""
        values = self.named(args, kwargs).items()
        return {path: leaf for name, value in values for path, leaf in leaves(value, name).items()}

    def map(self, function: Callable[[Any, str], Any], call: Call) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns the call's (args, kwargs) with each run-time input replaced by `function(value, path)`.

        The function is applied in the order of the graph's inputs.
        """

        def replace(leaf: Any, path: str) -> Any:
            return function(leaf, path) if isinstance(leaf, np.ndarray | np.generic | float) else leaf

        return self.map_all(replace, call.args, call.kwargs)

    def map_all(
        self, function: Callable[[Any, str], Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Returns (args, kwargs) with every leaf, static ones included, replaced by `function(leaf, path)`."""
        _, keywords = self._argument_names(args, kwargs)
        mapped = [map_leaves(function, value, name) for name, value in self.named(args, kwargs).items()]
        return tuple(mapped[: len(args)]), dict(zip(keywords, mapped[len(args) :], strict=True))

    def _argument_names(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Returns the names of all the arguments, and of those passed by keyword, both in parameter order.

        The result is cached by the number of positional arguments and the keywords.
        """
        key = (len(args), *kwargs)
        if cached := self._names_cache.get(key):
            return cached
        try:
            # Bind a marker in place of each argument: its position, or its keyword. The markers come back in parameter
            # order, under paths such as `x`, `args[0]` or `kwargs['k']`.
            bound = self.declared.bind(*range(len(args)), **{keyword: keyword for keyword in kwargs})
        except TypeError as error:
            raise ArgumentError(f"{self._name}{self.declared}: {error}") from None
        places = {path: leaf for name, value in bound.arguments.items() for path, leaf in leaves(value, name).items()}
        self._names_cache[key] = tuple(places), tuple(leaf for leaf in places.values() if isinstance(leaf, str))
        return self._names_cache[key]


def in_order(program: str, names: Sequence[str], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
    """Returns the arguments in the order of `names`, for a program whose inputs are a flat list.

    Each may be passed by position or by name. `program` is the program's name, for the error message.
    """
    if not kwargs and len(args) == len(names):
        return list(args)
    if len(args) > len(names) or set(kwargs) != set(names[len(args) :]):
        given = [f"{len(args)} by position"] if args else []
        given += [repr(name) for name in kwargs]
        raise ArgumentError(f"{program} takes the inputs ({', '.join(names)}), and got {', '.join(given) or 'none'}")
    return [*args, *(kwargs[name] for name in names[len(args) :])]


def require_array(value: Any, place: str, wanted: object) -> Array:
    """Returns `value` if it is a supported array. Otherwise the error names its `place` and the `wanted` type."""
    if not isinstance(value, np.ndarray):
        raise ArgumentError(f"{place} is of type {type(value).__name__}; pass an array of {wanted}")
    if type(value) not in PLAIN_ARRAYS or value.dtype not in ELEMENT_NAMES:
        raise ArgumentError(f"{place} {why_unsupported(value)}")
    return value


def flat_signature(arrays: Sequence[Array | TensorType]) -> Hashable:
    """Returns the signature of a call to a program whose inputs are a flat list of arrays."""
    # The first entry, which would hold the arguments' names, is empty.
    return ((), *[(ELEMENT_NAMES[array.dtype], array.shape) for array in arrays])


def _flatten(values: Collection[Any], signature: list[Hashable], arrays: list[Array], depth: int = 0) -> None:
    """Walks nested values depth first. It appends an entry per value to `signature`, and each input to `arrays`.

    An array's entry is (dtype name, shape), and a scalar's is its class. A sequence has (class, length), a dict has
    (class, *keys), and a static value has (class, value).
    """
    # The signature's first entry holds the arguments' names, and so does not count towards the limit.
    if depth > MAX_DEPTH or len(signature) - 1 + len(values) > MAX_ENTRIES:
        raise _Unsupported(values)
    for value in values:
        kind: Any = type(value)
        if kind in PLAIN_ARRAYS and (element := ELEMENT_NAMES.get(value.dtype)):
            signature.append((element, value.shape))
            arrays.append(value)
        elif kind is float or (issubclass(kind, np.generic) and value.dtype in ELEMENT_NAMES):
            signature.append(kind)
            arrays.append(np.asarray(value))
        elif kind is tuple or kind is list or is_named_tuple(kind):
            signature.append((kind, len(value)))
            _flatten(value, signature, arrays, depth + 1)
        elif kind in MAPPINGS:
            signature.append((kind, *(key if type(key) is str else _typed(key) for key in value)))
            _flatten(value.values(), signature, arrays, depth + 1)
        elif is_static(value):
            signature.append(_typed(value) if kind is range else (kind, value))
        else:
            raise _Unsupported(value)


def _typed(value: Any) -> tuple[Any, ...]:
    """Returns a key that tells apart values which are equal but compute differently, such as 2 and 2.0, or ±0.0."""
    if isinstance(value, tuple):
        return tuple, *map(_typed, value)
    return type(value), repr(value) if isinstance(value, float | complex | np.floating | range) else value


def without_classes(signature: Any) -> Hashable:
    """Returns the signature with each named tuple's class replaced by its name and fields.

    A saved program needs this form, since a class does not outlive its process.
    """

    def plain(entry: Any) -> Any:
        is_named = type(entry) is tuple and isinstance(entry[0], type) and is_named_tuple(entry[0])
        return (tuple, entry[0].__name__, entry[0]._fields) if is_named else entry

    return (signature[0], *map(plain, signature[1:]))


def is_static(value: Any) -> bool:
    """Whether a graph can be specialised to this value: it cannot change, and holds no numbers to compute on."""
    if isinstance(value, types.FunctionType):
        # A closure could hold arrays, or state that changes between calls.
        return not value.__closure__
    return isinstance(value, _STATIC + _FUNCTIONS) and not isinstance(value, np.generic | float)


def why_unsupported(value: Any) -> str:
    """Explains why no graph can take a value, as text that continues "the argument x ..."."""
    kind = type(value)
    if kind in PLAIN_ARRAYS or issubclass(kind, np.generic):
        return f"has dtype {value.dtype}; convert it to float32, float64, their complex types, an integer type or bool"
    if issubclass(kind, np.ndarray):
        return f"is a {kind.__name__}, whose operators differ from an ndarray's; pass np.asarray of it"
    return (
        f"is of type {kind.__name__}; pass arrays, numbers and strings, alone or in tuples, lists and dicts, "
        "and bind anything else with functools.partial"
    )


def _bare_signature(function: Callable[..., Any]) -> inspect.Signature:
    """Returns a function's `inspect.Signature` without annotations and defaults, which may be large or not pickle."""
    try:
        parameters = inspect.signature(function, follow_wrapped=False).parameters.values()
        # A decorator that takes only `*args, **kwargs` passes them on, so use the wrapped function's parameters.
        if hasattr(function, "__wrapped__") and all(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters):
            parameters = inspect.signature(function).parameters.values()
    except ValueError:
        # Some builtins declare no signature, so accept any arguments.
        parameters = inspect.signature(lambda *args, **kwargs: None).parameters.values()
    # A default becomes `...`, which keeps its parameter optional.
    return inspect.Signature(
        [p.replace(annotation=p.empty, default=p.empty if p.default is p.empty else ...) for p in parameters]
    )
