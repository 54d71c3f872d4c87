"""The `refine-solves` pass has a solve factorise at a low level, and then correct its solution at full precision.

Nearly all of a solve's work is the factorisation, and a rough one will do to reduce the residual turn by turn. The
result checks itself: unless its backward error comes down to that of float64, the system is solved again as it was.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from motune.cache import Cache
from motune.ir.analysis.constants import is_constant
from motune.ir.analysis.reach import reach
from motune.ir.analysis.sites import PROBE_KEY, with_level
from motune.ir.analysis.solves import System, systems
from motune.ir.builder import GraphBuilder, Value, where
from motune.ir.control import For, OpenRegion, add_if, inline, map_regions, new_region
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Check, Constant, Elementwise, MatMul, Reduce, View
from motune.ir.plan import REFINEMENT
from motune.ir.types import INDEX
from motune.levels import level_named
from motune.passes.manager import Context, Pass, register
from motune.passes.narrow import NARROW, WIDE, narrowed

#: The turns go on while each cuts the backward error to this share, and until it is as small as the first figure.
#: If they stall, it must be as small as the second.
_MOST_TURNS, _LEAST_CUT = 24, 0.4
_WANTED, _ACCEPTED = 2.0**-55, 2.0**-52
_TESTS = [*map(Elementwise, ("absolute", "bitwise_and", "invert", "less", "less_equal", "not_equal"))]


@register
@dataclass(frozen=True)
class RefineSolves(Pass):
    """Applies a plan's choices of refinement."""

    name = "refine-solves"
    requires = ("stage-loops",)
    sees_sizes = True

    def is_done(self, graph: Graph) -> bool:
        return not graph.plan.of_kind(REFINEMENT)

    def run(self, graph: Graph, context: Context) -> Graph:
        levels = graph.plan.of_kind(REFINEMENT)

        def refine(block: Graph) -> Graph:
            block = map_regions(block, refine)
            chosen = [
                _Refinement(block, x, levels[x.keys[0]], context.cache) for x in systems(block) if x.keys[0] in levels
            ]
            by_solution, moved = {x.system.solution: x for x in chosen}, {op for x in chosen for op in x.checks}
            new = {op: op for op in block.inputs}

            def rule(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op:
                if op in by_solution:
                    system = by_solution[op].system
                    return new.setdefault(op, by_solution[op].add(builder, new[system.matrix], new[system.right_side]))
                return new.setdefault(op, operands[0] if op in moved else builder.keep(op, operands))

            return block.rewrite(rule).pruned()

        return replace(refine(graph), plan=graph.plan.applied(REFINEMENT))


class _Refinement:
    def __init__(self, graph: Graph, system: System, level: str, cache: Cache) -> None:
        self.system, matrix, factors = system, system.matrix, [*filter(None, [system.factors, system.pivots])]
        #: Only the exact solve makes them.
        self.checks = [*_own_checks(graph, system)]
        self._factorise = narrowed(with_level(_between(graph, [matrix], factors), level_named(level)), cache)
        substitute = _between(graph, [system.right_side, *factors], [system.solution])
        self._substitute = narrowed(with_level(substitute, level_named("fp32")), cache)
        self._exact = _between(graph, [matrix, system.right_side], [system.solution, *self.checks])

    def add(self, outer: Builder, matrix: Op, right_side: Op) -> Op:
        b = GraphBuilder("")
        b.ops, b.location = outer.ops, outer.location
        a = Value(b, matrix)
        if not self.system.pivots:
            indices = b.literal(np.arange(a.shape[-1], dtype=np.int32))
            a = where(indices >= indices.reshape((a.shape[-1], 1)), a, a.mT)
        row_sums, narrow = abs(a).reduce("add", [-1]), Value(b, matrix).cast(NARROW)
        read = [a.op, row_sums.op, right_side, *inline(b, self._factorise, [narrow.op])]
        start = [b.literal(0, WIDE).broadcast(right_side.type.shape).op, right_side, b.scalar(np.inf, WIDE)]
        loop = For(len(start), self._turn(new_region([*start, *read], b.location)))
        solution, _, error = b.add_results(loop, b.scalar(_MOST_TURNS, INDEX), *start, *read)

        def solve_again(inner: GraphBuilder, inputs: Sequence[Op]) -> list[Op]:
            return inline(inner, self._exact, inputs[1:])[:1]

        is_accepted = Value(b, error) <= _ACCEPTED
        return add_if(b, is_accepted.op, [solution], [matrix, right_side], None, solve_again)[0]

    def _turn(self, b: GraphBuilder) -> Graph:
        x, residual, before, a, row_sums, right_side = (Value(b, op) for op in b.inputs[:6])
        # A residual may be too small for float32, but not once each column is divided by its largest entry.
        scale = abs(residual).reduce("maximum", [-2]).apply("maximum", np.finfo(WIDE).tiny)
        (correction,) = inline(b, self._substitute, [(residual / scale).cast(NARROW).op, *b.inputs[6:]])
        x += Value(b, correction).cast(WIDE) * scale
        residual = right_side - a.then(MatMul(PROBE_KEY), x)
        # Each row is judged by its own size, so that a small one is not overlooked.
        sizes = row_sums * abs(x).reduce("maximum", [-2]) + abs(right_side)
        error = where(residual.apply("equal", 0), 0, abs(residual) / sizes).overall("maximum")
        goes_on = (error > _WANTED) & (error < before * _LEAST_CUT)
        return b.finish(each.op for each in (goes_on, x, residual, error))


def _own_checks(graph: Graph, system: System) -> Iterator[Op]:
    """The solver's checks of its own values, such as that no pivot is 0. A refined solution makes them needless."""
    given = system.matrix, system.right_side
    own = reach([system.solution], lambda op: () if op in given else op.operands).difference(given)
    for op in graph.ops[: graph.ops.index(system.solution)]:
        if isinstance(op.operator, Check) and op.operator.kind in ("linalg", "value"):
            tests = reach(op.operands, lambda x: () if x in own else x.operands)
            is_plain = all(
                isinstance(x.operator, View | Reduce | Constant) or x.operator in _TESTS for x in tests - own
            )
            yield from [op] * (is_plain and not all(map(is_constant, tests & own)))


def _between(graph: Graph, inputs: Sequence[Op], results: Sequence[Op]) -> Graph:
    """The ops that compute these results from these values, as a graph of their own."""
    members = reach(results, lambda op: () if op in inputs else op.operands)
    return OpenRegion([op for op in graph.ops if op in members], results).closed(inputs)
