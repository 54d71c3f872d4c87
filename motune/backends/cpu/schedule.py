"""A compiled program as a list of steps, and the words that all its steps share.

A *word* is 64 bits. The *entry* is the generated function that a call enters, which runs the steps in order.
"""

from __future__ import annotations

from dataclasses import dataclass

from motune.backends.cpu.runtime import FIELDS
from motune.backends.cpu.tasks import TaskKernel, Word
from motune.backends.tensors import Address, Buffer
from motune.ir.sizes import maximum

#: Roughly the cycles of work that repay handing it to another thread.
CLAIM_CYCLES = 20_000

#: The word that a step sets to make the entry return, and the one that tells the caller that the guard fired.
STOP_FLAG = Address(Buffer(32))
FIRED_FLAG = STOP_FLAG + 8
#: The word that holds the call's number, by which a stochastic level picks one of its stored roundings.
CALL_NUMBER = STOP_FLAG + 16
#: The word that tells the caller that the call probably missed its budget.
MISSED_FLAG = STOP_FLAG + 24
#: The call's `Context`, which those are fields of.
CONTEXT = STOP_FLAG + -8 * FIELDS.stopped


def cell_address(number: int) -> Address:
    return MISSED_FLAG + 8 * (1 + number)


@dataclass(frozen=True)
class Step:
    kernel: TaskKernel
    tasks: int
    #: An estimate for one task, which sets how many a thread claims at once.
    cycles: int
    record: tuple[Word, ...]
    #: The bytes that each thread needs for itself.
    scratch: int = 0
    #: The address of a word, if the step runs only where that is set.
    condition: Address | None = None

    @property
    def words(self) -> tuple[Word, ...]:
        grain = maximum(1, CLAIM_CYCLES // (self.cycles + 50))
        return (self.condition or 0, self.kernel, self.tasks, grain, *self.record)
