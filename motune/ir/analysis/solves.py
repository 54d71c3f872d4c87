"""Recognises factorisations, triangular solves and whole linear systems in a graph.

Front ends expand a factorisation or a triangular solve into many small ops, and *mark* its inputs and its result with
`solver` ops. A mark returns its operand unchanged, and has a *role* that says what the value is, such as "matrix",
"lu_factors" or "solution" (see `SolverValue`). The run-time error check uses the marks to estimate one error for a
whole solve, and the `refine-solves` pass uses them to add iterative refinement to whole systems.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from motune.ir.analysis.constants import view_chain
from motune.ir.graph import Graph, Op
from motune.ir.ops import Broadcast, MatMul, Reshape, SolverValue, SwapRows, Transpose
from motune.ir.sizes import is_symbolic
from motune.ir.types import DTYPES


@dataclass(frozen=True)
class Solve:
    """One factorisation or triangular solve: the ops between its marked inputs and its marked result."""

    steps: list[Op]
    #: The marked matrix of a factorisation, or the marked right-hand side of a triangular solve.
    input: Op
    #: The marked triangular matrix of a triangular solve. It is None for a factorisation.
    triangle: Op | None


def solves_of(graph: Graph) -> dict[Op, Solve]:
    """Returns the graph's top-level factorisations and triangular solves, keyed by their marked results."""
    found = {op: _solve_ending_at(op) for op in graph.ops if role_of(op) in SolverValue.RESULTS}
    return {op: solve for op, solve in found.items() if solve}


def _solve_ending_at(result: Op) -> Solve | None:
    """Walks back from a marked result to its marked inputs, and returns the solve between them.

    Returns None if an input is missing, or if the walk meets the marked result of another solve.
    """
    steps, inputs, pending = dict[Op, None](), dict[str, Op](), list(result.operands)
    while pending:
        if (role := role_of(op := pending.pop())) in SolverValue.INPUTS:
            inputs["triangle" if role in SolverValue.TRIANGLES else role] = op
        elif role:
            return None
        elif op not in steps:
            steps[op] = None
            pending += op.operands
    if role_of(result) == "solution":
        has_inputs = {"right_side", "triangle"} <= {*inputs}
        return Solve([*steps], inputs["right_side"], inputs["triangle"]) if has_inputs else None
    return Solve([*steps], inputs["matrix"], None) if "matrix" in inputs else None


def role_of(op: Op) -> str:
    """Returns the role of a `solver` op, or "" for any other op."""
    return op.operator.role if isinstance(op.operator, SolverValue) else ""


@dataclass(frozen=True)
class System:
    """`matrix @ solution = right_side`, solved in float64 by LU or Cholesky and two triangular solves."""

    #: If the system is solved by Cholesky, only the upper triangle of `matrix` is read, and `pivots` is None.
    matrix: Op
    right_side: Op
    solution: Op
    factors: Op
    pivots: Op | None
    #: The keys (string identifiers) of the system's matrix products. The first key belongs to the factorisation's
    #: largest product, and tuning records its choice for the system under that key.
    keys: tuple[str, ...]


def systems(graph: Graph) -> Iterator[System]:
    """Yields each float64 system whose two triangular solves use the two halves of one factorisation.

    A system is skipped if it holds no matrix product, or if its matrix has a symbolic shape.
    """
    solves = solves_of(graph)
    # Match backwards from the second triangular solve, `U @ solution = middle`, to the first, `L @ middle = b`.
    for solution, second in solves.items():
        middle = _source_with_role(second.input, "solution", Reshape)
        if middle not in solves or not second.triangle or solution.type.dtype != DTYPES["f64"]:
            continue
        first = solves[middle]
        assert first.triangle
        (right_side,), is_lu = first.input.operands, role_of(first.triangle) == "unit_lower"
        role = "lu_factors" if is_lu else "upper_factor"
        factors, other = (_source_with_role(x, role, Broadcast, Transpose) for x in (first.triangle, second.triangle))
        # LU reads both triangles from the same factors, untransposed. Cholesky has only U, and uses its transpose as L.
        halves = [(role_of(x), _is_transposed(x, role)) for x in (first.triangle, second.triangle)]
        matches = halves == [("unit_lower", False) if is_lu else ("lower", True), ("upper", False)]
        # LU, unlike Cholesky, must first have applied its pivots to the right-hand side.
        if factors in solves and factors is other and matches and is_lu == isinstance(right_side.operator, SwapRows):
            products = [
                op for x in (solves[factors], first, second) for op in x.steps if isinstance(op.operator, MatMul)
            ]
            if products and not is_symbolic(factors.type):
                # Put the factorisation's products first, from the largest down.
                own = {*solves[factors].steps}
                products.sort(key=lambda op: op.type.size if op in own else 0, reverse=True)
                keys = tuple(dict.fromkeys(vars(op.operator)["key"] for op in products))
                right_side, pivots = right_side.operands if is_lu else (right_side, None)
                yield System(solves[factors].input.operands[0], right_side, solution, factors, pivots, keys)


def _source_with_role(op: Op, role: str, *views: type) -> Op | None:
    """Returns the marked value with this role that `op` is a view of, or None.

    Only other `solver` marks and views of the classes in `views` may come between the two.
    """
    found = next(
        (x for x in view_chain(op) if role_of(x) == role or not isinstance(x.operator, (SolverValue, *views))), None
    )
    return found if found and role_of(found) == role else None


def _is_transposed(op: Op, role: str) -> bool | None:
    """Whether `op` is the transpose of the marked value with this role. Returns None if a batch axis moves."""
    chain = itertools.takewhile(lambda x: role_of(x) != role, view_chain(op))
    perms = [x.operator.axes for x in chain if isinstance(x.operator, Transpose)]
    return len(perms) % 2 == 1 if all(axes[:-2] == tuple(range(len(axes) - 2)) for axes in perms) else None
