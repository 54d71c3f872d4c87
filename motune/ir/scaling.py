"""Finds the values whose scale no later operator can tell."""

from __future__ import annotations

from motune.ir.graph import Graph, Op
from motune.ir.operators import Cast, Constant, Elementwise, MatMul, Reduce, View

_HOMOGENEOUS = frozenset(["multiply", "divide", "negative", "absolute", "sqrt"])
_RECTIFIERS = frozenset(["maximum", "minimum"])


def scale_free(graph: Graph) -> set[Op]:
    """The ops that, if multiplied by a positive number, would only multiply each output by some other."""
    bound: set[Op] = set()
    for op in reversed(graph.ops):
        if op in bound or not _is_homogeneous(op):
            bound.update(op.operands)
    return set(graph.ops) - bound


def _is_homogeneous(op: Op) -> bool:
    match op.operator:
        case Elementwise(function) if function in _RECTIFIERS:
            return any(isinstance(x.operator, Constant) and not x.operator.value.any() for x in op.operands)
        case Elementwise(function):
            return function in _HOMOGENEOUS
        case Cast(dtype):
            return dtype.kind == "f"
    return isinstance(op.operator, View | MatMul | Reduce)
