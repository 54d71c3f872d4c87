"""Provides the mean square of any value's entries to the guard's error model, which calls that the value's *size*.

Each size comes from the cheapest source: what a matrix product measures anyway, a *tally* (a sum kept inside the loop
that computes the value), a compile-time number for a constant, or else a separate loop over a sample of the entries.
The result is a `Quantity`, a scalar that the instrumented program computes in each call. `op.type.size` is something
else: the number of entries.
"""

from __future__ import annotations

import functools
import math

import numpy as np

from motune.guard.expressions import Expression
from motune.guard.instruments import ZERO, Instruments, Quantity
from motune.ir.analysis.constants import constant_value, is_constant
from motune.ir.analysis.sites import level_of, needs_constant
from motune.ir.graph import Op
from motune.ir.ops import Complex, Extract, MatMul, Overwrite, Part, Pointwise, Reduce, Slice, View
from motune.ir.ops.ledger import ONE
from motune.ir.readings import Squares
from motune.ir.sizes import ceil_div, current, is_symbolic, maximum
from motune.ir.types import Shape
from motune.levels import native_level

#: A separate measuring loop may read the larger of two counts: `_LEAST_ENTRIES` entries, or one entry for every
#: `_WORK_PER_ENTRY` multiplications in the graph's average matrix product.
_LEAST_ENTRIES, _WORK_PER_ENTRY = 1 << 13, 512


#: Along a symbolic dimension, a sample's stride is chosen to give at least about this many entries.
_LEAST_COUNT = 16


class Sizes:
    """Maps each op of a graph to its mean square, as `sizes[op]`. A measurement is added on first use, and reused."""

    def __init__(self, instruments: Instruments) -> None:
        self._instruments, self._size = instruments, functools.cache(self._measured)
        products = [op for op in instruments.graph.ops if isinstance(op.operator, MatMul)]
        work = sum(op.type.size * op.operands[0].type.shape[-1] for op in products) // max(len(products), 1)
        self._entries = max(_LEAST_ENTRIES, current(work) // _WORK_PER_ENTRY)

    def __getitem__(self, op: Op) -> Quantity:
        return self._size(base_of(op))

    def of_finite(self, op: Op) -> Quantity:
        """Returns the mean square with infinities and NaNs counted as zeros, as the error metrics count them."""
        return self._size(base_of(op), finite=True)

    def of_operands(self, product: Op) -> tuple[Quantity, Quantity]:
        """Returns the mean squares of a matrix product's two operands, as the product measures them if it does."""
        (a, b), squares = product.operands, squares_of(product)
        # A product whose weights are quantised ahead of time (`needs_constant`) does not measure its operands.
        if squares is None or needs_constant(product):
            return self._size(base_of(a), rough=True), self._size(base_of(b), rough=True)
        return self[a] if is_constant(a) else squares.a, self[b] if is_constant(b) else squares.b

    def _measured(self, op: Op, finite: bool = False, rough: bool = False) -> Quantity:
        """Picks the source of an op's mean square. With `rough`, a tally may sample the rows."""
        instruments = self._instruments

        def counted(x: Expression) -> Expression:
            return x.where(x.is_finite, 0) if finite else x

        if not op.type.size:
            return ZERO
        if squares := squares_of(op):
            return squares.size
        if isinstance(op.operator, Complex):
            return instruments.sum(self._size(base_of(part), finite) for part in op.operands)
        if op.type.dtype.kind == "c":
            z = instruments.expression(op).then(even_sample(op.type.shape, self._entries))
            return instruments.sum(instruments.measure(counted(part), after=op) for part in (z.real, z.imag))
        if isinstance(op.operator, Pointwise | Reduce):
            return instruments.tally(op, counted(instruments.expression(op)), rough)
        # Any other op has no loop to tally in, so a sample of its entries is measured.
        rows = even_sample(op.type.shape, self._entries)
        if is_constant(op):
            with np.errstate(over="ignore"):
                return Quantity(ONE, float(np.square(rows.evaluate(constant_value(op)), dtype=float).mean()))
        size = instruments.measure(counted(instruments.expression(op).then(rows)), after=op)
        if isinstance(op.operator, Overwrite) and rows.sizes != op.type.shape:
            # The sampled rows may all be zero, as a key-value cache's are at first, so the written part counts too.
            value = op.operands[-1]
            if value.type.dtype == op.type.dtype and not isinstance(base_of(value).operator, Overwrite):
                return instruments.maximum([size, self._size(base_of(value), finite) * value.type.size / op.type.size])
        return size


def squares_of(op: Op) -> Squares[Quantity] | None:
    """Returns the mean squares that a matrix product measures (of its error, result and operands), or None.

    A product measures them only if `apply-levels` gave it accumulators, which start at the index `cell`.
    """
    if not isinstance(op.operator, MatMul) or op.operator.cell < 0 or not op.type.size:
        return None
    if 1 in op.type.shape[-2:] and level_of(op) == native_level(op.type.dtype):
        # Measuring the error would cost as much as this matrix-vector product itself.
        return None
    return Squares(*(Quantity(cell) / op.type.size for cell in Squares.from_cell(op.operator.cell)))


def even_sample(shape: Shape, entries: int, thins_rows: bool = False) -> Slice:
    """Returns a strided slice that picks an even grid of at most `entries` elements from an array of this shape.

    Unless `thins_rows`, the last axis stays whole as long as one row fits. If a dimension is symbolic, the slice may
    have more than `entries` elements.
    """
    steps, now = [1] * len(shape), [*map(current, shape)]
    while math.prod(sizes := [*map(ceil_div, now, steps)]) > entries:
        # Thin the axis that has the most entries left.
        axis = sizes.index(most) if (most := max(sizes if thins_rows else sizes[:-1], default=1)) > 1 else -1
        # The stride grows by half and is made odd, so that the sample sees both kinds of entry where two alternate.
        steps[axis] = steps[axis] * 3 // 2 + 1 | 1
    for axis in (axis for axis, extent in enumerate(shape) if is_symbolic(extent)):
        # The stride grows with a symbolic dimension, so that the count stays about the same. `_LEAST_COUNT` keeps a
        # dimension that is short in this call from getting few entries in every call.
        steps[axis] = maximum(shape[axis] // max(sizes[axis], _LEAST_COUNT), 1) // 2 * 2 + 1
    return Slice((0,) * len(shape), tuple(map(ceil_div, shape, steps)), tuple(steps))


def base_of(op: Op) -> Op:
    """Returns the value behind any views that show all of it, such as reshapes, transposes and broadcasts."""
    while isinstance(op.operator, View) and not isinstance(op.operator, Slice | Extract | Part):
        (op,) = op.operands
    return op
