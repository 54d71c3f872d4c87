"""A convolution's A: a matrix that has a row for each window of an image, and never exists in memory.

No two strides describe it, so kernels reach it indirectly, as in Dukhan's "The Indirect Convolution Algorithm". Each
row has an address, and is made of *runs* of contiguous values, at the same offsets in every row. At the program's own
precision the tile kernel reads the runs where they lie. For any other, they are staged in cache for the packer.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

from motune.backends.cpu.tasks import CpuKernel, Reader, W, Word, walk_words
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import I64, Pointer, Value
from motune.backends.tensors import Tensor
from motune.ir.sizes import is_symbolic, same
from motune.ir.strides import Axis, axes_of, merge_axes
from motune.ir.types import DType, Shape

#: Windows with more runs than this are copied, since each run's offset takes a word of the schedule.
MAX_RUNS = 256


class Origin(NamedTuple, Generic[W]):
    """The head of the patches' record. After it come the runs' offsets, and a walk over the rows' outer axes."""

    #: Where in the whole matrix this part of it starts.
    first_row: W
    first_k: W
    #: The innermost axis of the rows.
    extent: W
    stride: W
    run_length: W
    runs: W


@dataclass(frozen=True)
class Patches:
    #: The matrix's address, shape and batch strides. It has none along its rows and K.
    outline: Tensor
    rows: tuple[Axis, ...]
    run_length: int
    offsets: tuple[int, ...]
    first_row: int = 0
    first_k: int = 0

    @staticmethod
    def of(windows: Tensor, shape: Shape) -> Patches | None:
        """`windows` reshaped to a batch of matrices, if K and the rows are whole axes, and the last is contiguous."""
        axes = axes_of(windows.shape, [windows.strides])
        depth, rows = _take(axes, shape[-1]), _take(axes, shape[-2])
        if not (depth and rows) or is_symbolic(shape[-1]) or windows.buffer.data is not None:
            return None
        *taps, run = depth
        batch = replace(windows, shape=windows.shape[: len(axes)], strides=windows.strides[: len(axes)])
        outline = batch.reshaped((*shape[:-2], 1, 1))
        if not (outline and same(run.strides[0], windows.dtype.itemsize)) or shape[-1] > MAX_RUNS * run.extent:
            return None
        places = itertools.product(*([n * tap.strides[0] for n in range(tap.extent)] for tap in taps))
        outline = replace(outline, shape=shape, strides=(*outline.strides[:-2], 0, 0))
        return Patches(outline, tuple(rows), run.extent, tuple(map(sum, places)))

    def after(self, rows: int, depth: int) -> Patches:
        """The part that starts so much further on."""
        return replace(self, first_row=self.first_row + rows, first_k=self.first_k + depth)

    def words(self) -> Iterator[Word]:
        *outer, inner = self.rows
        place = self.first_row, self.first_k
        yield from Origin[Word](*place, inner.extent, inner.strides[0], self.run_length, len(self.offsets))
        yield from self.offsets
        yield from walk_words(outer)


def _take(axes: list[Axis], count: int) -> list[Axis]:
    """Pops the last axes that hold `count` elements together, and merges them. Gives none if there are no such axes."""
    for start in reversed(range(len(axes))):
        if same(math.prod(axis.extent for axis in axes[start:]), count):
            taken, axes[start:] = axes[start:], []
            return merge_axes(taken)
    return []


class PatchReader:
    """The emitted side of `Patches.words`."""

    def __init__(self, e: Emitter, record: Reader) -> None:
        self.e, self.address = e, record.rest.address
        self.origin = record.record(Origin)
        self.offsets = record.skip(self.origin.runs)
        self.outer = record.walk(1)

    @staticmethod
    def at(e: Emitter, address: Value) -> PatchReader:
        return PatchReader(e, Reader(e, address.pointer(I64)))

    def list_rows(self, data: Value, first: Value, count: Value, table: Pointer) -> None:
        """Fills the table with the addresses of `count` rows. It divides only where the innermost axis starts over."""
        e, origin, done = self.e, self.origin, self.e.variable(0)
        with e.loop(lambda: done.value < count):
            row = origin.first_row + first + done.value
            (start,), place = self.outer.advance([data], row // origin.extent), row % origin.extent
            length = (origin.extent - place).min(count - done.value)
            with e.range(0, length) as n:
                table[done.value + n] = start + (place + n) * origin.stride
            done.value += length

    def runs(self, first: Value, depth: Value, itemsize: int) -> Iterator[tuple[Value, Value, Value]]:
        """Iterates over `depth` values from `first`, as (how many came before, their offset in a row, their count)."""
        e, length, k = self.e, self.origin.run_length, self.origin.first_k + first
        done, run, skipped = e.variable(0), e.variable(k // length), e.variable(k % length)
        with e.loop(lambda: done.value < depth):
            count = (length - skipped.value).min(depth - done.value)
            yield done.value, self.offsets[run.value] + skipped.value * itemsize, count
            done.value, run.value, skipped.value = done.value + count, run.value + 1, e.constant(0)


@dataclass(frozen=True)
class StagePatches(CpuKernel):
    """`stage(table, record, first_k, rows, depth, staged, pitch, _)`. It may write a vector past each row."""

    parameters = 8
    dtype: DType

    def emit(self, e: Emitter) -> None:
        table, record, first_k, rows, depth, staged, pitch, _ = e.parameters
        lanes = self.isa.lanes(self.dtype)
        for k, offset, count in PatchReader.at(e, record).runs(first_k, depth, self.dtype.itemsize):
            with e.range(0, rows) as row:
                run = (table.pointer(I64)[row] + offset).pointer(self.dtype)
                copy = (staged + row * pitch).pointer(self.dtype) + k
                for n, mask in e.strips(count, lanes):
                    copy[n] = (run + n).load(lanes, mask)
