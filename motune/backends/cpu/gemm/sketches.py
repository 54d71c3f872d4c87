"""Emits the code that *sketches* a matrix: adds its rows or columns (*lines*), times random signs, into 16 sums.

The guard, motune's run-time accuracy check, estimates a product's error from the sketches of its operands and result;
`motune.ir.readings` has the mathematics. Each line has a fixed sign and goes into one sum, or *probe*, so a sketch
costs one instruction per vector.

Neighbouring rows form groups, and group g belongs to probe g mod 16. Column j belongs to probe j mod 16. A parallel
task writes only its own *parts*, each for a group of rows or a block of columns, and `verdict.py` adds the parts up in
a fixed order. K is the axis along a line, and `depth` is its length.

A packing kernel uses a `Sketcher` to sketch values as it loads them, which costs little since it waits for memory.
`SketchRows` and `SketchColumns` are for data that no packer reads. They take `(source, stride, lines, depth, signs,
sketch)`, for a row-major source.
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
    """The compile-time description of where the sketch of some lines goes, and of where their signs are."""

    #: The sketch's memory. Its last two axes are the parts, and each part's values along K.
    tensor: Tensor
    signs: Address
    lines_per_part: int
    #: The number of values for each index along K: 1 for rows, and one per probe for columns.
    width: int

    def from_line(self, first: int) -> Sketch:
        """Returns the sketch of the lines from `first` on."""
        return replace(self._moved(first // self.lines_per_part, 0), signs=self.signs + first * self._itemsize)

    def from_depth(self, first: int) -> Sketch:
        """Returns the sketch of the values from index `first` along K."""
        return self._moved(0, first * self.width)

    def _moved(self, parts: int, values: int) -> Sketch:
        address = self.tensor.address + (parts * self.tensor.strides[-2] + values * self._itemsize)
        return replace(self, tensor=replace(self.tensor, address=address))

    @property
    def _itemsize(self) -> int:
        return self.tensor.dtype.itemsize


def signs_for(count: int, dtype: DType, is_left: bool) -> Tensor:
    """Returns a constant table of random signs for `count` rows (`is_left`) or columns, with a vector to spare.

    The nth sign is the same for every count. The signs repeat every `SIGN_PERIOD`, and a task starts reading within the
    first period. So for a count that is known only at run time, the table needs one period plus the lines of one task.
    """
    count = SIGN_PERIOD if is_symbolic(count) else count
    # The length is rounded up to a power of two, so that similar counts share a cached table.
    return _signs(1 << max(count + PROBES, 1024).bit_length(), dtype, is_left)


@functools.cache
def _signs(count: int, dtype: DType, is_left: bool) -> Tensor:
    return Tensor.constant(random_signs(count, dtype, is_left))


class Sketcher(NamedTuple):
    """A packing kernel's last parameters, which locate its block's sketch, with methods that emit the additions."""

    #: The address of the lines' signs, or 0 for no sketch.
    signs: Value
    data: Value
    part_stride: Value
    #: For rows, the size of a group, which is a power of two. The block starts at a group's first row.
    lines_per_part: Value
    #: For columns, whether the part already holds the sums of earlier columns.
    accumulate: Value

    def read_row(
        self, e: Emitter, line: Value, row: Pointer, depth: Value, lanes: int
    ) -> Iterator[tuple[Value, Value]]:
        """Emits a loop that loads a row and adds it to its group's part. Yields (k, the vector that starts at k)."""
        # `within` masks a row's position in its group, and its number of set bits is log₂ of the group's size. A
        # group's first row overwrites the part, and the other rows add to it.
        within = self.lines_per_part - 1
        part = (self.data + (line >> within.intrinsic("ctpop")) * self.part_stride).pointer(row.dtype)
        for k, mask in e.strips(depth, lanes):
            values = (row + k).load(lanes, mask)
            with e.when(self.signs != 0):
                total = ((line & within) == 0).select(e.constant(0, row.dtype, lanes), (part + k).load(lanes, mask))
                (part + k).store(total + values * self.signs.pointer(row.dtype)[line], mask)
            yield k, values

    def start_columns(self, e: Emitter, dtype: DType, first: Value, last: Value) -> None:
        """Zeroes the probes for the indices from `first` up to `last` along K, unless `accumulate` is set."""
        with e.when((self.signs != 0) & (self.accumulate == 0)), e.range(first, last) as k:
            self.data.pointer(dtype)[k * PROBES] = e.constant(0, dtype, PROBES)

    def add_columns(self, e: Emitter, line: Value, k_indices: list[Value], vectors: list[Value]) -> None:
        """Adds each vector to the probes for its index along K. The vectors hold the columns from `line` on."""
        dtype, lanes = vectors[0].dtype, vectors[0].lanes
        with e.when(self.signs != 0):
            signs = (self.signs.pointer(dtype) + line).load(lanes)
            for k, values in zip(k_indices, vectors, strict=True):
                probes = self.data.pointer(dtype) + k * PROBES + (line & (PROBES - 1))
                probes.store(probes.load(lanes) + values * signs)


@dataclass(frozen=True)
class SketchRows(CpuKernel):
    """Adds up each group of the source's rows, times their signs, into one part. The first row starts a group.

    It takes two more arguments, `part_stride` and `accumulate`.
    """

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
    """Returns the `SketchRows` kernel for groups of this size, a power of two that may be known only at run time."""
    # Entry `group - 1` of the list is the kernel for groups of `group` rows.
    return pick(group - 1, [SketchRows(isa, dtype, 1 << index.bit_length()) for index in range(MAX_GROUP)])


@dataclass(frozen=True)
class SketchColumns(CpuKernel):
    """Adds the source's columns, times their signs, into 16 probes for each row, and writes a single part."""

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
