"""Holds the GPU kernels for gathers (`take`), scatters (`put`) and scans, and the functions that plan their launches.

Every tensor here is contiguous in C order. A *table* is the array that is indexed along its first axis, and an *item*
is one slice `table[i]`. A launch passes 64-bit *words*, which the kernel's `emit` reads in the same order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from motune.backends.cuda.arithmetic import DeviceArithmetic
from motune.backends.cuda.elements import LANES
from motune.backends.cuda.kernels import VECTOR_BYTES, Block, Kernel
from motune.backends.cuda.steps import Clear, Launch, Step, blocks_for
from motune.backends.llvm.values import I64, Pointer, Value
from motune.backends.tensors import Tensor
from motune.backends.work import identity, total_type
from motune.ir.ops import Elementwise
from motune.ir.sizes import ceil_div
from motune.ir.types import DType, TensorType

#: A scan with fewer than `_ENOUGH_SEQUENCES` independent sequences is cut into segments of `_SEGMENT` elements, so that
#: there is work for enough threads.
_ENOUGH_SEQUENCES, _SEGMENT = 1 << 15, 32


def _clipped(indices: Pointer, number: Value, items: Value) -> Value:
    """Loads `indices[number]`, clamped to a table of `items` items."""
    return indices[number].min(items - 1).max(0)


@dataclass(frozen=True)
class LastWriters(Kernel):
    """Finds, for each item of a table, the last position in `indices` that names it.

    Positions count from 1, so an item that no index names keeps its initial 0.
    """

    def emit(self, block: Block) -> None:
        indices, writers, (count, items) = block.pointer(I64), block.pointer(I64), block.words(2)
        with block.grid(count) as number:
            block.atomic("max", writers + _clipped(indices, number, items), number + 1)


@dataclass(frozen=True)
class MoveItems(Kernel):
    """Copies items between a table and the array `selected`: a gather or, with `is_put`, a scatter.

    A scatter also takes the output of `LastWriters`, so that only the last index that names an item writes to it.
    """

    dtype: DType
    lanes: int
    is_put: bool

    def __str__(self) -> str:
        return "put" if self.is_put else "take"

    def emit(self, block: Block) -> None:
        table, selected, indices = map(block.pointer, (self.dtype, self.dtype, I64))
        # These are the number of elements in `selected`, of items in the table, and of elements in an item.
        count, items, size = block.words(3)
        with block.grid(count, self.lanes) as index:
            item = _clipped(indices, index // size, items)
            in_table = table + (item * size + index % size)
            if self.is_put:
                with block.e.when(block.pointer(I64)[item] == index // size + 1):
                    block.store(in_table, block.load(selected + index, self.lanes))
            else:
                block.store(selected + index, block.load(in_table, self.lanes))


def plan_take(result: Tensor, table: Tensor, indices: Tensor) -> list[Step]:
    """Returns the steps for `result = table[indices]`."""
    return [_plan_move(table, indices, result, None)] if result.size else []


def plan_put(table: Tensor, indices: Tensor, values: Tensor) -> list[Step]:
    """Returns the steps for `table[indices] = values`. Where an index repeats, its last value wins, as in NumPy."""
    if not values.size:
        return []
    writers = Tensor.allocate(TensorType(I64, table.shape[:1]))
    words = indices.address, writers.address, indices.size, table.shape[0]
    finding = Launch(LastWriters(), blocks_for(indices.size), words, (writers,))
    return [Clear(writers), finding, _plan_move(table, indices, values, writers)]


def _plan_move(table: Tensor, indices: Tensor, selected: Tensor, writers: Tensor | None) -> Launch:
    """Returns the launch of `MoveItems`: a scatter if `writers` is given, and otherwise a gather."""
    size, is_aligned = (
        selected.size // indices.size,
        not any(x.address.offset % VECTOR_BYTES for x in (table, selected)),
    )
    lanes = LANES if is_aligned and size % LANES == 0 else 1
    words = table.address, selected.address, indices.address, selected.size, table.shape[0], size
    kernel, blocks = MoveItems(table.dtype, lanes, bool(writers)), blocks_for(selected.size // lanes)
    return (
        Launch(kernel, blocks, (*words, writers.address), (table,))
        if writers
        else Launch(kernel, blocks, words, (selected,))
    )


@dataclass(frozen=True)
class Accumulate(Kernel):
    """One pass of a scan along the middle axis of an array of shape (any, length, width), with a thread per segment.

    With `stores_totals`, a thread stores only its segment's total. Otherwise it overwrites the segment with the running
    totals, starting from the total of all earlier segments, which it reads from `totals`. `function` combines two
    elements, as "add" does for a cumulative sum.
    """

    dtype: DType
    function: str
    stores_totals: bool

    def __str__(self) -> str:
        return f"scan-{self.function}"

    def emit(self, block: Block) -> None:
        e, wide = block.e, total_type(self.dtype, self.function)
        data, totals, (count, length, width, segments, span) = (
            block.pointer(self.dtype),
            block.pointer(wide),
            block.words(5),
        )
        with block.grid(count) as index:
            # `index` counts through `totals`, of shape (any, segments, width). A segment has `span` elements.
            segment, total = index // width % segments, e.variable(e.constant(identity(self.function, wide), wide))
            line = data + (index // width // segments * length * width + index % width)
            if not self.stores_totals:
                with e.when(segment > 0):
                    total.value = totals[index - width]
            with e.range(segment * span, length.min((segment + 1) * span)) as position:
                operands = total.value, line[position * width].cast(wide)
                total.value = DeviceArithmetic(e).apply(Elementwise(self.function), operands)
                if not self.stores_totals:
                    line[position * width] = total.value.cast(self.dtype)
            if self.stores_totals:
                totals[index] = total.value


def plan_scan(x: Tensor, function: str, axis: int) -> list[Step]:
    """Returns the steps that scan `x` in place along `axis`: segment totals, a scan of those, and a final pass.

    A cumulative product of floats is not segmented, since one segment's product may overflow where NumPy's running
    product does not.
    """
    if not x.size:
        return []
    outer, length, width = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    is_whole = outer * width >= _ENOUGH_SEQUENCES or (function == "multiply" and np.issubdtype(x.dtype, np.floating))
    span = length if is_whole else _SEGMENT
    segments = ceil_div(length, span)
    totals = Tensor.allocate(TensorType(total_type(x.dtype, function), (outer, segments, width)))
    words, blocks = (x.address, totals.address, totals.size, length, width, segments, span), blocks_for(totals.size)
    last = Launch(Accumulate(x.dtype, function, stores_totals=False), blocks, words, (x,))
    if segments == 1:
        return [last]
    first = Launch(Accumulate(x.dtype, function, stores_totals=True), blocks, words, (totals,))
    return [first, *plan_scan(totals, function, 1), last]
