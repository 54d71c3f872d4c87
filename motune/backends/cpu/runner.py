"""Runs an encoded program in this process: loads its kernels, gives each call its memory, and calls the native entry.

The program is a `Schedule` of *steps* (kernel launches), which finds all addresses in the slots of a per-call *table*.
A call also has a *context* of flags, an *arena* for temporaries, and *scratch* memory for each thread. If some sizes
are known only at run time, a *prologue* first computes the slots that depend on them. The *guard* is the program's
check on its own rounding error, and it keeps its sums in the *ledger*, an array of float64 *cells* after the context. A
schedule's *residents* are its kernels, constants and size-dependent arguments, each of which has a slot.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from motune.backends.arena import aligned_bytes
from motune.backends.cpu.encoding import ARENA_SLOT, FIRST_EXTERNAL_SLOT, Resident, Schedule
from motune.backends.cpu.pool import MAX_THREADS
from motune.backends.cpu.prologue import TOO_LARGE, Prologue, RunPrologue
from motune.backends.cpu.runtime import FIELDS, STOP_SLOT, Entry, new_context
from motune.backends.llvm import jit
from motune.backends.llvm.machine import host_machine
from motune.backends.llvm.module import Kernel
from motune.backends.tensors import Buffer
from motune.errors import SizeError
from motune.ir.sizes import Sizes
from motune.ir.types import Array

#: The callback for a step that needs Python. It gets the step's number, and a pointer to the addresses of the arrays
#: that the step passes. The pointer is 0 if the step has ended the run.
OnStop = Callable[[int, int], None]

#: The callback for the end of a run. It gets the context's `fired` (the number of a product that exceeded its limits,
#: or 0) and `missed` (whether the error budget was probably missed), and a copy of the ledger.
OnEnd = Callable[[int, int, Array], None]

_CLOCK, _STOPPED, _FIRED, _CALL_INDEX, _MISSED = (
    FIELDS.clock,
    FIELDS.stopped,
    FIELDS.fired,
    FIELDS.call_index,
    FIELDS.missed,
)
_NOTHING = np.empty(0)
#: If a schedule needs at most this much memory, each workspace keeps a private block. Such calls are so short that
#: taking a block from the shared free list would slow them.
_OWN_BYTES = 1 << 16


class Runner:
    """Holds a schedule's code and constants, and runs it. Each concurrent call gets a workspace, which is reused.

    `cells` is the length of the ledger, and `sizes` has the run-time sizes and the conditions that the code assumes of
    them. `memory` is the free list of blocks for scratch and arenas. All the schedules of one program may share it.
    """

    def __init__(
        self,
        schedule: Schedule,
        threads: int,
        cells: int = 0,
        sizes: Sizes | None = None,
        memory: list[Array] | None = None,
    ) -> None:
        self._schedule, self._threads, self._cells = schedule, min(threads, MAX_THREADS), cells
        self._residents = [*map(_loaded, schedule.residents)]
        self._entry, self._code = _native(Entry)[0], address_of(schedule.code)
        self._conditions = sizes.conditions if sizes else ()
        self._prologue = Prologue(schedule, sizes) if sizes else None
        self._run_prologue = _native(RunPrologue)[0] if sizes else None
        self._idle, self._memory = list[_Workspace](), [] if memory is None else memory

    def run(
        self,
        externals: Sequence[Array],
        on_stop: OnStop | None = None,
        call_index: int = 0,
        clock: Array | None = None,
        on_end: OnEnd | None = None,
        always: bool = False,
        sizes: Sequence[int] = (),
    ) -> None:
        """Runs the schedule on `externals`, the inputs and then the results.

        `call_index` is the call's number, and `sizes` are the prologue's inputs. `clock`, if given, gets the
        nanoseconds of each step. `on_end` is called if the guard found something or the run stopped early, or after
        every run if `always` is set.
        """
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._workspace()
        table, context, own, host = workspace
        block = None if own else self._assign_memory(workspace, sizes, self._memory)
        table[FIRST_EXTERNAL_SLOT : FIRST_EXTERNAL_SLOT + len(externals)] = [*map(address_of, externals)]
        context[_FIRED], context[_MISSED], context[_CALL_INDEX] = 0, 0, call_index
        context[_CLOCK], host.listeners[0] = 0 if clock is None else address_of(clock), on_stop
        try:
            self._entry(self._code, ctypes.addressof(context))
            if host.errors:
                raise host.errors.pop()
            if on_stop and context[_STOPPED]:
                # A step has ended the run. The 0 says that the step passes no arrays.
                on_stop(context[FIELDS.step], 0)
        finally:
            host.listeners[0] = None
            if on_end and (always or context[_STOPPED] or context[_FIRED] or context[_MISSED]):
                cells = np.frombuffer(memoryview(context), np.float64)[len(FIELDS) :].copy()
                on_end(context[_FIRED], context[_MISSED], cells)
            self._idle.append(workspace)
            if block is not None:
                self._memory.append(block)

    def _workspace(self) -> _Workspace:
        """Creates a workspace, with the addresses of the kernels and constants in its table."""
        addresses = [
            x.address if isinstance(x, jit.Code) else 0 if x is None else address_of(x) for x in self._residents
        ]
        slots = [*[0] * self._schedule.first_resident, *addresses]
        table = _words([*slots, *[0] * (self._prologue.length - len(slots) if self._prologue else 0)])
        context = _words([*new_context(0, table=ctypes.addressof(table), threads=self._threads), *[0] * self._cells])
        workspace = _Workspace(table, context, [], _Host(context))
        if not self._prologue and self._schedule.scratch_bytes + self._schedule.arena_bytes <= _OWN_BYTES:
            workspace.own.append(self._assign_memory(workspace, (), []))
        return workspace

    def _assign_memory(self, workspace: _Workspace, sizes: Sequence[int], memory: list[Array]) -> Array:
        """Runs the prologue, and takes a block from `memory` for the threads' scratch and the arena. Returns it.

        Raises `SizeError` if the program was not compiled for these sizes.
        """
        (table, context, *_), scratch, arena = workspace, self._schedule.scratch_bytes, self._schedule.arena_bytes
        if (prologue := self._prologue) and self._run_prologue:
            table[prologue.inputs] = [*sizes]
            self._run_prologue(address_of(prologue.code), len(prologue.code), ctypes.addressof(table))
            # The prologue leaves 0 for success, `TOO_LARGE`, or the number, from 1, of the condition that failed.
            if verdict := table[STOP_SLOT]:
                cause = "they are too large" if verdict == TOO_LARGE else f"it needs {self._conditions[verdict - 1]}"
                raise SizeError(f"the program is not compiled for these sizes: {cause}")
            scratch, arena = table[prologue.scratch], table[prologue.arena]
        needed = self._threads * scratch + arena
        try:
            block = memory.pop()
        except IndexError:
            block = _NOTHING
        if block is _NOTHING or len(block) < needed:
            # Free the old block first. Run-time sizes tend to grow again, so allocate twice the need: untouched pages
            # cost nothing.
            del block
            block = aligned_bytes(2 * needed if prologue else needed)
        context[FIELDS.scratch], context[FIELDS.scratch_per_thread] = (start := address_of(block)), scratch
        table[ARENA_SLOT] = start + self._threads * scratch
        return block


class _Workspace(NamedTuple):
    """The state that one running call needs for itself."""

    table: ctypes.Array[ctypes.c_int64]
    context: ctypes.Array[ctypes.c_int64]
    #: The workspace's private block of memory, if it keeps one; otherwise the list is empty.
    own: list[Array]
    host: _Host


class _Host:
    """The callback from a workspace's native code into Python.

    The callback resumes a generator, because a pending signal raises its exception as soon as Python runs. A plain
    function would get the exception before it could enter a `try`, and ctypes would swallow the exception. A generator
    resumes inside its `try`.
    """

    def __init__(self, context: ctypes.Array[ctypes.c_int64]) -> None:
        #: Lists that `_serve` shares: one holds the present call's `OnStop`, and the other any error that ended the
        #: call.
        self.listeners, self.errors = list[OnStop | None]([None]), list[BaseException]()
        next(served := _serve(context, self.listeners, self.errors))
        self._function = ctypes.CFUNCTYPE(None)(served.__next__)
        context[FIELDS.host] = ctypes.c_int64.from_buffer(self._function).value


def _serve(
    context: ctypes.Array[ctypes.c_int64], listeners: list[OnStop | None], errors: list[BaseException]
) -> Iterator[None]:
    """Handles one callback per resumption. It clears the stop flag, or on an exception sets it and saves the error."""
    while True:
        try:
            while True:
                yield
                # `shown` points to the arrays' addresses. It is 0 if the callback is only a chance to handle signals.
                if listeners[0] and context[FIELDS.shown]:
                    listeners[0](context[FIELDS.step], context[FIELDS.shown])
                context[_STOPPED] = 0
        except GeneratorExit:
            return
        except BaseException as error:
            context[_STOPPED] = 1
            errors.append(error)


def _loaded(resident: Resident) -> jit.Code | Array | None:
    """Returns a kernel's compiled code or a constant's data, or None for a slot that is filled at run time."""
    if isinstance(resident, Kernel):
        return jit.load(resident)
    return np.asarray(resident.data) if isinstance(resident, Buffer) else None


def address_of(array: Array) -> int:
    """Returns `array.ctypes.data` in a quarter of the time. NumPy stores the pointer after the object's header."""
    return ctypes.c_int64.from_address(id(array) + object.__basicsize__).value


def _words(values: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(values))(*values)


@functools.cache
def _native(kernel: type[Entry | RunPrologue]) -> tuple[Callable[..., None], jit.Code]:
    """Compiles the entry or the prologue's interpreter once per process, and returns it as a callable and as code.

    The pool's workers run the entry's code until the process ends, so the cache must keep it loaded.
    """
    code = jit.load(kernel(host_machine().baseline))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * kernel.parameters)(code.address), code
