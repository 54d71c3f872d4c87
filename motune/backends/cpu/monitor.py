"""What a guarded product does with its readings: it adds them to the ledger, and compares them with its limits."""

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
    #: The address of a word that is set to 1 where a limit is passed, or 0 for a product that has no limits.
    flag: W
    #: The address of another, which is then set to `number` to tell the caller which product it was.
    fired: W
    number: W


@dataclass(frozen=True)
class Monitor:
    """What the guard asks of one product."""

    #: The ledger's cell for each of its sums of squares.
    cells: Squares[int] | None
    #: The scalar that multiplies its result. The ledger takes readings without it, as the IR has the product.
    factor: Address | None
    limits: Readings[float] | None = None
    #: The word to set where it passes them, and the number by which the caller knows the product.
    alarm: Address | None = None
    number: int = 0
    #: Where a single matrix leaves its `Readings`, for a caller that judges them itself.
    log: Address | None = None

    @property
    def transposed(self) -> Monitor:
        """For the same product, computed as Cᵀ = Bᵀ·Aᵀ."""
        cells = self.cells
        return replace(self, cells=cells and cells._replace(a=cells.b, b=cells.a))

    def words(self, count: int) -> tuple[Word, ...]:
        """What `ReadingsWriter` reads, for readings estimated from `count` values, or from as few as it may be."""
        limits = np.array(self.limits or [math.inf] * len(Readings._fields)) * sampling_tolerance(
            int(max(lower_bound(count), 1))
        )
        cells = map(cell_address, self.cells) if self.cells else [0] * len(Squares._fields)
        alarm = _Alarm[Word](self.alarm or 0, FIRED_FLAG, self.number)
        return (*alarm, *limits.view(np.int64).tolist(), *cells, self.factor or 0, self.log or 0)


class ReadingsWriter:
    """The kernel's side of a `Monitor`."""

    def __init__(self, e: Emitter, record: Reader, dtype: DType) -> None:
        self._e, self._dtype = e, dtype
        self._alarm, self._limits = record.record(_Alarm), record.record(Readings)
        self._cells, (self._factor, self._log) = record.record(Squares), record.words(2)

    def record(self, readings: Readings[Value], entries: Value, a_squares: Value, b_squares: Value) -> None:
        """Take the readings of one matrix with so many entries, and the mean squares of its operands' entries."""
        e, alarm = self._e, self._alarm
        with e.when(self._log != 0):
            self._log.pointer(F64).store_all(readings)
        is_finite = (readings.size < math.inf) & (readings.error < math.inf)
        # A product that passes a limit is done again or stops the call, so its error is gone.
        error = e.variable(readings.error)
        for reading, limit in zip(readings, self._limits, strict=True):
            with e.when((alarm.flag != 0) & (is_finite.select(reading, math.inf) > limit.view(F64))):
                alarm.flag.pointer(I64)[0], alarm.fired.pointer(I64)[0] = 1, alarm.number
                error.value = e.constant(0, F64)
        with e.when(self._cells.error != 0):
            factor = e.variable(e.constant(1, F64))
            with e.when(self._factor != 0):
                factor.value = self._factor.pointer(self._dtype).load().cast(F64)
            error_of_c, size_of_c = ((x == 0).select(0, x / factor.value) for x in (error.value, readings.size))
            # A square that underflows would pass for no error at all.
            variance = ((error_of_c != 0) & (abs(error_of_c) < 2.0**-500)).select(math.nan, error_of_c * error_of_c)
            means = Squares(variance, size_of_c * size_of_c, a_squares, b_squares)
            for cell, mean in zip(self._cells, means, strict=True):
                cell.pointer(F64).atomic("fadd", mean * entries.cast(F64))
