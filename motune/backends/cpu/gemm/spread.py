"""Emits a matrix product's epilogue that adds the product to several matrices, as Strassen's algorithm needs.

An *epilogue* is work that runs on each finished part of a product. `strassen.py` lists the matrices, the *targets*. The
product's `Multiply` kernel calls `Spread` on each strip of rows that it finishes, so the additions need no separate
pass over memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from motune.backends.cpu.isa import Isa
from motune.backends.cpu.tasks import CpuKernel, Reader, Word, batch_words
from motune.backends.llvm.emitter import CACHE_LINE, Emitter, multiply_add
from motune.backends.llvm.values import I64
from motune.backends.tensors import Tensor
from motune.ir.types import DType


class Target(NamedTuple):
    """A matrix to which the product is added, times `sign`."""

    tensor: Tensor
    sign: int
    #: Whether the matrix holds earlier terms. If not, it is overwritten.
    adds: bool


def spread_words(isa: Isa, product: Tensor, targets: Sequence[Target]) -> list[Word]:
    """Returns a `Spread` kernel followed by its record of arguments. The targets must have the same strides."""
    first = targets[0].tensor
    places = (word for x in targets for word in (x.tensor.address, x.sign, int(x.adds)))
    head = product.address, product.strides[-2], first.strides[-2], len(targets)
    return [Spread(isa, product.dtype), *head, *batch_words(product, first), *places]


@dataclass(frozen=True)
class Spread(CpuKernel):
    """Adds a strip of the product, which is still in L1, to each target.

    It is called as `spread(record, item, first_row, rows, first_column, columns)`, like the elementwise epilogue
    `Finish`. `item` is the index in the batch.
    """

    parameters = 6
    dtype: DType

    def emit(self, e: Emitter) -> None:
        address, item, first_row, rows, first_column, columns = e.parameters
        record, lanes = Reader(e, address.pointer(I64)), CACHE_LINE // self.dtype.itemsize
        product, product_pitch, pitch, count = record.words(4)
        # Move to this matrix of the batch. All targets have the same strides, so one `offset` serves them all.
        product, offset = record.walk(2).advance([product, e.constant(0)], item)
        with e.range(0, count) as number, e.range(first_row, first_row + rows) as row:
            target, sign, adds = (record.rest[3 * number + n] for n in range(3))
            starts = product + row * product_pitch, target + offset + row * pitch
            source, result = (start.pointer(self.dtype) + first_column for start in starts)
            for column, mask in e.strips(columns, lanes):
                # Prefetch the rows below these, which the next call writes.
                (result + column).offset(rows * pitch).prefetch(cache=2)
                old = (adds != 0).select((result + column).load(lanes, mask), 0)
                (result + column).store(
                    multiply_add((source + column).load(lanes, mask), sign.cast(self.dtype), old), mask
                )
