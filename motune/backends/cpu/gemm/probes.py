"""Lays out a guarded product's three sketches, and the step that judges them."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

import numpy as np

from motune.backends.cpu.gemm.sketches import Sketch, SketchColumns, SketchRows, signs_for
from motune.backends.cpu.gemm.verdict import PartialSketches, ProductSizes, Verdict
from motune.backends.cpu.isa import Isa
from motune.backends.cpu.monitor import Monitor
from motune.backends.cpu.schedule import Step
from motune.backends.cpu.tasks import Reader, Task, TaskKernel, W, Word, batch_words, split_index
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import F64
from motune.backends.tensors import Address, Tensor
from motune.ir.readings import MAX_GROUP, PROBES, components_of, group_size, probe_matrix
from motune.ir.sizes import ceil_div, minimum
from motune.ir.types import Array, TensorType


def row_sketch(a: Tensor) -> Sketch:
    """For A. Matrices that are one by broadcasting share theirs."""
    (rows, depth), batch = a.shape[-2:], a.shape[:-2]
    distinct, group = a.distinct.shape[:-2], group_size(rows)
    shape = (ceil_div(rows, group), depth)
    tensor = Tensor.allocate(TensorType(a.dtype, (*distinct, *shape))).broadcast((*batch, *shape))
    return Sketch(tensor, signs_for(rows, a.dtype, True).address, group, 1)


@dataclass(frozen=True)
class Probes:
    """The sketches of `c = a @ b`. A constant's is there from the start."""

    a: Sketch
    b: Sketch
    #: Its parts are the blocks of columns, and it holds the groups of rows where an operand's has K.
    c: Sketch
    shape: tuple[int, int, int]

    @staticmethod
    def of(c: Tensor, a: Tensor, b: Tensor, a_sketch: Sketch, columns_per_block: int) -> Probes:
        *batch, rows, columns = c.shape
        depth, signs = a.shape[-1], signs_for(columns, c.dtype, False).address

        def by_columns(length: int) -> Sketch:
            type = TensorType(c.dtype, (*batch, ceil_div(columns, columns_per_block), length * PROBES))
            return Sketch(Tensor.allocate(type), signs, columns_per_block, PROBES)

        b_sketch, c_sketch = by_columns(depth), by_columns(a_sketch.tensor.shape[-2])
        if a.is_constant:
            a_sketch = replace(a_sketch, tensor=_sketched_constant(a, True))
        if b.is_constant:
            b_sketch = replace(b_sketch, tensor=_sketched_constant(b, False))
        return Probes(a_sketch, b_sketch, c_sketch, (rows, depth, columns))

    def sketch_result(self, isa: Isa, c: Tensor) -> tuple[Step, Probes]:
        """A pass over a C whose tiles were not all computed, and the probes that take C's sketch from it."""
        (rows, _, columns), group, parts = self.shape, self.a.lines_per_part, self.c.tensor
        whole = replace(parts, shape=(*parts.shape[:-2], 1, parts.shape[-1]))
        kernels = SketchColumns(isa, c.dtype), SketchRows(isa, c.dtype, group)
        job = _Result[Word](c.strides[-2], rows, columns, group, *kernels, self.a.signs, self.c.signs)
        record = (*job, c.address, whole.address, *batch_words(c, whole))
        tasks = math.prod(c.shape[:-2]) * ceil_div(rows, group)
        step = Step(SketchResult(isa, c.dtype.itemsize), tasks, group * columns // 8, record)
        return step, replace(self, c=replace(self.c, tensor=whole))

    def verdict(self, isa: Isa, monitor: Monitor, factor: Address | None) -> Step:
        (rows, depth, columns), tensors = self.shape, [each.tensor for each in (self.a, self.b, self.c)]
        groups = ceil_div(rows, self.a.lines_per_part)
        components = components_of(groups, depth, columns) if monitor.limits or monitor.log else 0
        sizes = ProductSizes[Word](factor or 0, components, rows, depth, columns, groups)
        parts = (word for x in tensors for word in PartialSketches[Word](x.address, x.shape[-2], x.strides[-2]))
        return Step(
            Verdict(isa, tensors[0].dtype),
            tasks=math.prod(tensors[2].shape[:-2]),
            cycles=2 * depth * minimum(groups, PROBES) + 500,
            record=(
                *monitor.words(minimum(groups, PROBES) * minimum(columns, PROBES)),
                *sizes,
                *parts,
                *batch_words(*tensors),
            ),
        )


def _sketched_constant(x: Tensor, is_left: bool) -> Tensor:
    """In parts as the kernels leave them: one for each probe of rows, or one for all columns."""

    def sketch() -> Array:
        matrices = x.distinct.array()
        probes = probe_matrix(x.shape[-2 if is_left else -1], x.dtype, is_left)
        with np.errstate(all="ignore"):
            if is_left:
                data = probes[probes.any(axis=1)] @ matrices
            else:
                data = (matrices @ probes.T).reshape(*matrices.shape[:-2], 1, -1)
        return np.ascontiguousarray(data)

    data = x.derived(("sketch", is_left), sketch)
    return Tensor.constant(data).broadcast((*x.shape[:-2], *data.shape[-2:]))


class _Result(NamedTuple, Generic[W]):
    """The record's head. After it come the addresses of C and of its sketch, and a walk over the batch."""

    pitch: W
    rows: W
    columns: W
    group: W
    sketch_columns: W
    sketch_rows: W
    row_signs: W
    column_signs: W


@dataclass(frozen=True)
class SketchResult(TaskKernel):
    """A task takes one group of rows."""

    itemsize: int

    def __str__(self) -> str:
        return "sketch-c"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        job, origins, batch = record.record(_Result), record.words(2), record.walk(2)
        item, first, rows = split_index(task.index, job.rows, job.group)
        c, sketch = batch.advance(origins, item)
        sums, pitch = e.array(F64, MAX_GROUP * PROBES).address, PROBES * self.itemsize
        e.invoke(job.sketch_columns, c + first * job.pitch, job.pitch, job.columns, rows, job.column_signs, sums)
        signs, part = job.row_signs + first * self.itemsize, sketch + first // job.group * pitch
        e.invoke(job.sketch_rows, sums, pitch, rows, PROBES, signs, part, pitch, 0)
