"""Products as calls of cuBLAS, with the conversions around them.

cuBLAS works column by column, so it is asked for Cᵀ = Bᵀ·Aᵀ. Its documentation of `cublasGemmEx` requires of int8 that
pointers and leading dimensions be multiples of 4. Tensor cores do best where those and the sizes come to multiples of
16 bytes, and for int8 where A is transposed and B is not. So a converted operand is padded with zeros to multiples of
16 elements, and for int8 has K contiguous.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from motune.backends.arena import round_up
from motune.backends.cuda.device import Gemm, Matrix
from motune.backends.cuda.loops import Rounded, StepOf, plan_copy, plan_loop
from motune.backends.cuda.steps import CompareSketches, Step
from motune.backends.llvm.rounding import storage_for
from motune.backends.tensors import Address, Tensor
from motune.backends.work import Formula
from motune.backends.writer import Writer
from motune.ir.graph import Op
from motune.ir.ops import Cast, Elementwise, MatMul, Slice
from motune.ir.readings import probe_matrix
from motune.ir.types import DType, Shape, TensorType
from motune.levels import TensorLevel
from motune.levels.tensor import REMAINDER

PADDING = 16
_MULTIPLY = Elementwise("multiply")


@dataclass(frozen=True)
class Products:
    """Plans the products of one op. Operands have the result's batch axes."""

    out: Writer[Step]
    op: Op

    def multiply(self, level: TensorLevel, c: Tensor, a: Tensor, b: Tensor) -> None:
        """Into a `c` with contiguous rows, which overlaps neither operand."""
        if not level.rounding.is_scaled(c.dtype):
            self._exact(c, a, b, level.is_tf32)
            return
        (rows, row_steps), (columns, column_steps) = self._converted(level, a, 0), self._converted(level, b.mT, 1)
        batch = c.shape[:-2]
        sums = Tensor.allocate(TensorType(level.rounding.sums, (*batch, rows.shape[-2], columns.shape[-2])))
        left, right = (x.broadcast((*batch, *x.shape[-2:])) for x in (rows, columns.mT))
        self._gemm(sums, left, right, level.rounding.operands, level.is_tf32)
        # One step at a time: their product can underflow where the result does not.
        formula = Formula(((Cast(c.dtype), (0,)), (_MULTIPLY, (3, 1)), (_MULTIPLY, (4, 2))))
        self._emit(plan_loop(formula, c, [replace(sums, shape=c.shape), row_steps, column_steps.mT], c.shape))

    def guard(self, product: MatMul, c: Tensor, a: Tensor, b: Tensor) -> None:
        """The sketches of `motune.ir.readings`, by thin products at the program's own precision."""
        (rows, depth), columns = a.shape[-2:], c.shape[-1]
        u, v = _probes(rows, c.dtype, True), _probes(columns, c.dtype, False).mT

        def times(x: Tensor, y: Tensor) -> Tensor:
            result = Tensor.allocate(TensorType(c.dtype, (*c.shape[:-2], x.shape[-2], y.shape[-1])))
            left, right = (each.broadcast((*c.shape[:-2], *each.shape[-2:])) for each in (x, y))
            self._exact(result, left, right, False)
            return result

        operands = times(u, a), times(b, v)
        self._emit(
            [CompareSketches(product, times(*operands), times(times(u, c), v), operands, (rows, depth, columns))]
        )

    def _exact(self, c: Tensor, a: Tensor, b: Tensor, is_tf32: bool) -> None:
        if (matrix := _matrix(c, c.dtype)) and not matrix.is_transposed:
            self._gemm(c, a, b, c.dtype, is_tf32)
        else:
            self._gemm(dense := Tensor.allocate(c.type), a, b, c.dtype, is_tf32)
            self.out.move(self.op, c, dense)

    def _gemm(self, c: Tensor, a: Tensor, b: Tensor, dtype: DType, is_tf32: bool) -> None:
        def readable(x: Tensor) -> Matrix[Address]:
            return _matrix(x, dtype) or readable(self._copied(x))

        (*batch, rows, columns), result = c.shape, _matrix(c, c.dtype)
        assert result
        self._emit([Gemm(columns, rows, a.shape[-1], readable(b), readable(a), result, math.prod(batch), is_tf32)])

    def _copied(self, x: Tensor) -> Tensor:
        """In the same order of its last two axes."""
        copy = _allocate(x.shape, x.dtype, is_by_rows=x.has_contiguous_rows or not x.mT.has_contiguous_rows)
        self._emit(plan_copy(copy, x))
        return copy

    def _converted(self, level: TensorLevel, lines: Tensor, side: int) -> tuple[Tensor, Tensor]:
        """The lines' parts one after another along K, and their steps. A matrix that a batch repeats is done once."""
        *batch, count, depth = lines.shape
        batch = [extent if stride else 1 for extent, stride in zip(batch, lines.strides, strict=False)]
        lines, rounding = replace(lines, shape=(*batch, count, depth)), level.rounding_at(depth)
        steps = Tensor.allocate(TensorType(lines.dtype, (*batch, count, 1)))
        self._emit(plan_loop(Formula.of(Elementwise("absolute")), steps, [lines], lines.shape, "maximum"))
        self._emit(plan_loop(Formula.of(StepOf(rounding)), steps, [steps], steps.shape))

        shape = (*batch, round_up(count, PADDING), round_up(len(level.terms) * depth, PADDING))
        is_by_rows = rounding.is_integer or lines.has_contiguous_rows
        converted = _allocate(shape, storage_for(rounding.operands), is_by_rows)

        def region(first_line: int, first: int, *sizes: int) -> Tensor:
            return converted.sliced(Slice((*[0] * len(batch), first_line, first), (*batch, *sizes), (1,) * len(shape)))

        for number, term in enumerate(level.terms):
            formula = Formula.of(Rounded(rounding, term[side] == REMAINDER), 2)
            self._emit(plan_loop(formula, region(0, number * depth, count, depth), [lines, steps], lines.shape))
        used, zero = len(level.terms) * depth, Tensor.constant(np.zeros((), converted.dtype))
        for padding in (region(0, used, count, shape[-1] - used), region(count, 0, shape[-2] - count, shape[-1])):
            self._emit(plan_copy(padding, zero))
        return converted, steps

    def _emit(self, steps: list[Step]) -> None:
        self.out.emit(self.op, steps)


def _allocate(shape: Shape, dtype: DType, is_by_rows: bool) -> Tensor:
    return Tensor.allocate(TensorType(dtype, shape), None if is_by_rows else [*range(len(shape) - 2), -1, -2])


def _matrix(x: Tensor, dtype: DType) -> Matrix[Address] | None:
    """How cuBLAS can read the transpose of `x` in place, if it can."""
    size, (*batch, _, _) = x.dtype.itemsize, x.shape
    items = replace(x, shape=tuple(batch), strides=x.strides[:-2]).reshaped((math.prod(batch),))
    if items is None or items.strides[0] < 0:
        return None
    for is_transposed, view in ((False, x), (True, x.mT)):
        rows, columns = view.shape[-2:]
        leading = view.strides[-2] // size if rows > 1 else columns
        if view.has_contiguous_rows and columns <= leading < 2**31:
            return Matrix(x.address, dtype, is_transposed, leading, items.strides[0] // size)
    return None


@functools.lru_cache(64)
def _probes(count: int, dtype: DType, is_left: bool) -> Tensor:
    return Tensor.constant(probe_matrix(count, dtype, is_left))
