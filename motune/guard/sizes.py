"""The mean square of a value's entries, from wherever it comes cheapest."""

from __future__ import annotations

import functools
import math

import numpy as np

from motune.guard.expressions import Expression
from motune.guard.instruments import ZERO, Figure, Instruments
from motune.ir.analysis.constants import constant_value, is_constant
from motune.ir.analysis.sites import level_of, needs_constant
from motune.ir.graph import Op
from motune.ir.ops import Complex, Extract, MatMul, Overwrite, Part, Pointwise, Reduce, Slice, View
from motune.ir.ops.ledger import ONE
from motune.ir.readings import Squares
from motune.ir.sizes import ceil_div, current, is_symbolic, maximum
from motune.ir.types import Shape
from motune.levels import native_level

#: A loop of its own may always read this many entries, or else one for every so many multiplications of a product.
_LEAST_ENTRIES, _WORK_PER_ENTRY = 1 << 13, 512


_LEAST_COUNT = 16


class Sizes:
    def __init__(self, instruments: Instruments) -> None:
        self._instruments, self._size = instruments, functools.cache(self._measured)
        products = [op for op in instruments.graph.ops if isinstance(op.operator, MatMul)]
        work = sum(op.type.size * op.operands[0].type.shape[-1] for op in products) // max(len(products), 1)
        self._entries = max(_LEAST_ENTRIES, current(work) // _WORK_PER_ENTRY)

    def __getitem__(self, op: Op) -> Figure:
        return self._size(whole_of(op))

    def of_finite(self, op: Op) -> Figure:
        """With zeros in the place of infinities and NaNs, as the metrics have it."""
        return self._size(whole_of(op), finite=True)

    def of_operands(self, product: Op) -> tuple[Figure, Figure]:
        (a, b), squares = product.operands, squares_of(product)
        if squares is None or needs_constant(product):
            return self._size(whole_of(a), rough=True), self._size(whole_of(b), rough=True)
        return self[a] if is_constant(a) else squares.a, self[b] if is_constant(b) else squares.b

    def _measured(self, op: Op, finite: bool = False, rough: bool = False) -> Figure:
        instruments = self._instruments

        def counted(x: Expression) -> Expression:
            return x.where(x.is_finite, 0) if finite else x

        if not op.type.size:
            return ZERO
        if squares := squares_of(op):
            return squares.size
        if isinstance(op.operator, Complex):
            return instruments.sum(self._size(whole_of(part), finite) for part in op.operands)
        if op.type.dtype.kind == "c":
            z = instruments.expression(op).then(even_sample(op.type.shape, self._entries))
            return instruments.sum(instruments.measure(counted(part), after=op) for part in (z.real, z.imag))
        if isinstance(op.operator, Pointwise | Reduce):
            return instruments.tally(op, counted(instruments.expression(op)), rough)
        rows = even_sample(op.type.shape, self._entries)
        if is_constant(op):
            with np.errstate(over="ignore"):
                return Figure(ONE, float(np.square(rows.evaluate(constant_value(op)), dtype=float).mean()))
        size = instruments.measure(counted(instruments.expression(op).then(rows)), after=op)
        if isinstance(op.operator, Overwrite) and rows.sizes != op.type.shape:
            # The rows that were read may all be empty, as those of a cache are at first.
            value = op.operands[-1]
            if value.type.dtype == op.type.dtype and not isinstance(whole_of(value).operator, Overwrite):
                return instruments.maximum([size, self._size(whole_of(value), finite) * value.type.size / op.type.size])
        return size


def squares_of(op: Op) -> Squares[Figure] | None:
    """The mean squares that a product puts in the ledger, if it does."""
    if not isinstance(op.operator, MatMul) or op.operator.cell < 0 or not op.type.size:
        return None
    if 1 in op.type.shape[-2:] and level_of(op) == native_level(op.type.dtype):
        # A sketch would cost as much as this product does.
        return None
    return Squares(*(Figure(cell) / op.type.size for cell in Squares.from_cell(op.operator.cell)))


def even_sample(shape: Shape, entries: int, thins_rows: bool = False) -> Slice:
    """An even grid of at most so many entries. Unless `thins_rows`, rows stay whole as long as one of them fits."""
    steps, now = [1] * len(shape), [*map(current, shape)]
    while math.prod(sizes := [*map(ceil_div, now, steps)]) > entries:
        axis = sizes.index(most) if (most := max(sizes if thins_rows else sizes[:-1], default=1)) > 1 else -1
        # An odd step meets both kinds of entry where two alternate.
        steps[axis] = steps[axis] * 3 // 2 + 1 | 1
    for axis in (axis for axis, extent in enumerate(shape) if is_symbolic(extent)):
        # Along a named size it is the count that stays about the same, and it is never small by chance.
        steps[axis] = maximum(shape[axis] // max(sizes[axis], _LEAST_COUNT), 1) // 2 * 2 + 1
    return Slice((0,) * len(shape), tuple(map(ceil_div, shape, steps)), tuple(steps))


def whole_of(op: Op) -> Op:
    """What the op shows all of."""
    while isinstance(op.operator, View) and not isinstance(op.operator, Slice | Extract | Part):
        (op,) = op.operands
    return op
