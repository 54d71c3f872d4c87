"""Kernels that bring a small piece of an operand into row-major order, in cache, for a packer to read.

So the packers know one layout, a transpose or a slice costs no pass over memory, and the result of a product does
not depend on how its operands lie. Both take `(source, row_stride, column_stride, rows, columns, staged, pitch)`,
and may write up to a vector's worth of rows and columns past those asked for.
"""

from __future__ import annotations

from dataclasses import dataclass

from motune.backends.cpu.tasks import CpuKernel
from motune.backends.cpu.transposes import transposed
from motune.backends.llvm.emitter import Emitter
from motune.ir.types import DType


@dataclass(frozen=True)
class Gather(CpuKernel):
    """For a source with any strides."""

    parameters = 7
    dtype: DType

    def emit(self, e: Emitter) -> None:
        source, row_stride, column_stride, rows, columns, staged, pitch = e.parameters
        lanes = self.isa.lanes(self.dtype)
        offsets = e.iota(lanes) * column_stride
        with e.range(0, rows) as row:
            start, copy = (x.pointer(self.dtype) for x in (source + row * row_stride, staged + row * pitch))
            for column, mask in e.strips(columns, lanes):
                copy[column] = start.offset(column * column_stride).gather(offsets, mask)


@dataclass(frozen=True)
class Transpose(CpuKernel):
    """For a source whose columns are contiguous. It turns squares of vectors in registers."""

    parameters = 7
    dtype: DType

    def emit(self, e: Emitter) -> None:
        source, _, column_stride, rows, columns, staged, pitch = e.parameters
        lanes = self.isa.lanes(self.dtype)
        with e.range(0, columns, lanes) as column:
            addresses = (source + (column + n).min(columns - 1) * column_stride for n in range(lanes))
            starts = [address.pointer(self.dtype) for address in addresses]
            for row, mask in e.strips(rows, lanes):
                for start in starts:
                    (start + row).offset(lanes * column_stride).prefetch(cache=2)
                square = transposed([(start + row).load(lanes, mask) for start in starts])
                for n, vector in enumerate(square):
                    (staged + (row + n) * pitch).pointer(self.dtype)[column] = vector
