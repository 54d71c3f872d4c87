"""Finds factorisations and substitutions by their `solver` marks, and the linear systems that they solve together."""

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
    """The ops between a solver's marked result and its marked inputs."""

    steps: list[Op]
    #: The matrix or the right side, and a substitution's triangle.
    input: Op
    triangle: Op | None


def solves_of(graph: Graph) -> dict[Op, Solve]:
    """By their results."""
    found = {op: _solve(op) for op in graph.ops if role_of(op) in SolverValue.RESULTS}
    return {op: solve for op, solve in found.items() if solve}


def _solve(result: Op) -> Solve | None:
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
        is_whole = {"right_side", "triangle"} <= {*inputs}
        return Solve([*steps], inputs["right_side"], inputs["triangle"]) if is_whole else None
    return Solve([*steps], inputs["matrix"], None) if "matrix" in inputs else None


def role_of(op: Op) -> str:
    return op.operator.role if isinstance(op.operator, SolverValue) else ""


@dataclass(frozen=True)
class System:
    """`matrix @ solution = right_side`, solved in float64 by a factorisation and two substitutions."""

    #: A Cholesky factorisation has no pivots, and reads only the upper triangle of this.
    matrix: Op
    right_side: Op
    solution: Op
    factors: Op
    pivots: Op | None
    #: The keys of its sites. The first is that of the largest product, and names the system in a plan.
    keys: tuple[str, ...]


def systems(graph: Graph) -> Iterator[System]:
    solves = solves_of(graph)
    for solution, second in solves.items():
        middle = _behind(second.input, "solution", Reshape)
        if middle not in solves or not second.triangle or solution.type.dtype != DTYPES["f64"]:
            continue
        first = solves[middle]
        assert first.triangle
        (right_side,), is_lu = first.input.operands, role_of(first.triangle) == "unit_lower"
        role = "lu_factors" if is_lu else "upper_factor"
        factors, other = (_behind(x, role, Broadcast, Transpose) for x in (first.triangle, second.triangle))
        halves = [(role_of(x), _is_transposed(x, role)) for x in (first.triangle, second.triangle)]
        is_whole = halves == [("unit_lower", False) if is_lu else ("lower", True), ("upper", False)]
        if factors in solves and factors is other and is_whole and is_lu == isinstance(right_side.operator, SwapRows):
            products = [
                op for x in (solves[factors], first, second) for op in x.steps if isinstance(op.operator, MatMul)
            ]
            if products and not is_symbolic(factors.type):
                own = {*solves[factors].steps}
                products.sort(key=lambda op: op.type.size if op in own else 0, reverse=True)
                keys = tuple(dict.fromkeys(vars(op.operator)["key"] for op in products))
                right_side, pivots = right_side.operands if is_lu else (right_side, None)
                yield System(solves[factors].input.operands[0], right_side, solution, factors, pivots, keys)


def _behind(op: Op, role: str, *views: type) -> Op | None:
    """The value with this role that an op is a view of, if only these kinds of view come between."""
    found = next(
        (x for x in view_chain(op) if role_of(x) == role or not isinstance(x.operator, (SolverValue, *views))), None
    )
    return found if found and role_of(found) == role else None


def _is_transposed(op: Op, role: str) -> bool | None:
    """Whether the matrices are, on the way from the value with this role. None if other axes move."""
    chain = itertools.takewhile(lambda x: role_of(x) != role, view_chain(op))
    turns = [x.operator.axes for x in chain if isinstance(x.operator, Transpose)]
    return len(turns) % 2 == 1 if all(axes[:-2] == tuple(range(len(axes) - 2)) for axes in turns) else None
