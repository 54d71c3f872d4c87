"""Emits the packing kernels of a matrix product, which scale, round and lay out one block of an operand.

The loops in `driver.py` call them, and `formats.py` defines the layout. A *line* is a row of A or a column of B. The
product's precision *level* cuts K, the axis that is summed over, into *blocks*, and each line has a scale factor per
block. Some levels first apply a Hadamard *rotation* along K, which spreads an outlier over its neighbours. A line's
*range* (`LineStatistics`) is its largest magnitude and its sum of squares, from which its scale is chosen. To keep
integer sums from overflowing, the scale may also bound the line's 2-norm (`level.norm`), or the sum of each *quad*,
four values whose products are added in int16 (`level.quad_sum`).

Both kernels take `(source, stride, lines, depth, packed, pitch, *sketcher)`: a source in row-major order whose rows are
`stride` bytes apart, at most `MAX_LINES` lines and one block of K, and `pitch` bytes per packed line. The first pass
over the block finds its scales, and adds it to the *sketch*, a random-sign checksum for the run-time error check. A
second pass, from cache, rounds the block. An operand that is not scaled takes one pass.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from motune.backends.cpu.gemm.formats import SCALE_BYTES, Format
from motune.backends.cpu.gemm.sketches import Sketcher
from motune.backends.cpu.tasks import CpuKernel
from motune.backends.llvm.emitter import CACHE_LINE, Emitter, fold, joined
from motune.backends.llvm.rounding import (
    LineStatistics,
    factors_for,
    narrow,
    quads_of_lanes,
    quads_of_vectors,
    rotate_lanes,
    rotate_vectors,
    scales_for,
    storage_for,
    widen,
)
from motune.backends.llvm.values import F64, I32, I64, Pointer, Value, integer_like

MAX_LINES = 1024
#: Rows of A get their scales in batches of at most this many rows and bytes, which stay in L1 for the second pass.
MAX_ROWS_TOGETHER = 16
BYTES_TOGETHER = 12 << 10


class _Scaling:
    """Stack arrays with each line's largest magnitude and sum of squares, and the scale chosen from them."""

    def __init__(self, e: Emitter, format: Format, lines: int) -> None:
        self.e, self.format = e, format
        self.largest, self.squares = e.array(integer_like(format.dtype), lines), e.array(F64, lines)
        # Multiplying by a line's boost and then by its reciprocal divides by its scale.
        self.scales, self.boosts, self.reciprocals = (e.array(format.dtype, lines) for _ in range(3))

    def range_at(self, line: Value, lanes: int) -> LineStatistics:
        return LineStatistics((self.largest + line).load(lanes), (self.squares + line).load(lanes))

    def set_range(self, line: Value, extent: LineStatistics) -> None:
        self.largest[line] = extent.largest
        if self.format.level.norm:
            self.squares[line] = extent.squares

    def choose(self, lines: Value) -> None:
        """Computes the scales of the first `lines` lines from their ranges."""
        format = self.format
        with self.e.range(0, lines, format.lanes) as line:
            scales = scales_for(format.level, self.range_at(line, format.lanes), format.dtype)
            self.scales[line] = scales
            self.boosts[line], self.reciprocals[line] = factors_for(scales)

    def factors(self, line: Value, lanes: int = 0) -> tuple[Value, Value]:
        """Returns two factors that together divide by a line's scale. A single reciprocal could overflow."""
        return (self.boosts + line).load(lanes), (self.reciprocals + line).load(lanes)


@dataclass(frozen=True)
class _Packer(CpuKernel):
    """What the two packing kernels share."""

    parameters = 6 + len(Sketcher._fields)
    format: Format

    def _sketcher(self, e: Emitter) -> Sketcher:
        return Sketcher(*e.parameters[6:])

    def _rounded(self, x: Value, factors: tuple[Value, Value]) -> Value:
        """Divides `x` by its scale, and rounds it to the level's operand type."""
        return narrow(x * factors[0] * factors[1], self.format.level.operands, self.isa.converts_fp16)


@dataclass(frozen=True)
class PackRows(_Packer):
    """Packs A, whose lines run along the source's rows."""

    def emit(self, e: Emitter) -> None:
        source, stride, lines, depth, packed, pitch, *_ = e.parameters
        format, lanes = self.format, self.format.lanes
        if not format.is_scaled:
            with e.range(0, lines) as line:
                row = (source + line * stride).pointer(format.dtype)
                copy = (packed + line * pitch).pointer(format.dot.operands)
                for k, vector in self._read(e, line, lanes):
                    (row + k).offset(2 * stride).prefetch()
                    copy[k] = self._stored_form(vector)
            return

        scaling = _Scaling(e, format, MAX_ROWS_TOGETHER)
        together = (e.constant(BYTES_TOGETHER // format.dtype.itemsize) // depth).min(MAX_ROWS_TOGETHER).max(1)
        with e.chunks(lines, together) as (first, count):
            rows, results = source + first * stride, packed + first * pitch
            # `ready` are the rows to scale and round: the source's rows, or rotated copies of them.
            ready, ready_stride, length = rows, stride, depth
            if is_rotated := format.level.rotation > 1:
                ready, ready_stride, length = self._rotated(e, first, count, depth)
            with e.range(0, count) as line:
                row = (ready + line * ready_stride).pointer(format.dtype)
                width = format.level.rotation if is_rotated else lanes
                vectors = self._read_rotated(e, row, length) if is_rotated else self._read(e, first + line, lanes)
                scaling.set_range(line, self._range(e, vectors, width))
            scaling.choose(count)
            with e.range(0, count) as line:
                row, header = (x.pointer(format.dtype) for x in (ready + line * ready_stride, results + line * pitch))
                header[0], factors = scaling.scales[line], scaling.factors(line)
                values = header.offset(format.left.header).view(storage_for(format.dot.operands))
                # A row of the next batch, to prefetch.
                upcoming = (rows + (line + together + 1) * stride).pointer(format.dtype)
                for k, mask in e.strips(length, lanes):
                    (upcoming + k).prefetch(cache=2)
                    values[k] = self._stored_form(self._rounded((row + k).load(lanes, mask), factors))

    def _read(self, e: Emitter, line: Value, lanes: int) -> Iterator[tuple[Value, Value]]:
        """Emits the first pass over a source row, which also sketches it. Yields (k, the vector that starts at k)."""
        source, stride, _, depth, *_ = e.parameters
        return self._sketcher(e).read_row(e, line, (source + line * stride).pointer(self.format.dtype), depth, lanes)

    def _rotated(self, e: Emitter, first: Value, count: Value, depth: Value) -> tuple[Value, Value, Value]:
        """Emits rotated copies of `count` rows on the stack, and returns their address, stride and padded depth."""
        dtype, group = self.format.dtype, self.format.level.rotation
        copies = e.array(dtype, BYTES_TOGETHER // dtype.itemsize + MAX_ROWS_TOGETHER * group)
        length = (depth + group - 1) & -group
        with e.range(0, count) as line:
            for k, vector in self._read(e, first + line, group):
                copies[line * length + k] = rotate_lanes(e, vector)
        return copies.address, length * dtype.itemsize, length

    def _read_rotated(self, e: Emitter, copy: Pointer, length: Value) -> Iterator[tuple[Value, Value]]:
        """Emits a pass over a rotated copy of a row. Yields (k, the rotation group that starts at k)."""
        with e.range(0, length, group := self.format.level.rotation) as k:
            yield k, (copy + k).load(group)

    def _range(self, e: Emitter, row: Iterator[tuple[Value, Value]], lanes: int) -> LineStatistics:
        """Reduces a row's vectors to the `LineStatistics` from which its scale is chosen."""
        level, zero = self.format.level, LineStatistics.of(e.constant(0, self.format.dtype, lanes))
        largest, squares = e.variable(zero.largest), e.variable(zero.squares)
        for _, vector in row:
            extent = LineStatistics(largest.value, squares.value).including(vector)
            if level.quad_sum:
                extent = extent.including(quads_of_lanes(e, level, vector))
            largest.value, squares.value = extent.largest, extent.squares
        return LineStatistics(fold(largest.value, Value.max), fold(squares.value, Value.__add__))

    def _stored_form(self, rounded: Value) -> Value:
        """Converts rounded values to the dot instruction's operand type, with the offset that makes them unsigned."""
        operands, offset = self.format.level.operands, self.format.offset
        stored = (rounded + offset if offset else rounded).cast(storage_for(operands))
        return widen(stored, operands, self.format.dot.operands, self.isa.converts_fp16)


@dataclass(frozen=True)
class PackColumns(_Packer):
    """Packs B, whose lines run down the source's columns. It reads whole rows, which is fastest for memory."""

    def emit(self, e: Emitter) -> None:
        _, _, lines, _, packed, pitch, *_ = e.parameters
        format, lanes, panel, word = self.format, self.format.lanes, self.format.panel, self.format.word
        # `sums` has the sum of each column's rounded values. `zeros` stands in for the rows past the end of K.
        scaling, sums = _Scaling(e, format, MAX_LINES), e.array(I32, MAX_LINES)
        zeros = e.array(format.dtype, MAX_LINES)
        with e.range(0, lines, lanes) as line:
            zeros[line], sums[line] = e.constant(0, format.dtype, lanes), e.constant(0, I32, lanes)
            scaling.set_range(line, LineStatistics.of(e.constant(0, format.dtype, lanes)))

        def place(line: Value, offset: Value | int, itemsize: int) -> Value:
            """Returns the address of a column's entry in one row of its *panel*, a group of columns packed together.

            The row starts `offset * panel` bytes into the panel, and has `itemsize` bytes for each column.
            """
            return packed + (line & -panel) * pitch + offset * panel + (line & (panel - 1)) * itemsize

        if format.is_scaled:
            for _, line, rows in self._sweep(e, zeros, is_first=True):
                extent = scaling.range_at(line, lanes)
                for row in [*rows, *(quads_of_vectors(format.level, rows) if format.level.quad_sum else ())]:
                    extent = extent.including(row)
                scaling.set_range(line, extent)
            scaling.choose(lines)

        itemsize = format.right.itemsize
        for k, line, rows in self._sweep(e, zeros, is_first=not format.is_scaled):
            if format.is_scaled:
                factors = scaling.factors(line, lanes)
                rows = [self._rounded(row, factors) for row in rows]
            if format.offset:
                sums[line] = sum(rows, (sums + line).load(lanes))
            # A *word* is the consecutive values along K that one lane of the dot instruction takes.
            for first in range(0, len(rows), word):
                words = (_planes if format.dot.is_planar else _interleave)(rows[first : first + word], itemsize)
                address = place(line, (k + first) * itemsize + format.right.header, word * itemsize)
                address.pointer(words.dtype).store(words)

        if format.is_converted:
            with e.range(0, lines, lanes) as line:
                if format.is_scaled:
                    place(line, 0, format.dtype.itemsize).pointer(format.dtype).store(
                        (scaling.scales + line).load(lanes)
                    )
                # `format.offset` is added to A's values to make them unsigned, which adds offset × the column's sum to
                # each result. The micro-kernel's sums start that much lower.
                place(line, SCALE_BYTES, I32.itemsize).pointer(I32).store((sums + line).load(lanes) * -format.offset)

    def _sweep(self, e: Emitter, zeros: Pointer, is_first: bool) -> Iterator[tuple[Value, Value, list[Value]]]:
        """Emits a pass over the source. Yields (k, first column, one vector from each of a few rows from k on).

        Rows past the end are zero, and the vectors are rotated if the level rotates. The first pass also sketches.
        """
        source, stride, lines, depth, *_ = e.parameters
        dtype, lanes, together = self.format.dtype, self.format.lanes, self.format.right.multiple
        with e.range(0, depth, together) as k:
            addresses = ((k + n < depth).select(source + (k + n) * stride, zeros.address) for n in range(together))
            rows = [address.pointer(dtype) for address in addresses]
            if is_first:
                self._sketcher(e).start_columns(e, dtype, k, (k + together).min(depth))
            k_indices = [(k + n).min(depth - 1) for n in range(together)]
            for line, mask in e.strips(lines, lanes):
                for row in rows:
                    for offset in range(0, lanes * dtype.itemsize, CACHE_LINE):
                        (row + line).offset(max(8, together) * stride + offset).prefetch(cache=2)
                vectors = [(row + line).load(lanes, mask) for row in rows]
                if is_first:
                    self._sketcher(e).add_columns(e, line, k_indices, vectors)
                yield k, line, rotate_vectors(vectors) if self.format.level.rotation > 1 else vectors


def _planes(rows: list[Value], itemsize: int) -> Value:
    """Concatenates two rows' vectors, each narrowed to `itemsize` bytes per lane, for an `is_planar` instruction."""
    return joined([row.cast(np.dtype(f"i{itemsize}")) for row in rows])


def _interleave(rows: list[Value], itemsize: int) -> Value:
    """Joins the low `itemsize` bytes of each row's lane into one integer per lane, with the first row lowest."""
    # A word of float32 or float64 holds a single value.
    if rows[0].dtype.kind == "f":
        return rows[0]
    bits = 8 * itemsize
    rows = [row.cast(I64) for row in rows] if itemsize * len(rows) > I32.itemsize else rows
    words = rows[0] & ((1 << bits) - 1)
    for position, row in enumerate(rows[1:], 1):
        words |= (row & ((1 << bits) - 1)) << (position * bits)
    return words.cast(np.dtype(f"i{itemsize * len(rows)}"))
