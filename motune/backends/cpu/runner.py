"""Runs a schedule in this process."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

import numpy as np

from motune.backends.arena import aligned_bytes
from motune.backends.cpu.pool import MAX_THREADS
from motune.backends.cpu.runtime import Context, Entry
from motune.backends.cpu.schedule import FIRST_EXTERNAL_SLOT, Schedule
from motune.backends.llvm import jit
from motune.backends.llvm.machine import host_machine
from motune.backends.llvm.module import Kernel
from motune.ir.types import Array

#: Hears of a step that has stopped the entry: its index, and its words. Unless it raises an error, the run goes on.
OnStop = Callable[[int, list[int]], None]

#: Hears how a run ended: the words `fired` and `missed` of its context, and its ledger.
OnEnd = Callable[[int, int, Array], None]

_CLOCK, _STOPPED, _FIRED, _TURN, _MISSED = map(Context._fields.index, ("clock", "stopped", "fired", "turn", "missed"))


class Runner:
    """Holds a schedule's code and constants. Each concurrent call gets a workspace, which the next one reuses."""

    def __init__(self, schedule: Schedule, threads: int, cells: int = 0) -> None:
        self._schedule, self._threads, self._cells = schedule, min(threads, MAX_THREADS), cells
        self._residents = [jit.load(x) if isinstance(x, Kernel) else np.asarray(x.data) for x in schedule.residents]
        self._entry, self._code = _entry()[0], address_of(schedule.code)
        self._idle: list[_Workspace] = []

    def run(
        self,
        externals: Sequence[Array],
        on_stop: OnStop | None = None,
        turn: int = 0,
        clock: Array | None = None,
        on_end: OnEnd | None = None,
        always: bool = False,
    ) -> None:
        """`clock`, if given, gets the nanoseconds before each step and after the last.

        `on_end` hears of a run in which the guard found something or a step raised an error, or `always`.
        """
        try:
            workspace = self._idle.pop()
        except IndexError:
            addresses = [x.address if isinstance(x, jit.Code) else address_of(x) for x in self._residents]
            workspace = _Workspace(self._schedule, addresses, self._threads, self._cells)
        workspace.table[workspace.externals] = [*map(address_of, externals)]
        code, starts, context, step = self._schedule.code, self._schedule.starts, workspace.context, 0
        context[_FIRED], context[_MISSED], context[_TURN] = 0, 0, turn
        try:
            while True:
                context[_CLOCK] = 0 if clock is None else address_of(clock[step:])
                self._entry(self._code + code.itemsize * starts[step], context)
                if not (on_stop and context[_STOPPED]):
                    return
                step += context[_STOPPED]
                pairs = code[starts[step - 1] + 1 : starts[step]].reshape(-1, 2).tolist()
                on_stop(step - 1, [workspace.table[slot] + offset for slot, offset in pairs])
        finally:
            if on_end and (always or context[_STOPPED] or context[_FIRED] or context[_MISSED]):
                cells = np.frombuffer(memoryview(context), np.float64)[len(Context._fields) :].copy()
                on_end(context[_FIRED], context[_MISSED], cells)
            self._idle.append(workspace)


class _Workspace:
    def __init__(self, schedule: Schedule, residents: list[int], threads: int, cells: int) -> None:
        scratch_bytes = threads * schedule.scratch_bytes
        self._memory = aligned_bytes(scratch_bytes + schedule.arena_bytes)
        scratch = address_of(self._memory)
        self.externals = slice(FIRST_EXTERNAL_SLOT, FIRST_EXTERNAL_SLOT + schedule.externals)
        self.table = _words([0, 0, scratch + scratch_bytes, *[0] * schedule.externals, *residents])
        table = ctypes.addressof(self.table)
        self.context = _words([*Context(table, scratch, schedule.scratch_bytes, threads, 0, 0, 0, 0, 0), *[0] * cells])


def address_of(array: Array) -> int:
    """`array.ctypes.data` in a quarter of the time. NumPy's ABI puts that pointer right after the object's header."""
    return ctypes.c_int64.from_address(id(array) + object.__basicsize__).value


def _words(values: Sequence[int]) -> ctypes.Array[ctypes.c_int64]:
    return (ctypes.c_int64 * len(values))(*values)


@functools.cache
def _entry() -> tuple[Callable[..., None], jit.Code]:
    """The pool's workers run this code until the process ends, so the cache keeps it loaded."""
    code = jit.load(Entry(host_machine().baseline))
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(code.address), code
