"""Writes a graph in the text form, which `docs/ir.md` specifies.

An operator's attributes are its dataclass fields, so a new operator needs nothing here.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from motune.ir import literals
from motune.ir.arrays import is_uniform
from motune.ir.graph import Graph, Location, Op
from motune.ir.operators import Elementwise, Input, Operator
from motune.ir.types import DTYPE_NAMES, Array, TensorType

#: The version of the text form. Text of every earlier version must stay readable.
VERSION = 1

#: A constant of more elements than this is written in base64.
_READABLE_SIZE = 64

#: Keeps a constant's elements outside the text, and gives the name by which the text refers to them.
Store = Callable[[Array], str]


def format_graph(graph: Graph, store: Store | None = None) -> str:
    names = value_names(graph)
    inputs = ", ".join(f"{names[op]}: {op.type}" for op in graph.inputs)
    body = [
        *(format_op(op, names, store) for op in graph.ops),
        *(f"write {names[target]} = {names[value]}" for target, value in graph.writes),
        f"return {', '.join(names[result] for result in graph.results)}".rstrip(),
    ]
    header = f"graph {literals.format_string(graph.name)}({inputs}) {{"
    return "\n".join([f"moir {VERSION}", "", header, *(f"  {line}" for line in body), "}", ""])


def value_names(graph: Graph) -> dict[Op, str]:
    """An input goes by its own name. The other ops are numbered, past any number that names an input."""
    names = {
        op: f"%{literals.format_string(op.operator.name)}" for op in graph.inputs if isinstance(op.operator, Input)
    }
    taken = set(names.values())
    numbers = (name for number in itertools.count() if (name := f"%{number}") not in taken)
    return names | dict(zip(graph.ops, numbers, strict=False))


def format_op(op: Op, names: Mapping[Op, str], store: Store | None = None) -> str:
    """One op's line. A value without a name, which only a broken graph has, shows as `%?`."""
    mnemonic, attributes = _spelling(op.operator)
    parts = [
        f"{names.get(op, '%?')} = {mnemonic}",
        ", ".join(names.get(operand, "%?") for operand in op.operands),
        *(f"{name}={_format_attribute(value, store)}" for name, value in attributes.items()),
        f": {op.type}",
        _format_location(op.location) if op.location else "",
    ]
    return " ".join(filter(None, parts))


def _spelling(operator: Operator) -> tuple[str, dict[str, Any]]:
    """The mnemonic, and the attributes that differ from their defaults."""
    if isinstance(operator, Elementwise):
        return operator.function, {}
    assert dataclasses.is_dataclass(operator)
    return operator.mnemonic, {
        field.name: getattr(operator, field.name)
        for field in dataclasses.fields(operator)
        if field.default is dataclasses.MISSING or getattr(operator, field.name) != field.default
    }


def _format_attribute(value: object, store: Store | None = None) -> str:
    match value:
        case str():
            return literals.format_string(value)
        case tuple():
            return f"[{','.join(map(_format_attribute, value))}]"
        case np.dtype():
            return DTYPE_NAMES[value]
        case np.ndarray():
            return f"{TensorType.of(value)}({_format_elements(value, store)})"
        case _:
            return str(value).lower()


def _format_elements(array: Array, store: Store | None) -> str:
    if is_uniform(array):
        return literals.format_element(array.flat[0])
    if store and array.size:
        return f"external {literals.quote(store(array))}"
    if array.size <= _READABLE_SIZE:
        return ", ".join(map(literals.format_element, array.flat))
    return f'base64 "{literals.format_bytes(array)}"'


def _format_location(location: Location) -> str:
    place = f"@ {literals.quote(location.file)}:{location.line}"
    return f"{place} {literals.quote(location.code)}" if location.code else place
