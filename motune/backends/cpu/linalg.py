"""Emits and plans the CPU kernels for the unblocked parts of Cholesky, LU and triangular solves.

Large factorisations are split into matrix products and these small pieces when a program is traced. Lowering calls the
`plan_` functions, which return *steps*: launches of a kernel as parallel tasks. All kernels work in place, with SIMD
vectors along a matrix's contiguous axis. Their arguments (a *record*) end with the batch's extents and strides, from
which `batch.advance` finds a task's matrix. A `Step` is built from a kernel, the number of tasks, the estimated cycles
of one task, and the record.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from motune.backends.cpu.isa import Isa
from motune.backends.cpu.schedule import Step
from motune.backends.cpu.tasks import Reader, Task, TaskKernel, batch_words, split_index
from motune.backends.llvm.emitter import Emitter, Variable, fold, multiply_add
from motune.backends.llvm.values import I64, Pointer, Value, integer_like
from motune.backends.tensors import Tensor
from motune.ir.ops import Slice, TriangularSolve
from motune.ir.sizes import ceil_div, minimum, typical
from motune.ir.types import DType

#: The number of rows that a triangular solve keeps in registers at once.
SOLVED_TOGETHER = 4
#: The number of columns in one task of a row swap.
SWAPPED_COLUMNS = 2048


@dataclass(frozen=True)
class Factor(TaskKernel):
    """Computes the lower Cholesky factor of a dense matrix in Fortran order, column by column, one matrix per task.

    It zeroes the upper triangle. A pivot that is not positive stays on the diagonal as it is.
    """

    dtype: DType

    def __str__(self) -> str:
        return "cholesky"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        (address, n), batch, lanes = record.words(2), record.walk(1), self.isa.lanes(self.dtype)
        matrix = batch.advance([address], task.index)[0].pointer(self.dtype)
        with e.range(0, n) as j:
            column = matrix + j * n
            for row, mask in e.strips(j, lanes):
                (column + row).store(e.constant(0, self.dtype, lanes), mask)
            for row, mask in e.strips(n - j, lanes):
                rest = e.variable((column + j + row).load(lanes, mask))
                with e.range(0, j) as k:
                    earlier = matrix + k * n + j
                    rest.value = multiply_add((earlier + row).load(lanes, mask), -earlier[0], rest.value)
                (column + j + row).store(rest.value, mask)
            root = (column[j] > 0).select(column[j].intrinsic("sqrt"), column[j])
            _divide(e, column + j, n - j, root, lanes)
            column[j] = root


def plan_cholesky(isa: Isa, a: Tensor) -> list[Step]:
    n = a.shape[-1]
    return (
        [Step(Factor(isa, a.dtype), _batch_size(a), n * n * n // 8, (a.address, n, *batch_words(a)))] if a.size else []
    )


@dataclass(frozen=True)
class Substitute(TaskKernel):
    """Solves a lower triangular system by forward substitution, for one strip of the right-hand side per task.

    A *strip* is a few SIMD vectors of neighbouring columns. The solved rows are also copied to the thread's scratch
    memory, where they are dense.
    """

    dtype: DType
    #: The strip's width in SIMD vectors.
    vectors: int
    #: Whether the diagonal is taken to be all ones.
    is_unit: bool

    def __str__(self) -> str:
        return "triangular-solve"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        a, a_row_stride, a_column_stride, x, x_stride, n, columns = record.words(7)
        batch, lanes = record.walk(2), self.isa.lanes(self.dtype)
        item, first, width = split_index(task.index, columns, e.constant(self.vectors * lanes))
        a, x = batch.advance([a, x], item)
        strip, solved = x.pointer(self.dtype) + first, task.scratch.pointer(self.dtype)
        starts = range(0, self.vectors * lanes, lanes)
        masks = {start: e.first_lanes(width - start, lanes) for start in starts}

        def entry(row: Value, column: Value) -> Value:
            return (a + row * a_row_stride + column * a_column_stride).pointer(self.dtype)[0]

        def eliminate(k: Value, top: Value, rests: list[list[Variable]]) -> None:
            """Subtracts the multiples of solved row k from `rests`, the partly solved rows from `top` on."""
            known = [(solved + k * starts.stop + start).load(lanes) for start in starts]
            for i, row in enumerate(rests):
                for rest, vector in zip(row, known, strict=True):
                    rest.value = multiply_add(vector, -entry(top + i, k), rest.value)

        # Rows are solved in groups of `SOLVED_TOGETHER`, and those left over one by one.
        whole = n & -SOLVED_TOGETHER
        for begin, end, together in ((e.constant(0), whole, SOLVED_TOGETHER), (whole, n, 1)):
            with e.range(begin, end, together) as top:
                rows = [strip.offset((top + i) * x_stride) for i in range(together)]
                rests = [[e.variable((row + start).load(lanes, masks[start])) for start in starts] for row in rows]
                with e.range(0, top) as k:
                    eliminate(k, top, rests)
                for i, row in enumerate(rows):
                    for start, rest in zip(starts, rests[i], strict=True):
                        vector = rest.value if self.is_unit else rest.value / entry(top + i, top + i)
                        (row + start).store(vector, masks[start])
                        solved[(top + i) * starts.stop + start] = vector
                    eliminate(top + i, top + i + 1, rests[i + 1 :])


def plan_triangular_solve(isa: Isa, solve: TriangularSolve, a: Tensor, x: Tensor) -> list[Step]:
    """Plans `x = a⁻¹ x`. An upper triangle is solved as a lower one, by reversing its rows and columns."""
    if not x.size:
        return []
    if not solve.lower:
        a, x = _reversed(_reversed(a, -1), -2), _reversed(x, -2)
    (n, columns), lanes = x.shape[-2:], isa.lanes(x.dtype)
    # A strip is as wide as a matrix product's register tile, unless the columns fit one vector. `typical` gives a
    # representative value for a size that is known only at run time.
    vectors = 1 if typical(columns) <= lanes else isa.tile[1]
    record = (a.address, *a.strides[-2:], x.address, x.strides[-2], n, columns, *batch_words(a, x))
    tasks = _batch_size(x) * ceil_div(columns, vectors * lanes)
    kernel = Substitute(isa, x.dtype, vectors, solve.unit)
    return [Step(kernel, tasks, n * n * vectors // 2, record, scratch=n * vectors * isa.vector_bytes)]


@dataclass(frozen=True)
class Eliminate(TaskKernel):
    """Computes the LU factors, with partial pivoting, of a dense panel in Fortran order, one panel per task."""

    dtype: DType

    def __str__(self) -> str:
        return "panel-lu"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        (*addresses, rows, columns), batch, lanes = record.words(4), record.walk(2), self.isa.lanes(self.dtype)
        panel_address, pivots = batch.advance(addresses, task.index)
        panel = panel_address.pointer(self.dtype)
        with e.range(0, columns) as j:
            diagonal, below = panel + j * rows + j, rows - j - 1
            pivots.pointer(I64)[j] = chosen = j + self._pivot_index(e, diagonal, rows - j)
            with e.range(0, columns) as k:
                column = panel + k * rows
                column[j], column[chosen] = column[chosen], column[j]
            # A zero pivot is replaced by 1 as the divisor, which leaves the column below it unchanged.
            _divide(e, diagonal + 1, below, (diagonal[0] == 0).select(1, diagonal[0]), lanes)
            with e.range(j + 1, columns) as k:
                column = panel + k * rows + j
                factor = -column[0]
                for row, mask in e.strips(below, lanes):
                    multipliers, old = ((x + 1 + row).load(lanes, mask) for x in (diagonal, column))
                    (column + 1 + row).store(multiply_add(multipliers, factor, old), mask)

    def _pivot_index(self, e: Emitter, column: Pointer, count: Value) -> Value:
        """Returns the index of the first element with the largest magnitude. A NaN counts as 0."""
        lanes, integer = self.isa.lanes(self.dtype), integer_like(self.dtype)
        # Each lane tracks the largest magnitude that it has seen, and the first index at which it saw it.
        largest, where = e.variable(e.constant(0, self.dtype, lanes)), e.variable(e.constant(0, integer, lanes))
        for start, mask in e.strips(count, lanes):
            magnitudes = abs((column + start).load(lanes, mask))
            where.value = (magnitudes > largest.value).select(e.iota(lanes, integer) + start.cast(integer), where.value)
            largest.value = magnitudes.max(largest.value)
        is_largest = largest.value == fold(largest.value, Value.max)
        return fold(is_largest.select(where.value, count.cast(integer)), Value.min).cast(I64)


def plan_panel_lu(isa: Isa, panel: Tensor, pivots: Tensor) -> list[Step]:
    rows, columns = panel.shape[-2:]
    record = (panel.address, pivots.address, rows, columns, *batch_words(panel, pivots.with_unit_axis(-1)))
    cycles = rows * columns * columns // 4
    return [Step(Eliminate(isa, panel.dtype), _batch_size(panel), cycles, record)] if panel.size else []


@dataclass(frozen=True)
class Swap(TaskKernel):
    """Applies LU's row interchanges: swaps row i with row `pivots[i]` for each i in turn, on a strip of columns."""

    dtype: DType

    def __str__(self) -> str:
        return "swap-rows"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        *addresses, stride, rows, columns, count = record.words(6)
        batch, lanes = record.walk(2), self.isa.lanes(self.dtype)
        item, first, width = split_index(task.index, columns, e.constant(SWAPPED_COLUMNS))
        matrix, pivots = batch.advance(addresses, item)
        with e.range(0, count) as row:
            other = pivots.pointer(I64)[row].min(rows - 1).max(0)
            pair = [(matrix + index * stride).pointer(self.dtype) + first for index in (row, other)]
            for column, mask in e.strips((row == other).select(0, width), lanes):
                vectors = [(start + column).load(lanes, mask) for start in pair]
                for start, vector in zip(pair, reversed(vectors), strict=True):
                    (start + column).store(vector, mask)


def plan_swap_rows(isa: Isa, a: Tensor, pivots: Tensor, start: int) -> list[Step]:
    """Plans the swaps of row `start + i` with row `start + pivots[i]`."""
    (rows, columns), stride, count = a.shape[-2:], a.strides[-2], pivots.shape[-1]
    sizes, batch = (stride, rows - start, columns, count), batch_words(a, pivots.with_unit_axis(-1))
    tasks, cycles = _batch_size(a) * ceil_div(columns, SWAPPED_COLUMNS), count * minimum(columns, SWAPPED_COLUMNS)
    return [Step(Swap(isa, a.dtype), tasks, cycles, (a.address + start * stride, pivots.address, *sizes, *batch))]


def _divide(e: Emitter, values: Pointer, count: Value, divisor: Value, lanes: int) -> None:
    """Emits the division of `count` contiguous values by a scalar, in place."""
    for index, mask in e.strips(count, lanes):
        (values + index).store((values + index).load(lanes, mask) / divisor, mask)


def _batch_size(matrices: Tensor) -> int:
    return math.prod(matrices.shape[:-2])


def _reversed(x: Tensor, axis: int) -> Tensor:
    """Returns a view that runs backwards along one axis."""
    starts, steps = [0] * len(x.shape), [1] * len(x.shape)
    starts[axis], steps[axis] = x.shape[axis] - 1, -1
    return x.sliced(Slice(tuple(starts), x.shape, tuple(steps)))
