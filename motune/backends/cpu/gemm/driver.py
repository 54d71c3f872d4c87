"""The task kernels of a product. They know no level: packers, tiles and sizes all come in the record."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, NamedTuple

from motune.backends.cpu.gemm.packers import MAX_LINES
from motune.backends.cpu.gemm.patches import PatchReader
from motune.backends.cpu.gemm.sketches import Sketcher
from motune.backends.cpu.tasks import Reader, Task, TaskKernel, W, split_index
from motune.backends.llvm.emitter import CACHE_LINE, Emitter
from motune.backends.llvm.values import F64, I64, Pointer, Value
from motune.ir.readings import PROBES, SIGN_PERIOD

#: Lines that are staged at once. Every panel width divides it.
STAGED_LINES = 64
#: The most rows of C in one task.
MAX_TASK_ROWS = 64


class Operand(NamedTuple, Generic[W]):
    """One operand of a step, and how to pack it."""

    data: W
    line_stride: W
    depth_stride: W
    #: 0 for an operand that the tile kernel can read as it is.
    packer: W
    #: 0 for a source that the packer can read as it is.
    stager: W
    #: The address of the stager's terms, if the operand is a sum.
    terms: W
    itemsize: W
    #: The level's block, and its packed size per group of lines that are packed together.
    block: W
    block_bytes: W
    #: The packed size of a line.
    pitch: W


class Sketching(NamedTuple, Generic[W]):
    """Where the guard wants the sketch of some lines."""

    #: 0 unless no packer reads the lines.
    kernel: W
    #: 0 for no sketch.
    signs: W
    data: W
    lines_per_part: W
    part_stride: W


class Packing(NamedTuple, Generic[W]):
    packed: W
    lines: W
    depth: W
    lines_per_task: W


class Product(NamedTuple, Generic[W]):
    c: W
    c_pitch: W
    rows: W
    columns: W
    depth: W
    accumulate: W
    #: The address of a scalar for the tile kernels.
    factor: W
    #: Row i needs only the columns before `i + 1 + diagonal`.
    diagonal: W
    rows_per_task: W
    columns_per_task: W
    tile_rows: W
    panel: W
    #: Where in the scratch each operand is packed. Staging uses its start.
    a_scratch: W
    b_scratch: W
    #: The tile kernels for the interior of C, its right edge, its bottom edge and their corner.
    tile: W
    right_tile: W
    bottom_tile: W
    corner_tile: W
    #: Under a guard: the signs of C's columns, the bytes of each block's sketch, and whether that is added to.
    column_signs: W
    sketch_pitch: W
    sketch_accumulates: W
    #: The kernel that adds the columns of finished rows into their probes, or 0 if the tiles add their own terms.
    sketch_columns: W


def staging_bytes(block: int, itemsize: int) -> int:
    return STAGED_LINES * (block * itemsize + CACHE_LINE)


@dataclass(frozen=True)
class Pack(TaskKernel):
    """Packs an operand for later steps. The record is `Packing`, `Operand`, `Sketching`, a walk over the batch,
    and its patches if it has any."""

    is_left: bool
    has_patches: bool = False

    def __str__(self) -> str:
        return "pack-a" if self.is_left else "pack-b"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        job, operand, sketch = record.record(Packing), record.record(Operand), record.record(Sketching)
        item, first, lines = split_index(task.index, job.lines, job.lines_per_task)
        packed, data, parts = record.walk(3).advance([job.packed, operand.data, sketch.data], item)
        sketch = _from_line(sketch._replace(data=parts), first, operand.itemsize)
        source = operand._replace(data=data + first * operand.line_stride)
        rows = _Rows.listed(e, record, data, first, lines) if self.has_patches else None
        _pack(e, source, sketch, self.is_left, lines, job.depth, packed + first * operand.pitch, task.scratch, rows)


@dataclass(frozen=True)
class Multiply(TaskKernel):
    """Computes a block of C. The record is `Product`, two `Operand`s, a `Sketching` each for A, B and the rows
    of C, a walk over the batch, A's patches if it has any, and either 0 or a `Finish` kernel and its record."""

    has_patches: bool = False

    def __str__(self) -> str:
        return "multiply"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        job, a, b = record.record(Product), record.record(Operand), record.record(Operand)
        sketches = [record.record(Sketching) for _ in range(3)]
        batch = record.walk(6)
        b_block, first_row, rows = split_index(task.index, job.rows, job.rows_per_task)
        item, first_column, columns = split_index(b_block, job.columns, job.columns_per_task)
        c, a_data, b_data, *parts = batch.advance([job.c, a.data, b.data, *(x.data for x in sketches)], item)
        a_sketch, b_sketch, c_sketch = (
            _from_line(sketch._replace(data=data), first, a.itemsize)
            for sketch, data, first in zip(sketches, parts, (first_row, first_column, first_row), strict=True)
        )
        a = a._replace(data=a_data + first_row * a.line_stride)
        b = b._replace(data=b_data + first_column * b.line_stride)
        c += first_row * job.c_pitch + first_column * a.itemsize

        listed = _Rows.listed(e, record, a_data, first_row, rows) if self.has_patches else None
        (finish,) = record.words(1)

        a_packed = (a.packer == 0).select(a.data, task.scratch + job.a_scratch)
        b_packed = (b.packer == 0).select(b.data, task.scratch + job.b_scratch)
        b_is_ready = (task.previous >= 0) & (split_index(task.previous, job.rows, job.rows_per_task)[0] == b_block)
        # Several threads may pack one block, so its sketch is the first task's job.
        b_sketch = b_sketch._replace(signs=(first_row == 0).select(b_sketch.signs, 0))
        with e.when(((b.packer != 0) & ~b_is_ready) | (b_sketch.signs != 0)):
            _pack(e, b, b_sketch, False, columns, job.depth, b_packed, task.scratch)
        with e.when((a.packer | a_sketch.kernel) != 0):
            _pack(e, a, a_sketch, True, rows, job.depth, a_packed, task.scratch, listed)

        # Each row's columns are added into its probes here, and then the rows are sketched as A's are.
        probes, probes_pitch = e.array(F64, MAX_TASK_ROWS * PROBES), PROBES * a.itemsize
        with e.when(c_sketch.kernel != 0), e.range(0, rows * probes_pitch, CACHE_LINE) as offset:
            probes.offset(offset).store(e.constant(0, F64, CACHE_LINE // F64.itemsize))

        with e.chunks(rows, job.tile_rows) as (row, height):
            is_bottom = height < job.tile_rows
            tile = is_bottom.select(job.bottom_tile, job.tile)
            right_tile = is_bottom.select(job.corner_tile, job.right_tile)
            a_rows = a_packed + row * a.pitch, a.pitch
            if listed:
                in_place = (listed.table + row).address, listed.record
                a_rows = (a.packer == 0).select(in_place[0], a_rows[0]), (a.packer == 0).select(in_place[1], a_rows[1])
            first, last, ahead_pitch = _rows_ahead(job, a, a_packed, row)
            ahead = e.variable(first)
            with e.range(0, columns.min(first_row + row + height + job.diagonal - first_column), job.panel) as column:
                width = job.panel.min(columns - column)
                operands = *a_rows, b_packed + column * b.pitch, job.depth
                result = c + row * job.c_pitch + column * a.itemsize, job.c_pitch, width, job.accumulate, job.factor
                sums = probes.address + row * probes_pitch + (column & (PROBES - 1)) * a.itemsize
                signs = job.column_signs + ((first_column + column) & (SIGN_PERIOD - 1)) * a.itemsize
                e.invoke(
                    (width < job.panel).select(right_tile, tile),
                    *operands,
                    *result,
                    sums,
                    signs,
                    ahead.value,
                    ahead_pitch,
                )
                ahead.value = (ahead.value + a.pitch).min(last)
            with e.when(job.sketch_columns != 0):
                finished = c + row * job.c_pitch, job.c_pitch, columns, height
                signs = job.column_signs + (first_column & (SIGN_PERIOD - 1)) * a.itemsize
                e.invoke(job.sketch_columns, *finished, signs, probes.address + row * probes_pitch)
            with e.when(finish != 0):
                e.invoke(finish, record.rest.address, item, first_row + row, height, first_column, columns)
        with e.when(c_sketch.kernel != 0):
            place = c_sketch.data + first_column // job.columns_per_task * job.sketch_pitch, c_sketch.part_stride
            source = probes.address, probes_pitch, rows, PROBES
            e.invoke(c_sketch.kernel, *source, c_sketch.signs, *place, job.sketch_accumulates)


class _Rows(NamedTuple):
    """The addresses of a task's rows of patches, and that of the patches' record."""

    table: Pointer
    record: Value

    @staticmethod
    def listed(e: Emitter, record: Reader, data: Value, first: Value, count: Value) -> _Rows:
        patches, table = PatchReader(e, record), e.array(I64, max(STAGED_LINES, MAX_TASK_ROWS))
        patches.list_rows(data, first, count, table)
        return _Rows(table, patches.address)


def _rows_ahead(job: Product[Value], a: Operand[Value], packed: Value, row: Value) -> tuple[Value, Value, Value]:
    """The rows that a strip's first tile fetches, those that its last does, and their pitch.

    They are the next strip's. Where tasks pack their own rows, they are what the next task will pack, which may be
    several times as long, so each tile takes a part.
    """
    below, source = packed + (row + job.tile_rows) * a.pitch, a.data + (job.rows_per_task + row) * a.line_stride
    packs = (a.packer != 0) & (a.stager == 0)
    last = source + (job.depth * a.itemsize - a.pitch).max(0)
    return packs.select(source, below), packs.select(last, below), packs.select(a.line_stride, a.pitch)


def _from_line(sketch: Sketching[Value], first: Value, itemsize: Value) -> Sketching[Value]:
    data = sketch.data + first // sketch.lines_per_part * sketch.part_stride
    signs = sketch.signs + (first & (SIGN_PERIOD - 1)) * itemsize
    return sketch._replace(signs=(sketch.signs != 0).select(signs, 0), data=data)


def _pack(
    e: Emitter,
    x: Operand[Value],
    sketch: Sketching[Value],
    is_left: bool,
    lines: Value,
    depth: Value,
    packed: Value,
    staged: Value,
    listed: _Rows | None = None,
) -> None:
    is_staged = x.stager != 0
    with (
        e.chunks(lines, is_staged.select(e.constant(STAGED_LINES), MAX_LINES)) as (line, count),
        e.chunks(depth, x.block) as (k, length),
    ):
        source = x.data + line * x.line_stride + k * x.depth_stride
        block_offset = k // x.block * x.block_bytes
        if is_left:
            strides, shape = (x.line_stride, x.depth_stride), (count, length)
            staged_pitch = x.block * x.itemsize + CACHE_LINE
        else:
            strides, shape = (x.depth_stride, x.line_stride), (length, count)
            staged_pitch = STAGED_LINES * x.itemsize
        with e.when(is_staged):
            where = ((listed.table + line).address, listed.record, k) if listed else (source, *strides)
            e.invoke(x.stager, *where, *shape, staged, staged_pitch, x.terms)
        rows = is_staged.select(staged, source), is_staged.select(staged_pitch, strides[0])
        here, accumulate = _from_line(sketch, line, x.itemsize), line % sketch.lines_per_part
        part = here.data + k * x.itemsize * (1 if is_left else PROBES)
        with e.when(x.packer != 0):
            sketcher = Sketcher(here.signs, part, here.part_stride, here.lines_per_part, accumulate)
            e.invoke(x.packer, *rows, count, length, packed + line * x.pitch + block_offset, x.pitch, *sketcher)
        with e.when(sketch.kernel != 0):
            e.invoke(sketch.kernel, *rows, count, length, here.signs, part, here.part_stride, accumulate)
