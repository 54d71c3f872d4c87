"""Copies that turn a matrix over, by squares of vectors in registers."""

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

#: A task's square. Its rows in the source and in the result are a few cache lines each.
TILE = 64


def transposed(vectors: Sequence[Value]) -> Sequence[Value]:
    """Each round zips the first half of the vectors with the second; log₂ n rounds transpose n of them."""
    lanes, half = len(vectors), len(vectors) // 2
    zipped = [lane + side for lane in range(lanes) for side in (0, lanes)]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [x.shuffle(picks, y) for x, y in pairs for picks in (zipped[:lanes], zipped[lanes:])]
    return vectors


@dataclass(frozen=True)
class Turn(TaskKernel):
    """`result[i, j] = source[j, i]` for every j from `i + diagonal` on. Both have contiguous rows."""

    dtype: DType

    def __str__(self) -> str:
        return "transpose"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        *addresses, result_stride, source_stride, rows, columns, diagonal = record.words(7)
        batch, lanes = record.walk(2), self.isa.lanes(self.dtype)
        index, left, width = split_index(task.index, columns, e.constant(TILE))
        item, top, height = split_index(index, rows, e.constant(TILE))
        result, source = (address.pointer(self.dtype) for address in batch.advance(addresses, item))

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


def plan_turn(isa: Isa, result: Tensor, source: Tensor, diagonal: int | None = None) -> Step:
    """`result = source.mT`, or only from a diagonal upward."""
    rows, columns = result.shape[-2:]
    sizes = result.strides[-2], source.strides[-2], rows, columns, -rows - TILE if diagonal is None else diagonal
    tasks = math.prod(result.shape[:-2]) * ceil_div(rows, TILE) * ceil_div(columns, TILE)
    record = (result.address, source.address, *sizes, *batch_words(result, source))
    return Step(Turn(isa, result.dtype), tasks, TILE * TILE // 2, record)
