"""Lets a matrix product read a convolution's windows (*patches*) as the rows of A, with no im2col copy in memory.

No two strides describe that matrix, so kernels reach it indirectly, as in Dukhan's "The Indirect Convolution
Algorithm". Each row has an address, and is made of *runs* of contiguous values, at the same offsets in every row. At
full precision the micro-kernel reads the runs in place. At reduced precision, `StagePatches` copies a few rows into
cache for the packing kernel.

`Patches` is the compile-time description, which reaches kernels as a *record* of 64-bit words. K is the axis along a
row, which the product sums over.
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

#: Windows with more runs than this are copied, since each run's offset takes a word of the kernel's record.
MAX_RUNS = 256


class Origin(NamedTuple, Generic[W]):
    """The head of the patches' record. The runs' offsets follow, then the extents and strides of the outer row axes."""

    #: The row and the index along K at which this part of the whole matrix starts.
    first_row: W
    first_k: W
    #: The extent and the stride of the innermost of the axes that number the rows.
    extent: W
    stride: W
    run_length: W
    runs: W


@dataclass(frozen=True)
class Patches:
    """A matrix, or a batch of them, whose rows are the windows of an image."""

    #: A tensor that gives only the matrix's address, shape and batch strides. Its strides along the rows and along K
    #: are 0.
    outline: Tensor
    #: The axes that together number the rows, outermost first.
    rows: tuple[Axis, ...]
    run_length: int
    #: The byte offset of each run from its row's address.
    offsets: tuple[int, ...]
    first_row: int = 0
    first_k: int = 0

    @staticmethod
    def of(windows: Tensor, shape: Shape) -> Patches | None:
        """Describes `windows` reshaped to `shape`, a batch of matrices, or returns None if that takes a copy.

        K and the rows must each be made of whole axes, and the last axis must be contiguous. K must have a fixed size,
        and the windows must not be a constant.
        """
        axes = axes_of(windows.shape, [windows.strides])
        depth, rows = _pop_axes(axes, shape[-1]), _pop_axes(axes, shape[-2])
        if not (depth and rows) or is_symbolic(shape[-1]) or windows.buffer.data is not None:
            return None
        # Of the axes that make up K, the innermost is a run. The others, such as a window's rows, number the runs.
        *taps, run = depth
        batch = replace(windows, shape=windows.shape[: len(axes)], strides=windows.strides[: len(axes)])
        outline = batch.reshaped((*shape[:-2], 1, 1))
        if not (outline and same(run.strides[0], windows.dtype.itemsize)) or shape[-1] > MAX_RUNS * run.extent:
            return None
        places = itertools.product(*([n * tap.strides[0] for n in range(tap.extent)] for tap in taps))
        outline = replace(outline, shape=shape, strides=(*outline.strides[:-2], 0, 0))
        return Patches(outline, tuple(rows), run.extent, tuple(map(sum, places)))

    def after(self, rows: int, depth: int) -> Patches:
        """Returns the submatrix that starts `rows` rows further down and `depth` values further along K."""
        return replace(self, first_row=self.first_row + rows, first_k=self.first_k + depth)

    def words(self) -> Iterator[Word]:
        """Yields the record that `PatchReader` reads."""
        *outer, inner = self.rows
        place = self.first_row, self.first_k
        yield from Origin[Word](*place, inner.extent, inner.strides[0], self.run_length, len(self.offsets))
        yield from self.offsets
        yield from walk_words(outer)


def _pop_axes(axes: list[Axis], count: int) -> list[Axis]:
    """Pops the last axes that hold `count` elements together, and returns them merged; or [] if no axes do."""
    for start in reversed(range(len(axes))):
        if same(math.prod(axis.extent for axis in axes[start:]), count):
            taken, axes[start:] = axes[start:], []
            return merge_axes(taken)
    return []


class PatchReader:
    """Emits the code that reads the record of `Patches.words` inside a kernel, and finds rows and runs from it."""

    def __init__(self, e: Emitter, record: Reader) -> None:
        self.e, self.address = e, record.rest.address
        self.origin = record.record(Origin)
        self.offsets = record.skip(self.origin.runs)
        self.outer = record.walk(1)

    @staticmethod
    def at(e: Emitter, address: Value) -> PatchReader:
        return PatchReader(e, Reader(e, address.pointer(I64)))

    def list_rows(self, data: Value, first: Value, count: Value, table: Pointer) -> None:
        """Fills `table` with the addresses of `count` rows from row `first`. `data` is the matrix's address.

        Finding a row's address takes divisions, so that is done only where the innermost axis of rows starts over. The
        rows in between are a fixed stride apart.
        """
        e, origin, done = self.e, self.origin, self.e.variable(0)
        with e.loop(lambda: done.value < count):
            row = origin.first_row + first + done.value
            (start,), place = self.outer.advance([data], row // origin.extent), row % origin.extent
            length = (origin.extent - place).min(count - done.value)
            with e.range(0, length) as n:
                table[done.value + n] = start + (place + n) * origin.stride
            done.value += length

    def runs(self, first: Value, depth: Value, itemsize: int) -> Iterator[tuple[Value, Value, Value]]:
        """Emits a loop over the runs that cover `depth` values of a row, from index `first`.

        Yields (the number of values before this run, its byte offset in a row, its number of values).
        """
        e, length, k = self.e, self.origin.run_length, self.origin.first_k + first
        done, run, skipped = e.variable(0), e.variable(k // length), e.variable(k % length)
        with e.loop(lambda: done.value < depth):
            count = (length - skipped.value).min(depth - done.value)
            yield done.value, self.offsets[run.value] + skipped.value * itemsize, count
            done.value, run.value, skipped.value = done.value + count, run.value + 1, e.constant(0)


@dataclass(frozen=True)
class StagePatches(CpuKernel):
    """Copies part of some windows into a row-major buffer, `staged`. It may write one vector past a row's end.

    It is called as `stage(table, record, first_k, rows, depth, staged, pitch, _)`, with the rows' addresses in `table`.
    """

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
