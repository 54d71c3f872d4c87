"""The `ignore-errors` pass, for runs that only time a program.

A low level can make a matrix indefinite or flip a branch. The search rejects such a plan, but it times levels that no
plan may have, and must still reach the sites that come after the failed check.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from motune.errors import CheckError
from motune.ir.control import rewrite_all
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Check, Constant, Elementwise, HostCall
from motune.ir.types import Array
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class IgnoreErrors(Pass):
    """Gives a graph that does the same work, but whose checks always pass and whose calls into NumPy never fail."""

    name = "ignore-errors"
    sees_sizes = True

    def run(self, graph: Graph, context: Context) -> Graph:
        return rewrite_all(graph, _silence)


def _silence(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
    match op.operator:
        case Check():
            true = builder.add(Constant(np.array(True)))
            return builder.add(op.operator, builder.add(Elementwise("bitwise_or"), *operands, true))
        case HostCall():
            return builder.add(_LenientCall(**vars(op.operator)), *operands)
    return None


@dataclass(frozen=True)
class _LenientCall(HostCall):
    def results(self, *operands: Array) -> Sequence[Array]:
        try:
            return super().results(*operands)
        except CheckError:
            return [np.zeros(type.shape, type.dtype) for type in self.returns]
