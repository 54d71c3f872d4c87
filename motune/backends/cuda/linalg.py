"""Plans and emits the GPU's unblocked linear algebra: Cholesky, panel LU, triangular solves and row swaps.

The front end breaks a large factorisation into these ops and matrix products. An op on one matrix goes to cuSOLVER, or
to cuBLAS's `trsm`. A batch goes to the kernels here, in one launch. Those kernels also redo a single matrix on which
cuSOLVER fails, because cuSOLVER does not specify what it leaves in such a matrix, and the program's run-time checks
read it to detect the failure. `info` is cuSOLVER's status, which is 0 after a success. A kernel's *words* are its
64-bit arguments.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from motune.backends.cuda.kernels import Block, Kernel
from motune.backends.cuda.steps import Factorise, Launch, Trsm, Words, blocks_for, layout_of, stacked
from motune.backends.cuda.sweeps import Draft
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import I32, I64, Pointer, Value
from motune.backends.tensors import Tensor
from motune.backends.work import Formula
from motune.backends.writer import Writer
from motune.ir.graph import Op
from motune.ir.ops import Cast, Elementwise, Select, TriangularSolve
from motune.ir.types import DType, TensorType

#: The formula that zeroes the upper triangle. Its operands are the column index, the row index, the entry and 0.
_LOWER_TRIANGLE = Formula(((Elementwise("less_equal"), (0, 1)), (Select(), (4, 2, 3))))
#: The formula that turns cuSOLVER's 1-based int32 pivots into 0-based int64. Its operands are a pivot and 1.
_ZERO_BASED_PIVOT = Formula(((Elementwise("subtract"), (0, 1)), (Cast(I64), (2,))))


class _Matrix:
    """Gives a kernel indexed access to matrix `number` of a batch, with any strides. It reads the words of `_words`."""

    def __init__(self, block: Block, dtype: DType, number: Value) -> None:
        origin, (stride, *self._strides) = block.pointer(dtype), block.words(3)
        self._first = origin.offset(number * stride)

    def __getitem__(self, index: tuple[Value, Value]) -> Value:
        return self._at(*index).load()

    def __setitem__(self, index: tuple[Value, Value], value: Value) -> None:
        self._at(*index).store(value)

    def _at(self, row: Value, column: Value) -> Pointer:
        return self._first.offset(row * self._strides[0] + column * self._strides[1])


def _words(x: Tensor, *others: Tensor) -> Words:
    """Returns the kernel arguments that a `_Matrix` reads for each tensor: its address and its three strides."""
    return x.address, *x.strides, *(_words(*others) if others else ())


def _minus_sum(e: Emitter, value: Value, start: Value | int, stop: Value, term: Callable[[Value], Value]) -> Value:
    """Emits `value` minus the sum of `term(k)` for k from `start` up to `stop`."""
    rest = e.variable(value)
    with e.range(start, stop) as k:
        rest.value -= term(k)
    return rest.value


@dataclass(frozen=True)
class Cholesky(Kernel):
    """The Cholesky kernel, with one thread block for each matrix. The threads divide each column's rows.

    Every thread computes the column's pivot redundantly. The kernel does nothing if cuSOLVER has succeeded, which means
    that `info` is 0 and the factor's diagonal is positive. The diagonal is tested because `potrf` does not report every
    failure in `info`.
    """

    dtype: DType

    def emit(self, block: Block) -> None:
        e, info, (n,) = block.e, block.pointer(I32), block.words(1)
        factor, a = (_Matrix(block, self.dtype, block.index) for _ in range(2))
        has_failed = e.variable(info[0] != 0)
        with block.spread(0, n) as i:
            has_failed.value |= ~(factor[i, i] > 0)
        # The loop has no iterations unless some thread saw a failure.
        with e.range(0, block.reduce(has_failed.value, Value.__or__).select(n, 0)) as j:
            pivot = _minus_sum(e, a[j, j], 0, j, lambda k: factor[j, k] * factor[j, k])
            # A pivot that is not positive is stored as it is, so the diagonal shows the failure.
            root = (pivot > 0).select(pivot.intrinsic("sqrt"), pivot)
            with block.spread(j, n) as i:
                below = _minus_sum(e, a[i, j], 0, j, lambda k: factor[i, k] * factor[j, k]) / root
                factor[i, j] = (i == j).select(root, below)
            block.barrier()


@dataclass(frozen=True)
class Lu(Kernel):
    """The kernel for LU with partial pivoting, with one thread block for each matrix. It does nothing if `info` is 0.

    All threads of a block search for each pivot together.
    """

    dtype: DType

    def emit(self, block: Block) -> None:
        e, info, pivots, (rows, columns) = block.e, block.pointer(I32), block.pointer(I64), block.words(2)
        a, source = (_Matrix(block, self.dtype, block.index) for _ in range(2))
        # After cuSOLVER's success, setting `columns` to 0 skips all the work below.
        columns = (info[0] != 0).select(columns, 0)
        with block.spread(0, rows) as i, e.range(0, columns) as k:
            a[i, k] = source[i, k]
        block.barrier()
        with e.range(0, columns) as j:
            best, largest = e.variable(j), e.variable(e.constant(0, self.dtype))
            with block.spread(j, rows) as i:
                size = abs(a[i, j])
                best.value, largest.value = (size > largest.value).select(i, best.value), size.max(largest.value)
            # The pivot row is the first row whose entry has the block's largest magnitude.
            is_largest = largest.value == block.reduce(largest.value, Value.max)
            pivots[block.index * columns + j] = pivot = block.reduce(is_largest.select(best.value, rows), Value.min)
            with block.spread(0, columns) as k:
                a[j, k], a[pivot, k] = a[pivot, k], a[j, k]
            block.barrier()
            with block.spread(j + 1, rows) as i:
                a[i, j] = factor = a[i, j] / (a[j, j] == 0).select(1, a[j, j])
                with e.range(j + 1, columns) as k:
                    a[i, k] -= factor * a[j, k]
            block.barrier()


@dataclass(frozen=True)
class Solve(Kernel):
    """The triangular solve kernel. Each thread overwrites one column of the right-hand sides with its solution."""

    dtype: DType
    solve: TriangularSolve

    def emit(self, block: Block) -> None:
        e, (count, n, columns) = block.e, block.words(3)
        with block.grid(count) as index:
            j, (x, a) = index % columns, (_Matrix(block, self.dtype, index // columns) for _ in range(2))
            with e.range(0, n) as done:
                # Row `i` is solved next. The `done` rows that are solved already start at row `first`.
                i, first = (done, done.like(0)) if self.solve.lower else (n - 1 - done, n - done)
                rest = _minus_sum(e, x[i, j], first, first + done, lambda k: a[i, k] * x[k, j])
                x[i, j] = rest if self.solve.unit else rest / a[i, i]


@dataclass(frozen=True)
class Swap(Kernel):
    """The kernel that applies an LU's row swaps in place, with one thread for each column."""

    dtype: DType

    def emit(self, block: Block) -> None:
        pivots, (count, rows, columns, swaps, start) = block.pointer(I64), block.words(5)
        with block.grid(count) as index:
            j, a = index % columns, _Matrix(block, self.dtype, index // columns)
            with block.e.range(0, swaps) as i:
                other = start + pivots[index // columns * swaps + i].min(rows - start - 1).max(0)
                a[start + i, j], a[other, j] = a[other, j], a[start + i, j]


@dataclass(frozen=True)
class Solvers:
    """Emits to `out` the launches and library calls for one linear algebra op, whose operands are not empty."""

    out: Writer[Draft]
    op: Op

    def cholesky(self, a: Tensor) -> Tensor:
        """Plans the Cholesky factorisation of `a`, and returns the lower factor, with zeros above the diagonal."""
        source, n = self._stack(a), a.shape[-1]
        factor = _column_major(source)
        words = self._factorise(factor, source).address, n, *_words(factor, source)
        self.out.emit(self.op, [Launch(Cholesky(a.dtype), source.shape[0], words, (factor,))])
        indices, zero = Tensor.constant(np.arange(n, dtype=I32)), Tensor.constant(np.zeros((), a.dtype))
        self.out.loop(self.op, _LOWER_TRIANGLE, factor, [indices, indices.with_unit_axis(-1), factor, zero])
        return factor.reshaped(a.shape) or factor

    def panel_lu(self, factors: Tensor, pivots: Tensor, a: Tensor) -> None:
        """Plans the LU factorisation of `a`, which writes L and U to `factors` and the 0-based pivots to `pivots`."""
        source = self._stack(a)
        work, found = _column_major(source), Tensor.allocate(TensorType(I32, pivots.shape))
        info = self._factorise(work, source, found)
        if source.shape[0] == 1:
            self.out.loop(self.op, _ZERO_BASED_PIVOT, pivots, [found, Tensor.constant(np.ones((), I32))])
        words = info.address, pivots.address, *a.shape[-2:], *_words(work, source)
        self.out.emit(self.op, [Launch(Lu(a.dtype), source.shape[0], words, (work, pivots))])
        self.out.move(self.op, self._stack(factors), work)

    def solve(self, solve: TriangularSolve, a: Tensor, b: Tensor, result: Tensor | None) -> Tensor:
        """Plans the solve of `a @ x = b` for a triangular `a`, and returns x, in `result` if cuBLAS can use that."""
        if not (result and stacked(result) and layout_of(result)):
            result = Tensor.allocate(b.type)
        self.out.move(self.op, result, b)
        x, triangle = self._stack(result), self._stack(a)
        matrices, n, columns = x.shape
        if matrices == 1:
            self.out.emit(
                self.op, [Trsm(x, triangle if layout_of(triangle) else self.out.copy(self.op, triangle), solve)]
            )
        else:
            words = matrices * columns, n, columns, *_words(x, triangle)
            self.out.emit(self.op, [Launch(Solve(x.dtype, solve), blocks_for(matrices * columns), words, (x,))])
        return result

    def swap_rows(self, a: Tensor, pivots: Tensor, start: int) -> None:
        """Plans the in-place swap of row `start + i` of `a` with row `start + pivots[i]`, for each i in turn.

        The matrices of the batch must be evenly spaced in memory.
        """
        matrices, rows, columns = (stack := self._stack(a)).shape
        sizes = matrices * columns, rows, columns, pivots.shape[-1], start
        words = self.out.dense(self.op, pivots).address, *sizes, *_words(stack)
        self.out.emit(self.op, [Launch(Swap(a.dtype), blocks_for(matrices * columns), words, (a,))])

    def _factorise(self, work: Tensor, source: Tensor, pivots: Tensor | None = None) -> Tensor:
        """Plans cuSOLVER's factorisation of `source` into `work`, if there is only one matrix, and returns `info`.

        For a batch it plans nothing and returns a constant 1, so that the kernel that follows does all the work.
        """
        if source.shape[0] > 1:
            return Tensor.constant(np.ones((), I32))
        self.out.move(self.op, work, source)
        self.out.emit(self.op, [Factorise(work, info := Tensor.allocate(TensorType(I32, ())), pivots)])
        return info

    def _stack(self, x: Tensor) -> Tensor:
        """Returns `x` with exactly one batch axis, through a copy if its matrices are not evenly spaced."""
        return stacked(x) or self._stack(self.out.copy(self.op, x))


def _column_major(like: Tensor) -> Tensor:
    """Allocates a batch of column-major matrices with the type of `like`."""
    return Tensor.allocate(like.type, (0, 2, 1))
