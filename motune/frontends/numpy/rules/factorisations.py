"""Records recursive blocked Cholesky, LU and triangular solves as IR operators, for a batch of float matrices.

The tracing rules for NumPy's and SciPy's solvers use the `Solver` class. Each algorithm halves its matrix until a block
is small enough for one of the IR's unblocked operators, so nearly all the work is in matrix products. It updates one
working array in place, through views of a `Tensor`, the tracer's model of a mutable array. `read()` gives a tensor's
contents as a `Value` of the graph, `write()` replaces them, and `x.then(op, y)` records `op(x, y)`.

The tuner chooses one precision for each *site*, a set of products with the same key. All products with the same `_Role`
in one solver call share a site, at every depth of the recursion, so the tuner's choices also apply at other matrix
sizes.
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
    """What a matrix product does within a solver. Each role is a separate site."""

    #: The trailing update, `A22 -= L21 @ U12`.
    TRAILING = 1
    #: The triangular solve that gives the factor's rows to the right of a diagonal block.
    PANEL = 2
    #: The triangular solves on a right-hand side.
    SOLUTION = 3


class Solver:
    """Records the factorisations and solves of one library call, such as `np.linalg.solve`.

    A factorisation overwrites `a`, and a solve overwrites `b`, so pass a `working_copy` as that argument.
    """

    def __init__(self, recorder: Recorder, operands: Iterable[Tensor]) -> None:
        """Makes a site for each role.

        `operands` are the call's arrays. Their `origins`, the names of the constants that they come from, go into the
        sites' keys, so that one line of code has separate sites for different constant matrices.
        """
        # The two sizes are the largest triangle, and the widest LU panel, that one unblocked operator handles.
        self.recorder, (self._max_triangle, self._max_panel) = recorder, recorder.solver_blocks
        origins = [operand.origins for operand in operands]
        self._products = {role: MatMul(recorder.site_key(origins, role.value)) for role in _Role}

    def cholesky(self, a: Tensor) -> None:
        """Overwrites `a` with its upper Cholesky factor, reading only its upper triangle.

        The upper factor is chosen so that the triangular solves run along rows.
        """
        self._label(a, "matrix")
        self._factor(a)
        self._label(a, "upper_factor")

    def _factor(self, a: Tensor) -> None:
        """Factorises the leading block, solves for the block to its right, updates the trailing block, and recurses."""
        if (n := a.shape[-1]) <= self._max_triangle:
            # The IR's `Cholesky` computes a lower factor.
            transposed_view(a).write(transposed_view(a).read().then(Cholesky()))
            return
        head, tail = _halves(n, self._max_triangle)
        self._factor(_block(a, head, head))
        beside = _block(a, head, tail)
        self._substitute(transposed_view(_block(a, head, head)), beside, TriangularSolve(lower=True), _Role.PANEL)
        self._subtract(_block(a, tail, tail), transposed_view(beside), beside, _Role.TRAILING)
        self._factor(_block(a, tail, tail))
        # The factor is zero below the diagonal.
        _block(a, tail, head).write(self.recorder.literal(0, a.dtype))

    def lu(self, a: Tensor) -> Value:
        """Overwrites `a` with L and U, as LAPACK's `getrf` does, and returns the row that was swapped with each row."""
        rows, columns = a.shape[-2:]
        steps = min(rows, columns)
        # The pivots are kept as a matrix of one row, so that `_block` can slice them.
        pivots = working_copy(self.recorder.literal(0, INDEX).broadcast((*a.shape[:-2], 1, steps)))
        self._label(a, "matrix")
        if steps:
            self._eliminate(a, pivots, range(steps))
        # In a wide matrix, the columns to the right of the square still need the solve with L.
        if columns > steps:
            square, rest = _block(a, range(rows), range(steps)), _block(a, range(rows), range(steps, columns))
            self._substitute(square, rest, TriangularSolve(lower=True, unit=True), _Role.PANEL)
        self._label(a, "lu_factors")
        return pivots.read().squeeze([-2])

    def triangular_solve(self, a: Tensor, b: Tensor, lower: bool, unit: bool = False) -> None:
        """Overwrites `b` with the solution of `a @ x = b`, for a triangular `a` whose batch broadcasts to `b`'s.

        With `unit`, the diagonal of `a` is taken to be all ones.
        """
        # This marks `a` as `_label` does, but on a copy, and says which part is read: "upper" or "unit_lower", say.
        role = ("unit_" if unit else "") + ("lower" if lower else "upper")
        a = working_copy(a.read().then(SolverValue(role)))
        self._label(b, "right_side")
        triangles = a.view(Broadcast((*b.shape[:-2], *a.shape[-2:])))
        self._substitute(triangles, b, TriangularSolve(lower, unit), _Role.SOLUTION)
        self._label(b, "solution")

    def cholesky_solve(self, upper: Tensor, b: Tensor) -> None:
        """Overwrites `b` with the solution of `upper.T @ upper @ x = b`."""
        self.triangular_solve(transposed_view(upper), b, lower=True)
        self.triangular_solve(upper, b, lower=False)

    def lu_solve(self, factors: Tensor, pivots: Value, b: Tensor, transposed: bool = False) -> None:
        """Overwrites `b` with the solution of a system, or of its transpose, from the factors and pivots of `lu`."""
        n, pivots = b.shape[-2], pivots.broadcast(b.shape[:-1])
        if not transposed:
            b.write(b.read().then(SwapRows(), pivots))
            self.triangular_solve(factors, b, lower=True, unit=True)
            self.triangular_solve(factors, b, lower=False)
            return
        self.triangular_solve(transposed_view(factors), b, lower=True)
        self.triangular_solve(transposed_view(factors), b, lower=False, unit=True)
        # The swaps must be undone from last to first, but `SwapRows` applies them from first to last. So the rows and
        # the pivots are reversed before the op, and the rows again after it.
        backwards = Span.of(n, slice(None, None, -1))
        mirrored = b.read().sliced(-2, backwards).then(SwapRows(), n - 1 - pivots.sliced(-1, backwards))
        b.write(mirrored.sliced(-2, backwards))

    def _label(self, a: Tensor, role: str) -> None:
        """Marks `a` as an input or a result of a solver. `role` is the mark's name, and has nothing to do with `_Role`.

        The marks are for the guard, the code that estimates the error of reduced precision at run time. The guard
        models all the ops between an input's mark and a result's mark as a single factorisation or solve.
        """
        a.write(a.read().then(SolverValue(role)))

    def _eliminate(self, a: Tensor, pivots: Tensor, columns: range) -> None:
        """LU-factorises these columns of `a` from the diagonal down, and writes their pivots.

        A *panel* is a strip of columns narrow enough for the unblocked `PanelLU`. Each panel's swaps are applied
        immediately to whole rows of `a`, so no swaps are left to apply afterwards.
        """
        rows = a.shape[-2]
        if len(columns) <= self._max_panel:
            panel = _block(a, range(columns.start, rows), columns)
            factors, swaps = panel.read().results(PanelLU())
            a.write(a.read().then(SwapRows(columns.start), swaps))
            panel.write(factors)
            found = _block(pivots, range(1), columns)
            found.write((swaps + columns.start).reshape(found.shape))
            return
        # Wide strips are split at a multiple of the largest triangle, and narrow strips at a multiple of the widest
        # panel.
        middle = len(
            _halves(len(columns), self._max_triangle if len(columns) > self._max_triangle else self._max_panel)[0]
        )
        head, tail, below = columns[:middle], columns[middle:], range(columns[middle], rows)
        self._eliminate(a, pivots, head)
        beside = _block(a, head, tail)
        self._substitute(_block(a, head, head), beside, TriangularSolve(lower=True, unit=True), _Role.PANEL)
        self._subtract(_block(a, below, tail), _block(a, below, head), beside, _Role.TRAILING)
        self._eliminate(a, pivots, tail)

    def _substitute(self, a: Tensor, b: Tensor, step: TriangularSolve, role: _Role) -> None:
        """Overwrites `b` with the solution of `a @ x = b`, halving the triangle `a` until the unblocked `step` fits."""
        n, columns = a.shape[-1], Span(0, b.shape[-1])
        if n <= self._max_triangle:
            b.write(a.read().then(step, b.read()))
            return
        # Substitution starts at the top of a lower triangle, and at the bottom of an upper triangle.
        first, second = _halves(n, self._max_triangle)[:: 1 if step.lower else -1]
        self._substitute(_block(a, first, first), _block(b, first, columns), step, role)
        self._subtract(_block(b, second, columns), _block(a, second, first), _block(b, first, columns), role)
        self._substitute(_block(a, second, second), _block(b, second, columns), step, role)

    def _subtract(self, target: Tensor, left: Tensor, right: Tensor, role: _Role) -> None:
        """Records `target -= left @ right`, with the product at the site of `role`."""
        product = left.read().then(self._products[role], right.read())
        target.write(target.read() - product)


def working_copy(value: Value) -> Tensor:
    """Returns a new array that holds `value`, and that a `Solver` may overwrite."""
    return Tensor.fresh(value, form=Form.ARRAY)


def transposed_view(a: Tensor) -> Tensor:
    """Returns a view of each matrix's transpose."""
    return a.view(Transpose((*range(a.rank - 2), a.rank - 1, a.rank - 2)))


def diagonal(a: Tensor) -> Value:
    return Diagonal().read(a.read())


def triangle_mask(recorder: Recorder, n: int, lower: bool) -> Value:
    """Returns an n×n mask that is true in one triangle and on the diagonal.

    The graph computes it, since as a constant it would take n² bytes.
    """
    return compare_indices(recorder, "greater_equal" if lower else "less_equal", n)


def compare_indices(recorder: Recorder, function: str, n: int) -> Value:
    """Returns the n×n matrix of `function(row, column)`, for an elementwise function such as "equal"."""
    indices = recorder.literal(np.arange(n, dtype=np.int32))
    return indices.unsqueeze(1).apply(function, indices)


def _block(a: Tensor, rows: range, columns: range | Span) -> Tensor:
    """Returns a view of these rows and columns of each matrix."""
    batch, width = a.shape[:-2], len(columns) if isinstance(columns, range) else columns.size
    starts = (*[0] * len(batch), rows.start, columns.start)
    return a.view(Slice(starts, (*batch, len(rows), width), (1,) * a.rank))


def _halves(n: int, unit: int) -> tuple[range, range]:
    """Splits `range(n)` in two, at the multiple of `unit` nearest the middle."""
    middle = unit * ((n + unit) // (2 * unit))
    return range(middle), range(middle, n)
