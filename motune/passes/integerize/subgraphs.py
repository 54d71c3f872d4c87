"""Evaluates parts of a float graph in NumPy at compile time, for its conversion to an integer-only program.

`Statics` gives the constant values, such as weights. `Subgraph` runs a function of one tensor, either to fill a lookup
table or to test whether it is a softmax or a normalisation.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from motune.ir.analysis.reach import reach
from motune.ir.graph import Graph, Op
from motune.ir.types import Array


class Statics:
    """The values of a graph that depend on no input.

    `op in statics` tests whether an op is such a value, and `statics[op]` computes its array.
    """

    def __init__(self, graph: Graph) -> None:
        self.position = {op: number for number, op in enumerate((*graph.inputs, *graph.ops))}
        self._ops: set[Op] = set()
        self._values: dict[Op, Array] = {}
        for op in graph.ops:
            if self._ops.issuperset(op.operands) and not op.operator.has_effect:
                self._ops.add(op)

    def __contains__(self, op: Op) -> bool:
        return op in self._ops

    def __getitem__(self, op: Op) -> Array:
        for each in self.between(op, set(self._values)):
            with np.errstate(all="ignore"):
                self._values[each] = each.operator.evaluate(*(self._values[operand] for operand in each.operands))
        return self._values[op]

    def between(self, root: Op, known: set[Op], skips_statics: bool = False) -> list[Op]:
        """Returns the ops needed to compute `root` from the `known` ops, in execution order.

        With `skips_statics`, the ops that depend on no input count as known too.
        """

        def wanted(ops: Iterable[Op]) -> list[Op]:
            return [op for op in ops if op not in known and not (skips_statics and op in self)]

        return sorted(reach(wanted([root]), lambda op: wanted(op.operands)), key=self.position.__getitem__)


@dataclass(frozen=True)
class Subgraph:
    """The ops from `source` to `root`, as a callable. `root` depends on the graph's inputs only through `source`."""

    source: Op
    root: Op
    statics: Statics

    def __call__(self, x: Array, is_pointwise: bool = False) -> Array:
        """Returns the value of `root`, as float64, when `source` is `x`.

        With `is_pointwise`, the ops must be elementwise and their constants uniform, and `x` may have any shape.
        """
        values = {self.source: x.astype(self.source.type.dtype)}

        def value(op: Op) -> Array:
            return values[op] if op in values else self.statics[op].flat[:1] if is_pointwise else self.statics[op]

        with np.errstate(all="ignore"):
            for op in self.statics.between(self.root, {self.source}, skips_statics=True):
                values[op] = op.operator.evaluate(*map(value, op.operands))
        return values[self.root].astype(float)
