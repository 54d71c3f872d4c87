"""The task kernels of a product. They know no level: packers, tiles and sizes all come in the record."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from motune.backends.cpu.gemm.packers import MAX_LINES
from motune.backends.cpu.tasks import Reader, Task, TaskKernel, split_index
from motune.backends.llvm.emitter import CACHE_LINE, Emitter
from motune.backends.llvm.values import Value

#: Lines that are staged at once. Every panel width divides it.
STAGED_LINES = 64

W = TypeVar("W")


class Operand(NamedTuple, Generic[W]):
    """One operand of a step, and how to pack it."""

    data: W
    line_stride: W
    depth_stride: W
    #: 0 for an operand that the tile kernel can read as it is.
    packer: W
    #: 0 for a source that the packer can read as it is.
    stager: W
    itemsize: W
    #: The level's block, and its packed size per group of lines that are packed together.
    block: W
    block_bytes: W
    #: The packed size of a line.
    pitch: W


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


def staging_bytes(block: int, itemsize: int) -> int:
    return STAGED_LINES * (block * itemsize + CACHE_LINE)


@dataclass(frozen=True)
class Pack(TaskKernel):
    """Packs an operand for later steps. The record is `Packing`, `Operand`, and a walk over the batch."""

    is_left: bool

    def __str__(self) -> str:
        return "pack-a" if self.is_left else "pack-b"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        job, operand, batch = record.record(Packing), record.record(Operand), record.walk(2)
        item, first, lines = split_index(task.index, job.lines, job.lines_per_task)
        packed, data = batch.advance([job.packed, operand.data], item)
        source = operand._replace(data=data + first * operand.line_stride)
        _pack(e, source, self.is_left, lines, job.depth, packed + first * operand.pitch, task.scratch)


@dataclass(frozen=True)
class Multiply(TaskKernel):
    """Computes a block of C. The record is `Product`, two `Operand`s, a walk over the batch, and either
    0 or a `Finish` kernel and its record."""

    def __str__(self) -> str:
        return "multiply"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        job, a, b, batch = (
            record.record(Product),
            record.record(Operand),
            record.record(Operand),
            record.walk(3),
        )
        (finish,) = record.words(1)
        b_block, first_row, rows = split_index(task.index, job.rows, job.rows_per_task)
        item, first_column, columns = split_index(b_block, job.columns, job.columns_per_task)
        c, a_data, b_data = batch.advance([job.c, a.data, b.data], item)
        a = a._replace(data=a_data + first_row * a.line_stride)
        b = b._replace(data=b_data + first_column * b.line_stride)
        c += first_row * job.c_pitch + first_column * a.itemsize

        a_packed = (a.packer == 0).select(a.data, task.scratch + job.a_scratch)
        b_packed = (b.packer == 0).select(b.data, task.scratch + job.b_scratch)
        b_is_ready = (task.previous >= 0) & (split_index(task.previous, job.rows, job.rows_per_task)[0] == b_block)
        with e.when((b.packer != 0) & ~b_is_ready):
            _pack(e, b, False, columns, job.depth, b_packed, task.scratch)
        with e.when(a.packer != 0):
            _pack(e, a, True, rows, job.depth, a_packed, task.scratch)

        with e.chunks(rows, job.tile_rows) as (row, height):
            is_bottom = height < job.tile_rows
            tile, right_tile = (
                is_bottom.select(job.bottom_tile, job.tile),
                is_bottom.select(job.corner_tile, job.right_tile),
            )
            with e.range(0, columns.min(first_row + row + height + job.diagonal - first_column), job.panel) as column:
                width = job.panel.min(columns - column)
                operands = a_packed + row * a.pitch, a.pitch, b_packed + column * b.pitch, job.depth
                result = c + row * job.c_pitch + column * a.itemsize, job.c_pitch, width, job.accumulate, job.factor
                e.invoke((width < job.panel).select(right_tile, tile), *operands, *result)
            with e.when(finish != 0):
                e.invoke(finish, record.rest.address, item, first_row + row, height, first_column, columns)


def _pack(
    e: Emitter, x: Operand[Value], is_left: bool, lines: Value, depth: Value, packed: Value, staged: Value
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
            e.invoke(x.stager, source, *strides, *shape, staged, staged_pitch)
        rows = is_staged.select(staged, source), is_staged.select(staged_pitch, strides[0])
        e.invoke(x.packer, *rows, count, length, packed + line * x.pitch + block_offset, x.pitch)
