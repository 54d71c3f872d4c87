"""The table of rules.

A rule takes the importer, a node's inputs by position and its attributes by name. So one parameter serves for what is
an attribute in one opset and an input in the next, and an attribute that a rule does not name is refused.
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
    function: Callable[..., Value | Parts | Sequence[Value]]
    parameters: tuple[str, ...]
    #: The positions of the inputs that decide shapes. The function gets them as Python numbers and lists.
    static: Collection[int]
    #: Whether it gets those as arrays instead, for the sake of their dtype.
    as_arrays: bool = False
    #: Attributes that the function does not take, since it reads them from the node.
    also: Collection[str] = ()
    #: Whether the `static` inputs decide shapes only in some nodes. The function then gets values, and asks for itself.
    may_vary: bool = False
    #: Whether its first input is a sequence.
    takes_sequence: bool = False

    def takes(self, attribute: str) -> bool:
        return attribute in self.parameters or attribute in self.also

    def __call__(self, importer: Importer) -> Sequence[Value | Parts]:
        """The outputs of the importer's current node."""
        arguments: list[Any] = [
            importer.values[name] if self.takes_sequence and not position else importer.tensor(name) if name else None
            for position, name in enumerate(importer.node.inputs)
        ]
        for position, operand in enumerate(arguments):
            if operand and position in self.static and not self.may_vary:
                name = self.parameters[position]
                require(operand.size <= MAX_OPS, f"{name!r} has {int(operand.size):,} entries, which no shape needs")
                if (entries := importer.entries(operand.op)) is None:
                    raise IRError(f"{name!r} depends on an input's data, and must follow from constants and shapes")
                arguments[position] = entries if self.as_arrays else entries.tolist()
        attributes = {name: value for name, value in importer.node.attributes.items() if name not in self.also}
        result = self.function(importer, *arguments, **attributes)
        outputs = [result] if isinstance(result, Value | Parts) else result
        require(not any(importer.node.outputs[len(outputs) :]), f"only its first {len(outputs)} outputs are supported")
        return outputs


RULES: dict[str, Rule] = {}


def rule(*operators: str, static: Collection[str] = (), **options: Any) -> Callable[[Function], Function]:
    """Makes a function the rule for these operators. `static` names its parameters, and the rest are as in `Rule`."""

    def register(function: Function) -> Function:
        _, *parameters = inspect.signature(function).parameters
        entry = Rule(function, tuple(parameters), tuple(map(parameters.index, static)), **options)
        RULES.update(dict.fromkeys(operators, entry))
        return function

    return register


def apply_rules(importer: Importer, nodes: Sequence[Node]) -> None:
    """Adds the nodes' outputs to the importer's values. After an error, its node is the one at fault."""
    for node in nodes:
        importer.enter(node)
        importer.values.update(zip(node.outputs, RULES[node.operator](importer), strict=False))
