"""Emits the two kernels of a product with low-bit weights: one rounds the input vectors, and one multiplies.

They serve every bit width, and a `Method` supplies the inner loop. Each runs one parallel task, and reads its sizes and
addresses from a *record* of 64-bit words, which `plan.py` fills. A *line* is the weights that one output sums over, a
*strip* is the lines that are processed together, one for each byte of a SIMD register, and a *tile* is a few strips. A
weight is an integer *code*, with a scale and an offset (a *grid*) per *group* of 128. A vector has a scale per *block*
of 64.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, NamedTuple

from motune.backends.cpu.low_bit.method import VECTORS, Method
from motune.backends.cpu.tasks import Reader, Task, TaskKernel, W
from motune.backends.llvm.emitter import CACHE_LINE, Emitter, multiply_add
from motune.backends.llvm.values import I64, U8, Value
from motune.ir.types import DType
from motune.levels.low_bit import BLOCK, GROUP, TABLES

BLOCKS_PER_GROUP = GROUP // BLOCK
#: The most lines in a tile.
MAX_TILE = 512
#: How far ahead the scales and offsets are prefetched, in bytes.
GRIDS_AHEAD = 512


class Vectors(NamedTuple, Generic[W]):
    """The part of a record that describes the operand which is not constant. Each row is one contiguous vector."""

    data: W
    pitch: W
    rows: W
    #: The length of a vector, and its number of blocks after padding to whole groups.
    depth: W
    blocks: W
    #: The addresses of `Prepare`'s two outputs, both indexed by row and block. `prepared` has each block as the method
    #: stores it. `terms` has two numbers for each block: its scale, and the sum of its values.
    prepared: W
    terms: W


class Indexed(NamedTuple, Generic[W]):
    """The part of a record for data with several versions, which calls use in rotation for stochastic rounding."""

    data: W
    stride: W
    versions: W
    #: The address of the call's number.
    call_index: W


class Weights(NamedTuple, Generic[W]):
    """The part of a record that describes the constant's size and grids, and the result."""

    lines: W
    #: The number of strips in a tile.
    strips: W
    #: The address of the lines' scales and then their offsets, for each tile, group and strip. If all groups have the
    #: same grids, only the first group's are stored, and `group_stride` is 0.
    grids: W
    tile_stride: W
    group_stride: W
    #: The address of the result, which is dense and indexed by row and line.
    result: W


def _current_version(x: Indexed[Value]) -> Value:
    """Returns the address of the version that this call uses."""
    return x.data + x.call_index.pointer(I64)[0] % x.versions * x.stride


@dataclass(frozen=True)
class Prepare(TaskKernel):
    """Rounds one vector per task, block by block, into the int8 form that the method multiplies.

    The record is `Vectors`, and then the `Indexed` dithers (noise to add before rounding) if there are any.
    """

    method: Method
    dtype: DType
    is_dithered: bool

    def __str__(self) -> str:
        return f"prepare-{self.method.name}"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        x, dtype = record.record(Vectors), self.dtype
        dither = _current_version(record.record(Indexed)).pointer(dtype) if self.is_dithered else None
        row, padded = (x.data + task.index * x.pitch).pointer(dtype), e.array(dtype, BLOCK)
        with e.range(0, x.blocks) as block:
            source, left = row + block * BLOCK, x.depth - block * BLOCK
            # A block that passes the vector's end is copied, padded with zeros. A block is read as four quarters of
            # `TABLES` (16) values.
            with e.when(left < BLOCK), e.range(0, BLOCK, TABLES) as k:
                padded[k] = (source + k).load(TABLES, e.first_lanes(left - k, TABLES))
            values = (left < BLOCK).select(padded.address, source.address).pointer(dtype)
            quarters = [(values + k).load(TABLES) for k in range(0, BLOCK, TABLES)]
            number = task.index * x.blocks + block
            to = x.prepared.pointer(U8) + number * self.method.prepared_bytes
            (x.terms.pointer(dtype) + 2 * number).store_all(self.method.prepare(e, quarters, dither, to))


@dataclass(frozen=True)
class MultiplyCodes(TaskKernel):
    """Multiplies one prepared vector by one tile of the weights per task, and applies the scales and offsets.

    The record is `Vectors`, `Weights` and the `Indexed` codes.
    """

    method: Method
    dtype: DType

    def __str__(self) -> str:
        return self.method.name

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        x, weights, indexed = record.record(Vectors), record.record(Weights), record.record(Indexed)
        method, dtype, lanes = self.method, self.dtype, self.method.width // VECTORS
        tile, row, lines = task.index // x.rows, task.index % x.rows, weights.strips * method.width
        codes = e.variable(_current_version(indexed) + tile * weights.strips * x.blocks * method.block_bytes)
        prepared = x.prepared.pointer(U8) + row * x.blocks * method.prepared_bytes
        terms, outputs = x.terms.pointer(dtype) + 2 * row * x.blocks, e.array(dtype, MAX_TILE)
        zero, grids = e.constant(0, dtype, lanes), e.variable(weights.grids + tile * weights.tile_stride)
        with e.range(0, lines, lanes) as line:
            outputs[line] = zero

        # A weight is `code * scale + offset`, so a group adds `scale * Σ code * x + offset * Σ x` to each output.
        # `coded` is the first sum, and `total` is the second, over the group's two blocks.
        with e.range(0, x.blocks, BLOCKS_PER_GROUP) as first:
            total = terms[2 * first + 1] + terms[2 * first + 3]
            with e.range(0, lines, method.width) as line:
                coded = [e.variable(zero) for _ in range(VECTORS)]
                with e.range(first, first + BLOCKS_PER_GROUP) as block:
                    sums = method.sums(e, codes.value.pointer(U8), prepared + block * method.prepared_bytes)
                    for part, integers in zip(coded, sums, strict=True):
                        part.value = multiply_add(integers.cast(dtype), terms[2 * block], part.value)
                    codes.value += method.block_bytes
                grid = grids.value.pointer(dtype) + 2 * line
                for offset in range(0, 2 * method.width * dtype.itemsize, CACHE_LINE):
                    grid.offset(offset + GRIDS_AHEAD).prefetch()
                for n, part in enumerate(coded):
                    scales, offsets = ((grid + (n * lanes + side)).load(lanes) for side in (0, method.width))
                    output = outputs + (line + n * lanes)
                    output.store(multiply_add(part.value, scales, multiply_add(offsets, total, output.load(lanes))))
            grids.value += weights.group_stride

        result = weights.result.pointer(dtype) + (row * weights.lines + tile * lines)
        for line, mask in e.strips(lines.min(weights.lines - tile * lines).max(0), lanes):
            (result + line).store((outputs + line).load(lanes), mask)
