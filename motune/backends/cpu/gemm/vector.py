"""Emits the kernels for vector-matrix products (GEMV) that round nothing, and so run at full precision.

Each element of the matrix is used once, so packing it would cost more than the product, and packing a constant ahead of
time would gain nothing. These kernels read it in place, several rows side by side to keep more reads from memory in
flight. `plan.py` chooses them. A "row" is a contiguous run of the matrix in memory, and `depth` is the length of K, the
axis that is summed over.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, NamedTuple

from motune.backends.cpu.tasks import Reader, Task, TaskKernel, W, split_index
from motune.backends.llvm.emitter import Emitter, fold, multiply_add
from motune.backends.llvm.values import Pointer, Value
from motune.ir.types import DType

#: The number of matrix rows that are read side by side.
ROWS_TOGETHER = 8
#: The most vectors that share one pass over a matrix, such as the query heads that share one cached key head in
#: attention. With several vectors, half as many rows are read side by side.
MOST_VECTORS = 4

_Vectors = list[Pointer]


class VectorProduct(NamedTuple, Generic[W]):
    """The kernel's arguments, which the batch's extents and strides follow. `x` is the input and `y` the output.

    Both vectors and the matrix's rows are contiguous.
    """

    y: W
    x: W
    matrix: W
    row_stride: W
    #: The lengths of `y` and of `x`.
    outputs: W
    depth: W
    outputs_per_task: W
    #: The bytes from one vector to the next, where several share the matrix.
    y_stride: W
    x_stride: W


@dataclass(frozen=True)
class MatrixVector(TaskKernel):
    """Multiplies one or a few vectors by a matrix. A parallel task computes a range of the outputs."""

    dtype: DType
    #: Whether K runs along the matrix's rows, which makes each output a dot product.
    dots_rows: bool
    #: The number of rows that are read side by side, and of vectors that share the matrix.
    together: int
    vectors: int = 1

    def __str__(self) -> str:
        return "gemv-dot" if self.dots_rows else "gemv-axpy"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        job, batch = record.record(VectorProduct), record.walk(3)
        item, first, outputs = split_index(task.index, job.outputs, job.outputs_per_task)
        y, x, matrix = (address.pointer(self.dtype) for address in batch.advance(job[:3], item))
        ys = [(y + first).offset(n * job.y_stride) for n in range(self.vectors)]
        xs = [x.offset(n * job.x_stride) for n in range(self.vectors)]
        if self.dots_rows:
            self._dot_rows(e, ys, xs, matrix.offset(first * job.row_stride), job._replace(outputs=outputs))
        else:
            self._add_rows(e, ys, xs, matrix + first, job._replace(outputs=outputs))

    def _dot_rows(self, e: Emitter, ys: _Vectors, xs: _Vectors, matrix: Pointer, job: VectorProduct[Value]) -> None:
        """Computes each output as the dot product of one row with `x`."""
        lanes = self.isa.lanes(self.dtype)
        with e.range(0, job.outputs, self.together) as first:
            # Past the end, the last row is done again.
            numbers = [(first + n).min(job.outputs - 1) for n in range(self.together)]
            rows = [matrix.offset(number * job.row_stride) for number in numbers]
            sums = [[e.variable(e.constant(0, self.dtype, lanes)) for _ in xs] for _ in rows]
            for k, mask in e.strips(job.depth, lanes):
                factors = [(x + k).load(lanes, mask) for x in xs]
                for row, totals in zip(rows, sums, strict=True):
                    entries = (row + k).load(lanes, mask)
                    for factor, total in zip(factors, totals, strict=True):
                        total.value = multiply_add(entries, factor, total.value)
            for number, totals in zip(numbers, sums, strict=True):
                for y, total in zip(ys, totals, strict=True):
                    y[number] = fold(total.value, Value.__add__)

    def _add_rows(self, e: Emitter, ys: _Vectors, xs: _Vectors, matrix: Pointer, job: VectorProduct[Value]) -> None:
        """Computes `y` as the sum of the rows, each times its element of `x` (AXPY)."""
        lanes = self.isa.lanes(self.dtype)
        zero = e.constant(0, self.dtype, lanes)
        for column, mask in e.strips(job.outputs, lanes):
            for y in ys:
                (y + column).store(zero, mask)
        # Rows are added `together` at a time, and those left over one by one.
        whole = job.depth & -self.together
        for start, stop, together in ((e.constant(0), whole, self.together), (whole, job.depth, 1)):
            with e.range(start, stop, together) as k:
                rows = [matrix.offset((k + n) * job.row_stride) for n in range(together)]
                factors = [[x[k + n] for n in range(together)] for x in xs]
                for column, mask in e.strips(job.outputs, lanes):
                    entries = [(row + column).load(lanes, mask) for row in rows]
                    for y, own in zip(ys, factors, strict=True):
                        total = zero
                        for entry, factor in zip(entries, own, strict=True):
                            total = multiply_add(entry, factor, total)
                        (y + column).store((y + column).load(lanes, mask) + total, mask)
