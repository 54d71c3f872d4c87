"""The micro-kernel: one tile of C from packed rows of A and one packed panel of B."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from motune.backends.cpu.gemm.formats import STEP_BYTES, Format
from motune.backends.cpu.gemm.patches import PatchReader
from motune.backends.cpu.tasks import CpuKernel
from motune.backends.llvm.emitter import CACHE_LINE, Emitter, joined, multiply_add
from motune.backends.llvm.rounding import storage_for, widen
from motune.backends.llvm.values import I64, U8, Pointer, Value
from motune.ir.readings import PROBES

#: With one row, B most likely streams from memory. It is fetched this many bytes ahead.
STREAM_AHEAD = 2048


@dataclass(frozen=True)
class Tile(CpuKernel):
    """`tile(a, a_pitch, b, depth, c, c_pitch, columns, accumulate, factor, probes, signs, ahead, ahead_pitch)`.

    It stores the product in C, or adds it if `accumulate` is set, and touches nothing outside `rows` by `columns`.
    Meanwhile it fetches the rows at `ahead`, as many and as long as its own of A.

    This class scales and stores the sums, and has the guard's one hook, `_probe`. A subclass computes the sums.
    """

    parameters = 13
    format: Format
    rows: int
    vectors: int
    #: Whether `columns` may end inside the last vector.
    is_ragged: bool
    #: Whether the product is multiplied by the scalar at `factor`.
    has_factor: bool = False
    #: Whether the terms are also added, row by row and times `signs`, into `PROBES` sums at `probes`.
    is_probed: bool = False
    #: Whether a value that is not finite adds nothing to C, so that the addition can be taken back.
    is_reversible: bool = False
    #: Whether A is patches, read in place. Then `a` lists the rows' addresses, and `a_pitch` is the patches' record.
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
                        for row, values in enumerate(self._values(sums, rows, panel, factor.pointer(format.dtype))):
                            self._store(results[row], values, last, adds)
                            if self.is_probed:
                                self._probe(probes.pointer(format.dtype) + row * PROBES, values, signs)

    def _store(self, result: Pointer, values: list[Value], last: Value | None, adds: bool) -> None:
        for vector, value in enumerate(values):
            place, mask = result + vector * value.lanes, last if vector == self.vectors - 1 else None
            if self.is_reversible:
                value = (abs(value) < math.inf).select(value, 0)
            place.store(value + place.load(value.lanes, mask) if adds else value, mask)

    def _probe(self, probes: Pointer, values: list[Value], signs: Value) -> None:
        """The lanes past the last column are zero, as B's were."""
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
        """Emits the sums over the `words` words of the block at `start`, by row and vector, in the level's type."""

    def _values(
        self, sums: list[list[Value]], rows: list[Pointer], panel: Pointer, factor: Pointer
    ) -> Iterator[list[Value]]:
        """Each row's part of the product, in the program's dtype."""
        dtype, lanes = self.format.dtype, self.format.lanes
        scalar = factor.load() if self.has_factor else None
        for row, row_sums in enumerate(sums):
            row_step = rows[row].view(dtype).load()
            values = [total.cast(dtype) for total in row_sums]
            if self.format.is_scaled:
                # One step at a time: their product can underflow where the result does not.
                values = [x * row_step * (panel.view(dtype) + n * lanes).load(lanes) for n, x in enumerate(values)]
            yield values if scalar is None else [value * scalar for value in values]


class VectorTile(Tile):
    """Keeps the sums in vector registers, and adds to them with the format's dot instruction."""

    def multiply(
        self, e: Emitter, rows: list[Pointer], a_pitch: Value, panel: Pointer, start: Value, words: Value
    ) -> list[list[Value]]:
        format, lanes, level = self.format, self.format.lanes, self.format.level
        group, steps = format.dot.rows, range(format.dot.steps)
        first_sums = [e.constant(0, level.sums, group * lanes)] * self.vectors
        if format.offset:
            starts = (panel + STEP_BYTES * format.panel).view(level.sums)
            first_sums = [(starts + vector * lanes).load(lanes) for vector in range(self.vectors)]
        sums = [[e.variable(first) for first in first_sums] for _ in rows[::group]]
        a_words = [(row + format.left.header).view(level.sums if group == 1 else I64) for row in rows]
        b_values = (panel + format.right.header * format.panel).view(storage_for(level.operands))
        per_vector, per_word = lanes * format.word, format.panel * format.word

        def column(values: Pointer, vector: int) -> Value:
            stored = joined([(values + step * per_word + vector * per_vector).load(per_vector) for step in steps])
            return widen(stored, level.operands, format.dot.operands, self.isa.converts_fp16).view(level.sums)

        def multiply(a_words: list[Pointer], b_values: Pointer, word: Value) -> None:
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


#: By the name that a dot instruction gives as its `tile`. Matrix registers would need an entry of their own.
TILES: dict[str, type[Tile]] = {"vector": VectorTile}
