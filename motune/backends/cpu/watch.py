"""How a kernel that has taken a product's readings raises the guard's alarm."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from motune.backends.cpu.schedule import FIRED_FLAG
from motune.backends.cpu.tasks import Word
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import F64, I64, Value
from motune.backends.tensors import Address, Tensor
from motune.ir.readings import Readings, sampling_tolerance
from motune.ir.types import Array

W = TypeVar("W")


class Alarm(NamedTuple, Generic[W]):
    """In a record, the limits follow it as `Readings`, in the bits of float64s."""

    #: The addresses of two words to set where a limit is passed.
    alarm: W
    fired: W
    #: The address of `Readings` that are raised to the largest finite ones, or 0.
    observed: W


@dataclass(frozen=True)
class Watch:
    """What the guard asks of one product."""

    limits: Readings[float]
    #: The word to set where it passes them.
    alarm: Address
    #: The largest readings so far, if they are wanted.
    observed: Array | None = None

    def words(self, count: int) -> tuple[Word, ...]:
        """An `Alarm` and its limits, for readings that are estimated from `count` values."""
        observed = 0 if self.observed is None else Tensor.constant(self.observed, None).address
        limits = np.array([limit * sampling_tolerance(count) for limit in self.limits]).view(np.int64).tolist()
        return (*Alarm[Word](self.alarm, FIRED_FLAG, observed), *limits)


def judge(e: Emitter, readings: Readings[Value], alarm: Alarm[Value], limits: Readings[Value]) -> None:
    is_finite = (readings.size < math.inf) & (readings.error < math.inf)
    for number, (reading, limit) in enumerate(zip(readings, limits, strict=True)):
        with e.when(is_finite.select(reading, math.inf) > limit.view(F64)):
            alarm.alarm.pointer(I64)[0] = alarm.fired.pointer(I64)[0] = 1
        with e.when(is_finite & (alarm.observed != 0)):
            # The bits of floats that are not negative order as the floats do.
            (alarm.observed.pointer(I64) + number).atomic("max", reading.view(I64))
