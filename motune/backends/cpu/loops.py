"""Emits the CPU kernel for a fused chain of elementwise operators (a `Formula`), with or without a final reduction.

`loop_plan.py` picks the two innermost axes, called rows and columns, and a parallel *task* covers one tile of them. The
kernel is specialised to its formula and to the kind of each operand's stride along a row. Every size and every other
stride comes at run time in a *record* of words, where a *walk* lists the extents and strides of more axes.

A formula may hold *tallies*. A tally passes one value through, and adds the squares of another to a float64 *cell*,
from which the run-time accuracy check predicts errors. A *rough* tally samples only some rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from typing import Generic, NamedTuple

from motune.backends.cpu.tasks import CpuKernel, Reader, Task, TaskKernel, W, Walk, split_index
from motune.backends.llvm.arithmetic import Arithmetic
from motune.backends.llvm.emitter import CACHE_LINE, Emitter, fold, multiply_add
from motune.backends.llvm.values import F32, F64, I64, Pointer, Value
from motune.backends.work import Formula, identity, total_type
from motune.ir.ops import Cast, Elementwise, Tally
from motune.ir.types import DType

#: The most columns in a tile. A reduction along a row also folds this many at a time, to bound its rounding error.
MAX_COLUMNS = 2048
#: A rough tally samples one row in this many.
ROUGH_ROWS = 8

#: The functions that are computed by a polynomial series.
SERIES = frozenset(["cos", "erf", "exp", "expm1", "log", "log1p", "sin", "tanh"])


class Stride(Enum):
    """The kind of an operand's stride along a row: 0 (broadcast), one element, or anything else."""

    NONE = "none"
    UNIT = "unit"
    OTHER = "other"


@dataclass(frozen=True)
class Access:
    """The element type and the kind of stride for which the kernel reads or writes one array."""

    dtype: DType
    stride: Stride


class Tiling(NamedTuple, Generic[W]):
    """The head of `Loop`'s record.

    After it come the addresses, row strides and column strides of the result and of each operand, a walk over the outer
    axes, and a walk over the reduced axes other than the columns.
    """

    rows: W
    columns: W
    tile_rows: W
    tile_columns: W
    #: The number of elements in the walk over reduced axes.
    reduced: W


@dataclass(frozen=True)
class Loop(TaskKernel):
    """Evaluates a formula over one tile per task, and stores the values or reduces them with `reducer`."""

    formula: Formula
    #: The result's access, and then the operands'. If the result's stride is `NONE`, each row is reduced.
    accesses: tuple[Access, ...]
    reducer: str | None = None

    def __str__(self) -> str:
        steps = (step.function if isinstance(step, Elementwise) else step.mnemonic for step, _ in self.formula.steps)
        return f"{f'reduce-{self.reducer}' if self.reducer else 'loop'}({' '.join(steps)})"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        count = len(self.accesses)
        tiling = record.record(Tiling)
        origins, row_strides, column_strides = (record.words(count) for _ in range(3))
        outer, reduced = record.walk(count), record.walk(count)

        index, first_column, columns = split_index(task.index, tiling.columns, tiling.tile_columns)
        index, first_row, rows = split_index(index, tiling.rows, tiling.tile_rows)
        corners = _moved(outer.advance(origins, index), column_strides, first_column)
        row = _Row(e, self, column_strides, columns)
        for number in row.each_row(first_row, rows, origins):
            addresses = _moved(corners, row_strides, number)
            if self.reducer is None:
                row.map(addresses)
            elif self.accesses[0].stride is Stride.NONE:
                row.reduce_along(addresses, reduced, tiling.reduced)
            else:
                row.reduce_across(addresses, reduced, tiling.reduced)


@dataclass(frozen=True)
class Finish(CpuKernel):
    """Runs a `Loop` with no reduction on one part of a matrix, as the epilogue of a matrix product.

    The product's kernel calls `finish(record, item, first_row, rows, first_column, columns)` on each strip that it
    completes, where `item` is the index in the batch. The record has the addresses, row strides and column strides, and
    a walk over the batch.
    """

    parameters = 6
    loop: Loop

    def emit(self, e: Emitter) -> None:
        address, item, first_row, rows, first_column, columns = e.parameters
        record, count = Reader(e, address.pointer(I64)), len(self.loop.accesses)
        origins, row_strides, column_strides = (record.words(count) for _ in range(3))
        corners = _moved(record.walk(count).advance(origins, item), column_strides, first_column)
        row = _Row(e, self.loop, column_strides, columns)
        for number in row.each_row(first_row, rows, origins):
            # Unlike the product, the other operands are not in cache, so prefetch the rows of the next call.
            row.map(_moved(corners, row_strides, number), ahead=[rows * stride for stride in row_strides])


class _Row:
    """Emits the work on one row of a tile."""

    def __init__(self, e: Emitter, loop: Loop, strides: Sequence[Value], columns: Value) -> None:
        self.e, self.loop, self.arithmetic = e, loop, Arithmetic(e)
        self.strides, self.columns = strides, columns
        self.dtype = loop.accesses[0].dtype
        casts = (step.dtype for step, _ in loop.formula.steps if isinstance(step, Cast))
        cells = {arguments[-1]: step for step, arguments in loop.formula.steps if isinstance(step, Tally)}
        dtypes = (access.dtype for number, access in enumerate(loop.accesses, -1) if number not in cells)
        widest = max(F32, *casts, *dtypes, key=lambda dtype: dtype.itemsize)
        # A series is one long chain of dependences, so two vectors run side by side.
        has_series = any(isinstance(step, Elementwise) and step.function in SERIES for step, _ in loop.formula.steps)
        self.lanes = loop.isa.lanes(widest) * (2 if has_series else 1)
        # A float32 sum runs in float64, which is at least as accurate as NumPy's pairwise order.
        self.total = total_type(self.dtype, loop.reducer) if loop.reducer else self.dtype
        #: The task's sums of squares so far, by the index of the operand that is their cell.
        self.tallies = {cell: e.variable(e.constant(0, F64, self.lanes)) for cell in cells}
        self.rough = {cell for cell, tally in cells.items() if tally.rough}
        #: The tallies that the code being emitted leaves out.
        self._skipped: set[int] = set()

    def each_row(self, first: Value, count: Value, addresses: Sequence[Value]) -> Iterator[Value]:
        """Emits the loop over a task's rows, yielding each index, and then adds the tallies to their cells atomically.

        With rough tallies the body is emitted twice: with them for one row, and without for the next few.
        """
        e = self.e
        if self.rough:
            with e.chunks(count, ROUGH_ROWS) as (start, length):
                yield first + start
                self._skipped = self.rough
                with e.range(1, length) as number:
                    yield first + start + number
        else:
            with e.range(first, first + count) as number:
                yield number
        for cell, squares in self.tallies.items():
            total = fold(squares.value, Value.__add__)
            if cell in self.rough:
                total *= count.cast(F64) / ((count + (ROUGH_ROWS - 1)) // ROUGH_ROWS).max(1).cast(F64)
            addresses[1 + cell].pointer(F64).atomic("fadd", total)

    def map(self, addresses: Sequence[Value], ahead: Sequence[Value] = ()) -> None:
        """Evaluates the formula along the row and stores it. `ahead` has each array's prefetch distance in bytes."""
        result, *operands = self._streams(addresses)
        for column, mask in self.e.strips(self.columns, self.lanes):
            for operand, distance in zip(operands, ahead[1:], strict=False):
                operand.prefetch(column, distance)
            result.store(self._element(operands, column, mask), column, mask)

    def reduce_along(self, addresses: Sequence[Value], reduced: Walk, depth: Value) -> None:
        """Reduces the columns, and the `depth` elements of any other reduced axes, to one value."""
        e = self.e
        total = e.variable(self._identity)
        with e.range(0, depth) as index, e.chunks(self.columns, MAX_COLUMNS) as (first, count):
            _, *operands = self._streams(_moved(reduced.advance(addresses, index), self.strides, first))
            partial = e.variable(self._identity)
            for column, mask in e.strips(count, self.lanes):
                element = self._element(operands, column, mask).cast(self.total)
                live = element if mask is None else mask.select(element, self._identity)
                # In this order, a maximum tests the new element for NaN outside the chain of dependences.
                partial.value = self._combine(live, partial.value)
            total.value = self._combine(total.value, partial.value)
        addresses[0].pointer(self.dtype).store(fold(total.value, self._combine).cast(self.dtype))

    def reduce_across(self, addresses: Sequence[Value], reduced: Walk, depth: Value) -> None:
        """Reduces the `depth` elements of the reduced axes to one value for each column."""
        e, lanes = self.e, self.lanes
        totals = e.array(self.total, MAX_COLUMNS)
        with e.range(0, self.columns, lanes) as column:
            totals[column] = self._identity
        with e.range(0, depth) as index:
            _, *operands = self._streams(reduced.advance(addresses, index))
            for column, mask in e.strips(self.columns, lanes):
                element = self._element(operands, column, mask).cast(self.total)
                totals[column] = self._combine((totals + column).load(lanes), element)
        result = _Stream(self, self.loop.accesses[0], addresses[0], self.strides[0])
        for column, mask in e.strips(self.columns, lanes):
            result.store((totals + column).load(lanes).cast(self.dtype), column, mask)

    def _streams(self, addresses: Sequence[Value]) -> list[_Stream]:
        return [_Stream(self, *parts) for parts in zip(self.loop.accesses, addresses, self.strides, strict=True)]

    def _element(self, operands: Sequence[_Stream], column: Value, mask: Value | None) -> Value:
        """Evaluates the formula for the vector of elements at `column`, and updates the tallies."""
        values = [operand.load(column, mask) for operand in operands]
        for step, arguments in self.loop.formula.steps:
            if isinstance(step, Tally):
                passed, measured, cell = arguments
                if cell not in self._skipped:
                    wide, squares = values[measured].cast(F64), self.tallies[cell]
                    wide = wide if mask is None else mask.select(wide, 0)
                    squares.value = multiply_add(wide, wide, squares.value)
                values.append(values[passed])
            else:
                values.append(self.arithmetic.apply(step, [values[number] for number in arguments]))
        return values[-1]

    def _combine(self, x: Value, y: Value) -> Value:
        assert self.loop.reducer
        return self.arithmetic.apply(Elementwise(self.loop.reducer), [x, y])

    @property
    def _identity(self) -> Value:
        assert self.loop.reducer
        return self.e.constant(identity(self.loop.reducer, self.total), self.total, self.lanes)


class _Stream:
    """Emits vector loads and stores of one array along a row: broadcast, contiguous, or gathered and scattered."""

    def __init__(self, row: _Row, access: Access, address: Value, stride: Value) -> None:
        self._kind, self._stride, self._lanes = access.stride, stride, row.lanes
        self._start: Pointer = address.pointer(access.dtype)
        self._offsets = row.e.iota(row.lanes) * stride
        self._only = self._start.load().splat(row.lanes) if self._kind is Stride.NONE else None

    def load(self, column: Value, mask: Value | None) -> Value:
        if self._only is not None:
            return self._only
        if self._kind is Stride.UNIT:
            return (self._start + column).load(self._lanes, mask)
        return self._start.offset(column * self._stride).gather(self._offsets, mask)

    def prefetch(self, column: Value, distance: Value) -> None:
        if self._kind is Stride.UNIT:
            for offset in range(0, self._lanes * self._start.dtype.itemsize, CACHE_LINE):
                (self._start + column).offset(distance + offset).prefetch(cache=2)

    def store(self, value: Value, column: Value, mask: Value | None) -> None:
        if self._kind is Stride.UNIT:
            (self._start + column).store(value, mask)
        else:
            self._start.offset(column * self._stride).scatter(value, self._offsets, mask)


def _moved(addresses: Sequence[Value], strides: Sequence[Value], distance: Value) -> list[Value]:
    """Returns each address advanced by `distance` times its stride."""
    return [address + distance * stride for address, stride in zip(addresses, strides, strict=True)]
