"""Immutable, straight-line SSA graphs, and the one way to build and rewrite them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from motune.ir.limits import require_operands, require_shape
from motune.ir.operators import Input, Operator
from motune.ir.types import TensorType


@dataclass(frozen=True, slots=True)
class Location:
    """The line of the user's program that an operator came from."""

    file: str
    line: int
    code: str = ""

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True, eq=False, slots=True)
class Op:
    """An operator applied to operands, and the one value that it defines. Ops compare by identity."""

    operator: Operator
    operands: tuple[Op, ...] = field(repr=False)
    type: TensorType
    location: Location | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A program: its inputs, its other ops in execution order, and what the caller gets back."""

    # Pickle visits the fields in this order, so it meets each op after its operands and does not recurse.
    name: str
    inputs: tuple[Op, ...]
    ops: tuple[Op, ...]
    results: tuple[Op, ...]
    #: Pairs of a mutated input and the value that it holds after the call, in the order of the inputs.
    writes: tuple[tuple[Op, Op], ...] = ()

    @property
    def outputs(self) -> tuple[Op, ...]:
        """Every value that the caller sees: the results, then the mutated inputs."""
        return (*self.results, *(value for _, value in self.writes))

    def rewrite(self, rule: Callable[[Builder, Op, tuple[Op, ...]], Op | None]) -> Graph:
        """Rebuild the graph op by op.

        `rule` gets a builder placed at the op's source line, the old op and its new operands. It returns the
        op's replacement, or None to keep the op.
        """
        builder = Builder(self.name, self.inputs)
        new = {op: op for op in self.inputs}
        for op in self.ops:
            builder.location = op.location
            operands = tuple(new[operand] for operand in op.operands)
            new[op] = rule(builder, op, operands) or builder.keep(op, operands)
        writes = [(target, new[value]) for target, value in self.writes]
        return builder.finish([new[result] for result in self.results], writes)

    def pruned(self) -> Graph:
        """The graph without the ops that no output or effect depends on. Every input stays."""
        live = {*self.outputs, *(op for op in self.ops if op.operator.has_effect)}
        for op in reversed(self.ops):
            if op in live:
                live.update(op.operands)
        return replace(self, ops=tuple(op for op in self.ops if op in live))

    def __str__(self) -> str:
        from motune.ir.printer import format_graph  # The printer imports this module.

        return format_graph(self)

    def __repr__(self) -> str:
        inputs, results = (", ".join(str(op.type) for op in ops) for ops in (self.inputs, self.results))
        return f"<Graph {self.name}({inputs}) -> ({results}), {len(self.ops)} ops>"


class Builder:
    """Appends ops that are type-checked and within the limits. Each gets the builder's current `location`."""

    def __init__(self, name: str, inputs: Iterable[Op] = ()) -> None:
        self.name = name
        self.inputs = list(inputs)
        self.ops: list[Op] = []
        self.location: Location | None = None

    def input(self, name: str, type: TensorType) -> Op:
        require_shape(type.shape)
        self.inputs.append(Op(Input(name, type), (), type))
        return self.inputs[-1]

    def add(self, operator: Operator, *operands: Op) -> Op:
        require_operands(len(operands))
        type = operator.infer(*(operand.type for operand in operands))
        require_shape(type.shape)
        self.ops.append(Op(operator, operands, type, self.location))
        return self.ops[-1]

    def keep(self, op: Op, operands: tuple[Op, ...]) -> Op:
        """Append an op of another graph, on new operands of the same types."""
        self.ops.append(op if operands == op.operands else Op(op.operator, operands, op.type, op.location))
        return self.ops[-1]

    def finish(self, results: Iterable[Op], writes: Iterable[tuple[Op, Op]] = ()) -> Graph:
        return Graph(self.name, tuple(self.inputs), tuple(self.ops), tuple(results), tuple(writes))
