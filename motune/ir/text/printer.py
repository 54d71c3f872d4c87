"""Prints a graph in the IR's text form, which `docs/ir.md` specifies and `parser.py` reads back.

An operator's attributes are its dataclass fields, so a new operator needs no code here. A *region* is a graph nested in
an attribute, such as a loop's body. An op with several results has one value, a *bundle*, from which an `Extract` op
takes each result. The text shows the op and its extracts as one line, `(%a, %b) = ...`.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from motune.errors import IRError
from motune.ir.arrays import is_uniform
from motune.ir.op import Block, Location, Op
from motune.ir.ops import Bundled, Elementwise, Extract
from motune.ir.sizes import Condition, Size
from motune.ir.text import literals
from motune.ir.types import DTYPE_NAMES, Array, TensorType, format_extent

#: The latest version of the text form. It added regions, several results, symbolic sizes and the plan (tuning's
#: decisions). A graph with none of these is written as version 1. Text of every earlier version must stay readable.
VERSION = 2

#: A constant of more elements than this is written in base64.
_READABLE_SIZE = 64

#: A callback that stores a constant outside the text, and returns the name by which the text refers to it.
Store = Callable[[Array], str]


def format_graph(graph: Block, store: Store | None = None) -> str:
    """Returns the text of a graph. Constants go to `store` if it is given, unless they are empty or all one value."""
    printer = Printer(graph, store)
    is_plain = not (printer.bundles or graph.sizes or _attributes(graph.plan) or any(op.regions for op in graph.ops))
    return f"moir {1 if is_plain else VERSION}\n\ngraph {literals.format_string(graph.name)}{printer.block(graph)}\n"


class Printer:
    """Names every value of one graph, and formats its blocks, ops and attributes.

    The graph's inputs keep their names. Other values are numbered in order, skipping any number that names an input.
    """

    def __init__(self, graph: Block, store: Store | None = None) -> None:
        self.store = store
        self.names = {op: f"%{literals.format_string(vars(op.operator)['name'])}" for op in graph.inputs}
        taken = set(self.names.values())
        self.numbers = (name for number in itertools.count() if (name := f"%{number}") not in taken)
        #: For each op with several results, the name of each result.
        self.bundles: dict[Op, dict[Extract, str]] = {}
        self.name_values(graph)

    def name_values(self, block: Block) -> None:
        """Gives a name to each op in the block and in its regions."""
        results = _several_results(block)
        for op in block.ops:
            if op in results:
                self.bundles[op] = {extract: next(self.numbers) for extract in results[op]}
                self.names[op] = f"({', '.join(self.bundles[op][extract] for extract in results[op])})"
            elif isinstance(op.operator, Extract) and self.is_result(op):
                self.names[op] = self.bundles[op.operands[0]][op.operator]
            else:
                self.names[op] = next(self.numbers)
            for region in op.regions:
                # A region's input takes the name of the matching operand, unless an earlier input has taken that name.
                # The first operand of a loop or an `if` (a `Bundled` operator) is its condition or trip count, and
                # matches no input.
                given = [self.names.get(operand) for operand in op.operands[isinstance(op.operator, Bundled) :]]
                for number, input in enumerate(region.inputs):
                    name = given[number] if number < len(given) else None
                    self.names[input] = name if name and name not in given[:number] else next(self.numbers)
                self.name_values(region)

    def is_result(self, op: Op) -> bool:
        """Whether the op extracts a result that is named on its bundle's line, and so is not printed separately."""
        return any(operand in self.bundles for operand in op.operands)

    def block(self, block: Block) -> str:
        names, plan = self.names, _attributes(block.plan)
        lines = [
            *(f"size {name} = {value}" for name, value in block.sizes.values),
            *(f"assume {_format_condition(condition)}" for condition in block.sizes.conditions),
            *(f"plan {name}={self.attribute(value)}" for name, value in plan.items()),
            *(self.op(op) for op in block.ops if not self.is_result(op)),
            *(f"write {names[target]} = {names[value]}" for target, value in block.writes),
            f"return {', '.join(names[result] for result in block.results)}".rstrip(),
        ]
        return f"({', '.join(f'{names[op]}: {op.type}' for op in block.inputs)}) {{{_indented(lines)}}}"

    def op(self, op: Op) -> str:
        """Formats one op. A value without a name, which only a malformed graph has, shows as `%?`."""
        is_function = isinstance(op.operator, Elementwise)
        parts = [
            f"{self.names.get(op, '%?')} = {vars(op.operator)['function'] if is_function else op.operator.mnemonic}",
            ", ".join(self.names.get(operand, "%?") for operand in op.operands),
            "" if is_function else self.record(op.operator),
            "" if op in self.bundles else f": {op.type}",
            _format_location(op.location) if op.location else "",
        ]
        return " ".join(filter(None, parts))

    def record(self, record: object) -> str:
        """Formats a dataclass as `name=value` pairs, without the fields that have their default values."""
        return " ".join(f"{name}={self.attribute(value)}" for name, value in _attributes(record).items())

    def attribute(self, value: object) -> str:
        """Formats the value of an operator's attribute or of a plan's field. Each record in a list gets a line."""
        match value:
            case str():
                return literals.format_string(value)
            case tuple():
                items = [*map(self.attribute, value)]
                is_records = any(item.startswith("{") for item in items)
                return f"[{_indented(f'{item},' for item in items) if is_records else ','.join(items)}]"
            case Size():
                return format_extent(value)
            case np.dtype():
                return DTYPE_NAMES[value]
            case np.ndarray():
                return f"{TensorType.of(value)}({_format_elements(value, self.store)})"
            case Block():
                return self.block(value)
            case _ if dataclasses.is_dataclass(value) and not isinstance(value, TensorType):
                return f"{{{self.record(value)}}}"
        return str(value).lower()


def _several_results(block: Block) -> dict[Op, list[Extract]]:
    """Returns the extracts of each op that can be printed as `(%a, %b) = ...`.

    An op is left out if its bundle is an output, or is read by anything but those extracts.
    """
    results: dict[Op, list[Extract]] = {}
    for op in block.ops:
        for bundle in op.operands:
            if bundle in results and op.operator not in results[bundle]:
                del results[bundle]
        if isinstance(op.operator, Bundled) and op not in block.outputs:
            # The verifier prints malformed graphs too, whose type rules may fail.
            with contextlib.suppress(IRError):
                results[op] = op.operator.extracts(*(operand.type for operand in op.operands))
    return results


def _indented(lines: Iterable[str]) -> str:
    return "".join(f"\n{line}".replace("\n", "\n  ") for line in lines) + "\n"


def _attributes(record: Any) -> dict[str, Any]:
    """The fields of a dataclass that differ from their defaults."""
    return {
        field.name: getattr(record, field.name)
        for field in dataclasses.fields(record)
        if field.default is dataclasses.MISSING or getattr(record, field.name) != field.default
    }


def _format_elements(array: Array, store: Store | None) -> str:
    """Formats a constant's data as one repeated element, an external name, a list of elements or base64."""
    if is_uniform(array):
        return literals.format_element(array.flat[0])
    if store and array.size:
        return f"external {literals.quote(store(array))}"
    if array.size <= _READABLE_SIZE:
        return ", ".join(map(literals.format_element, array.flat))
    return f'base64 "{literals.format_bytes(array)}"'


def _format_condition(condition: Condition) -> str:
    return literals.quote(str(condition)) + (f" @ {literals.quote(condition.place)}" if condition.place else "")


def _format_location(location: Location) -> str:
    place = f"@ {literals.quote(location.file)}:{location.line}"
    return f"{place} {literals.quote(location.code)}" if location.code else place
