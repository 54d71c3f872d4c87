"""The native entry, which runs a whole schedule with no Python between its steps.

A schedule is an array of words. Each step is a count followed by that many (slot, offset) pairs, and a count of 0
ends the schedule. A pair stands for `table[slot] + offset`, where the call's table holds the addresses of the
arena, the arguments, the results, the constants and the kernels. Slot 0 holds 0, which makes a pair a plain
number. The slot's upper half names a second one to add, for an offset that the prologue has worked out.
A step's first word is 0, or the address of a word that must be set for it to run. Then come its kernel, its
number of tasks and their grain; the rest is its record.

A step may set the stop flag. The entry then returns, and the caller can go on from the next step.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple

from motune.backends.cpu.pool import Job, Pool
from motune.backends.cpu.tasks import Reader, W
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.machine import Machine
from motune.backends.llvm.module import Kernel
from motune.backends.llvm.values import I32, I64, Pointer, Value

#: The most words in one step.
MAX_WORDS = 4096
#: The slot that the entry itself fills with the address of the stop flag.
STOP_SLOT = 1
#: The factor of the second slot in a pair.
SECOND_SLOT = 1 << 32

#: MXCSR with every exception masked, rounding to nearest, and subnormals kept.
DEFAULT_MXCSR = 0x1F80


class Context(NamedTuple, Generic[W]):
    """What one call has to itself. The cells of its ledger follow it in memory."""

    table: W
    scratch: W
    scratch_per_thread: W
    threads: W
    #: Room for a time in nanoseconds before each step and after the last, or 0.
    clock: W
    #: Set by the entry: how many steps it ran if the last of them stopped it, and else 0.
    stopped: W
    #: The number of a product that passed its limits, or 0. Steps reach this and the rest by the stop flag's slot.
    fired: W
    #: The call's number.
    turn: W
    #: Whether a `warn` found that the call probably missed its budget.
    missed: W


@dataclass(frozen=True)
class Entry(Kernel):
    """`entry(schedule, context)`. It holds the pool, so a process loads one, and for good."""

    parameters = 2
    baseline: Machine

    @property
    def machine(self) -> Machine:
        return self.baseline

    def emit(self, e: Emitter) -> None:
        is_x86 = self.machine.architecture == "x86_64"
        pool = Pool(e, "llvm.x86.sse2.pause" if is_x86 else None)
        pool.define()
        schedule, context_address = e.parameters
        context = Reader(e, context_address.pointer(I64)).record(Context)
        table, process, number = context.table.pointer(I64), e.call("getpid", I32).cast(I64), e.variable(0)
        stop = context_address.pointer(I64) + Context._fields.index("stopped")
        table[STOP_SLOT], stop[0] = stop.address, 0
        with self._default_float_modes(e), each_step(e, schedule, table, stop) as step:
            _record_time(e, context.clock, number.value)
            pool.run(Job(*step, context.scratch, context.scratch_per_thread, context.threads), process)
            number.value += 1
        stop[0] *= number.value
        _record_time(e, context.clock, number.value)

    @contextmanager
    def _default_float_modes(self, e: Emitter) -> Iterator[None]:
        """Kernels round to nearest and keep subnormals, whatever the caller does. Workers inherit the modes."""
        match self.machine.architecture:
            case "x86_64":
                modes: Pointer = e.array(I32, 2)
                modes[1] = DEFAULT_MXCSR
                e.procedure("llvm.x86.sse.stmxcsr", modes)
                e.procedure("llvm.x86.sse.ldmxcsr", modes + 1)
                yield
                e.procedure("llvm.x86.sse.ldmxcsr", modes)
            case "aarch64":
                saved = e.call("llvm.aarch64.get.fpcr", I64)
                e.procedure("llvm.aarch64.set.fpcr", 0)
                yield
                e.procedure("llvm.aarch64.set.fpcr", saved)
            case _:
                yield


@contextmanager
def each_step(
    e: Emitter, schedule: Value, table: Pointer, stop: Pointer | None = None
) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Iterate over the kernel, tasks, grain and record of each step, until the end or until the flag is set."""
    words, position = e.array(I64, MAX_WORDS), e.variable(schedule)

    def goes_on() -> Value:
        has_more = position.value.pointer(I64)[0] != 0
        return has_more & (stop[0] == 0) if stop else has_more

    with e.loop(goes_on):
        step = position.value.pointer(I64)
        with e.range(0, step[0]) as index:
            slots = step[2 * index + 1]
            words[index] = table[slots & (SECOND_SLOT - 1)] + table[slots >> 32] + step[2 * index + 2]
        with e.when(words[0] != 0), e.when(words[0].pointer(I64)[0] == 0):
            words[2] = 0
        yield words[1], words[2], words[3], (words + 4).address
        position.value = (step + (2 * step[0] + 1)).address


def _record_time(e: Emitter, clock: Value, index: Value) -> None:
    with e.when(clock != 0):
        now = e.array(I64, 2)
        e.call("clock_gettime", I32, e.constant(time.CLOCK_MONOTONIC, I32), now)
        clock.pointer(I64)[index] = now[0] * 1_000_000_000 + now[1]
