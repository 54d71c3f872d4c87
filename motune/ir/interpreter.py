"""Runs a graph in NumPy. This is the reference that compiled programs are tested against."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from motune.ir.graph import Graph, Op
from motune.ir.types import Array

Evaluate = Callable[[Op, Sequence[Array]], Array]


def evaluate_op(op: Op, operands: Sequence[Array]) -> Array:
    return op.operator.evaluate(*operands)


def interpret(graph: Graph, inputs: Sequence[Array], evaluate: Evaluate = evaluate_op) -> list[Array]:
    """The values of `graph.outputs`. The inputs stay unchanged, and an output may be a view of one.

    `evaluate` computes one op, so a caller can watch or replace values. Each is dropped after its last use.
    """
    last_user: dict[Op, Op | None] = {operand: op for op in graph.ops for operand in op.operands}
    last_user.update(dict.fromkeys(graph.outputs))
    values = {op: np.asarray(array, op.type.dtype) for op, array in zip(graph.inputs, inputs, strict=True)}
    with np.errstate(all="ignore"):
        for op in graph.ops:
            values[op] = evaluate(op, [values[operand] for operand in op.operands])
            for value in (*op.operands, op):
                if last_user.get(value, op) is op:
                    values.pop(value, None)
    return [values[output] for output in graph.outputs]
