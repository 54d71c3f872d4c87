"""Plans the run-time error check of a matrix product C = A·B: memory for its three sketches, and the last step.

The *sketches* are U·A, B·V and U·C·V, where U and V add up rows and columns, with random signs, into at most 16 sums
(*probes*). The product's own kernels write them in *parts*, one for each group of rows or block of columns. A last
*step* (kernel launch), the *verdict*, compares U·C·V with (U·A)·(B·V) and reports the estimated error through a
`Monitor`, which says where to record the error and what its limits are. `plan.py` and `strassen.py` use this for each
product whose error is checked. K, or `depth`, is the axis that is summed over.
"""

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
    """Allocates the sketch of A. Matrices of a batch that are broadcast from one matrix share a sketch."""
    (rows, depth), batch = a.shape[-2:], a.shape[:-2]
    distinct, group = a.distinct.shape[:-2], group_size(rows)
    shape = (ceil_div(rows, group), depth)
    tensor = Tensor.allocate(TensorType(a.dtype, (*distinct, *shape))).broadcast((*batch, *shape))
    # True selects the signs for rows. The 1 is the number of values that a part has for each index along K.
    return Sketch(tensor, signs_for(rows, a.dtype, True).address, group, 1)


@dataclass(frozen=True)
class Probes:
    """The three sketches of `c = a @ b`. The sketch of a constant operand is computed at compile time."""

    a: Sketch
    b: Sketch
    #: C's sketch has a part for each block of columns. A part is indexed by group of rows, whereas a part of B's sketch
    #: is indexed by K.
    c: Sketch
    #: The product's rows, depth and columns.
    shape: tuple[int, int, int]

    @staticmethod
    def of(c: Tensor, a: Tensor, b: Tensor, a_sketch: Sketch, columns_per_block: int) -> Probes:
        """Allocates the sketches of B and C, with a part for each `columns_per_block` columns. A's is given."""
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
        """Returns a step that sketches the finished C in a pass of its own, and the `Probes` that use its output.

        Symmetric and Strassen products need it, since their micro-kernels do not compute each tile of C directly.
        """
        (rows, _, columns), group, parts = self.shape, self.a.lines_per_part, self.c.tensor
        # This pass covers all the columns at once, so it fills only one part.
        whole = replace(parts, shape=(*parts.shape[:-2], 1, parts.shape[-1]))
        kernels = SketchColumns(isa, c.dtype), SketchRows(isa, c.dtype, group)
        job = _ResultJob[Word](c.strides[-2], rows, columns, group, *kernels, self.a.signs, self.c.signs)
        record = (*job, c.address, whole.address, *batch_words(c, whole))
        tasks = math.prod(c.shape[:-2]) * ceil_div(rows, group)
        step = Step(SketchResult(isa, c.dtype.itemsize), tasks, group * columns // 8, record)
        return step, replace(self, c=replace(self.c, tensor=whole))

    def verdict(self, isa: Isa, monitor: Monitor, factor: Address | None) -> Step:
        """Returns the step that compares the sketches. `factor` is the address of a scalar that multiplied C."""
        (rows, depth, columns), tensors = self.shape, [each.tensor for each in (self.a, self.b, self.c)]
        groups = ceil_div(rows, self.a.lines_per_part)
        # The number of dominant rank-one components that one error measure leaves out of C. That measure is needed only
        # if the results are compared with limits or logged.
        components = components_of(groups, depth, columns) if monitor.limits or monitor.log else 0
        sizes = ProductSizes[Word](factor or 0, components, rows, depth, columns, groups)
        parts = (word for x in tensors for word in PartialSketches[Word](x.address, x.shape[-2], x.strides[-2]))
        return Step(
            Verdict(isa, tensors[0].dtype),
            tasks=math.prod(tensors[2].shape[:-2]),
            cycles=2 * depth * minimum(groups, PROBES) + 500,
            record=(
                # The argument is the number of entries in C's sketch, which sets the allowance for sampling noise.
                *monitor.words(minimum(groups, PROBES) * minimum(columns, PROBES)),
                *sizes,
                *parts,
                *batch_words(*tensors),
            ),
        )


def _sketched_constant(x: Tensor, is_left: bool) -> Tensor:
    """Computes the sketch of a constant operand in NumPy, or finds it in the cache.

    The result has the layout that the verdict reads: A's sketch has a part for each probe, and B's has a single part.
    """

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


class _ResultJob(NamedTuple, Generic[W]):
    """The head of `SketchResult`'s arguments. The addresses of C and its sketch follow, then the batch's strides."""

    pitch: W
    rows: W
    columns: W
    #: The number of rows in a group, and the addresses of the `SketchColumns` and `SketchRows` kernels.
    group: W
    sketch_columns: W
    sketch_rows: W
    row_signs: W
    column_signs: W


@dataclass(frozen=True)
class SketchResult(TaskKernel):
    """Computes U·C·V from a C that is already in memory. A task takes one group of rows."""

    itemsize: int

    def __str__(self) -> str:
        return "sketch-c"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        job, origins, batch = record.record(_ResultJob), record.words(2), record.walk(2)
        item, first, rows = split_index(task.index, job.rows, job.group)
        c, sketch = batch.advance(origins, item)
        sums, pitch = e.array(F64, MAX_GROUP * PROBES).address, PROBES * self.itemsize
        e.invoke(job.sketch_columns, c + first * job.pitch, job.pitch, job.columns, rows, job.column_signs, sums)
        signs, part = job.row_signs + first * self.itemsize, sketch + first // job.group * pitch
        # The final 0 is `accumulate`: the part is overwritten.
        e.invoke(job.sketch_rows, sums, pitch, rows, PROBES, signs, part, pitch, 0)
