"""Graphs as one module that needs only the C library: the JIT's kernels and entry, behind a C interface.

The schedules and constants of all the graphs lie in one blob. The interface is built for the architecture's
baseline, so it can tell a CPU that lacks the kernels' instructions so.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import BinaryIO, Generic, NamedTuple

import numpy as np

from motune.backends.arena import ALIGNMENT, HUGE_PAGE
from motune.backends.cpu.cpuid import supports
from motune.backends.cpu.isa import Isa
from motune.backends.cpu.lowering import lower
from motune.backends.cpu.pool import MAX_THREADS
from motune.backends.cpu.runtime import Context, Entry
from motune.backends.cpu.schedule import Schedule, Step, encode
from motune.backends.cpu.tasks import Reader, W, Word
from motune.backends.llvm import blob
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.machine import host_machine
from motune.backends.llvm.module import Kernel, Module
from motune.backends.llvm.values import I32, I64, U8, U64, Pointer, Value
from motune.backends.tensors import Address, Buffer, Tensor
from motune.backends.writer import Lowered
from motune.cache import Cache
from motune.errors import ExportError
from motune.ir.analysis.cells import ledger_size
from motune.ir.graph import Graph
from motune.ir.ops import GUARD, Check, HostCall, Operator
from motune.system import CGROUPS

MADV_HUGEPAGE = 14
#: The words in Linux's `cpu_set_t`.
CPU_SET_WORDS = 16


class Status(IntEnum):
    OK = 0
    UNSUPPORTED_CPU = 1
    OUT_OF_MEMORY = 2
    BAD_ARGUMENT = 3
    #: Each check in the program has a status of its own, from this one on.
    FIRST_CHECK = 100


#: Where the guard has stopped a call. The caller never sees it.
_RESTART = -1

_WEAKER = {"x86_64": "haswell or x86-64", "aarch64": "cortex-a53"}
_MESSAGES = {
    Status.OK: "success",
    Status.OUT_OF_MEMORY: "there is not enough memory for the program's workspace; free some, or use fewer threads",
    Status.BAD_ARGUMENT: "a pointer is null or misaligned, or the number of threads is negative",
}


@dataclass(frozen=True)
class Symbols:
    """The C names of the interface."""

    create: str
    destroy: str
    message: str
    fallbacks: str
    misses: str
    #: One for each graph.
    runs: Sequence[str]


class _Workspace(NamedTuple, Generic[W]):
    """The head of a context. The threads' scratch, the arena, and the entry's `Context` with its ledger follow it."""

    threads: W
    scratch: W
    arena: W
    #: How many calls it has had, in how many the guard fired, and how many probably missed the budget all the same.
    calls: W
    fallbacks: W
    misses: W


_CALLS, _FALLBACKS, _MISSES = map(_Workspace._fields.index, ("calls", "fallbacks", "misses"))


@dataclass(frozen=True)
class _Program:
    lowered: Lowered[Step]
    schedule: Schedule


class Standalone:
    def __init__(
        self, graphs: Sequence[Graph], exact: Sequence[Graph], isa: Isa, threads: int | None, symbols: Symbols
    ) -> None:
        """`exact` has, if the graphs are guarded, the one that takes over from each.

        `threads` is what a caller gets by asking for 0; None is one for each core that it may use.
        """
        if isa.machine.architecture == "x86_64" != host_machine().architecture:
            raise ExportError("an export for x86-64 needs LLVM's assembler for it; export on an x86-64 machine")
        _require_native(graphs)
        self._isa, self._cache, self._blob, self._blob_buffer = isa, Cache(), blob.Blob(ALIGNMENT), Buffer(0)
        operators = (op.operator for graph in graphs for op in graph.ops)
        checks = dict.fromkeys(x for x in operators if isinstance(x, Check) and not (exact and x.kind == GUARD))
        self._statuses: dict[Operator, int] = {
            check: Status.FIRST_CHECK + number for number, check in enumerate(checks)
        }
        programs = [[*map(self._program, (graph, *exact[n : n + 1]))] for n, graph in enumerate(graphs)]
        schedules = [program.schedule for tries in programs for program in tries]
        self._scratch_bytes = max(schedule.scratch_bytes for schedule in schedules)
        self._arena_bytes = max(schedule.arena_bytes for schedule in schedules)

        self._module = Module(isa.machine.triple)
        self._module.add("entry", Entry(isa.machine.baseline))
        kernels = dict.fromkeys(x for schedule in schedules for x in schedule.residents if isinstance(x, Kernel))
        self._names = {kernel: f"{type(kernel).__name__}.{number}" for number, kernel in enumerate(kernels)}
        for kernel, name in self._names.items():
            self._module.add(name, kernel)
        self._create(symbols.create, threads, max(map(ledger_size, (*graphs, *exact))))
        self._destroy(symbols.destroy)
        self._message(symbols.message)
        self._counter(symbols.fallbacks, _FALLBACKS)
        self._counter(symbols.misses, _MISSES)
        for parts in zip(symbols.runs, graphs, programs, strict=True):
            self._run(*parts)

    def write_object(self, file: BinaryIO) -> None:
        blob.write_object(file, str(self._module), self._blob.contents())

    def write_llvm(self, file: BinaryIO) -> None:
        blob.write_text(file, str(self._module), self._blob.contents())

    def _program(self, graph: Graph) -> _Program:
        """With the blob as one more buffer after the caller's."""
        lowered = lower(graph, self._isa, [Tensor.allocate(op.type).strides for op in graph.inputs], self._cache)
        steps = [replace(step, record=tuple(map(self._relocated, step.record))) for step in lowered.steps]
        return _Program(lowered, encode(steps, [*lowered.externals, self._blob_buffer]))

    def _relocated(self, word: Word) -> Word:
        if isinstance(word, Address) and word.buffer.data is not None:
            return Address(self._blob_buffer, self._blob.place(word.buffer.data) + word.offset)
        return word

    def _create(self, name: str, default_threads: int | None, cells: int) -> None:
        e = self._module.public(name, [Pointer, I32], I32)
        result, requested = e.parameters
        _fail(e, (result == 0) | (requested < 0), Status.BAD_ARGUMENT)
        result.pointer(I64)[0] = 0
        for is_present in supports(e, self._isa.machine.features).values():
            _fail(e, ~is_present, Status.UNSUPPORTED_CPU)

        default = e.constant(default_threads) if default_threads else _available_cores(e)
        threads = (requested > 0).select(requested.cast(I64), default).min(MAX_THREADS)
        fixed_bytes = ALIGNMENT + self._arena_bytes + 8 * (len(Context._fields) + cells)
        size = (threads * self._scratch_bytes + (fixed_bytes + HUGE_PAGE - 1)) & -HUGE_PAGE
        allocated = e.array(I64, 1)
        _fail(e, e.call("posix_memalign", I32, allocated, HUGE_PAGE, size) != 0, Status.OUT_OF_MEMORY)
        memory = allocated[0].pointer(I64)
        e.call("madvise", I32, memory, size, e.constant(MADV_HUGEPAGE, I32))
        scratch, zero = memory.address + ALIGNMENT, e.constant(0)
        memory.store_all(_Workspace(threads, scratch, scratch + threads * self._scratch_bytes, zero, zero, zero))
        result.pointer(I64)[0] = memory.address
        e.finish(e.constant(Status.OK, I32))

    def _destroy(self, name: str) -> None:
        e = self._module.public(name, [Pointer], None)
        e.procedure("free", e.parameters[0].pointer(U8))
        e.finish()

    def _counter(self, name: str, word: int) -> None:
        e = self._module.public(name, [Pointer], I64)
        (context,) = e.parameters
        with e.when(context == 0):
            e.finish(e.constant(0))
        e.finish(context.pointer(I64)[word])

    def _message(self, name: str) -> None:
        e = self._module.public(name, [I32], Pointer)
        (status,) = e.parameters
        checks = {number: check.message for check, number in self._statuses.items() if isinstance(check, Check)}
        for known, message in [*_MESSAGES.items(), *checks.items()]:
            with e.when(status == known):
                e.finish(e.string(message))
        with e.when(status != Status.UNSUPPORTED_CPU):
            e.finish(e.string("unknown status"))

        always = e.constant(0) == 0
        parts = {
            f"this program was exported for {self._isa.name}, and this CPU lacks": always,
            **{f" {name}": ~present for name, present in supports(e, self._isa.machine.features).items()},
            f"; export it again with a weaker target, such as {_WEAKER.get(self._isa.machine.architecture)}\0": always,
        }
        # Threads that ask at once write the same bytes to the same places.
        text, length = e.static("message", sum(map(len, parts)) // 8 + 1).view(U8), e.variable(0)
        for part, is_included in parts.items():
            with e.when(is_included):
                e.call("memcpy", I64, text + length.value, e.string(part), len(part))
                length.value += len(part)
        e.finish(text)

    def _run(self, name: str, graph: Graph, tries: Sequence[_Program]) -> None:
        types = [op.type for op in (*graph.inputs, *graph.results)]
        e = self._module.public(name, [Pointer] * (1 + len(types)), I32)
        context, *arrays = e.parameters
        _fail(e, context == 0, Status.BAD_ARGUMENT)
        for array, type in zip(arrays, types, strict=True):
            if type.size:
                _fail(e, (array == 0) | (array % type.dtype.itemsize != 0), Status.BAD_ARGUMENT)

        workspace = Reader(e, context.pointer(I64)).record(_Workspace)
        context.pointer(I64)[_CALLS] = workspace.calls + 1
        status, ended = self._enter(e, tries[0], workspace, arrays)
        context.pointer(I64)[_MISSES] = workspace.misses + ended.missed
        with e.when((ended.fired != 0) | (status == _RESTART)):
            context.pointer(I64)[_FALLBACKS] = workspace.fallbacks + 1
        for program in tries[1:]:
            with e.when(status == _RESTART):
                e.finish(self._enter(e, program, workspace, arrays)[0])
        e.finish(status)

    def _enter(
        self, e: Emitter, program: _Program, workspace: _Workspace[Value], arrays: Sequence[Value]
    ) -> tuple[Value, Context[Value]]:
        """The status, and the context as the call left it."""
        schedule, data, zero = program.schedule, e.external(blob.BLOB).address, e.constant(0)
        kernels = [e.address_of(self._names[kernel]) for kernel in schedule.residents if isinstance(kernel, Kernel)]
        slots = [zero, zero, workspace.arena, *arrays, data, *kernels]
        table, call = e.array(I64, len(slots)), (workspace.arena + self._arena_bytes).pointer(I64)
        table.store_all(slots)
        scratch = workspace.scratch, e.constant(self._scratch_bytes)
        call.store_all(Context(table.address, *scratch, workspace.threads, zero, zero, zero, workspace.calls, zero))
        e.invoke(e.address_of("entry"), data + self._blob.place(schedule.code), call.address)
        # The status after stopping at each step, behind the one for not stopping.
        statuses = [Status.OK, *(self._statuses.get(op.operator, _RESTART) for op in program.lowered.owners)]
        ended = Reader(e, call).record(Context)
        return (data + self._blob.place(np.array(statuses, I32))).pointer(I32)[ended.stopped], ended


def _require_native(graphs: Sequence[Graph]) -> None:
    calls = dict.fromkeys(
        f"{op.operator.function}{f' ({op.location})' if op.location else ''}"
        for graph in graphs
        for op in graph.ops
        if isinstance(op.operator, HostCall)
    )
    if calls:
        raise ExportError(
            f"{graphs[0].name} cannot be exported, since only NumPy can run {', '.join(calls)}; "
            "export the parts between such calls, or save the program and load it in Python"
        )


def _fail(e: Emitter, condition: Value, status: Status) -> None:
    with e.when(condition):
        e.finish(e.constant(status, I32))


def _available_cores(e: Emitter) -> Value:
    mask, count = e.array(U64, CPU_SET_WORDS), e.variable(0)
    is_known = e.call("sched_getaffinity", I32, e.constant(0, I32), 8 * CPU_SET_WORDS, mask) == 0
    with e.when(is_known), e.range(0, CPU_SET_WORDS) as word:
        count.value += mask[word].intrinsic("ctpop").cast(I64)
    # A container sees its own control group at the top of the hierarchy, of version 2 or of version 1.
    limit = _numbers_in(e, f"{CGROUPS}/cpu.max")
    older = (_numbers_in(e, f"{CGROUPS}/cpu/cpu.cfs_{name}_us")[0] for name in ("quota", "period"))
    for quota, period in (limit, older):
        with e.when((quota > 0) & (period > 0)):
            count.value = count.value.min((quota + period - 1) // period)
    return count.value.max(1)


def _numbers_in(e: Emitter, path: str) -> tuple[Value, Value]:
    """The first two numbers in a file, with 0 for one that it lacks."""
    size = 64
    line, rest, numbers = e.array(U8, size), e.array(I64, 1), [e.variable(0), e.variable(0)]
    file = e.call("fopen", I64, e.string(path), e.string("r"))
    with e.when(file != 0):
        with e.when(e.call("fgets", I64, line, e.constant(size, I32), file) != 0):
            rest[0] = line.address
            for number in numbers:
                number.value = e.call("strtol", I64, rest[0], rest, e.constant(10, I32))
        e.call("fclose", I32, file)
    return numbers[0].value, numbers[1].value
