"""Emits the kernel that measures the error of a reduced-precision product C = A·B, for the guard's run-time check.

A *sketch* is a matrix times at most 16 vectors of random signs (*probes*): U·A, B·V and U·C·V. U·C·V would equal
(U·A)·(B·V) if nothing were rounded, so their difference estimates C's error at a small part of the product's cost. The
product's kernels write the sketches, and this kernel runs after them. It passes its estimates (`Readings`) to a
`ReadingsWriter`, which records them and compares them with the product's limits.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, NamedTuple

from motune.backends.cpu.monitor import ReadingsWriter
from motune.backends.cpu.tasks import Reader, Task, TaskKernel, W
from motune.backends.llvm.emitter import Emitter, Variable, fold, multiply_add
from motune.backends.llvm.values import F64, Value
from motune.ir.readings import PROBES, Readings
from motune.ir.types import DType

#: The number of indices along K, the summed axis, whose sketches are gathered at once. Each chunk is summed in the
#: operands' dtype, and the chunks are added up in float64.
CHUNK = 128
UNROLL = 4


class ProductSizes(NamedTuple, Generic[W]):
    """The product's sizes, as kernel arguments.

    The whole argument record is a `Monitor`'s words, these, `PartialSketches` for A, B and C, and the batch's extents
    and strides.
    """

    #: The address of a scalar that multiplies the product, or 0.
    factor: W
    #: How many dominant rank-one components to remove from C's sketch for the `residual` reading, which is the error
    #: relative to the remainder. Only that remainder survives a later step such as centring.
    components: W
    rows: W
    depth: W
    columns: W
    #: The number of groups of neighbouring rows in C. Group g is added into probe g mod 16.
    groups: W


class PartialSketches(NamedTuple, Generic[W]):
    """A sketch in `number` parts, which separate tasks wrote, `stride` bytes apart."""

    data: W
    number: W
    stride: W


@dataclass(frozen=True)
class Verdict(TaskKernel):
    """Adds up the partial sketches, compares U·C·V with (U·A)·(B·V), and records the readings.

    A task handles one matrix of a batch.
    """

    dtype: DType

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        recorder, sizes = ReadingsWriter(e, record, self.dtype), record.record(ProductSizes)
        parts = [record.record(PartialSketches) for _ in range(3)]
        places = record.walk(3).advance([each.data for each in parts], task.index)
        a, b, c = (each._replace(data=place) for each, place in zip(parts, places, strict=True))
        rows = sizes.groups.min(PROBES)
        # `expected` gets (U·A)·(B·V), and `found` gets U·C·V of the computed C.
        expected, found = (_Table(e, rows) for _ in range(2))
        a_squares, b_squares = self._multiply(e, a, b, sizes.depth, expected)
        with e.when(sizes.factor != 0), e.range(0, rows) as row:
            expected[row] *= sizes.factor.pointer(self.dtype).load().cast(F64)
        with e.range(0, c.number) as block, e.range(0, sizes.groups) as group:
            values = (c.data + block * c.stride).pointer(self.dtype) + group * PROBES
            found[group & (PROBES - 1)] += values.load(PROBES).cast(F64)

        means = a_squares / (sizes.rows * sizes.depth).cast(F64), b_squares / (sizes.depth * sizes.columns).cast(F64)
        recorder.record(_readings(e, expected, found, sizes), sizes.rows * sizes.columns, *means)

    def _multiply(
        self, e: Emitter, a: PartialSketches[Value], b: PartialSketches[Value], depth: Value, product: _Table
    ) -> list[Value]:
        """Adds (U·A)·(B·V) to `product`. Returns the two sketches' sums of squares, which estimate A's and B's."""
        dtype, zero = self.dtype, e.constant(0, self.dtype, PROBES)
        left, right = e.array(dtype, CHUNK), e.array(dtype, (CHUNK + UNROLL) * PROBES)
        a_squares, b_squares = (e.variable(e.constant(0, F64, PROBES)) for _ in range(2))

        def add_squares(squares: Variable, values: Value) -> None:
            squares.value = multiply_add(values.cast(F64), values.cast(F64), squares.value)

        with e.chunks(depth, CHUNK) as (start, length):
            # Add up the parts of B·V for this chunk in `right`, and pad it with zeros for the unrolled loop.
            with e.range(0, length) as k:
                right[k * PROBES] = (b.data.pointer(dtype) + (start + k) * PROBES).load(PROBES)
            with e.range(1, b.number) as part, e.range(0, length) as k:
                values = (b.data + part * b.stride).pointer(dtype) + (start + k) * PROBES
                right[k * PROBES] = (right + k * PROBES).load(PROBES) + values.load(PROBES)
            with e.range(0, length) as k:
                add_squares(b_squares, (right + k * PROBES).load(PROBES))
            for n in range(UNROLL):
                right[(length + n) * PROBES] = zero

            # Each row of U·A, in `left`, is the sum of every 16th part. Multiply that row by `right`.
            with e.range(0, product.rows) as row:
                for k, mask in e.strips(length, PROBES):
                    total = e.variable(zero)
                    with e.range(row, a.number, PROBES) as part:
                        values = (a.data + part * a.stride).pointer(dtype) + (start + k)
                        (values + CHUNK).prefetch(cache=2)
                        total.value += values.load(PROBES, mask)
                    left[k] = total.value
                    add_squares(a_squares, total.value)
                sums = [e.variable(zero) for _ in range(UNROLL)]
                with e.range(0, length, UNROLL) as k:
                    for n, total in enumerate(sums):
                        total.value = multiply_add((right + (k + n) * PROBES).load(PROBES), left[k + n], total.value)
                product[row] += sum((total.value for total in sums[1:]), sums[0].value).cast(F64)
        return [_sum_of_lanes(squares.value) for squares in (a_squares, b_squares)]


class _Table:
    """A float64 matrix on the stack, of at most 16×16, that holds one estimate of U·C·V. It starts at zero."""

    def __init__(self, e: Emitter, rows: Value) -> None:
        self._e, self._values, self.rows = e, e.array(F64, PROBES * PROBES), rows
        with e.range(0, rows) as row:
            self[row] = e.constant(0, F64, PROBES)

    def __getitem__(self, row: Value) -> Value:
        return (self._values + row * PROBES).load(PROBES)

    def __setitem__(self, row: Value, values: Value) -> None:
        self._values[row * PROBES] = values

    def norm(self) -> Value:
        squares = self._e.variable(self._e.constant(0, F64, PROBES))
        with self._e.range(0, self.rows) as row:
            squares.value += self[row] * self[row]
        return _sum_of_lanes(squares.value).intrinsic("sqrt")

    def deflate(self) -> None:
        """Projects the longest row out of every row, as a step of pivoted Gram-Schmidt does."""
        e = self._e
        longest, most = e.variable(0), e.variable(e.constant(0, F64))
        with e.range(0, self.rows) as row:
            squares = _sum_of_lanes(self[row] * self[row])
            longest.value, most.value = (squares > most.value).select(row, longest.value), squares.max(most.value)
        direction = self[longest.value] * (most.value > 0).select(1 / most.value.intrinsic("sqrt"), 0)
        with e.range(0, self.rows) as row:
            self[row] -= direction * _sum_of_lanes(self[row] * direction)


def _readings(e: Emitter, expected: _Table, found: _Table, sizes: ProductSizes[Value]) -> Readings[Value]:
    """Computes C's RMS size, its RMS error and two relative errors from the two tables. It overwrites `expected`."""
    largest, errors = (e.variable(e.constant(0, F64, PROBES)) for _ in range(2))
    with e.range(0, expected.rows) as row:
        largest.value = largest.value.max(abs(expected[row])).max(abs(found[row]))
    # Values are divided by the largest magnitude, so that no square overflows or vanishes.
    unit = fold(largest.value, Value.max).max(2.0**-1000)
    scale = 1 / unit
    with e.range(0, expected.rows) as row:
        expected[row] *= scale
        difference = found[row] * scale - expected[row]
        errors.value += difference * difference
    size, error = expected.norm(), _sum_of_lanes(errors.value).intrinsic("sqrt")
    with e.range(0, sizes.components):
        expected.deflate()
    per_entry = unit / (sizes.rows * sizes.columns).cast(F64).intrinsic("sqrt")
    # The error relative to C, and relative to C without its dominant components. The second is capped at 1.
    ratios = ((error == 0).select(0, error / norm) for norm in (size, expected.norm().max(error)))
    return Readings(size * per_entry, error * per_entry, *ratios)


def _sum_of_lanes(values: Value) -> Value:
    return fold(values, Value.__add__)
