"""Kernels that bring a small piece of an operand into row-major order, in cache, for a packer to read.

So the packers know one layout, a transpose or a slice costs no pass over memory, and the result of a product does
not depend on how its operands lie. Each takes `(source, row_stride, column_stride, rows, columns, staged, pitch,
terms)`, and may write up to a vector's worth of rows and columns past those asked for.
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

#: How far ahead of a sum its terms are fetched, in bytes of rows.
BYTES_AHEAD = 2048


@dataclass(frozen=True)
class _Stager(CpuKernel):
    parameters = 8
    dtype: DType
    #: How many matrices are added to the source. `terms` has the offset and the sign of each.
    others: int = 0

    def _reader(self, e: Emitter) -> Callable[[Pointer, Callable[[Pointer], Value]], Value]:
        """A function that sums, over the terms, what another reads at one place of each."""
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
    """For a source with any strides."""

    def emit(self, e: Emitter) -> None:
        source, row_stride, column_stride, rows, columns, staged, pitch, _ = e.parameters
        lanes, summed = self.isa.lanes(self.dtype), self._reader(e)
        offsets = e.iota(lanes) * column_stride
        with e.range(0, rows) as row:
            start, copy = (x.pointer(self.dtype) for x in (source + row * row_stride, staged + row * pitch))
            for column, mask in e.strips(columns, lanes):
                copy[column] = summed(
                    start.offset(column * column_stride), partial(Pointer.gather, offsets=offsets, mask=mask)
                )


@dataclass(frozen=True)
class Sum(_Stager):
    """For terms whose rows are contiguous."""

    def emit(self, e: Emitter) -> None:
        source, row_stride, _, rows, columns, staged, pitch, _ = e.parameters
        lanes, summed = CACHE_LINE // self.dtype.itemsize, self._reader(e)
        ahead = (e.constant(BYTES_AHEAD // self.dtype.itemsize) // columns).max(1) * row_stride
        with e.range(0, rows) as row:
            start, copy = (x.pointer(self.dtype) for x in (source + row * row_stride, staged + row * pitch))
            for column, mask in e.strips(columns, lanes):
                copy[column] = summed(start + column, partial(_load, lanes, mask, ahead))


@dataclass(frozen=True)
class Transpose(_Stager):
    """For a source whose columns are contiguous. It turns squares of vectors in registers."""

    def emit(self, e: Emitter) -> None:
        source, _, column_stride, rows, columns, staged, pitch, _ = e.parameters
        lanes, summed = self.isa.lanes(self.dtype), self._reader(e)
        with e.range(0, columns, lanes) as column:
            addresses = (source + (column + n).min(columns - 1) * column_stride for n in range(lanes))
            starts = [address.pointer(self.dtype) for address in addresses]
            for row, mask in e.strips(rows, lanes):
                read = partial(_load, lanes, mask, lanes * column_stride)
                for n, vector in enumerate(transposed([summed(start + row, read) for start in starts])):
                    (staged + (row + n) * pitch).pointer(self.dtype)[column] = vector


def _load(lanes: int, mask: Value | None, ahead: Value, place: Pointer) -> Value:
    place.offset(ahead).prefetch(cache=2)
    return place.load(lanes, mask)
