"""Gathers, and the unblocked steps of factorisations. Every tensor here is dense, and may be a batch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from motune.backends.cuda.kernels import GridKernel
from motune.backends.cuda.steps import Launch, Step
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import I64, Pointer, Value
from motune.backends.tensors import Tensor
from motune.ir.ops import TriangularSolve
from motune.ir.types import DType


@dataclass(frozen=True)
class _Block(GridKernel):
    """Its words are two addresses, two sizes and a position, as each kind has them."""

    dtype: DType

    def __str__(self) -> str:
        return type(self).__name__.lower()

    @property
    def words(self) -> int:
        return 5


def _less_products(e: Emitter, value: Value, x: Pointer, y: Pointer, y_stride: Value | int, count: Value) -> Value:
    rest = e.variable(value)
    with e.range(0, count) as k:
        rest.value -= x[k] * y[k * y_stride]
    return rest.value


@dataclass(frozen=True)
class Take(_Block):
    """A thread for each element of the result."""

    def emit_thread(self, e: Emitter, index: Value, words: Iterator[Value]) -> None:
        result, table, items, size, indices = words
        item = indices.pointer(I64)[index // size].min(items - 1).max(0)
        result.pointer(self.dtype)[index] = table.pointer(self.dtype)[item * size + index % size]


@dataclass(frozen=True)
class CholeskyColumn(_Block):
    """A thread for each row. Each works the pivot out for itself."""

    def emit_thread(self, e: Emitter, index: Value, words: Iterator[Value]) -> None:
        factor, source, n, _, j = words
        i, start = index % n, index // n * n * n
        a, row, pivot_row = (
            source.pointer(self.dtype) + start,
            *(factor.pointer(self.dtype) + (start + x * n) for x in (i, j)),
        )
        pivot = _less_products(e, a[j * n + j], pivot_row, pivot_row, 1, j)
        root = (pivot > 0).select(pivot.intrinsic("sqrt"), pivot)
        below = _less_products(e, a[i * n + j], row, pivot_row, 1, j) / root
        row[j] = (i < j).select(0, (i == j).select(root, below))


@dataclass(frozen=True)
class Solve(_Block):
    """A thread for each column of the right side, which it overwrites."""

    solve: TriangularSolve

    def emit_thread(self, e: Emitter, index: Value, words: Iterator[Value]) -> None:
        sides, matrices, n, columns, _ = words
        item = index // columns
        x, a = (
            sides.pointer(self.dtype) + (item * n * columns + index % columns),
            matrices.pointer(self.dtype) + item * n * n,
        )
        with e.range(0, n) as done:
            i = done if self.solve.lower else n - 1 - done
            first = i.like(0) if self.solve.lower else i + 1
            rest = _less_products(e, x[i * columns], a + (i * n + first), x + first * columns, columns, done)
            x[i * columns] = rest if self.solve.unit else rest / a[i * n + i]


@dataclass(frozen=True)
class Pivot(_Block):
    """A thread for each matrix finds column j's pivot, and swaps its row up."""

    def emit_thread(self, e: Emitter, index: Value, words: Iterator[Value]) -> None:
        panels, pivots, rows, columns, j = words
        a = panels.pointer(self.dtype) + index * rows * columns
        best, largest = e.variable(j), e.variable(e.constant(0, self.dtype))
        with e.range(j, rows) as i:
            size = abs(a[i * columns + j])
            best.value, largest.value = (size > largest.value).select(i, best.value), size.max(largest.value)
        pivots.pointer(I64)[index * columns + j] = best.value
        with e.range(0, columns) as k:
            a[j * columns + k], a[best.value * columns + k] = a[best.value * columns + k], a[j * columns + k]


@dataclass(frozen=True)
class Eliminate(_Block):
    """A thread for each row."""

    def emit_thread(self, e: Emitter, index: Value, words: Iterator[Value]) -> None:
        panels, _, rows, columns, j = words
        row, pivot_row = (panels.pointer(self.dtype) + x * columns for x in (index, index // rows * rows + j))
        with e.when(index % rows > j):
            row[j] = factor = row[j] / (pivot_row[j] == 0).select(1, pivot_row[j])
            with e.range(j + 1, columns) as k:
                row[k] -= factor * pivot_row[k]


@dataclass(frozen=True)
class Swap(_Block):
    """A thread for each column. It takes one more word: how many rows of each matrix come before those that move."""

    @property
    def words(self) -> int:
        return 6

    def emit_thread(self, e: Emitter, index: Value, words: Iterator[Value]) -> None:
        matrices, pivots, rows, columns, count, start = words
        item = index // columns
        column = matrices.pointer(self.dtype) + ((item * rows + start) * columns + index % columns)
        with e.range(0, count) as i:
            other = pivots.pointer(I64)[item * count + i].min(rows - start - 1).max(0)
            column[i * columns], column[other * columns] = column[other * columns], column[i * columns]


def plan_take(result: Tensor, table: Tensor, indices: Tensor) -> list[Step]:
    words = result.size, result.address, table.address, table.shape[0], math.prod(table.shape[1:]), indices.address
    return [Launch(Take(result.dtype), words)]


def plan_cholesky(factor: Tensor, a: Tensor) -> list[Step]:
    n, threads = a.shape[-1], math.prod(a.shape[:-1])
    return [Launch(CholeskyColumn(a.dtype), (threads, factor.address, a.address, n, n, j)) for j in range(n)]


def plan_solve(solve: TriangularSolve, x: Tensor, a: Tensor) -> list[Step]:
    *batch, n, columns = x.shape
    return [Launch(Solve(x.dtype, solve), (math.prod(batch) * columns, x.address, a.address, n, columns, 0))]


def plan_panel_lu(panel: Tensor, pivots: Tensor) -> list[Step]:
    *batch, rows, columns = panel.shape
    return [
        Launch(kernel(panel.dtype), (math.prod(batch) * threads, panel.address, pivots.address, rows, columns, j))
        for j in range(columns)
        for kernel, threads in ((Pivot, 1), (Eliminate, rows))
    ]


def plan_swap_rows(a: Tensor, pivots: Tensor, start: int) -> list[Step]:
    *batch, rows, columns = a.shape
    words = math.prod(batch) * columns, a.address, pivots.address, rows, columns, pivots.shape[-1], start
    return [Launch(Swap(a.dtype), words)]
