"""Compiles a program for export: one LLVM module, with a C interface, that needs only the C library.

`motune.export` passes an `ExportContents`, which lists the graphs. Each `Call` becomes a run function for fixed shapes.
The `SizedVariant`s share one run function for shapes given at run time, and each variant has the conditions under which
its graphs apply. Each call and each variant has a `chain` of graphs: the graph at the tuned precisions, and perhaps a
fallback at full precision. The fallback runs if the *guard* (the run-time error check) stops the first graph.

The kernels and the runtime are the same as in the JIT. A graph becomes a *schedule* of kernel launches, and a
*prologue* that checks the run-time sizes and computes the arguments that depend on them. The prologue writes to the
slots of a per-call *table*, and leaves 0 in `STOP_SLOT` if the sizes are valid. The schedules and constants of all
graphs are in one blob of data. The interface is built for the architecture's baseline, so it can report that a CPU
lacks the kernels' instructions.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple

import numpy as np

from motune.backends.arena import HUGE_PAGE
from motune.backends.cpu.cpuid import supports
from motune.backends.cpu.encoding import Schedule, encode
from motune.backends.cpu.exported import Call, ExportContents, FallbackChain, SizedVariant, Status, Symbols
from motune.backends.cpu.image import Image
from motune.backends.cpu.isa import Isa
from motune.backends.cpu.lowering import lower
from motune.backends.cpu.pool import MAX_THREADS
from motune.backends.cpu.prologue import TOO_LARGE, Prologue
from motune.backends.cpu.runtime import STOP_SLOT, Context
from motune.backends.cpu.schedule import Step
from motune.backends.cpu.tasks import Reader, W
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import I32, I64, U8, U64, Pointer, Value
from motune.backends.tensors import Tensor
from motune.backends.writer import Lowered
from motune.cache import Cache
from motune.errors import ExportError
from motune.ir.analysis.cells import ledger_size
from motune.ir.graph import Graph
from motune.ir.ops import GUARD, Check, HostCall, Operator
from motune.ir.sizes import Sizes, assuming, substituted
from motune.system import CGROUPS

MADV_HUGEPAGE = 14
#: The number of 64-bit words in Linux's `cpu_set_t`.
CPU_SET_WORDS = 16


#: The internal status of a call that the guard has stopped, and that the fallback must redo. The caller never sees it.
_RESTART = -1

#: The targets that the message for an unsupported CPU suggests.
_WEAKER = {"x86_64": "haswell or x86-64", "aarch64": "cortex-a53"}
_MESSAGES = {
    Status.OK: "success",
    Status.OUT_OF_MEMORY: "there is not enough memory for the program's workspace; free some, or use fewer threads",
    Status.BAD_ARGUMENT: "a pointer is null or misaligned, or the number of threads is negative",
    Status.SIZES_OUT_OF_RANGE: "a size is negative, or so large that the program's memory cannot be addressed",
}


class _Workspace(NamedTuple, Generic[W]):
    """The head of the C caller's opaque context. The runtime's `Context` and the guard's sums follow it."""

    threads: W
    #: The memory for the threads' scratch and the temporaries, and its size. A call with larger shapes may replace it.
    block: W
    capacity: W
    #: Counters of all calls, of the calls in which the guard found too much error, and of the calls that probably
    #: exceeded the error budget.
    calls: W
    fallbacks: W
    misses: W


#: The word offsets of `_Workspace`'s fields. `threads` is word 0.
_BLOCK, _CAPACITY, _CALLS, _FALLBACKS, _MISSES = range(1, len(_Workspace._fields))


@dataclass(frozen=True)
class _Program:
    """One compiled graph. `sizes` has its run-time sizes, and the conditions on them that its code assumes."""

    lowered: Lowered[Step]
    schedule: Schedule
    sizes: Sizes


class Standalone:
    """Builds the module for an export in `image`, with one public function for each name in `symbols`."""

    def __init__(self, contents: ExportContents, isa: Isa, threads: int | None, symbols: Symbols) -> None:
        """`threads` is the default for a C caller that asks for 0. None means one for each core that it may use."""
        everything = [*dict.fromkeys([*(x.chain for x in contents.calls), *(x.chain for x in contents.sized)])]
        _require_native([chain[0] for chain in everything])
        self.image = Image(isa)
        self._isa, self._cache, self._module = isa, Cache(), self.image.module
        self._programs = {graph: self._program(graph) for chain in everything for graph in chain}
        # The checks whose failure the caller sees. `owners`, the op behind each step, includes checks that lowering
        # added. The guard's checks are left out if the chain has a fallback, since they restart the call instead.
        checks = (
            op.operator
            for chain in everything
            for graph in chain
            for op in (*graph.walk(), *self._programs[graph].lowered.owners)
            if isinstance(op.operator, Check) and not (chain[1:] and op.operator.kind == GUARD)
        )
        #: The status code of each check that can fail, and of each message about sizes.
        self._statuses: dict[Operator | str, int] = {
            x: n for n, x in enumerate(dict.fromkeys(checks), Status.FIRST_CHECK)
        }

        self._create(symbols.create, threads, contents.calls)
        self._destroy(symbols.destroy)
        self._counter(symbols.fallbacks, _FALLBACKS)
        self._counter(symbols.misses, _MISSES)
        for name, call in zip(symbols.runs, contents.calls, strict=True):
            self._run_fixed(name, call)
        if contents.sized:
            self._infer(symbols.infer, contents.sized)
            self._run_sized(symbols.run_sized, contents.sized)
        self._message(symbols.message)

    def _program(self, graph: Graph) -> _Program:
        with assuming(graph.sizes) as scope:
            lowered = lower(graph, self._isa, [Tensor.allocate(op.type).strides for op in graph.inputs], self._cache)
            schedule = self.image.encode(lowered.steps, lowered.externals)
        return _Program(lowered, schedule, scope.sizes)

    def _create(self, name: str, default_threads: int | None, calls: Sequence[Call]) -> None:
        """Defines `create(&context, threads)`, which checks the CPU and allocates all that fixed shapes need."""
        e = self._module.public(name, [Pointer, I32], I32)
        result, requested = e.parameters
        _fail(e, (result == 0) | (requested < 0), Status.BAD_ARGUMENT)
        result.pointer(I64)[0] = 0
        for is_present in supports(e, self._isa.machine.features).values():
            _fail(e, ~is_present, Status.UNSUPPORTED_CPU)

        default = e.constant(default_threads) if default_threads else _available_cores(e)
        threads = (requested > 0).select(requested.cast(I64), default).min(MAX_THREADS)
        needs = [(self._programs[graph].schedule, call.sizes) for call in calls for graph in call.chain]
        scratch = max(substituted(schedule.scratch_bytes, sizes) for schedule, sizes in needs)
        arena = max(substituted(schedule.arena_bytes, sizes) for schedule, sizes in needs)
        words = len(_Workspace._fields) + len(Context._fields) + max(map(ledger_size, self._programs))
        memory = e.call("calloc", I64, words, 8).pointer(I64)
        _fail(e, memory.address == 0, Status.OUT_OF_MEMORY)
        memory[0] = threads
        with e.when(~_reserve(e, memory, threads * scratch + arena)):
            e.procedure("free", memory.view(U8))
            e.finish(e.constant(Status.OUT_OF_MEMORY, I32))
        result.pointer(I64)[0] = memory.address
        e.finish(e.constant(Status.OK, I32))

    def _destroy(self, name: str) -> None:
        e = self._module.public(name, [Pointer], None)
        with e.when((context := e.parameters[0]) != 0):
            e.procedure("free", context.pointer(I64)[_BLOCK].pointer(U8))
            e.procedure("free", context.pointer(U8))
        e.finish()

    def _counter(self, name: str, word: int) -> None:
        """Defines a function that returns one of the context's counters, or 0 for a null context."""
        e = self._module.public(name, [Pointer], I64)
        (context,) = e.parameters
        with e.when(context == 0):
            e.finish(e.constant(0))
        e.finish(context.pointer(I64)[word])

    def _message(self, name: str) -> None:
        """Defines the function that returns a status's text. For an unsupported CPU, it lists the missing features."""
        e = self._module.public(name, [I32], Pointer)
        (status,) = e.parameters
        checks = {n: x.message if isinstance(x, Check) else str(x) for x, n in self._statuses.items()}
        for known, message in [*_MESSAGES.items(), *checks.items()]:
            with e.when(status == known):
                e.finish(e.string(message))
        with e.when(status != Status.UNSUPPORTED_CPU):
            e.finish(e.string("unknown status"))

        # The message is built at run time from the parts whose condition is true.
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

    def _run_fixed(self, name: str, call: Call) -> None:
        """Defines `run(context, inputs…, results…)` for one set of fixed shapes."""
        graph = call.chain[0]
        e = self._module.public(name, [Pointer] * (1 + len(graph.inputs) + len(graph.results)), I32)
        context, *arrays = e.parameters
        counts = [e.constant(substituted(op.type.size, call.sizes)) for op in (*graph.inputs, *graph.results)]
        self._run(e, call.chain, context, arrays, counts, {name: e.constant(n) for name, n in call.sizes.items()})

    def _infer(self, name: str, variants: Sequence[SizedVariant]) -> None:
        """Defines `infer(shapes)`, which writes the results' extents after the numbers that the caller filled in."""
        e = self._module.public(name, [Pointer], I32)
        (shapes,) = e.parameters
        for variant, extents, _ in self._dispatch(e, variants, shapes):
            for place, extent in enumerate(extents, len(variant.variables)):
                shapes.pointer(I64)[place] = extent
            e.finish(e.constant(Status.OK, I32))

    def _run_sized(self, name: str, variants: Sequence[SizedVariant]) -> None:
        """Defines `run(context, shapes, inputs…, results…)`, which checks the results' extents and runs a variant."""
        graph = variants[0].chain[0]
        e = self._module.public(name, [Pointer] * (2 + len(graph.inputs) + len(graph.results)), I32)
        context, shapes, *arrays = e.parameters
        for variant, extents, counts in self._dispatch(e, variants, shapes):
            for place, extent in enumerate(extents, len(variant.variables)):
                stale = "the results' shapes are not those of these inputs; infer them first"
                _fail(e, shapes.pointer(I64)[place] != extent, self._status(stale))
            sizes = {x: shapes.pointer(I64)[variant.variables.index(x)] for x in variant.chain[0].sizes.names}
            self._run(e, variant.chain, context, arrays, counts, sizes)

    def _dispatch(
        self, e: Emitter, variants: Sequence[SizedVariant], shapes: Value
    ) -> Iterator[tuple[SizedVariant, list[Value], list[Value]]]:
        """Emits a branch for each variant, taken if the shapes meet its conditions. The body is emitted at the `yield`.

        Yields the variant, the results' extents, and each array's size in bytes. If the shapes fit no variant, the
        emitted function returns the status for the last variant, which is the most general.
        """
        _fail(e, (shapes == 0) | (shapes % 8 != 0), Status.BAD_ARGUMENT)
        for variant in variants:
            graph, more = variant.chain[0], (x for each in variant.chain for x in self._programs[each].sizes.conditions)
            # `more` are the conditions that lowering assumed. A variant's requirements come first, with better
            # messages.
            messages = {each: f"the compiled code needs {each}" for each in more} | dict(variant.requirements)
            conditions = tuple(dict.fromkeys([*variant.requirements, *messages]))
            extents = [extent for op in graph.results for extent in op.type.shape]
            # The prologue computes the sizes in bytes, and so tests them for overflow.
            arrays = [op.type.nbytes for op in (*graph.inputs, *graph.results)]
            sizes = Sizes(tuple(dict.fromkeys(variant.variables, 0).items()), conditions)
            # This prologue belongs to an empty schedule: it only checks the conditions and evaluates sizes.
            prologue = Prologue(encode([], []), sizes, [*extents, *arrays])
            table = self.image.table(e, prologue, [], [shapes.pointer(I64)[n] for n in range(len(variant.variables))])
            with e.when(table[STOP_SLOT] == 0):
                wanted = [table[slot] for slot in prologue.wanted]
                yield variant, wanted[: len(extents)], wanted[len(extents) :]
        # The last prologue left `TOO_LARGE` (−1) or the number, from 1, of the failed condition, which indexes this
        # list.
        statuses = [Status.SIZES_OUT_OF_RANGE, Status.OK, *(self._status(messages[each]) for each in conditions)]
        e.finish(self.image.place(e, np.array(statuses, I32)).pointer(I32)[table[STOP_SLOT] - TOO_LARGE])

    def _status(self, message: str) -> int:
        """Returns the status code for a message, and assigns one on first use."""
        return self._statuses.setdefault(message, Status.FIRST_CHECK + len(self._statuses))

    def _run(
        self,
        e: Emitter,
        chain: FallbackChain,
        context: Value,
        arrays: Sequence[Value],
        counts: Sequence[Value],
        sizes: Mapping[str, Value],
    ) -> None:
        """Emits a run function's body: it checks the pointers, runs the graph, and falls back if the guard stops it.

        It also updates the context's counters. `counts` has each array's size, in elements or bytes. Only an empty
        array may be null.
        """
        _fail(e, context == 0, Status.BAD_ARGUMENT)
        for array, count, op in zip(arrays, counts, (*chain[0].inputs, *chain[0].results), strict=True):
            _fail(e, (count != 0) & ((array == 0) | (array % op.type.dtype.alignment != 0)), Status.BAD_ARGUMENT)
        head = context.pointer(I64)
        call_index = head[_CALLS]
        head[_CALLS] = call_index + 1
        status, ended = self._enter(e, chain[0], head, call_index, arrays, sizes)
        head[_MISSES] = head[_MISSES] + ended.missed
        # `fired` is set if a product exceeded its error limits, even if that product alone was redone.
        with e.when((ended.fired != 0) | (status == _RESTART)):
            head[_FALLBACKS] = head[_FALLBACKS] + 1
        for graph in chain[1:]:
            with e.when(status == _RESTART):
                e.finish(self._enter(e, graph, head, call_index, arrays, sizes)[0])
        e.finish(status)

    def _enter(
        self,
        e: Emitter,
        graph: Graph,
        head: Pointer,
        call_index: Value,
        arrays: Sequence[Value],
        sizes: Mapping[str, Value],
    ) -> tuple[Value, Context[Value]]:
        """Emits one run of one graph. Returns its status, and the runtime's context as the run left it."""
        program, threads = self._programs[graph], head[0]
        schedule, prologue = program.schedule, Prologue(program.schedule, program.sizes)
        slots = self.image.slots(e, schedule, arrays)
        table = self.image.table(e, prologue, slots, [sizes[name] for name in program.sizes.names])
        _fail(e, table[STOP_SLOT] != 0, Status.SIZES_OUT_OF_RANGE)
        scratch = table[prologue.scratch]
        _fail(e, scratch > 2**62 // MAX_THREADS, Status.OUT_OF_MEMORY)
        _fail(e, ~_reserve(e, head, threads * scratch + table[prologue.arena]), Status.OUT_OF_MEMORY)
        call = head + len(_Workspace._fields)
        self.image.enter(e, schedule, table, call, head[_BLOCK], scratch, threads, call_index)
        # Entry 0 is the status of a run that finished, and entry n + 1 is the status of a run that stopped at step n. A
        # stop at any step but a check with a status code came from the guard.
        statuses = [Status.OK, *(self._statuses.get(op.operator, _RESTART) for op in program.lowered.owners)]
        ended = Reader(e, call).record(Context)
        return self.image.place(e, np.array(statuses, I32)).pointer(I32)[ended.stopped * (ended.step + 1)], ended


def _reserve(e: Emitter, head: Pointer, needed: Value) -> Value:
    """Emits code that grows a context's block to more than `needed` bytes if need be. Returns whether that worked."""
    with e.when(needed >= head[_CAPACITY]):
        size, allocated = (needed + HUGE_PAGE) & -HUGE_PAGE, e.array(I64, 1)
        with e.when(e.call("posix_memalign", I32, allocated, HUGE_PAGE, size) == 0):
            e.call("madvise", I32, allocated[0].pointer(I64), size, e.constant(MADV_HUGEPAGE, I32))
            e.procedure("free", head[_BLOCK].pointer(U8))
            head[_BLOCK], head[_CAPACITY] = allocated[0], size
    return needed < head[_CAPACITY]


def _require_native(graphs: Sequence[Graph]) -> None:
    """Raises `ExportError` if a graph calls a function that only NumPy can run."""
    calls = dict.fromkeys(
        f"{op.operator.function}{f' ({op.location})' if op.location else ''}"
        for graph in graphs
        for op in graph.walk()
        if isinstance(op.operator, HostCall)
    )
    if calls:
        raise ExportError(
            f"{graphs[0].name} cannot be exported, since only NumPy can run {', '.join(calls)}; "
            "export the parts between such calls, or save the program and load it in Python"
        )


def _fail(e: Emitter, condition: Value, status: int) -> None:
    """Emits an early return of `status` if the condition holds."""
    with e.when(condition):
        e.finish(e.constant(status, I32))


def _available_cores(e: Emitter) -> Value:
    """Emits code that counts the cores that the process may use, by its affinity mask and its cgroup's CPU quota."""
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
    """Emits code that reads the first two numbers on a file's first line, with 0 for a missing number."""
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
