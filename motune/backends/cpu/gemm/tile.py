"""Emits the micro-kernel of a matrix product, which computes one tile of C from packed rows of A and a panel of B.

The loops in `driver.py` call it, and `formats.py` defines the packed layouts. A *panel* is as many columns as the tile
is wide. K, the axis that is summed over, is cut into *blocks* with their own scale factors, and a *word* is the values
along K that one SIMD lane multiplies at once. For the guard's run-time error check, a tile can also add its results,
times random signs, into 16 sums per row (*probes*).
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from motune.backends.cpu.gemm.formats import SCALE_BYTES, Format
from motune.backends.cpu.gemm.patches import PatchReader
from motune.backends.cpu.tasks import CpuKernel
from motune.backends.llvm.emitter import CACHE_LINE, Emitter, joined, multiply_add
from motune.backends.llvm.rounding import storage_for, widen
from motune.backends.llvm.values import I64, U8, Pointer, Value
from motune.ir.readings import PROBES

#: How many bytes ahead a one-row tile prefetches B, which then most likely streams from memory.
STREAM_AHEAD = 2048


@dataclass(frozen=True)
class Tile(CpuKernel):
    """The base of the micro-kernels: it scales and stores the sums that a subclass's `multiply` computes.

        tile(a, a_pitch, b, depth, c, c_pitch, columns, accumulate, factor, probes, signs, ahead, ahead_pitch)

    The kernel stores the product in C, or adds it if `accumulate` is set, and touches nothing outside `rows` by
    `columns`. Meanwhile it prefetches the rows at `ahead`, which are as many and as long as its own rows of A.
    """

    parameters = 13
    format: Format
    rows: int
    #: The tile's width in SIMD vectors.
    vectors: int
    #: Whether `columns` may end inside the last vector.
    is_ragged: bool
    #: Whether the product is multiplied by the scalar at `factor`.
    has_factor: bool = False
    #: Whether the results are also added, row by row and times `signs`, into `PROBES` sums at `probes`.
    is_probed: bool = False
    #: Whether a value that is not finite adds nothing to C, so that a subtraction can undo the addition.
    is_reversible: bool = False
    #: Whether A's rows are a convolution's windows, read in place. Then `a` points to a table of the rows' addresses,
    #: and `a_pitch` is the address of the words that `PatchReader` reads.
    has_patches: bool = False

    def emit(self, e: Emitter) -> None:
        a, a_pitch, b, depth, c, c_pitch, columns, accumulate, factor, probes, signs, *_ = e.parameters
        format, lanes = self.format, self.format.lanes
        results = [(c + row * c_pitch).pointer(format.dtype) for row in range(self.rows)]
        last = e.first_lanes(columns - (self.vectors - 1) * lanes, lanes) if self.is_ragged else None
        for result in results:
            nbytes = self.vectors * lanes * format.dtype.itemsize
            for offset in (*range(0, nbytes, CACHE_LINE), nbytes - 1):
                result.offset(offset).prefetch(cache=2)

        with e.chunks(depth, format.level.block) as (start, length):
            block = start // format.level.block
            starts = (
                a.pointer(I64)[n] if self.has_patches else a + n * a_pitch + block * format.left.block_bytes
                for n in range(self.rows)
            )
            rows = [address.pointer(U8) for address in starts]
            panel = (b + block * (format.right.block_bytes * format.panel)).pointer(U8)
            sums = self.multiply(
                e, rows, a_pitch, panel, start, ((length + format.unit - 1) & -format.unit) // format.word
            )
            with e.either((accumulate | start) != 0) as branches:
                for branch, adds in zip(branches, (True, False), strict=True):
                    with branch:
                        for row, values in enumerate(self._rescaled(sums, rows, panel, factor.pointer(format.dtype))):
                            self._store(results[row], values, last, adds)
                            if self.is_probed:
                                self._add_to_sketch(probes.pointer(format.dtype) + row * PROBES, values, signs)

    def _store(self, result: Pointer, values: list[Value], last: Value | None, adds: bool) -> None:
        """Stores one row of the tile in C, or adds it. `last` is the mask for the row's last vector."""
        for vector, value in enumerate(values):
            place, mask = result + vector * value.lanes, last if vector == self.vectors - 1 else None
            if self.is_reversible:
                value = (abs(value) < math.inf).select(value, 0)
            place.store(value + place.load(value.lanes, mask) if adds else value, mask)

    def _add_to_sketch(self, probes: Pointer, values: list[Value], signs: Value) -> None:
        """Adds one row's values, times their columns' signs, into that row's probes.

        No mask is needed: the lanes past the last column are zero, as they are in packed B.
        """
        lanes = self.format.lanes
        for first in range(min(self.vectors, PROBES // lanes)):
            total = (probes + first * lanes).load(lanes)
            for vector in range(first, self.vectors, PROBES // lanes):
                total = multiply_add(values[vector], (signs.pointer(total.dtype) + vector * lanes).load(lanes), total)
            probes[first * lanes] = total

    @abstractmethod
    def multiply(
        self, e: Emitter, rows: list[Pointer], a_pitch: Value, panel: Pointer, start: Value, words: Value
    ) -> list[list[Value]]:
        """Emits the inner product over one block of K, and returns the unscaled sums by row and vector.

        The block begins at index `start` and is `words` words long. The sums have the accumulator type,
        `format.level.sums`.
        """

    def _rescaled(
        self, sums: list[list[Value]], rows: list[Pointer], panel: Pointer, factor: Pointer
    ) -> Iterator[list[Value]]:
        """Yields each row's sums in the program's dtype, multiplied by the scales and by the scalar factor."""
        dtype, lanes = self.format.dtype, self.format.lanes
        scalar = factor.load() if self.has_factor else None
        for row, row_sums in enumerate(sums):
            row_scale = rows[row].view(dtype).load()
            values = [total.cast(dtype) for total in row_sums]
            if self.format.is_scaled:
                # Apply one scale at a time: their product can underflow where the result does not.
                values = [x * row_scale * (panel.view(dtype) + n * lanes).load(lanes) for n, x in enumerate(values)]
            yield values if scalar is None else [value * scalar for value in values]


class VectorTile(Tile):
    """A micro-kernel that keeps its sums in vector registers, and adds to them with the format's dot instruction."""

    def multiply(
        self, e: Emitter, rows: list[Pointer], a_pitch: Value, panel: Pointer, start: Value, words: Value
    ) -> list[list[Value]]:
        format, lanes, level = self.format, self.format.lanes, self.format.level
        group, steps = format.dot.rows, range(format.dot.steps)
        first_sums = [e.constant(0, level.sums, group * lanes)] * self.vectors
        if format.offset:
            starts = (panel + SCALE_BYTES * format.panel).view(level.sums)
            first_sums = [(starts + vector * lanes).load(lanes) for vector in range(self.vectors)]
        sums = [[e.variable(first) for first in first_sums] for _ in rows[::group]]
        a_words = [(row + format.left.header).view(level.sums if group == 1 else I64) for row in rows]
        b_values = (panel + format.right.header * format.panel).view(storage_for(level.operands))
        per_vector, per_word = lanes * format.word, format.panel * format.word

        def column(values: Pointer, vector: int) -> Value:
            """Loads one vector of the panel's columns, widened to the type that the instruction takes."""
            stored = joined([(values + step * per_word + vector * per_vector).load(per_vector) for step in steps])
            return widen(stored, level.operands, format.dot.operands, self.isa.converts_fp16).view(level.sums)

        def multiply(a_words: list[Pointer], b_values: Pointer, word: Value) -> None:
            """Issues one dot instruction for each vector of sums, at position `word` along K."""
            values = b_values + word * per_word
            for offset in range(0, len(steps) * per_word * values.dtype.itemsize, CACHE_LINE) if self.rows == 1 else ():
                values.offset(STREAM_AHEAD + offset).prefetch()
            b = [column(values, vector) for vector in range(self.vectors)]
            for first, row_sums in zip(range(0, self.rows, group), sums, strict=True):
                a = joined([a_words[first][word + step].splat(lanes // group) for step in steps])
                # An odd last row is paired with itself.
                a = a.with_lane(1, a_words[first + 1][word]) if group > 1 and first + 1 < self.rows else a
                for total, operand in zip(row_sums, b, strict=True):
                    total.value = format.dot.emit(total.value, a.view(level.sums), operand)

        unroll = format.dot.unroll * len(steps)
        if self.has_patches:
            for done, offset, count in PatchReader.at(e, a_pitch).runs(start, words, format.dtype.itemsize):
                run = [row.offset(offset) for row in a_words], b_values + done * per_word
                with e.range(0, count & -unroll, unroll) as word:
                    for n in range(unroll):
                        multiply(*run, word + n)
                with e.range(count & -unroll, count) as word:
                    multiply(*run, word)
        else:
            with e.chunks(words & -unroll, CACHE_LINE // (group * level.sums.itemsize)) as (first, count):
                ahead, ahead_pitch = e.parameters[-2:]
                for n in range(self.rows):
                    ((ahead + n * ahead_pitch).pointer(a_words[0].dtype) + start // format.word + first).prefetch(
                        cache=2
                    )
                with e.range(first, first + count, unroll) as word:
                    for n in range(0, unroll, len(steps)):
                        multiply(a_words, b_values, word + n)
            with e.range(words & -unroll, words, len(steps)) as word:
                multiply(a_words, b_values, word)
        if group == 1:
            return [[total.value for total in row_sums] for row_sums in sums]
        places = [[lane // 2 * 4 + lane % 2 + 2 * row for lane in range(lanes)] for row in range(group)]
        return [[total.value.shuffle(places[row % group]) for total in sums[row // group]] for row in range(self.rows)]


#: The micro-kernel classes, by the name in a dot instruction's `tile` field. An instruction set with matrix registers
#: would need an entry of its own.
TILES: dict[str, type[Tile]] = {"vector": VectorTile}
