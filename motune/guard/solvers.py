"""Estimates the error of a matrix factorisation or a triangular solve, for the run-time accuracy guard.

A blocked solver expands to many ops, which `ErrorModel` passes here together, as a `Solve`. Its `steps` are those ops,
its `input` is the matrix to factorise or the right side, and its `triangle` is the triangular matrix, or None for a
factorisation. `role_of` reads the label that the front end put on such a value, such as "unit_lower".

All the errors made by the steps count as one backward error in the input. How much the matrix magnifies that error, its
*growth*, is estimated in each call by solving the same triangular systems for a few random vectors. Variances and mean
squares are `Quantity` objects: run-time scalars.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from motune.guard.expressions import Expression
from motune.guard.instruments import ZERO, Instruments, Quantity
from motune.guard.sizes import Sizes, squares_of
from motune.ir.analysis.constants import view_chain
from motune.ir.analysis.sites import HELPER_KEY
from motune.ir.analysis.solves import Solve, role_of
from motune.ir.graph import Op
from motune.ir.ops import MatMul, TriangularSolve
from motune.ir.sizes import is_symbolic

#: The number of random vectors, and the block size of their triangular solves. If the program's solves have larger
#: blocks, as on a GPU, that block size is used.
_VECTORS, _BLOCK = 8, 128


@dataclass(frozen=True)
class _Substitution:
    """The record of one triangular solve. In `solve(U, solve(L, b))`, the outer solve reads the inner's record."""

    #: The factorisation that the solve's triangle comes from, if any.
    factors: Op | None
    #: The variance of the right side, including the errors that the solve's steps make.
    variance: Quantity
    #: The random vectors after this solve, and their mean square.
    vectors: Expression
    growth: Quantity


class SolverErrors:
    """Computes the error variances of one graph's factorisations and triangular solves, visited in order.

    `rounding` is the squared relative error that float32 storage adds to a solver's input.
    """

    def __init__(
        self, instruments: Instruments, sizes: Sizes, variance_of: Callable[[Op], Quantity], rounding: Quantity
    ) -> None:
        self._instruments, self._sizes, self._variance_of, self._rounding = instruments, sizes, variance_of, rounding
        #: For each factorisation, the variance of its backward error: the change to the matrix that makes it exact.
        self._backward: dict[Op, Quantity] = {}
        self._substitutions: dict[Op, _Substitution] = {}
        self._growths: dict[tuple[Op, str], tuple[Expression, Quantity]] = {}
        steps = (op.type.shape[-2] for op in instruments.graph.ops if isinstance(op.operator, TriangularSolve))
        self._block = max([_BLOCK, *(n for n in steps if not is_symbolic(n))])

    def variance(self, result: Op, solve: Solve) -> Quantity:
        """Returns the error variance of `result`, the factors or the solution that the ops of `solve` compute."""
        instruments = self._instruments
        # The errors that the solver's matrix products measure, each spread over the entries of the result.
        own = [squares.error * op.type.size / result.type.size for op in solve.steps if (squares := squares_of(op))]
        own.append(instruments.product(self._rounding, self._sizes[solve.input]))
        if solve.triangle:
            return self._of_solution(result, solve, instruments.sum(own))
        self._backward[result] = backward = instruments.sum([self._variance_of(solve.input), *own])
        # A Cholesky factor is one triangle. LU factors are two, whose growths are averaged.
        roles = ["upper"] if role_of(result) == "upper_factor" else ["upper", "unit_lower"]
        growths = (self._growth(result, role, result)[1] * (1 / len(roles)) for role in roles)
        return instruments.product(backward, instruments.sum(growths))

    def _of_solution(self, result: Op, solve: Solve, own: Quantity) -> Quantity:
        """Returns the variance of a triangular solve's result. `own` is the variance that the solve's steps add."""
        instruments, triangle = self._instruments, solve.triangle
        assert triangle
        # An error in the matrix acts like an error in the right side with `leverage` times the variance.
        leverage = self._sizes[result] * triangle.type.shape[-1]
        factors = next((op for op in view_chain(triangle) if op in self._backward), None)
        # The earlier triangular solve whose result is this solve's right side, if there is such a solve.
        first = next((self._substitutions[op] for op in view_chain(solve.input) if op in self._substitutions), None)
        if first and factors and first.factors is factors:
            # The errors of the two factors mostly cancel, so the pair is taken as one solve with the whole matrix.
            growth = instruments.measure(self._solve_triangle(triangle, role_of(triangle), first.vectors), after=result)
            right_side = instruments.sum([first.variance, instruments.product(self._backward[factors], leverage)])
            return instruments.product(instruments.sum([right_side, instruments.quotient(own, first.growth)]), growth)
        variance = instruments.sum([self._variance_of(solve.input), own])
        vectors, growth = self._growth(triangle, role_of(triangle), result)
        self._substitutions[result] = _Substitution(factors, variance, vectors, growth)
        moved = instruments.product(self._variance_of(triangle), leverage)
        return instruments.product(instruments.sum([variance, moved]), growth) if variance or moved else ZERO

    def _growth(self, triangle: Op, role: str, after: Op) -> tuple[Expression, Quantity]:
        """Returns the solution of a triangular system for vectors of random signs, and its mean square."""
        if (triangle, role) not in self._growths:
            shape = (*triangle.type.shape[:-2], min(triangle.type.shape[-2:]), _VECTORS)
            signs = np.random.default_rng(0).choice(np.array([-1, 1], triangle.type.dtype), shape[-2:])
            side = self._instruments.expression(triangle).builder
            vectors = self._solve_triangle(triangle, role, Expression(side, side.constant(signs)).broadcast(shape))
            self._growths[triangle, role] = vectors, self._instruments.measure(vectors, after)
        return self._growths[triangle, role]

    def _solve_triangle(self, triangle: Op, role: str, vectors: Expression) -> Expression:
        """Adds the ops of a blocked triangular solve for `vectors`, and returns the solution.

        `role` says which half of `triangle` is read, and whether its diagonal is taken as ones, as in "unit_lower".
        """
        matrix, (*batch, n, _) = self._instruments.expression(triangle), vectors.op.type.shape
        step, x = TriangularSolve(role.endswith("lower"), role.startswith("unit")), vectors.cast(triangle.type.dtype)
        columns = range(_VECTORS)

        def block(of: Expression, rows: range, columns: range) -> Expression:
            return of.sliced(-2, rows).sliced(-1, columns)

        for start in range(0, n, self._block)[:: 1 if step.lower else -1]:
            rows = range(start, min(start + self._block, n))
            part, solved = block(x, rows, columns), range(start) if step.lower else range(rows.stop, n)
            if solved:
                # `HELPER_KEY` marks a helper product, whose precision is not tuned.
                part -= block(matrix, rows, solved).then(MatMul(HELPER_KEY), block(x, solved, columns))
            x = x.updated((*[0] * len(batch), start, 0), block(matrix, rows, rows).then(step, part))
        return x
