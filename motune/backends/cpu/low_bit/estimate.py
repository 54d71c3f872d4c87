"""Emits the kernel that predicts the error of a product with low-bit weights, for the guard's run-time accuracy check.

It runs after the product, and passes its estimates (`Readings`) to a `ReadingsWriter`, which records them and compares
them with the product's limits. There are two sources of error: the weights were rounded at compile time, and the other
operand is rounded at run time, with a scale factor for each *block* of 64 values.

Measuring the error with random vectors, as products at other precisions do, would read more bytes than the quantised
weights take up. But the weights' errors are known ahead of time, and independent errors add in quadrature, so one pass
over the other operand gives the expected error.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from motune.backends.cpu.low_bit.kernels import Vectors
from motune.backends.cpu.monitor import ReadingsWriter
from motune.backends.cpu.tasks import Reader, Task, TaskKernel, W
from motune.backends.llvm.emitter import Emitter, fold, multiply_add
from motune.backends.llvm.values import F64, Pointer, Value
from motune.ir.readings import Readings
from motune.ir.types import DType

#: The sums run this many lanes wide, several SIMD vectors at once, to hide the latency of the additions.
LANES = 32


class ErrorWeights(NamedTuple, Generic[W]):
    """The kernel's last arguments: the addresses of two tables of error factors, and the result's address and size."""

    #: For each position along the summed axis, the norm of the error that the weights' rounding causes if the operand
    #: is 1 there.
    by_place: W
    #: For each block, the norm of the error from rounding the operand itself, if its scale there is 1.
    by_block: W
    result: W
    entries: W


@dataclass(frozen=True)
class ExpectedError(TaskKernel):
    """Computes the expected error of the whole product and the size of its result, in a single task.

    Its arguments are a `Monitor`'s words, `Vectors` (the operand that is not constant) and `ErrorWeights`.
    """

    dtype: DType

    def __str__(self) -> str:
        return "expected-error"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        recorder = ReadingsWriter(e, record, self.dtype)
        x: Vectors[Value] = record.record(Vectors)
        error_weights, dtype = record.record(ErrorWeights), self.dtype
        by_place, by_block, result = (Value.pointer(address, dtype) for address in error_weights[:3])

        def block_error(row: Value, block: Value) -> Value:
            # `terms` has a (scale, sum) pair for each block. This is the block's scale times its error at a scale of 1.
            return x.terms.pointer(dtype)[2 * (row * x.blocks + block)] * by_block[block]

        # Values are divided by the largest block's error, so that no square overflows or vanishes.
        unit = e.variable(e.constant(float(np.finfo(dtype).smallest_normal), dtype))
        with e.range(0, x.rows) as row, e.range(0, x.blocks) as block:
            unit.value = block_error(row, block).max(unit.value)
        scale = 1 / unit.value

        def squares(count: Value, *factors: Pointer) -> Value:
            """Returns the sum of squares of the arrays' elementwise product, measured in `unit`."""
            total = e.variable(e.constant(0, dtype, LANES))
            for first, mask in e.strips(count, LANES):
                term = functools.reduce(Value.__mul__, ((each + first).load(LANES, mask) for each in factors)) * scale
                total.value = multiply_add(term, term, total.value)
            return fold(total.value, Value.__add__).cast(F64)

        variance = e.variable(e.constant(0, F64))
        with e.range(0, x.rows) as row:
            variance.value += squares(x.depth, (x.data + row * x.pitch).pointer(dtype), by_place)
            with e.range(0, x.blocks) as block:
                spread = (block_error(row, block) * scale).cast(F64)
                variance.value += spread * spread
        energy = squares(error_weights.entries, result)

        size, error = (x.intrinsic("sqrt") for x in (energy, variance.value))
        per_entry = unit.value.cast(F64) / error_weights.entries.cast(F64).intrinsic("sqrt")
        relative = (error == 0).select(0, error / size)
        # The readings are the RMS size, the RMS error, the relative error, and the error relative to the result without
        # its dominant components. The last is not computed here, and repeats the third. The operands' mean squares are
        # not computed either, and are reported as 0.
        readings, unknown = Readings(size * per_entry, error * per_entry, relative, relative), e.constant(0, F64)
        recorder.record(readings, error_weights.entries, unknown, unknown)
