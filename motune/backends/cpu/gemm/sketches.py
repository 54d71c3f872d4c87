"""Adds up an operand's lines with fixed random signs, for the guard. `motune.ir.readings` says why.

Each line goes into one probe, so a sketch costs one instruction per vector, on values that a packer has in hand.
Rows go by groups of neighbours, and group g belongs to probe g mod 16. Column j belongs to probe j mod 16. A task
writes only *parts* that are its own, a group of rows or a block of columns, and the verdict adds those up in order.

A packer sketches through a `Sketcher` while it waits for memory. The two kernels are for what no packer reads. They
take `(source, stride, lines, depth, signs, sketch)`, for a row-major source.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from motune.backends.cpu.isa import Isa
from motune.backends.cpu.tasks import CpuKernel, Word, pick
from motune.backends.llvm.emitter import Emitter, multiply_add
from motune.backends.llvm.values import Pointer, Value
from motune.backends.tensors import Address, Tensor
from motune.ir.readings import MAX_GROUP, PROBES, SIGN_PERIOD, random_signs
from motune.ir.sizes import is_symbolic
from motune.ir.types import DType


@dataclass(frozen=True)
class Sketch:
    """Where the sketch of some lines goes."""

    #: Its last two axes are the parts, and what each holds along K.
    tensor: Tensor
    signs: Address
    lines_per_part: int
    #: The values for each step along K: 1 for rows, and one per probe for columns.
    width: int

    def from_line(self, first: int) -> Sketch:
        return replace(self._moved(first // self.lines_per_part, 0), signs=self.signs + first * self._itemsize)

    def from_depth(self, first: int) -> Sketch:
        return self._moved(0, first * self.width)

    def _moved(self, parts: int, values: int) -> Sketch:
        address = self.tensor.address + (parts * self.tensor.strides[-2] + values * self._itemsize)
        return replace(self, tensor=replace(self.tensor, address=address))

    @property
    def _itemsize(self) -> int:
        return self.tensor.dtype.itemsize


def signs_for(count: int, dtype: DType, is_left: bool) -> Tensor:
    """At least `count` signs and a vector's worth more. The nth is the same for every count.

    A task finds its first sign within one period, so one period and a task's worth serve any count.
    """
    count = SIGN_PERIOD if is_symbolic(count) else count
    return _signs(1 << max(count + PROBES, 1024).bit_length(), dtype, is_left)


@functools.cache
def _signs(count: int, dtype: DType, is_left: bool) -> Tensor:
    return Tensor.constant(random_signs(count, dtype, is_left))


class Sketcher(NamedTuple):
    """A packer's last parameters: where the sketch of its block goes."""

    #: 0 for no sketch.
    signs: Value
    data: Value
    part_stride: Value
    #: For rows, a power of two. The block starts a group.
    lines_per_part: Value
    #: For columns, whether the part holds earlier ones.
    accumulate: Value

    def read_row(
        self, e: Emitter, line: Value, row: Pointer, depth: Value, lanes: int
    ) -> Iterator[tuple[Value, Value]]:
        """Iterate over a row as (k, a vector from k), and add it to its group."""
        within = self.lines_per_part - 1
        part = (self.data + (line >> within.intrinsic("ctpop")) * self.part_stride).pointer(row.dtype)
        for k, mask in e.strips(depth, lanes):
            values = (row + k).load(lanes, mask)
            with e.when(self.signs != 0):
                total = ((line & within) == 0).select(e.constant(0, row.dtype, lanes), (part + k).load(lanes, mask))
                (part + k).store(total + values * self.signs.pointer(row.dtype)[line], mask)
            yield k, values

    def start_columns(self, e: Emitter, dtype: DType, first: Value, last: Value) -> None:
        """Before the columns' values from `first` up to `last` along K are added."""
        with e.when((self.signs != 0) & (self.accumulate == 0)), e.range(first, last) as k:
            self.data.pointer(dtype)[k * PROBES] = e.constant(0, dtype, PROBES)

    def add_columns(self, e: Emitter, line: Value, steps: list[Value], vectors: list[Value]) -> None:
        """Each vector has the columns from `line`, at its step along K."""
        dtype, lanes = vectors[0].dtype, vectors[0].lanes
        with e.when(self.signs != 0):
            signs = (self.signs.pointer(dtype) + line).load(lanes)
            for k, values in zip(steps, vectors, strict=True):
                probes = self.data.pointer(dtype) + k * PROBES + (line & (PROBES - 1))
                probes.store(probes.load(lanes) + values * signs)


@dataclass(frozen=True)
class SketchRows(CpuKernel):
    """The lines are the source's rows, and the first starts a group. It also takes `part_stride, accumulate`."""

    parameters = 8
    dtype: DType
    group: int

    def emit(self, e: Emitter) -> None:
        source, stride, lines, depth, signs, sketch, part_stride, accumulate = e.parameters
        dtype, lanes = self.dtype, self.isa.lanes(self.dtype)
        with e.range(0, lines, self.group) as first:
            # Past the end, the last row is added again, times 0.
            numbers = [first + n for n in range(self.group)]
            rows = [(source + number.min(lines - 1) * stride).pointer(dtype) for number in numbers]
            factors = [(number < lines).select(signs.pointer(dtype)[number], 0) for number in numbers]
            part = (sketch + first // self.group * part_stride).pointer(dtype)
            for k, mask in e.strips(depth, lanes):
                total = e.variable(e.constant(0, dtype, lanes))
                with e.when(accumulate != 0):
                    total.value = (part + k).load(lanes, mask)
                for row, factor in zip(rows, factors, strict=True):
                    total.value = multiply_add((row + k).load(lanes, mask), factor, total.value)
                (part + k).store(total.value, mask)


def row_sketcher(isa: Isa, dtype: DType, group: int) -> Word:
    """The `SketchRows` for groups of this size, which is a power of two."""
    return pick(group - 1, [SketchRows(isa, dtype, 1 << index.bit_length()) for index in range(MAX_GROUP)])


@dataclass(frozen=True)
class SketchColumns(CpuKernel):
    """The lines are the source's columns, and all belong to one part."""

    parameters = 6
    dtype: DType

    def emit(self, e: Emitter) -> None:
        source, stride, lines, depth, signs, sketch = e.parameters
        dtype = self.dtype
        with e.range(0, depth) as k:
            row, probes = (source + k * stride).pointer(dtype), sketch.pointer(dtype) + k * PROBES
            total = e.variable(e.constant(0, dtype, PROBES))
            for line, mask in e.strips(lines, PROBES):
                factors = (signs.pointer(dtype) + line).load(PROBES)
                total.value = multiply_add((row + line).load(PROBES, mask), factors, total.value)
            probes.store(total.value)
