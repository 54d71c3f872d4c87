"""Defines `Step`, one kernel launch of a compiled CPU program, and the addresses of the flags that all steps share.

Lowering produces a list of steps, the *schedule*. The *entry* is the generated function that runs them in order. A
*word* is 64 bits. The *guard* is the run-time check that the error of reduced precision stays within the user's
*budget*. It keeps its sums in the *cells* of a per-call array of float64, the *ledger*.
"""

from __future__ import annotations

from dataclasses import dataclass

from motune.backends.cpu.runtime import FIELDS
from motune.backends.cpu.tasks import TaskKernel, Word
from motune.backends.tensors import Address, Buffer
from motune.ir.sizes import maximum

#: Roughly the least work, in cycles, that is worth handing to another thread.
CLAIM_CYCLES = 20_000

#: The word that a step sets to make the entry return. It and the three words below are the last fields of the call's
#: `Context`, the runtime's per-call state. The buffer is only a placeholder for those fields, and is never allocated.
STOP_FLAG = Address(Buffer(32))
#: The word that tells the caller which product exceeded the guard's limits, or holds 0.
FIRED_FLAG = STOP_FLAG + 8
#: The word that holds the call's number, by which stochastic rounding picks one of its stored versions of a constant.
CALL_NUMBER = STOP_FLAG + 16
#: The word that tells the caller that the call's error probably exceeded the budget.
MISSED_FLAG = STOP_FLAG + 24
#: The address of the call's `Context`, of which the words above are fields.
CONTEXT = STOP_FLAG + -8 * FIELDS.stopped


def cell_address(number: int) -> Address:
    """Returns the address of a cell of the ledger, which follows the context in memory."""
    return MISSED_FLAG + 8 * (1 + number)


@dataclass(frozen=True)
class Step:
    """A kernel, the number of independent tasks to run it for, and its arguments (`record`)."""

    kernel: TaskKernel
    tasks: int
    #: The estimated cost of one task, which sets how many tasks a thread claims at once.
    cycles: int
    record: tuple[Word, ...]
    #: The bytes of private memory that each thread needs.
    scratch: int = 0
    #: If given, the step runs only when the word at this address is not 0.
    condition: Address | None = None

    @property
    def words(self) -> tuple[Word, ...]:
        """The step as the entry reads it: condition, kernel, tasks, tasks per claim, and then the record."""
        # The 50 cycles allow for the overhead of calling the kernel for a task.
        grain = maximum(1, CLAIM_CYCLES // (self.cycles + 50))
        return (self.condition or 0, self.kernel, self.tasks, grain, *self.record)

    @property
    def buffers(self) -> list[Buffer]:
        """The buffer of each address in the condition and the record, with repeats."""
        return [word.buffer for word in (self.condition, *self.record) if isinstance(word, Address)]
