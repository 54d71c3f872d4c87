"""Runs that go on where a program's checks would stop it.

A low level can make a matrix indefinite or flip a branch. Verification rejects such a plan, but timing and shadow
runs try levels that no plan may have, and must still reach the sites that come after.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from motune.errors import CheckError
from motune.ir.effects import Check, HostCall
from motune.ir.graph import Builder, Graph, Op
from motune.ir.interpreter import evaluate_op
from motune.ir.operators import Constant, Elementwise
from motune.ir.types import Array


def evaluate_leniently(op: Op, operands: Sequence[Array]) -> Array:
    """The op's value, or zeros where it raises an error."""
    try:
        return evaluate_op(op, operands)
    except CheckError:
        return np.zeros(op.type.shape, op.type.dtype)


def without_errors(graph: Graph) -> Graph:
    """A graph that does the same work and never raises an error. It is only for timing."""

    def silence(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
        match op.operator:
            case Check():
                true = builder.add(Constant(np.array(True)))
                return builder.add(op.operator, builder.add(Elementwise("bitwise_or"), *operands, true))
            case HostCall():
                return builder.add(_LenientCall(**vars(op.operator)), *operands)
        return None

    return graph.rewrite(silence)


@dataclass(frozen=True)
class _LenientCall(HostCall):
    def results(self, *operands: Array) -> Sequence[Array]:
        try:
            return super().results(*operands)
        except CheckError:
            return [np.zeros(type.shape, type.dtype) for type in self.returns]
