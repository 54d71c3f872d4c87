"""Reports a matrix product's measured error at run time: adds it to the call's sums, and compares it with its limits.

This is the link between a reduced-precision product and the *guard*, motune's run-time accuracy check. The product's
last kernel computes *readings*, which are estimates of its size and error. The kernel sets a flag if a reading exceeds
its limit. It also adds four sums of squares (`Squares`: of the error, the result and both operands) to *cells* of the
*ledger*, a per-call array from which the error of the program's outputs is predicted. `Monitor` is the compile-time
half, and `ReadingsWriter` emits the kernel's half.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Generic, NamedTuple

import numpy as np

from motune.backends.cpu.schedule import FIRED_FLAG, cell_address
from motune.backends.cpu.tasks import Reader, W, Word
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import F64, I64, Value
from motune.backends.tensors import Address
from motune.ir.readings import Readings, Squares, sampling_tolerance
from motune.ir.sizes import lower_bound
from motune.ir.types import DType


class _Alarm(NamedTuple, Generic[W]):
    """The kernel arguments that say how to report an exceeded limit."""

    #: The address of a word that is set to 1 if a limit is exceeded, or 0 for a product that has no limits.
    flag: W
    #: The address of a word that is then set to `number`, to tell the caller which product it was.
    fired: W
    number: W


@dataclass(frozen=True)
class Monitor:
    """Says where one product reports its readings, and what their limits are."""

    #: The ledger's cell for each of the product's sums of squares, or None if it adds to none.
    cells: Squares[int] | None
    #: The address of a scalar factor that is fused into the product. The factor is divided out of the ledger's sums,
    #: which describe `A @ B` alone.
    factor: Address | None
    limits: Readings[float] | None = None
    #: The address of the flag to set if a limit is exceeded, and the number by which the caller knows the product.
    alarm: Address | None = None
    number: int = 0
    #: Where to store the `Readings` of a single matrix, for a caller that checks them itself.
    log: Address | None = None

    @property
    def transposed(self) -> Monitor:
        """The monitor for the same product, computed as Cᵀ = Bᵀ·Aᵀ."""
        cells = self.cells
        return replace(self, cells=cells and cells._replace(a=cells.b, b=cells.a))

    def words(self, count: int) -> tuple[Word, ...]:
        """Returns the kernel arguments that `ReadingsWriter` reads.

        The limits are widened for the sampling noise of readings that are estimated from `count` values. If the count
        is known only at run time, its lower bound is used.
        """
        limits = np.array(self.limits or [math.inf] * len(Readings._fields)) * sampling_tolerance(
            int(max(lower_bound(count), 1))
        )
        cells = map(cell_address, self.cells) if self.cells else [0] * len(Squares._fields)
        alarm = _Alarm[Word](self.alarm or 0, FIRED_FLAG, self.number)
        # Arguments are 64-bit integers, so the limits are passed as their bits. An address of 0 means "none".
        return (*alarm, *limits.view(np.int64).tolist(), *cells, self.factor or 0, self.log or 0)


class ReadingsWriter:
    """Reads a `Monitor`'s words inside a kernel, and emits the code that reports readings."""

    def __init__(self, e: Emitter, record: Reader, dtype: DType) -> None:
        self._e, self._dtype = e, dtype
        self._alarm, self._limits = record.record(_Alarm), record.record(Readings)
        self._cells, (self._factor, self._log) = record.record(Squares), record.words(2)

    def record(self, readings: Readings[Value], entries: Value, a_squares: Value, b_squares: Value) -> None:
        """Emits code that logs one matrix's readings, checks them against the limits, and adds them to the ledger.

        `entries` is the size of the result, and `a_squares` and `b_squares` are the operands' mean squares.
        """
        e, alarm = self._e, self._alarm
        with e.when(self._log != 0):
            self._log.pointer(F64).store_all(readings)
        is_finite = (readings.size < math.inf) & (readings.error < math.inf)
        # A product that exceeds a limit is redone or stops the call, so its error is not added to the ledger.
        error = e.variable(readings.error)
        for reading, limit in zip(readings, self._limits, strict=True):
            # If the size or the error is not finite, each reading counts as infinite, so that a NaN cannot pass.
            with e.when((alarm.flag != 0) & (is_finite.select(reading, math.inf) > limit.view(F64))):
                alarm.flag.pointer(I64)[0], alarm.fired.pointer(I64)[0] = 1, alarm.number
                error.value = e.constant(0, F64)
        with e.when(self._cells.error != 0):
            factor = e.variable(e.constant(1, F64))
            with e.when(self._factor != 0):
                factor.value = self._factor.pointer(self._dtype).load().cast(F64)
            # Divide the fused factor out. A reading of 0 stays 0 even if the factor is 0.
            error_of_c, size_of_c = ((x == 0).select(0, x / factor.value) for x in (error.value, readings.size))
            # A square that underflows would look like no error at all, so it is reported as NaN.
            variance = ((error_of_c != 0) & (abs(error_of_c) < 2.0**-500)).select(math.nan, error_of_c * error_of_c)
            means = Squares(variance, size_of_c * size_of_c, a_squares, b_squares)
            for cell, mean in zip(self._cells, means, strict=True):
                cell.pointer(F64).atomic("fadd", mean * entries.cast(F64))
