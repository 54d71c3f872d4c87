"""Encodes the arguments and results of a traced function as JSON, for a saved `.motune` file, and decodes them.

Both are nested containers. A leaf is a *static* value, which is fixed in the graph, or a placeholder: a `Slot` for an
input of the graph, a `Result` for a result of the graph, or a `Size` for an int that is known only at run time.

None, bools, ints and strings are encoded as themselves, and anything else as an object whose first key says what it is,
as in `{"tuple": [1, 2]}` or `{"input": 0, "as": "array"}`. Decoding imports nothing by name: a function or a type must
be in a fixed table, and a named tuple gets a new class with the same fields.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from motune.errors import ArgumentError
from motune.frontends.nesting import is_named_tuple
from motune.frontends.numpy.results import Result
from motune.frontends.numpy.tensor import Form
from motune.frontends.outlines import Slot
from motune.ir.graph import Graph
from motune.ir.ops import Broadcast, Reshape, Slice, Transpose, View
from motune.ir.sizes import Size, names_in, parse_size
from motune.ir.types import DTYPE_NAMES, DTYPES

_SEQUENCES = {"tuple": tuple, "list": list}
_MAPPINGS = {"dict": dict, "ordered_dict": collections.OrderedDict}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {"float": float, "complex": complex, "bytes": bytes.fromhex}
#: The values of the key "as", which says what Python object holds an input (`_SLOTS`) or a result (`_FORMS`): an
#: ndarray, a NumPy scalar or a Python number.
_SLOTS = {"array": np.ndarray, "scalar": np.generic, "number": float}
_FORMS = {"array": Form.ARRAY, "scalar": Form.SCALAR, "number": Form.NUMBER}
_VIEWS: dict[str, type[View]] = {view.mnemonic: view for view in (Broadcast, Reshape, Slice, Transpose)}
#: The only types and functions that can be saved, by the names that stand for them.
_NAMED = {
    "...": ...,
    **{kind.__name__: kind for kind in (bool, int, float)},
    **{f"numpy.{dtype.name}": dtype.type for dtype in DTYPES.values()},
    **{f"numpy.{name}": value for name, value in sorted(vars(np).items()) if isinstance(value, np.ufunc)},
}


class Encoder:
    """Encodes the values of one call. The name `program` is only for error messages."""

    def __init__(self, program: str, slots: Sequence[Slot]) -> None:
        """`slots` are in the order of the graph's inputs."""
        self._program = program
        self._indices = {id(slot): index for index, slot in enumerate(slots)}

    def encode(self, value: Any, path: str) -> Any:
        """Returns the value as JSON data. `path` names it in the error if it cannot be saved.

        Types must match exactly, since a subclass such as an enum would be decoded as its base class.
        """
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if tag := _name_in(_SEQUENCES, kind):
            return {tag: [self.encode(item, f"{path}[{index}]") for index, item in enumerate(value)]}
        if tag := _name_in(_MAPPINGS, kind):
            return {tag: [self._entry(key, item, path) for key, item in value.items()]}
        if is_named_tuple(kind):
            fields = {name: self.encode(item, f"{path}.{name}") for name, item in value._asdict().items()}
            return {"named_tuple": kind.__name__, "fields": fields}
        if kind is Slot:
            return {"input": self._indices[id(value)], "as": _name_in(_SLOTS, value.kind)}
        if kind is Size:
            return {"size": str(value)}
        if kind is Result:
            return _encode_result(value)
        if static := _encode_static(value):
            return static
        raise ArgumentError(
            f"cannot save {self._program}: {path} is of type {kind.__name__}, which cannot be stored as data; use a "
            "string or an int in its place, or bind the argument with functools.partial before tuning"
        )

    def _entry(self, key: Any, item: Any, path: str) -> list[Any]:
        return [self.encode(key, f"a key of {path}"), self.encode(item, f"{path}[{key!r}]")]


def _encode_result(result: Result) -> dict[str, Any]:
    """Encodes the placeholder for a result of the graph.

    If the function returns a view of an argument, such as `x.T`, the encoding has that input and the view operators, so
    that the loaded program also returns a view of the caller's array.
    """
    if result.argument is None:
        return {"result": result.index, "as": _name_in(_FORMS, result.form)}
    views = [[view.mnemonic, msgspec.to_builtins(view)] for view in result.steps]
    return {"result": result.index, "of_input": result.argument, "views": views}


def _encode_static(value: Any) -> dict[str, Any] | None:
    """Encodes a float, complex, bytes, range, dtype or entry of `_NAMED`. Returns None for anything else."""
    kind = type(value)
    if kind in (float, complex):
        return {kind.__name__: repr(value)}
    if kind is bytes:
        return {"bytes": value.hex()}
    if kind is range:
        return {"range": [value.start, value.stop, value.step]}
    if isinstance(value, np.dtype) and value in DTYPE_NAMES:
        return {"dtype": DTYPE_NAMES[value]}
    return {"named": name} if (name := _name_in(_NAMED, value)) else None


def _name_in(table: dict[str, Any], value: Any) -> str | None:
    """Returns the key under which the table holds this very object, or None."""
    return next((name for name, entry in table.items() if entry is value), None)


class Decoder:
    """Decodes the values of one call. Raises `ValueError` for data that is malformed, or does not match the graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        #: The slot decoded for each input of the graph, or None if none has been yet.
        self.slots: list[Slot | None] = [None] * len(graph.inputs)

    def decode(self, data: Any) -> Any:
        match data:
            case None | bool() | int() | str():
                return data
            case {"input": int(index), "as": str(form)} if form in _SLOTS and index in range(len(self.slots)):
                return self._slot(index, _SLOTS[form])
            case {"result": int(index), "as": str(form)} if form in _FORMS:
                return self._checked(Result(index, _FORMS[form]))
            case {"result": int(index), "of_input": int(input), "views": list(views)}:
                steps = tuple(msgspec.convert(fields, _VIEWS[name]) for name, fields in views)
                return self._checked(Result(index, Form.ARRAY, input, steps))
            case {"named_tuple": str(name), "fields": dict(fields)}:
                return _make_named_tuple(name, tuple(fields), *map(self.decode, fields.values()))
            case dict() if len(data) == 1:
                return self._tagged(*next(iter(data.items())))
        raise ValueError(f"{str(data)[:80]} is no argument or result")

    def _tagged(self, tag: str, content: Any) -> Any:
        """Decodes a JSON object that has the single key `tag`."""
        match tag, content:
            case _, list(items) if tag in _SEQUENCES:
                return _SEQUENCES[tag](map(self.decode, items))
            case _, list(entries) if tag in _MAPPINGS:
                return _MAPPINGS[tag]((self.decode(key), self.decode(item)) for key, item in entries)
            # A size such as `n+1` may mention only the symbolic sizes that the graph declares.
            case "size", str(text) if {*names_in(size := parse_size(text))} <= {*self._graph.sizes.names}:
                return size
            case _, str(text) if tag in _FROM_TEXT:
                return _FROM_TEXT[tag](text)
            case "range", [int(start), int(stop), int(step)]:
                return range(start, stop, step)
            case "dtype", str(name) if name in DTYPES:
                return DTYPES[name]
            case "named", str(name) if name in _NAMED:
                return _NAMED[name]
        raise ValueError(f"{str({tag: content})[:80]} is no argument or result")

    def _slot(self, index: int, kind: type) -> Slot:
        """Makes and records the slot for an input, after checking that a `kind` of object can have the input's type.

        For example, a Python `float` can stand only for a float64 scalar.
        """
        slot = self.slots[index] = Slot(kind, self._graph.inputs[index].type)
        if ((example := np.asarray(slot.example())).ndim, example.dtype) != (slot.type.rank, slot.type.dtype):
            raise ValueError(f"input {index} is {slot.type}, which {slot} cannot stand for")
        return slot

    def _checked(self, result: Result) -> Result:
        """Returns the result, after checking that the graph has it, with the type that its views and form imply."""
        inputs, results = self._graph.inputs, self._graph.results
        if result.index not in range(len(results)) or result.argument not in (None, *range(len(inputs))):
            raise ValueError(f"result {result.index} is not in the graph")
        type = results[result.index].type
        if result.argument is not None:
            viewed = functools.reduce(lambda x, view: view.infer(x), result.steps, inputs[result.argument].type)
            if viewed != type:
                raise ValueError(f"result {result.index} is {type}, and not {viewed}")
        if result.form in (Form.SCALAR, Form.NUMBER) and type.rank:
            raise ValueError(f"result {result.index} is {type}, which is no scalar")
        return result


def _make_named_tuple(name: str, fields: tuple[str, ...], *items: Any) -> Any:
    return _named_tuple_class(name, fields)(*items)


@functools.cache
def _named_tuple_class(name: str, fields: tuple[str, ...]) -> Any:
    """Returns a named tuple class with this name and these fields.

    `namedtuple` accepts only identifiers, so a file cannot inject code. The class cannot be imported from any module,
    so its instances pickle as a call of `_make_named_tuple`.
    """
    base = collections.namedtuple(name, fields, rename=True)  # type: ignore[misc]
    return type(name, (base,), {"__slots__": (), "__reduce__": lambda self: (_make_named_tuple, (name, fields, *self))})
