"""Emits and plans the CPU kernels for gather (`take`), scatter (`put`), storing sizes, and prefix scans.

Lowering calls the `plan_` functions, which return *steps*: launches of a kernel as parallel tasks, with a *record* of
arguments. `take` and `put` index the first axis of an array called the *table*, and an *item* is one slice along that
axis. A *run* is a part of an item whose elements are evenly spaced: the innermost axis, after axes are merged.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple

from motune.backends.cpu.isa import Isa
from motune.backends.cpu.schedule import Step
from motune.backends.cpu.tasks import Reader, Task, TaskKernel, W, Word, split_index, walk_words
from motune.backends.llvm.arithmetic import Arithmetic
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import I64, Pointer, Value
from motune.backends.tensors import Tensor
from motune.ir.ops import Elementwise
from motune.ir.sizes import ceil_div, minimum
from motune.ir.strides import Axis, axes_of, merge_axes
from motune.ir.types import DType

#: About how many elements one task of a `take` moves.
TASK_ELEMENTS = 16_384


class _Selection(NamedTuple, Generic[W]):
    """The head of `MoveItems`'s record. The extents and strides of the axes that number an item's runs follow it."""

    table: W
    table_items: W
    table_stride: W
    element_stride: W
    #: The address of a dense array with one item for each index: a `take`'s result, or a `put`'s values.
    selected: W
    indices: W
    index_count: W
    per_task: W
    #: An item is `runs` runs of `run_elements` evenly spaced elements.
    runs: W
    run_elements: W


@dataclass(frozen=True)
class MoveItems(TaskKernel):
    """Copies the indexed items out of the table or, with `is_put`, into it. Indices are clamped to its range."""

    dtype: DType
    is_put: bool
    #: Whether a run is contiguous and has several elements, so that it can be moved by SIMD vectors.
    is_vector: bool

    def __str__(self) -> str:
        return "put" if self.is_put else "take"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        # `runs` maps a run's number to its offset within an item. A task covers `count` of the indices, from `first`.
        job, runs, lanes = record.record(_Selection), record.walk(1), self.isa.lanes(self.dtype)
        _, first, count = split_index(task.index, job.index_count, job.per_task)
        with e.range(0, job.runs) as run:
            (table,) = runs.advance([job.table], run)
            with e.range(first, first + count) as number:
                index = job.indices.pointer(I64)[number].min(job.table_items - 1).max(0)
                item = (table + index * job.table_stride).pointer(self.dtype)
                selected = job.selected.pointer(self.dtype) + (number * job.runs + run) * job.run_elements
                if self.is_vector:
                    for element, mask in e.strips(job.run_elements, lanes):
                        self._move(item + element, selected + element, lanes, mask)
                else:
                    with e.range(0, job.run_elements) as element:
                        self._move(item.offset(element * job.element_stride), selected + element)

    def _move(self, in_table: Pointer, selected: Pointer, lanes: int = 0, mask: Value | None = None) -> None:
        to, source = (in_table, selected) if self.is_put else (selected, in_table)
        to.store(source.load(lanes, mask), mask)


def plan_take(isa: Isa, result: Tensor, table: Tensor, indices: Tensor) -> list[Step]:
    """Plans `result = table[indices]`. The result and the indices must be dense."""
    return _plan_move(isa, table, indices, result, is_put=False)


def plan_put(isa: Isa, table: Tensor, indices: Tensor, values: Tensor) -> list[Step]:
    """Plans `table[indices] = values`. The values and the indices must be dense."""
    return _plan_move(isa, table, indices, values, is_put=True)


def _plan_move(isa: Isa, table: Tensor, indices: Tensor, selected: Tensor, is_put: bool) -> list[Step]:
    """Plans a `take` or a `put`. `selected` is the dense array of the indexed items."""
    if not selected.size:
        return []
    count, elements = indices.size, selected.size // indices.size
    # Writes go in one task, so that the last of equal indices wins.
    per_task = count if is_put else minimum(count, TASK_ELEMENTS // elements + 1)
    *runs, run = merge_axes(axes_of(table.shape[1:], [table.strides[1:]])) or [Axis(1, (0,))]
    layout = table.address, table.shape[0], table.strides[0], run.strides[0]
    sizes = count, per_task, elements // run.extent, run.extent
    job = *_Selection[Word](*layout, selected.address, indices.address, *sizes), *walk_words(runs)
    kernel = MoveItems(isa, table.dtype, is_put, run.strides == (table.dtype.itemsize,))
    # The third argument estimates the cycles of one task.
    return [Step(kernel, ceil_div(count, per_task), per_task * (4 + elements // 4), job)]


@dataclass(frozen=True)
class Store(TaskKernel):
    """Copies int64 words from its record to memory. The record is an address, a count, and that many words."""

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        address, count = record.words(2)
        with e.range(0, count) as index:
            address.pointer(I64)[index] = record.rest[index]


def plan_store(isa: Isa, result: Tensor, values: tuple[int, ...]) -> Step:
    """Plans the store of some sizes, which may be known only at run time, in an int64 array."""
    return Step(Store(isa), 1, 0, (result.address, len(values), *values))


class _ScanJob(NamedTuple, Generic[W]):
    """The record of `Accumulate`: a dense array of shape (any, length, width), to scan along its middle axis."""

    data: W
    length: W
    width: W
    width_per_task: W


@dataclass(frozen=True)
class Accumulate(TaskKernel):
    """Computes a prefix scan, such as a cumulative sum, in place and in NumPy's order of operations."""

    dtype: DType
    function: str
    #: Whether the width is 1. The running total is then one scalar, and otherwise a row of SIMD vectors.
    is_scalar: bool

    def __str__(self) -> str:
        return f"scan-{self.function}"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        job, lanes = record.record(_ScanJob), self.isa.lanes(self.dtype)
        outer, first, width = split_index(task.index, job.width, job.width_per_task)
        data = job.data.pointer(self.dtype) + (outer * job.length * job.width + first)

        def combine(*operands: Value) -> Value:
            return Arithmetic(e).apply(Elementwise(self.function), operands)

        total = e.variable(data[0])
        with e.range(1, job.length) as index:
            if self.is_scalar:
                data[index] = total.value = combine(total.value, data[index])
            else:
                above, row = data + (index - 1) * job.width, data + index * job.width
                for column, mask in e.strips(width, lanes):
                    (row + column).store(combine(*((x + column).load(lanes, mask) for x in (above, row))), mask)


def plan_scan(isa: Isa, x: Tensor, function: str, axis: int) -> list[Step]:
    """Plans an in-place scan of the dense array `x` along `axis`, with the binary elementwise `function`."""
    if not x.size:
        return []
    length, width = x.shape[axis], math.prod(x.shape[axis + 1 :])
    per_task = minimum(width, TASK_ELEMENTS // 8)
    tasks = math.prod(x.shape[:axis]) * ceil_div(width, per_task)
    job = _ScanJob[Word](x.address, length, width, per_task)
    return [Step(Accumulate(isa, x.dtype, function, width == 1), tasks, length * (4 + per_task // 4), job)]
