"""The table from ONNX operators to their import rules, the `@rule` decorator that fills it, and the loop over nodes.

A *rule* is a function that adds the IR ops for one node. It takes the `Importer` (the graph builder), then the node's
inputs by position and its attributes by name. So a single parameter serves for an argument such as the `axes` of
`Squeeze`, which is an attribute in old opsets and an input in newer opsets. An attribute is unsupported unless the rule
has a parameter for it, or lists it in `also`.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from motune.errors import IRError
from motune.frontends.onnx.builder import Importer, Parts
from motune.frontends.onnx.model import Node
from motune.ir.builder import Value
from motune.ir.limits import MAX_OPS
from motune.ir.ops import require

Function = TypeVar("Function", bound=Callable[..., Value | Parts | Sequence[Value]])


@dataclass(frozen=True)
class Rule:
    """A function that imports one kind of node, and how to pass it the node's inputs and attributes."""

    function: Callable[..., Value | Parts | Sequence[Value]]
    #: The names of the function's parameters, after the importer.
    parameters: tuple[str, ...]
    #: The positions of the inputs that must be known at import, mostly because they decide shapes. The function gets
    #: them as Python numbers and lists, in which a dimension that varies between calls is a symbolic integer.
    static: Collection[int]
    #: Whether the function gets the `static` inputs as arrays instead, which keeps their dtype.
    as_arrays: bool = False
    #: Further supported attributes. They are not passed to the function, which reads them from the node.
    also: Collection[str] = ()
    #: Whether the node's first input is an ONNX sequence, which the function gets as `Parts`.
    takes_sequence: bool = False

    def takes(self, attribute: str) -> bool:
        """Returns whether the rule supports an attribute of this name."""
        return attribute in self.parameters or attribute in self.also

    def __call__(self, importer: Importer) -> Sequence[Value | Parts]:
        """Imports the importer's current node, and returns its outputs."""
        # An optional input that is left out has the name "", and is passed as None.
        arguments: list[Any] = [
            importer.values[name] if self.takes_sequence and not position else importer.tensor(name) if name else None
            for position, name in enumerate(importer.node.inputs)
        ]
        for position, operand in enumerate(arguments):
            if operand and position in self.static:
                name = self.parameters[position]
                require(operand.size <= MAX_OPS, f"{name!r} has {int(operand.size):,} entries, which no shape needs")
                if (entries := importer.entries(operand.op)) is None:
                    raise IRError(f"{name!r} depends on an input's data, and must follow from constants and shapes")
                arguments[position] = entries if self.as_arrays else entries.tolist()
        attributes = {name: value for name, value in importer.node.attributes.items() if name not in self.also}
        result = self.function(importer, *arguments, **attributes)
        outputs = [result] if isinstance(result, Value | Parts) else result
        # A rule may return fewer outputs than the operator has, provided that the node does not use the rest.
        require(not any(importer.node.outputs[len(outputs) :]), f"only its first {len(outputs)} outputs are supported")
        return outputs


RULES: dict[str, Rule] = {}


def rule(*operators: str, static: Collection[str] = (), **options: Any) -> Callable[[Function], Function]:
    """Returns a decorator that registers a function as the rule for these operators.

    `static` names the parameters whose inputs must be known at import. The other options are fields of `Rule`.
    """

    def register(function: Function) -> Function:
        _, *parameters = inspect.signature(function).parameters
        entry = Rule(function, tuple(parameters), tuple(map(parameters.index, static)), **options)
        RULES.update(dict.fromkeys(operators, entry))
        return function

    return register


def apply_rules(importer: Importer, nodes: Sequence[Node]) -> None:
    """Imports the nodes in order, and records the value of each output under its name.

    After an error, `importer.node` is the node that caused it.
    """
    for node in nodes:
        importer.enter(node)
        importer.values.update(zip(node.outputs, RULES[node.operator](importer), strict=False))
