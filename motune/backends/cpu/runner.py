"""Runs a schedule in this process."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from motune.backends.arena import aligned_bytes
from motune.backends.cpu.pool import MAX_THREADS
from motune.backends.cpu.prologue import TOO_LARGE, Prologue, RunPrologue
from motune.backends.cpu.runtime import SECOND_SLOT, STOP_SLOT, Context, Entry
from motune.backends.cpu.schedule import ARENA_SLOT, FIRST_EXTERNAL_SLOT, Resident, Schedule
from motune.backends.llvm import jit
from motune.backends.llvm.machine import host_machine
from motune.backends.llvm.module import Kernel
from motune.backends.tensors import Buffer
from motune.errors import SizeError
from motune.ir.sizes import Sizes
from motune.ir.types import Array

#: Hears of a step that has stopped the entry: its index, and its words. Unless it raises an error, the run goes on.
OnStop = Callable[[int, list[int]], None]

#: Hears how a run ended: the words `fired` and `missed` of its context, and its ledger.
OnEnd = Callable[[int, int, Array], None]

_CLOCK, _STOPPED, _FIRED, _TURN, _MISSED = map(Context._fields.index, ("clock", "stopped", "fired", "turn", "missed"))
_SCRATCH, _NOTHING = Context._fields.index("scratch"), np.empty(0)
#: A workspace keeps a block this small for itself, since taking a shared one would show in so short a call.
_OWN_BYTES = 1 << 16


class Runner:
    """Holds a schedule's code and constants. Each concurrent call gets a workspace, which the next one reuses.

    `memory` has the blocks that no call is using. All the schedules of one program may share it.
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
        turn: int = 0,
        clock: Array | None = None,
        on_end: OnEnd | None = None,
        always: bool = False,
        sizes: Sequence[int] = (),
    ) -> None:
        """`clock`, if given, gets the nanoseconds before each step and after the last.

        `on_end` hears of a run in which the guard found something or a step raised an error, or `always`.
        """
        try:
            workspace = self._idle.pop()
        except IndexError:
            workspace = self._workspace()
        table, context, own = workspace
        block = None if own else self._place(workspace, sizes, self._memory)
        table[FIRST_EXTERNAL_SLOT : FIRST_EXTERNAL_SLOT + len(externals)] = [*map(address_of, externals)]
        code, starts, step = self._schedule.code, self._schedule.starts, 0
        context[_FIRED], context[_MISSED], context[_TURN] = 0, 0, turn
        try:
            while True:
                context[_CLOCK] = 0 if clock is None else address_of(clock[step:])
                self._entry(self._code + code.itemsize * starts[step], ctypes.addressof(context))
                if not (on_stop and context[_STOPPED]):
                    return
                step += context[_STOPPED]
                pairs = code[starts[step - 1] + 1 : starts[step]].reshape(-1, 2).tolist()
                on_stop(step - 1, [table[x % SECOND_SLOT] + table[x // SECOND_SLOT] + offset for x, offset in pairs])
        finally:
            if on_end and (always or context[_STOPPED] or context[_FIRED] or context[_MISSED]):
                cells = np.frombuffer(memoryview(context), np.float64)[len(Context._fields) :].copy()
                on_end(context[_FIRED], context[_MISSED], cells)
            self._idle.append(workspace)
            if block is not None:
                self._memory.append(block)

    def _workspace(self) -> _Workspace:
        addresses = [
            x.address if isinstance(x, jit.Code) else 0 if x is None else address_of(x) for x in self._residents
        ]
        slots = [*[0] * self._schedule.first_resident, *addresses]
        table = _words([*slots, *[0] * (self._prologue.length - len(slots) if self._prologue else 0)])
        context = Context(ctypes.addressof(table), 0, 0, self._threads, 0, 0, 0, 0, 0)
        workspace = _Workspace(table, _words([*context, *[0] * self._cells]), [])
        if not self._prologue and self._schedule.scratch_bytes + self._schedule.arena_bytes <= _OWN_BYTES:
            workspace.own.append(self._place(workspace, (), []))
        return workspace

    def _place(self, workspace: _Workspace, sizes: Sequence[int], memory: list[Array]) -> Array:
        """Runs the prologue, and takes a block of memory for the threads' scratch and the arena."""
        (table, context, _), scratch, arena = workspace, self._schedule.scratch_bytes, self._schedule.arena_bytes
        if (prologue := self._prologue) and self._run_prologue:
            table[prologue.inputs] = [*sizes]
            self._run_prologue(address_of(prologue.code), len(prologue.code), ctypes.addressof(table))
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
            # The old block goes first. Sizes tend to grow again, and pages that no call touches cost nothing.
            del block
            block = aligned_bytes(2 * needed if prologue else needed)
        context[_SCRATCH], context[_SCRATCH + 1] = (start := address_of(block)), scratch
        table[ARENA_SLOT] = start + self._threads * scratch
        return block


class _Workspace(NamedTuple):
    table: ctypes.Array[ctypes.c_int64]
    context: ctypes.Array[ctypes.c_int64]
    #: Its block of memory, if it keeps one.
    own: list[Array]


def _loaded(resident: Resident) -> jit.Code | Array | None:
    if isinstance(resident, Kernel):
        return jit.load(resident)
    return np.asarray(resident.data) if isinstance(resident, Buffer) else None


def address_of(array: Array) -> int:
    """`array.ctypes.data` in a quarter of the time. NumPy's ABI puts that pointer right after the object's header."""
    return ctypes.c_int64.from_address(id(array) + object.__basicsize__).value


def _words(values: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(values))(*values)


@functools.cache
def _native(kernel: type[Entry | RunPrologue]) -> tuple[Callable[..., None], jit.Code]:
    """The pool's workers run the entry's code until the process ends, so the cache keeps it loaded."""
    code = jit.load(kernel(host_machine().baseline))
    return ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * kernel.parameters)(code.address), code
