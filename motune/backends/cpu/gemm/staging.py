"""Emits the kernels that copy a small piece of a matrix product's operand into row-major order, in cache ("staging").

The product's driver calls a staging kernel before the packing kernel if the operand is strided, transposed, or a signed
sum of several matrices (*terms*), as in Strassen's algorithm. As a result, the packing kernels handle only one layout,
a transpose or a slice costs no pass over memory, and the result of a product does not depend on its operands' strides.

Each kernel takes `(source, row_stride, column_stride, rows, columns, staged, pitch, terms)`, where `staged` is the
destination and `pitch` its row stride. A kernel may write up to a SIMD vector's length past the last row and column.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from motune.backends.cpu.tasks import CpuKernel
from motune.backends.cpu.transposes import transposed
from motune.backends.llvm.emitter import CACHE_LINE, Emitter, multiply_add
from motune.backends.llvm.values import I64, Pointer, Value
from motune.ir.types import DType

#: `Sum` prefetches as many rows ahead as hold about this many bytes.
BYTES_AHEAD = 2048


@dataclass(frozen=True)
class _Stager(CpuKernel):
    """The base of the staging kernels."""

    parameters = 8
    dtype: DType
    #: How many matrices are added to the source. The `terms` argument points to the byte offset and the sign of each.
    others: int = 0

    def _summing_reader(self, e: Emitter) -> Callable[[Pointer, Callable[[Pointer], Value]], Value]:
        """Returns `summed(place, read)`, which calls `read` at the same place in every term and adds up the results."""
        words = e.parameters[-1].pointer(I64)
        terms = [(words[2 * n], words[2 * n + 1].cast(self.dtype)) for n in range(self.others)]

        def summed(place: Pointer, read: Callable[[Pointer], Value]) -> Value:
            total = read(place)
            for offset, sign in terms:
                total = multiply_add(read(place.offset(offset)), sign, total)
            return total

        return summed


@dataclass(frozen=True)
class Gather(_Stager):
    """Stages a source with any strides, by gather loads."""

    def emit(self, e: Emitter) -> None:
        source, row_stride, column_stride, rows, columns, staged, pitch, _ = e.parameters
        lanes, summed = self.isa.lanes(self.dtype), self._summing_reader(e)
        offsets = e.iota(lanes) * column_stride
        with e.range(0, rows) as row:
            start, copy = (x.pointer(self.dtype) for x in (source + row * row_stride, staged + row * pitch))
            for column, mask in e.strips(columns, lanes):
                copy[column] = summed(
                    start.offset(column * column_stride), partial(Pointer.gather, offsets=offsets, mask=mask)
                )


@dataclass(frozen=True)
class Sum(_Stager):
    """Stages a sum of matrices whose rows are contiguous."""

    def emit(self, e: Emitter) -> None:
        source, row_stride, _, rows, columns, staged, pitch, _ = e.parameters
        lanes, summed = CACHE_LINE // self.dtype.itemsize, self._summing_reader(e)
        ahead = (e.constant(BYTES_AHEAD // self.dtype.itemsize) // columns).max(1) * row_stride
        with e.range(0, rows) as row:
            start, copy = (x.pointer(self.dtype) for x in (source + row * row_stride, staged + row * pitch))
            for column, mask in e.strips(columns, lanes):
                copy[column] = summed(start + column, partial(_load, lanes, mask, ahead))


@dataclass(frozen=True)
class Transpose(_Stager):
    """Stages a source whose columns are contiguous, by transposing square blocks in registers."""

    def emit(self, e: Emitter) -> None:
        source, _, column_stride, rows, columns, staged, pitch, _ = e.parameters
        lanes, summed = self.isa.lanes(self.dtype), self._summing_reader(e)
        with e.range(0, columns, lanes) as column:
            # Past the end, the last column is read again.
            addresses = (source + (column + n).min(columns - 1) * column_stride for n in range(lanes))
            starts = [address.pointer(self.dtype) for address in addresses]
            for row, mask in e.strips(rows, lanes):
                read = partial(_load, lanes, mask, lanes * column_stride)
                for n, vector in enumerate(transposed([summed(start + row, read) for start in starts])):
                    (staged + (row + n) * pitch).pointer(self.dtype)[column] = vector


def _load(lanes: int, mask: Value | None, ahead: Value, place: Pointer) -> Value:
    """Loads a vector, and prefetches `ahead` bytes further on."""
    place.offset(ahead).prefetch(cache=2)
    return place.load(lanes, mask)
