"""Runs a graph in NumPy. This is the reference that compiled programs are tested against."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import cast

import numpy as np

from motune.errors import CheckError, IRError
from motune.ir.control import Control, broken_condition
from motune.ir.graph import Graph, Op
from motune.ir.limits import require_room
from motune.ir.ops import Constant, Overwrite, View
from motune.ir.sizes import is_symbolic, substituted
from motune.ir.types import Array

Evaluate = Callable[[Op, Sequence[Array]], Array]

#: About a second of the interpreter's own work.
_LOOP_OPS = 20_000
_WAY_OUT = "work on smaller parts of the data"


def evaluate_op(op: Op, operands: Sequence[Array]) -> Array:
    return op.operator.evaluate(*operands)


def evaluate_leniently(op: Op, operands: Sequence[Array]) -> Array:
    """The op's value, or zeros where a check fails, so that a run at a trial level reaches the later ops."""
    try:
        return evaluate_op(op, operands)
    except CheckError:
        return np.zeros(op.type.shape, op.type.dtype)


class TooLongError(Exception):
    """A run has used up the ops that `rationed` allows it."""


def rationed(graph: Graph, evaluate: Evaluate = evaluate_op) -> Evaluate:
    """For a graph whose loops may take far too long here, or never end."""
    left = _LOOP_OPS + sum(1 for _ in graph.walk())

    def counted(op: Op, operands: Sequence[Array]) -> Array:
        nonlocal left
        if (left := left - 1) < 0:
            raise TooLongError
        return evaluate(op, operands)

    return counted


def interpret(
    graph: Graph, inputs: Sequence[Array], evaluate: Evaluate = evaluate_op, most_turns: int | None = None
) -> list[Array]:
    """The values of `graph.outputs`. The inputs stay unchanged, and an output may be a view of one.

    `evaluate` computes one op, so a caller can watch or replace values. Each is dropped after its last use. Only the
    first of a chain of overwrites copies its base and goes through `evaluate`; the rest change that copy. With
    `most_turns`, each loop is cut short after so many.
    """
    if graph.sizes:
        raise IRError(f"{graph.name} has named sizes, which the interpreter needs values for; fix them with Graph.at")
    _require_room(graph, (op for op in graph.ops if not isinstance(op.operator, View | Constant)))
    with np.errstate(all="ignore"):
        return _Frame(evaluate, most_turns, {}).run(graph, inputs)


@dataclass(frozen=True)
class _Frame:
    evaluate: Evaluate
    most_turns: int | None
    #: The turn of each loop that is under way.
    indices: Mapping[str, int]

    def run(self, graph: Graph, inputs: Sequence[Array]) -> list[Array]:
        last_user: dict[Op, Op | None] = {operand: op for op in graph.ops for operand in op.operands}
        last_user.update(dict.fromkeys(graph.outputs))
        values = {op: np.asarray(array, op.type.dtype) for op, array in zip(graph.inputs, inputs, strict=True)}
        #: For a value that lies in an overwrite's copy, all the live values there.
        sharing: dict[Op, set[Op]] = {}
        for op in graph.ops:
            operands = [values[operand] for operand in op.operands]
            shared = sharing.get(op.operands[0]) if isinstance(op.operator, View | Overwrite) else None
            if isinstance(op.operator, Control):
                # Its results may be views of any operand.
                sharing.clear()
            for operand in op.operands:
                if last_user[operand] is op:
                    values.pop(operand, None)
                    sharing.pop(operand, set()).discard(operand)

            if isinstance(op.operator, Overwrite) and shared is not None and _is_reusable(operands[0], shared, values):
                while shared:
                    other = shared.pop()
                    values[other], sharing[other] = values[other].copy(), {other}
                (substituted(op.operator, self.indices) if self.indices else op.operator).apply(*operands)
                values[op] = operands[0]
            else:
                try:
                    values[op] = self._value(op, operands)
                except MemoryError:
                    cause = f"there is not enough memory to compute {op.type}"
                    raise IRError(f"{op.location or graph.name}: {cause}; {_WAY_OUT}") from None
                shared = set() if isinstance(op.operator, Overwrite) else shared
            if op not in last_user:
                del values[op]
            elif shared is not None:
                sharing[op] = shared
                shared.add(op)
        return [values[output] for output in graph.outputs]

    def _value(self, op: Op, operands: Sequence[Array]) -> Array:
        if isinstance(op.operator, Control):
            return cast(Array, op.operator.run(operands, self._run_region, self.most_turns))
        if self.indices and is_symbolic(op.operator):
            return substituted(op.operator, self.indices).evaluate(*operands)
        return self.evaluate(op, operands)

    def _run_region(self, region: Graph, inputs: Sequence[Array], turn: int) -> list[Array]:
        indices = {**self.indices, **dict.fromkeys(region.sizes.names, turn)}
        if broken := region.sizes.broken_by(indices):
            raise broken_condition(broken).error()
        return replace(self, indices=indices).run(region, inputs)


def interpret_apart(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """The outputs as new arrays, so that none is a view of an input or of a constant."""
    require_room_for_outputs(graph)
    return [np.array(output) for output in interpret(graph, inputs)]


def require_room_for_outputs(graph: Graph) -> None:
    _require_room(graph, graph.outputs)


def _require_room(graph: Graph, ops: Iterable[Op]) -> None:
    if largest := max(ops, key=lambda op: op.type.nbytes, default=None):
        require_room(largest.type.nbytes, f"{largest.location or graph.name}: {largest.type}", _WAY_OUT)


def _is_reusable(base: Array, others: set[Op], values: Mapping[Op, Array]) -> bool:
    """Whether it is cheaper to copy the other live values in the base's memory than the base."""
    return base.flags.writeable and sum(values[other].size for other in others) < base.size
