"""Emits and plans the CPU kernel that transposes matrices, by square blocks of SIMD vectors in registers.

It serves copies between arrays that are contiguous along different axes, and mirrors the triangle of a symmetric matrix
product.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from motune.backends.cpu.isa import Isa
from motune.backends.cpu.schedule import Step
from motune.backends.cpu.tasks import Reader, Task, TaskKernel, batch_words, split_index
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import Value
from motune.backends.tensors import Tensor
from motune.ir.sizes import ceil_div
from motune.ir.types import DType

#: The side of the square that one parallel task copies. A row of the square spans a few cache lines.
TILE = 64


def transposed(vectors: Sequence[Value]) -> Sequence[Value]:
    """Transposes n vectors of n lanes, in log₂ n rounds that each zip the first half of them with the second."""
    lanes, half = len(vectors), len(vectors) // 2
    zipped = [lane + side for lane in range(lanes) for side in (0, lanes)]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [x.shuffle(picks, y) for x, y in pairs for picks in (zipped[:lanes], zipped[lanes:])]
    return vectors


@dataclass(frozen=True)
class Turn(TaskKernel):
    """The transposing copy: `result[i, j] = source[j, i]` for every j ≥ i + diagonal. Both have contiguous rows."""

    dtype: DType

    def __str__(self) -> str:
        return "transpose"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        *addresses, result_stride, source_stride, rows, columns, diagonal = record.words(7)
        batch, lanes = record.walk(2), self.isa.lanes(self.dtype)
        index, left, width = split_index(task.index, columns, e.constant(TILE))
        item, top, height = split_index(index, rows, e.constant(TILE))
        result, source = (address.pointer(self.dtype) for address in batch.advance(addresses, item))

        # Visit the blocks of `lanes` × `lanes`, from the diagonal on. A block that crosses an edge or the diagonal is
        # copied element by element.
        with e.range(top, top + height, lanes) as i, e.range(left.max(i + diagonal) & -lanes, left + width, lanes) as j:
            is_inside = (i + lanes <= rows) & (j + lanes <= columns) & (j >= i + lanes + diagonal)
            with e.either(is_inside) as (inside, at_edge):
                with inside:
                    square = [(source.offset((j + n) * source_stride) + i).load(lanes) for n in range(lanes)]
                    for n, vector in enumerate(transposed(square)):
                        result.offset((i + n) * result_stride)[j] = vector
                with (
                    at_edge,
                    e.range(i, rows.min(i + lanes)) as row,
                    e.range(j.max(row + diagonal), columns.min(j + lanes)) as column,
                ):
                    result.offset(row * result_stride)[column] = source.offset(column * source_stride)[row]


def plan_transpose(isa: Isa, result: Tensor, source: Tensor, diagonal: int | None = None) -> Step:
    """Returns the kernel launch for `result = source.mT`. With `diagonal`, it writes only where j ≥ i + diagonal."""
    rows, columns = result.shape[-2:]
    # The default diagonal lies below the whole matrix, so that every element is copied.
    sizes = result.strides[-2], source.strides[-2], rows, columns, -rows - TILE if diagonal is None else diagonal
    tasks = math.prod(result.shape[:-2]) * ceil_div(rows, TILE) * ceil_div(columns, TILE)
    record = (result.address, source.address, *sizes, *batch_words(result, source))
    return Step(Turn(isa, result.dtype), tasks, TILE * TILE // 2, record)
