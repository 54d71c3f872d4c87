"""The `ignore-errors` pass disables a program's run-time checks, for the search's exploratory runs.

Low precision can make a matrix indefinite or flip a branch, which fails a check and stops the call. The search never
accepts such a choice of precisions. But it also runs the program just to time the matrix products, or to see how much
each product's error affects the outputs. Those runs must reach the products that come after a failed check.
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
    """Returns a graph that does the same work, but in which no check and no NumPy call raises a `CheckError`."""

    name = "ignore-errors"
    supports_named_sizes = True

    def run(self, graph: Graph, context: Context) -> Graph:
        return rewrite_all(graph, _without_failure)


def _without_failure(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
    """The rewrite rule. A check's condition is still computed, so that it is timed, but is ORed with true."""
    match op.operator:
        case Check():
            true = builder.add(Constant(np.array(True)))
            return builder.add(op.operator, builder.add(Elementwise("bitwise_or"), *operands, true))
        case HostCall():
            return builder.add(_LenientCall(**vars(op.operator)), *operands)
    return None


@dataclass(frozen=True)
class _LenientCall(HostCall):
    """A call into NumPy that returns zeros where it would raise a `CheckError`."""

    def results(self, *operands: Array) -> Sequence[Array]:
        try:
            return super().results(*operands)
        except CheckError:
            return [np.zeros(type.shape, type.dtype) for type in self.returns]
