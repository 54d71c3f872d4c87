"""Emits the outer loops of a blocked matrix product C = A·B: the kernels that pack an operand and compute a block of C.

These kernels serve every precision and shape. Each runs one parallel task, and reads a *record* of 64-bit words that
holds the sizes and the addresses of the kernels to call. `plan.py` and `operands.py` fill the records.

A *line* is a row of A or a column of B, and `depth` is its length along K, the axis that is summed over. A *packer*
rounds lines and lays them out for the micro-kernel (the "tile kernel"). A *stager* first copies a strided source into
row-major order. *Patches* are a convolution's windows, used as the rows of A. A *tile* is the part of C that one
micro-kernel call computes, a *panel* is a tile's width of B, and a *strip* is a row of tiles. A *walk* is a list of
extents and strides.

A *sketch* adds lines, times random signs, into 16 sums (*probes*). The run-time error check compares the sketches of A,
B and C. A sketch is stored in *parts*, each of which covers some of the lines.
"""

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

#: The number of lines that are staged at once. Every panel width divides it.
STAGED_LINES = 64
#: The most rows of C in one task.
MAX_TASK_ROWS = 64


class Operand(NamedTuple, Generic[W]):
    """The part of a record that says where one operand is, and how to pack it."""

    data: W
    line_stride: W
    depth_stride: W
    #: The packer's address, or 0 if the operand is already packed or the tile kernel can read it in place.
    packer: W
    #: The stager's address, or 0 if the packer can read the source as it is.
    stager: W
    #: If the operand is a sum of matrices, as in Strassen's algorithm, the address of their offsets and signs. The
    #: stager adds the matrices up.
    terms: W
    itemsize: W
    #: The number of values along K in one packed block, and the block's bytes per group of lines packed together.
    block: W
    block_bytes: W
    #: The bytes from one packed line to the next.
    pitch: W


class Sketching(NamedTuple, Generic[W]):
    """The part of a record that says where to write the sketch of some lines."""

    #: The address of a kernel that makes the sketch. It is 0 if the lines go through a packer, which then makes the
    #: sketch itself.
    kernel: W
    #: The address of the lines' random signs, or 0 for no sketch.
    signs: W
    #: The address of the sketch's first part.
    data: W
    lines_per_part: W
    part_stride: W


class Packing(NamedTuple, Generic[W]):
    """The head of `Pack`'s record: the destination's address and the operand's size."""

    packed: W
    lines: W
    depth: W
    lines_per_task: W


class Product(NamedTuple, Generic[W]):
    """The head of `Multiply`'s record: where C is, how it is cut into tasks and tiles, and the tile kernels."""

    c: W
    c_pitch: W
    rows: W
    columns: W
    depth: W
    #: Whether the product is added to C. If not, it overwrites C.
    accumulate: W
    #: The address of a scalar by which the tile kernels multiply the product.
    factor: W
    #: Row i needs only the columns before `i + 1 + diagonal`. A symmetric product uses this to skip its upper triangle.
    diagonal: W
    rows_per_task: W
    columns_per_task: W
    #: The height and the width of a full tile.
    tile_rows: W
    panel: W
    #: The offsets in the thread's scratch memory at which A and B are packed. Staging uses the scratch's start.
    a_scratch: W
    b_scratch: W
    #: The tile kernels for the interior of C, its right edge, its bottom edge and their corner.
    tile: W
    right_tile: W
    bottom_tile: W
    corner_tile: W
    #: For C's sketch: the address of the columns' signs, the bytes between the parts for successive blocks of columns,
    #: and whether to add to what those parts hold.
    column_signs: W
    sketch_pitch: W
    sketch_accumulates: W
    #: The kernel that adds the columns of finished rows into their probes, or 0 if the tile kernels add to the probes
    #: themselves, or there is no sketch.
    sketch_columns: W


def staging_bytes(block: int, itemsize: int) -> int:
    """Returns the scratch memory that a stager needs for `STAGED_LINES` lines of `block` values."""
    return STAGED_LINES * (block * itemsize + CACHE_LINE)


@dataclass(frozen=True)
class Pack(TaskKernel):
    """Packs a whole operand into a buffer, for later multiplications to read. A task packs a range of lines.

    The record is `Packing`, `Operand`, `Sketching`, a walk over the batch, and the patches' words if there are any.
    """

    is_left: bool
    has_patches: bool = False

    def __str__(self) -> str:
        return "pack-a" if self.is_left else "pack-b"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        job, operand, sketch = record.record(Packing), record.record(Operand), record.record(Sketching)
        item, first, lines = split_index(task.index, job.lines, job.lines_per_task)
        packed, data, parts = record.walk(3).advance([job.packed, operand.data, sketch.data], item)
        sketch = _sketch_from_line(sketch._replace(data=parts), first, operand.itemsize)
        source = operand._replace(data=data + first * operand.line_stride)
        rows = _PatchRows.listed(e, record, data, first, lines) if self.has_patches else None
        _pack(e, source, sketch, self.is_left, lines, job.depth, packed + first * operand.pitch, task.scratch, rows)


@dataclass(frozen=True)
class Multiply(TaskKernel):
    """Computes one block of C per task: packs the operands that need it, and calls a tile kernel for each tile.

    The record is `Product`, two `Operand`s, a `Sketching` each for A, B and the rows of C, a walk over the batch, A's
    patches if it has any, and either 0 or an epilogue kernel (`Finish` or `Spread`) and its record. The epilogue runs
    on each finished strip of C, which is one tile high.
    """

    has_patches: bool = False

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        job, a, b = record.record(Product), record.record(Operand), record.record(Operand)
        sketches = [record.record(Sketching) for _ in range(3)]
        batch = record.walk(6)
        # Tasks are numbered by matrix of the batch (`item`), then by block of columns, and then by block of rows.
        b_block, first_row, rows = split_index(task.index, job.rows, job.rows_per_task)
        item, first_column, columns = split_index(b_block, job.columns, job.columns_per_task)
        c, a_data, b_data, *parts = batch.advance([job.c, a.data, b.data, *(x.data for x in sketches)], item)
        a_sketch, b_sketch, c_sketch = (
            _sketch_from_line(sketch._replace(data=data), first, a.itemsize)
            for sketch, data, first in zip(sketches, parts, (first_row, first_column, first_row), strict=True)
        )
        a = a._replace(data=a_data + first_row * a.line_stride)
        b = b._replace(data=b_data + first_column * b.line_stride)
        c += first_row * job.c_pitch + first_column * a.itemsize

        patch_rows = _PatchRows.listed(e, record, a_data, first_row, rows) if self.has_patches else None
        (finish,) = record.words(1)

        a_packed = (a.packer == 0).select(a.data, task.scratch + job.a_scratch)
        b_packed = (b.packer == 0).select(b.data, task.scratch + job.b_scratch)
        # If this thread's previous task had the same block of B, the packed block is still in its scratch memory.
        b_is_ready = (task.previous >= 0) & (split_index(task.previous, job.rows, job.rows_per_task)[0] == b_block)
        # Several threads may pack the same block of B, so only the task with C's first rows sketches it.
        b_sketch = b_sketch._replace(signs=(first_row == 0).select(b_sketch.signs, 0))
        with e.when(((b.packer != 0) & ~b_is_ready) | (b_sketch.signs != 0)):
            _pack(e, b, b_sketch, False, columns, job.depth, b_packed, task.scratch)
        with e.when((a.packer | a_sketch.kernel) != 0):
            _pack(e, a, a_sketch, True, rows, job.depth, a_packed, task.scratch, patch_rows)

        # C's sketch has two stages: each row's columns are added into `probes`, and then the rows of `probes` are added
        # up with the same signs as A's rows.
        probes, probes_pitch = e.array(F64, MAX_TASK_ROWS * PROBES), PROBES * a.itemsize
        with e.when(c_sketch.kernel != 0), e.range(0, rows * probes_pitch, CACHE_LINE) as offset:
            probes.offset(offset).store(e.constant(0, F64, CACHE_LINE // F64.itemsize))

        with e.chunks(rows, job.tile_rows) as (row, height):
            is_bottom = height < job.tile_rows
            tile = is_bottom.select(job.bottom_tile, job.tile)
            right_tile = is_bottom.select(job.corner_tile, job.right_tile)
            a_rows = a_packed + row * a.pitch, a.pitch
            if patch_rows:
                # To read patches in place, the tile kernel takes a table of row addresses and the patches' record,
                # instead of an address and a pitch.
                in_place = (patch_rows.table + row).address, patch_rows.record
                a_rows = (a.packer == 0).select(in_place[0], a_rows[0]), (a.packer == 0).select(in_place[1], a_rows[1])
            first, last, ahead_pitch = _rows_to_prefetch(job, a, a_packed, row)
            ahead = e.variable(first)
            # The loop stops at the diagonal, if the product is symmetric.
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


class _PatchRows(NamedTuple):
    """For an A made of patches: a table of the addresses of a task's rows, and the address of the patches' record."""

    table: Pointer
    record: Value

    @staticmethod
    def listed(e: Emitter, record: Reader, data: Value, first: Value, count: Value) -> _PatchRows:
        """Reads the patches' words from the record, and emits code that lists `count` rows from row `first`."""
        patches, table = PatchReader(e, record), e.array(I64, max(STAGED_LINES, MAX_TASK_ROWS))
        patches.list_rows(data, first, count, table)
        return _PatchRows(table, patches.address)


def _rows_to_prefetch(job: Product[Value], a: Operand[Value], packed: Value, row: Value) -> tuple[Value, Value, Value]:
    """Returns where in A a strip's first tile prefetches, the furthest that any tile does, and the rows' pitch.

    Tiles normally prefetch the next strip's packed rows. If each task packs its rows of A, tiles prefetch the source
    rows that the next task will pack. A source row may be several times as long as a packed row, so each tile
    prefetches a part of it.
    """
    below, source = packed + (row + job.tile_rows) * a.pitch, a.data + (job.rows_per_task + row) * a.line_stride
    packs = (a.packer != 0) & (a.stager == 0)
    last = source + (job.depth * a.itemsize - a.pitch).max(0)
    return packs.select(source, below), packs.select(last, below), packs.select(a.line_stride, a.pitch)


def _sketch_from_line(sketch: Sketching[Value], first: Value, itemsize: Value) -> Sketching[Value]:
    """Returns the sketching for the lines from `first` on."""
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
    patch_rows: _PatchRows | None = None,
) -> None:
    """Emits the loops that stage, pack and sketch some lines, one block of K at a time.

    Each of the three stages is skipped if its kernel's address is 0. `is_left` is true for A, and false for B. `packed`
    is the destination, and `staged` is the stager's buffer.
    """
    is_staged = x.stager != 0
    with (
        e.chunks(lines, is_staged.select(e.constant(STAGED_LINES), MAX_LINES)) as (line, count),
        e.chunks(depth, x.block) as (k, length),
    ):
        source = x.data + line * x.line_stride + k * x.depth_stride
        block_offset = k // x.block * x.block_bytes
        # The kernels see a row-major matrix, whose rows are the lines for A, and the indices along K for B.
        if is_left:
            strides, shape = (x.line_stride, x.depth_stride), (count, length)
            staged_pitch = x.block * x.itemsize + CACHE_LINE
        else:
            strides, shape = (x.depth_stride, x.line_stride), (length, count)
            staged_pitch = STAGED_LINES * x.itemsize
        with e.when(is_staged):
            where = ((patch_rows.table + line).address, patch_rows.record, k) if patch_rows else (source, *strides)
            e.invoke(x.stager, *where, *shape, staged, staged_pitch, x.terms)
        rows = is_staged.select(staged, source), is_staged.select(staged_pitch, strides[0])
        here, accumulate = _sketch_from_line(sketch, line, x.itemsize), line % sketch.lines_per_part
        # For each index along K, a part has one value for A, and one value per probe for B.
        part = here.data + k * x.itemsize * (1 if is_left else PROBES)
        with e.when(x.packer != 0):
            sketcher = Sketcher(here.signs, part, here.part_stride, here.lines_per_part, accumulate)
            e.invoke(x.packer, *rows, count, length, packed + line * x.pitch + block_offset, x.pitch, *sketcher)
        with e.when(sketch.kernel != 0):
            e.invoke(sketch.kernel, *rows, count, length, here.signs, part, here.part_stride, accumulate)
