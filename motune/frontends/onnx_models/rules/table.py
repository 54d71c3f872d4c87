"""The table of rules.

A rule takes the emitter, a node's inputs by position and its attributes by name. So one parameter serves for what is
an attribute in one opset and an input in the next, and an attribute that a rule does not name is refused.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from motune.frontends.onnx_models.values import Emitter, Value
from motune.ir.operators import require

Function = TypeVar("Function", bound=Callable[..., Value | Sequence[Value]])


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Value | Sequence[Value]]
    parameters: tuple[str, ...]
    #: The positions of the inputs that decide shapes. The function gets them as Python numbers and lists.
    static: Collection[int]

    def __call__(self, emitter: Emitter, operands: Sequence[Value | None]) -> Sequence[Value]:
        """The node's outputs."""
        arguments: list[Any] = list(operands)
        for position, operand in enumerate(operands):
            if operand and position in self.static:
                cause = f"its {self.parameters[position]} depends on an input's data, and must follow from shapes alone"
                require(operand.array is not None, cause)
                assert operand.array is not None
                arguments[position] = operand.array.tolist()
        result = self.function(emitter, *arguments, **emitter.node.attributes)
        outputs = [result] if isinstance(result, Value) else result
        require(not any(emitter.node.outputs[len(outputs) :]), f"only its first {len(outputs)} outputs are supported")
        return outputs


RULES: dict[str, Rule] = {}


def rule(*operators: str, static: Collection[str] = ()) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _, *parameters = inspect.signature(function).parameters
        RULES.update(dict.fromkeys(operators, Rule(function, (*parameters,), [*map(parameters.index, static)])))
        return function

    return register
