"""Emits the *entry*: the native function that runs a whole compiled program, with no Python between its kernels.

The program is a *schedule*, a list of *steps*. A step runs one kernel as parallel tasks on the thread pool.
`encoding.py` writes the schedule as an array of 64-bit words. Each step is a count followed by that many (slot, offset)
pairs, and a count of 0 ends a list of steps. The upper 32 bits of the count's word hold the step's number.

A pair stands for `table[slot] + offset`. The call's *table* holds the addresses of the arena (the memory for
temporaries), the arguments, the results, the constants and the kernels. Slot 0 holds 0, which makes a pair a plain
number. The upper 32 bits of the slot's word name a second slot to add. That slot holds an offset which `prologue.py`
computes from run-time sizes.

A step's first value is its *condition*: 0, or the address of a word that must be set for the step to run. Then come the
step's kernel, its number of tasks and the *grain* (the tasks that a thread claims at once). The rest is its *record*,
the kernel's arguments.

A step may set the stop flag, and the entry then returns. A loop is one step, whose kernel runs the steps of its body.
"""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, NamedTuple

from motune.backends.cpu.pool import Job, Pool
from motune.backends.cpu.tasks import BaselineKernel, Reader, W
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import I32, I64, Pointer, Value

#: The most words in one step.
MAX_WORDS = 4096
#: The slot that the entry itself fills with the address of the stop flag.
STOP_SLOT = 1
#: The multiplier that puts a number in a word's upper 32 bits, such as the second slot of a pair.
SECOND_SLOT = 1 << 32

#: MXCSR with every exception masked, rounding to nearest, and subnormals kept.
DEFAULT_MXCSR = 0x1F80
#: The nanoseconds after which a running loop calls Python, so that it can handle signals.
POLL_INTERVAL = 100_000_000
#: 6 is Linux's `CLOCK_MONOTONIC_COARSE`, which takes a fifth as long to read as `CLOCK_MONOTONIC`.
_COARSE_CLOCK = 6 if sys.platform == "linux" else time.CLOCK_MONOTONIC


class Context(NamedTuple, Generic[W]):
    """The state of one call. It is followed in memory by the float64 sums of the guard, the run-time error check."""

    table: W
    #: The address of the threads' private memory, and the bytes of it that each thread gets.
    scratch: W
    scratch_per_thread: W
    threads: W
    #: For profiling, the address of a word for each step, to which the entry adds that step's nanoseconds; or 0.
    clock: W
    #: The callback into Python, `host()`, or 0. It clears the stop flag if the call is to go on.
    host: W
    #: Points to the addresses of the arrays that a step passes to `host`, or is 0 if `host` is called only so that
    #: Python can handle signals.
    shown: W
    #: The entry sets these: the schedule's address, the process id, and the functions `run(steps, context)` and
    #: `poll(context)`, which a loop's kernel calls.
    code: W
    process: W
    run: W
    poll: W
    #: When the latest step ended, and when `poll` is next due.
    time: W
    due: W
    #: The number of the latest step, and the stop flag.
    step: W
    stopped: W
    #: The number of a product that exceeded the guard's limits, or 0. Steps address this field and those after it
    #: relative to the stop flag's slot.
    fired: W
    #: The call's number, by which stochastic rounding picks one of its stored versions of a constant.
    call_index: W
    #: Whether a `warn` op found that the call probably missed its error budget.
    missed: W


#: The offset of each field of a `Context`, in words.
FIELDS = Context(*range(len(Context._fields)))


def new_context(zero: W, **fields: W) -> Context[W]:
    """Returns a context with the given fields, and `zero` in all others."""
    return Context(*[zero] * len(FIELDS))._replace(**fields)


@dataclass(frozen=True)
class Entry(BaselineKernel):
    """The function `entry(schedule, context)`, compiled for the architecture's baseline CPU.

    Its module holds the thread pool, so a process loads it once and never unloads it.
    """

    parameters = 2

    def emit(self, e: Emitter) -> None:
        pause = "llvm.x86.sse2.pause" if self.machine.architecture == "x86_64" else None
        Pool(e, pause).define()
        with e.function("run_steps", 2) as inner:
            _run_steps(inner, Pool(inner, pause), *inner.parameters)
        with e.function("poll_host", 1) as inner:
            _poll(inner, inner.parameters[0].pointer(I64))
        schedule, address = e.parameters
        context = address.pointer(I64)
        context[FIELDS.table].pointer(I64)[STOP_SLOT] = (context + FIELDS.stopped).address
        context[FIELDS.code], context[FIELDS.process] = schedule, e.call("getpid", I32).cast(I64)
        context[FIELDS.run], context[FIELDS.poll] = e.address_of("run_steps"), e.address_of("poll_host")
        context[FIELDS.stopped], context[FIELDS.due] = 0, 0
        with e.when(context[FIELDS.clock] != 0):
            context[FIELDS.time] = _now(e, time.CLOCK_MONOTONIC)
        with self._default_float_modes(e):
            e.invoke(e.address_of("run_steps"), schedule, address)

    @contextmanager
    def _default_float_modes(self, e: Emitter) -> Iterator[None]:
        """Runs the block with rounding to nearest and subnormals kept, and then restores the caller's modes.

        Worker threads inherit the modes when they are created.
        """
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
) -> Iterator[tuple[Value, Value, Value, Value, Value]]:
    """Emits a loop that decodes each step, and yields its number, kernel, tasks, grain and record's address.

    The loop ends with the list of steps, or once `stop` is set. A step whose condition is false gets 0 tasks.
    """
    words, position = e.array(I64, MAX_WORDS), e.variable(schedule)

    def should_continue() -> Value:
        has_more = position.value.pointer(I64)[0] != 0
        return has_more & (stop[0] == 0) if stop else has_more

    with e.loop(should_continue):
        step = position.value.pointer(I64)
        with e.range(0, count := step[0] & (SECOND_SLOT - 1)) as index:
            slots = step[2 * index + 1]
            words[index] = table[slots & (SECOND_SLOT - 1)] + table[slots >> 32] + step[2 * index + 2]
        # `words` starts with the condition, the kernel, the number of tasks and the grain.
        with e.when(words[0] != 0), e.when(words[0].pointer(I64)[0] == 0):
            words[2] = 0
        yield step[0] >> 32, words[1], words[2], words[3], (words + 4).address
        position.value = (step + (2 * count + 1)).address


def call_host(e: Emitter, context: Pointer, shown: Value) -> None:
    """Emits a call back into Python. The stop flag is set first, so the run ends unless Python clears it."""
    context[FIELDS.shown], context[FIELDS.stopped] = shown, 1
    e.invoke(context[FIELDS.host])


def _run_steps(e: Emitter, pool: Pool, steps: Value, address: Value) -> None:
    """Emits `run(steps, context)`, which runs each step on the pool, and times it if there is a clock."""
    words = address.pointer(I64)
    context = Reader(e, words).record(Context)
    with each_step(e, steps, context.table.pointer(I64), words + FIELDS.stopped) as (number, *step):
        words[FIELDS.step] = number
        pool.run(Job._make([*step, context.scratch, context.scratch_per_thread, context.threads]), context.process)
        with e.when(context.clock != 0):
            now, clock = _now(e, time.CLOCK_MONOTONIC), context.clock.pointer(I64)
            clock[number], words[FIELDS.time] = clock[number] + (now - words[FIELDS.time]), now


def _poll(e: Emitter, context: Pointer) -> None:
    """Emits `poll(context)`, which calls Python if `POLL_INTERVAL` has passed since it last did.

    Python handles a signal only while it runs, so a long loop could not be interrupted otherwise.
    """
    with e.when((context[FIELDS.host] != 0) & (context[FIELDS.stopped] == 0)):
        now, due = _now(e, _COARSE_CLOCK), context[FIELDS.due]
        with e.when(now > due):
            context[FIELDS.due] = now + POLL_INTERVAL
            # The first poll of a call only starts the timer.
            with e.when(due != 0):
                call_host(e, context, e.constant(0))


def _now(e: Emitter, clock: int) -> Value:
    """Emits a read of a POSIX clock, in nanoseconds."""
    now = e.array(I64, 2)
    e.call("clock_gettime", I32, e.constant(clock, I32), now)
    return now[0] * 1_000_000_000 + now[1]
