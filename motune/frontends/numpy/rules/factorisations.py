"""Blocked factorisations and substitutions, for a batch of float matrices.

Each halves its matrix until a block is small enough for one of the IR's unblocked steps, so nearly all the work is
in products. They update one working array in place. The products that play one role in one call of a solver are one
site at every depth of the recursion, so a plan holds at other sizes.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable

import numpy as np

from motune.frontends.numpy.indirect import Diagonal
from motune.frontends.numpy.recorder import Recorder
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.builder import Value
from motune.ir.ops import Broadcast, Cholesky, MatMul, PanelLU, Slice, SolverValue, SwapRows, Transpose, TriangularSolve
from motune.ir.sizes import Span
from motune.ir.types import INDEX


class _Role(enum.IntEnum):
    #: The trailing update, `A22 -= L21 @ U12`.
    TRAILING = 1
    #: The substitution that gives the factor's rows beside a diagonal block.
    PANEL = 2
    #: The substitutions on a right-hand side.
    SOLUTION = 3


class Solver:
    """The algorithms of one call. Each overwrites the argument that its docstring names, so pass a `working_copy`."""

    def __init__(self, recorder: Recorder, operands: Iterable[Tensor]) -> None:
        self.recorder, (self._triangle, self._panel) = recorder, recorder.solver_blocks
        origins = [operand.origins for operand in operands]
        self._products = {role: MatMul(recorder.site_key(origins, role.value)) for role in _Role}

    def cholesky(self, a: Tensor) -> None:
        """Make `a` the upper factor of its upper triangle. Upper, so that the substitutions run along rows."""
        self._label(a, "matrix")
        self._factor(a)
        self._label(a, "upper_factor")

    def _factor(self, a: Tensor) -> None:
        if (n := a.shape[-1]) <= self._triangle:
            flipped(a).write(flipped(a).read().then(Cholesky()))
            return
        head, tail = _halves(n, self._triangle)
        self._factor(_block(a, head, head))
        beside = _block(a, head, tail)
        self._substitute(flipped(_block(a, head, head)), beside, TriangularSolve(lower=True), _Role.PANEL)
        self._subtract(_block(a, tail, tail), flipped(beside), beside, _Role.TRAILING)
        self._factor(_block(a, tail, tail))
        _block(a, tail, head).write(self.recorder.literal(0, a.dtype))

    def lu(self, a: Tensor) -> Value:
        """Make `a` both factors, as LAPACK's `getrf` does, and give the row that was swapped with each row."""
        rows, columns = a.shape[-2:]
        steps = min(rows, columns)
        pivots = working_copy(self.recorder.literal(0, INDEX).broadcast((*a.shape[:-2], 1, steps)))
        self._label(a, "matrix")
        if steps:
            self._eliminate(a, pivots, range(steps))
        if columns > steps:
            square, rest = _block(a, range(rows), range(steps)), _block(a, range(rows), range(steps, columns))
            self._substitute(square, rest, TriangularSolve(lower=True, unit=True), _Role.PANEL)
        self._label(a, "lu_factors")
        return pivots.read().squeeze([-2])

    def triangular_solve(self, a: Tensor, b: Tensor, lower: bool, unit: bool = False) -> None:
        """Make `b` the solution. The batch of `a` broadcasts to that of `b`."""
        role = "unit_" * unit + ("lower" if lower else "upper")
        a = working_copy(a.read().then(SolverValue(role)))
        self._label(b, "right_side")
        triangles = a.view(Broadcast((*b.shape[:-2], *a.shape[-2:])))
        self._substitute(triangles, b, TriangularSolve(lower, unit), _Role.SOLUTION)
        self._label(b, "solution")

    def cholesky_solve(self, upper: Tensor, b: Tensor) -> None:
        self.triangular_solve(flipped(upper), b, lower=True)
        self.triangular_solve(upper, b, lower=False)

    def lu_solve(self, factors: Tensor, pivots: Value, b: Tensor, transposed: bool = False) -> None:
        n, pivots = b.shape[-2], pivots.broadcast(b.shape[:-1])
        if not transposed:
            b.write(b.read().then(SwapRows(), pivots))
            self.triangular_solve(factors, b, lower=True, unit=True)
            self.triangular_solve(factors, b, lower=False)
            return
        self.triangular_solve(flipped(factors), b, lower=True)
        self.triangular_solve(flipped(factors), b, lower=False, unit=True)
        # The swaps are undone from the last to the first, which is their usual order with the rows upside down.
        backwards = Span.of(n, slice(None, None, -1))
        mirrored = b.read().sliced(-2, backwards).then(SwapRows(), n - 1 - pivots.sliced(-1, backwards))
        b.write(mirrored.sliced(-2, backwards))

    def _label(self, a: Tensor, role: str) -> None:
        """Marks where the solver begins or ends, so that the guard can treat its many steps as one."""
        a.write(a.read().then(SolverValue(role)))

    def _eliminate(self, a: Tensor, pivots: Tensor, columns: range) -> None:
        """Factorise these columns from the diagonal down. Each swap moves whole rows, so none is left to do."""
        rows = a.shape[-2]
        if len(columns) <= self._panel:
            panel = _block(a, range(columns.start, rows), columns)
            factors, swaps = panel.read().results(PanelLU())
            a.write(a.read().then(SwapRows(columns.start), swaps))
            panel.write(factors)
            found = _block(pivots, range(1), columns)
            found.write((swaps + columns.start).reshape(found.shape))
            return
        middle = len(_halves(len(columns), self._triangle if len(columns) > self._triangle else self._panel)[0])
        head, tail, below = columns[:middle], columns[middle:], range(columns[middle], rows)
        self._eliminate(a, pivots, head)
        beside = _block(a, head, tail)
        self._substitute(_block(a, head, head), beside, TriangularSolve(lower=True, unit=True), _Role.PANEL)
        self._subtract(_block(a, below, tail), _block(a, below, head), beside, _Role.TRAILING)
        self._eliminate(a, pivots, tail)

    def _substitute(self, a: Tensor, b: Tensor, step: TriangularSolve, role: _Role) -> None:
        n, columns = a.shape[-1], Span(0, b.shape[-1])
        if n <= self._triangle:
            b.write(a.read().then(step, b.read()))
            return
        first, second = _halves(n, self._triangle)[:: 1 if step.lower else -1]
        self._substitute(_block(a, first, first), _block(b, first, columns), step, role)
        self._subtract(_block(b, second, columns), _block(a, second, first), _block(b, first, columns), role)
        self._substitute(_block(a, second, second), _block(b, second, columns), step, role)

    def _subtract(self, target: Tensor, left: Tensor, right: Tensor, role: _Role) -> None:
        product = left.read().then(self._products[role], right.read())
        target.write(target.read() - product)


def working_copy(value: Value) -> Tensor:
    return Tensor.fresh(value, form=Form.ARRAY)


def flipped(a: Tensor) -> Tensor:
    """A view of each matrix's transpose."""
    return a.view(Transpose((*range(a.rank - 2), a.rank - 1, a.rank - 2)))


def diagonal(a: Tensor) -> Value:
    return Diagonal().read(a.read())


def triangle_mask(recorder: Recorder, n: int, lower: bool) -> Value:
    """True in one triangle and on the diagonal. It is computed, since as a constant it would take n² bytes."""
    return compare_indices(recorder, "greater_equal" if lower else "less_equal", n)


def compare_indices(recorder: Recorder, function: str, n: int) -> Value:
    """`function(row, column)` over a square."""
    indices = recorder.literal(np.arange(n, dtype=np.int32))
    return indices.unsqueeze(1).apply(function, indices)


def _block(a: Tensor, rows: range, columns: range | Span) -> Tensor:
    batch, width = a.shape[:-2], len(columns) if isinstance(columns, range) else columns.size
    starts = (*[0] * len(batch), rows.start, columns.start)
    return a.view(Slice(starts, (*batch, len(rows), width), (1,) * a.rank))


def _halves(n: int, unit: int) -> tuple[range, range]:
    """Two ranges that meet at the multiple of `unit` nearest the middle."""
    middle = unit * ((n + unit) // (2 * unit))
    return range(middle), range(middle, n)
