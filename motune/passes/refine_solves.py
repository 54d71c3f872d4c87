"""The `refine-solves` pass rewrites linear solves to use mixed-precision iterative refinement.

Nearly all of a solve's work is the factorisation, so that runs at a low precision, and a loop corrects the solution
with float64 residuals. The result checks itself: unless its backward error comes down to that of float64, the system is
solved again by the original ops. The graph's *plan*, the record of tuning's choices, says which solves to refine, and
the precision *level* of each factorisation.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from motune.cache import Cache
from motune.ir.analysis.constants import is_constant
from motune.ir.analysis.reach import reach
from motune.ir.analysis.sites import HELPER_KEY, with_level
from motune.ir.analysis.solves import System, systems
from motune.ir.builder import GraphBuilder, Value, where
from motune.ir.control import For, OpenRegion, add_if, inline, map_regions, new_region
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Check, Constant, Elementwise, MatMul, Reduce, View
from motune.ir.plan import REFINEMENT
from motune.ir.types import INDEX
from motune.levels import level_named
from motune.passes.manager import Context, Pass, register
from motune.passes.narrow import F32, F64, narrowed

#: The loop goes on while each iteration brings the backward error below `_PROGRESS_RATIO` times the previous error,
#: until the error reaches `_TARGET_ERROR`. However the loop ends, the solution is used only if its error is within
#: `_ACCEPTED_ERROR`.
_MAX_ITERATIONS, _PROGRESS_RATIO = 24, 0.4
_TARGET_ERROR, _ACCEPTED_ERROR = 2.0**-55, 2.0**-52
#: The elementwise operators that occur in the conditions of a solver's internal checks.
_TEST_OPERATORS = [*map(Elementwise, ("absolute", "bitwise_and", "invert", "less", "less_equal", "not_equal"))]


@register
@dataclass(frozen=True)
class RefineSolves(Pass):
    """Replaces each solve that the plan names by a refinement loop, inside loops and branches too."""

    name = "refine-solves"
    requires = ("stage-loops",)
    supports_named_sizes = True

    def is_done(self, graph: Graph) -> bool:
        return not graph.plan.of_kind(REFINEMENT)

    def run(self, graph: Graph, context: Context) -> Graph:
        levels = graph.plan.of_kind(REFINEMENT)

        def refine(block: Graph) -> Graph:
            block = map_regions(block, refine)
            # The plan identifies a system by `keys[0]`, the key of the largest matrix product in its factorisation.
            chosen = [
                _Refinement(block, x, levels[x.keys[0]], context.cache) for x in systems(block) if x.keys[0] in levels
            ]
            by_solution, moved = {x.system.solution: x for x in chosen}, {op for x in chosen for op in x.checks}
            new = {op: op for op in block.inputs}

            def rule(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op:
                if op in by_solution:
                    system = by_solution[op].system
                    return new.setdefault(op, by_solution[op].add(builder, new[system.matrix], new[system.right_side]))
                # A check that moved into the fallback is dropped here, by replacing it with its condition.
                return new.setdefault(op, operands[0] if op in moved else builder.keep(op, operands))

            return block.rewrite(rule).pruned()

        return replace(refine(graph), plan=graph.plan.applied(REFINEMENT))


class _Refinement:
    """Builds the refined form of one linear system, from three subgraphs of the original solve.

    They are the factorisation at `level`, the triangular solves in float32, and the whole exact solve as a fallback.
    """

    def __init__(self, graph: Graph, system: System, level: str, cache: Cache) -> None:
        self.system, matrix, factors = system, system.matrix, [*filter(None, [system.factors, system.pivots])]
        #: The solver's internal checks, which move into the fallback.
        self.checks = [*_own_checks(graph, system)]
        # `with_level` sets the precision of every product, and `narrowed` turns float64 values into float32.
        self._factorise = narrowed(with_level(_subgraph(graph, [matrix], factors), level_named(level)), cache)
        substitute = _subgraph(graph, [system.right_side, *factors], [system.solution])
        self._substitute = narrowed(with_level(substitute, level_named("fp32")), cache)
        self._exact = _subgraph(graph, [matrix, system.right_side], [system.solution, *self.checks])

    def add(self, outer: Builder, matrix: Op, right_side: Op) -> Op:
        """Adds the factorisation, the refinement loop and the fallback branch to `outer`, and returns the solution."""
        b = GraphBuilder.appending_to(outer)
        a = Value(b, matrix)
        if not self.system.pivots:
            # A Cholesky factorisation reads only the upper triangle, so the residual must use its mirror image.
            indices = b.literal(np.arange(a.shape[-1], dtype=np.int32))
            a = where(indices >= indices.reshape((a.shape[-1], 1)), a, a.mT)
        row_sums, narrow = abs(a).reduce("add", [-1]), Value(b, matrix).cast(F32)
        # The loop reads `invariants` and never changes them. It carries `start`: the first solution (0), residual (the
        # right side) and error (∞).
        invariants = [a.op, row_sums.op, right_side, *inline(b, self._factorise, [narrow.op])]
        start = [b.literal(0, F64).broadcast(right_side.type.shape).op, right_side, b.scalar(np.inf, F64)]
        loop = For(len(start), self._loop_body(new_region([*start, *invariants], b.location)))
        solution, _, error = b.add_results(loop, b.scalar(_MAX_ITERATIONS, INDEX), *start, *invariants)

        def solve_again(inner: GraphBuilder, inputs: Sequence[Op]) -> list[Op]:
            return inline(inner, self._exact, inputs[1:])[:1]

        is_accepted = Value(b, error) <= _ACCEPTED_ERROR
        # None as the first arm keeps the refined solution.
        return add_if(b, is_accepted.op, [solution], [matrix, right_side], None, solve_again)[0]

    def _loop_body(self, b: GraphBuilder) -> Graph:
        """Builds one iteration, which solves for a correction and computes the new residual and backward error.

        It carries the solution, the residual and the error. Its other inputs are the matrix, the absolute sums of its
        rows, the right side and the factors.
        """
        x, residual, before, a, row_sums, right_side = (Value(b, op) for op in b.inputs[:6])
        # A residual may be too small for float32, but not once each column is divided by its largest entry.
        scale = abs(residual).reduce("maximum", [-2]).apply("maximum", np.finfo(F64).tiny)
        (correction,) = inline(b, self._substitute, [(residual / scale).cast(F32).op, *b.inputs[6:]])
        x += Value(b, correction).cast(F64) * scale
        # `HELPER_KEY` marks a helper product, whose precision is not tuned.
        residual = right_side - a.then(MatMul(HELPER_KEY), x)
        # Each row's residual is divided by that row's magnitude, so that a row of small entries is not overlooked.
        magnitudes = row_sums * abs(x).reduce("maximum", [-2]) + abs(right_side)
        error = where(residual.apply("equal", 0), 0, abs(residual) / magnitudes).overall("maximum")
        goes_on = (error > _TARGET_ERROR) & (error < before * _PROGRESS_RATIO)
        return b.finish(each.op for each in (goes_on, x, residual, error))


def _own_checks(graph: Graph, system: System) -> Iterator[Op]:
    """Yields the solver's internal checks, such as that no pivot is 0. An accepted refined solution needs none.

    A check is internal if its condition is a simple test of a non-constant value that the solver computes.
    """
    given = system.matrix, system.right_side
    own = reach([system.solution], lambda op: () if op in given else op.operands).difference(given)
    for op in graph.ops[: graph.ops.index(system.solution)]:
        if isinstance(op.operator, Check) and op.operator.kind in ("linalg", "value"):
            # The ops of the check's condition, back to the solver's values, which are in `own`.
            tests = reach(op.operands, lambda x: () if x in own else x.operands)
            is_plain = all(
                isinstance(x.operator, View | Reduce | Constant) or x.operator in _TEST_OPERATORS for x in tests - own
            )
            # A constant such as 0 can be shared with unrelated code. A check that reaches only constants in `own` tests
            # nothing that the solver computes, so it must stay where it is.
            if is_plain and not all(map(is_constant, tests & own)):
                yield op


def _subgraph(graph: Graph, inputs: Sequence[Op], results: Sequence[Op]) -> Graph:
    """Returns the ops that compute `results` from `inputs`, as a separate graph."""
    members = reach(results, lambda op: () if op in inputs else op.operands)
    return OpenRegion([op for op in graph.ops if op in members], results).closed(inputs)
