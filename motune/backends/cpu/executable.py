"""Compiles a finished graph for this process's CPU, and runs it on NumPy arrays.

`Target.build` returns these objects. For each memory layout of the inputs, the graph is lowered to a *schedule* of
*steps* (kernel launches), which a `Runner` runs in one native call. A *named size* is an extent that is known only at
run time. The *guard* is the compiled-in check on the error of reduced precision: it adds up squared errors in per-call
accumulators (*cells*), compares the measured errors of some matrix products with their *limits*, and reports to the
caller's `Listener`.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from motune.backends.cpu.encoding import encode
from motune.backends.cpu.isa import Isa
from motune.backends.cpu.layouts import Layout, c_order, extended, gap_name, layout_of, strides_of
from motune.backends.cpu.lowering import lower
from motune.backends.cpu.runner import Runner
from motune.backends.cpu.schedule import Step
from motune.backends.planner import Strides, extensions
from motune.backends.signals import Listener, Signals
from motune.backends.tensors import Tensor, require_writable
from motune.backends.writer import Lowered
from motune.cache import Cache
from motune.errors import ArgumentError, GuardAlarm
from motune.ir.analysis.cells import ledger_size
from motune.ir.graph import Graph, Op
from motune.ir.ops import Check, HostCall
from motune.ir.sizes import assuming, is_symbolic, substituted
from motune.ir.types import Array, DType, Shape, TensorType

#: The most schedules that an executable keeps. Each is for one layout of the inputs.
LAYOUTS = 8


@dataclass(frozen=True)
class _Schedule:
    """The steps for one layout of the inputs."""

    lowered: Lowered[Step]
    runner: Runner
    #: The products that have limits. A call identifies a product that exceeded its limits by its position here, from 1.
    limited: list[Op]

    def on_stop(self, step: int, shown: int) -> None:
        """Handles a step that needs Python: raises the error of a failed check or guard, or runs a NumPy call.

        `shown` points to the addresses of the NumPy call's result and operands. It is 0 if the step has ended the run.
        """
        # A step's owner is the op that the step was lowered from.
        op = self.lowered.owners[step]
        if isinstance(op.operator, Check):
            raise op.operator.error()
        if not (shown and isinstance(op.operator, HostCall)):
            raise GuardAlarm("a product is past the limits of its guard")
        types = [value.type for value in (op, *op.operands)]
        op.operator.fill(*map(_array_at, (ctypes.c_int64 * len(types)).from_address(shown), types))

    def signal(self, listener: Listener, fired: int, missed: int, cells: Array) -> None:
        """Tells the listener what the guard found in a call.

        `fired` is a position in `limited`, or 0. `missed` says that the call probably exceeded its error budget.
        """
        listener(Signals(cells, self.limited[fired - 1] if fired else None, bool(missed)))


class _SizedLayout(NamedTuple):
    """The layout of an array with named sizes, and the index of its first gap among the sizes that a call passes.

    A *gap* is the bytes by which a stride exceeds what a dense array would have.
    """

    layout: Layout
    first_gap: int


#: What a schedule depends on for one array: its strides or, if its shape has named sizes, its layout.
_Placed = Strides | _SizedLayout

#: A call's schedule, its inputs, the arrays for its results, and the values of its named sizes and gaps.
_Arranged = tuple[_Schedule, list[Array], list[Array], Sequence[int]]


class Executable:
    """Runs a graph in one native call, with each product at its assigned precision. Calls are thread-safe.

    Inputs are read in place whatever their strides: each new layout gets a new schedule, which reuses the compiled
    kernels. A result is a new array, except that the final value of an input which the graph mutates is returned as
    that input array.
    """

    def __init__(self, graph: Graph, isa: Isa, threads: int, cache: Cache) -> None:
        self.graph, self._call_numbers = graph, itertools.count()
        # Maps each value that the graph writes to an input to the index of that input.
        holders = {value: graph.inputs.index(written) for written, value in graph.writes}
        #: (result index, input index) for each result that is the final value of a mutated input.
        self._results_in_inputs = [(number, holders[op]) for number, op in enumerate(graph.results) if op in holders]
        #: The graph that is compiled. It omits the results that are in inputs, so they need no allocation or copy.
        self._computed = replace(graph, results=tuple(op for op in graph.results if op not in holders))
        self._types = [(op.type.shape, op.type.dtype) for op in (*graph.inputs, *self._computed.results)]
        self._split_types = self._types[: len(graph.inputs)], self._types[len(graph.inputs) :]
        self._names = [vars(op.operator)["name"] for op in graph.inputs]
        self._mutated = {self._names[index]: index for index in sorted(graph.inputs.index(x) for x, _ in graph.writes)}
        #: Returns the schedule for a tuple of `_Placed`, and compiles it on first use.
        self._schedule = functools.lru_cache(LAYOUTS)(functools.partial(_compile, self._computed, isa, threads, cache))
        self._lowered = self._first_schedule().lowered

    def _first_schedule(self) -> _Schedule:
        """Compiles the schedule for inputs in C order."""
        return self._schedule(tuple(Tensor.allocate(op.type).strides for op in self.graph.inputs))

    def __call__(
        self,
        arrays: Sequence[Array],
        listener: Listener | None = None,
        call_index: int | None = None,
        always: bool = False,
        sizes: Mapping[str, int] | None = None,
    ) -> list[Array]:
        """Runs the graph, and returns its results.

        `call_index` is the call's number, which picks the rounding for stochastic precisions. `listener` is called if
        the guard finds something or the call stops early, or with `always` after every call.
        """
        schedule, inputs, results, values = self._arrange(arrays, sizes)
        on_end = functools.partial(schedule.signal, listener) if listener else None
        call_index = next(self._call_numbers) if call_index is None else call_index
        # The None is `clock`, which only `profile` passes.
        schedule.runner.run(inputs + results, schedule.on_stop, call_index, None, on_end, always, values)
        if self._mutated:
            self._write_back(arrays, inputs, results)
        return results

    def profile(self, arrays: Sequence[Array]) -> dict[Op, float]:
        """Runs the graph once, and returns the seconds spent on each op."""
        seconds: dict[Op, float] = defaultdict(float)
        schedule, inputs, results, values = self._arrange(arrays, None)
        clock = np.zeros(len(schedule.lowered.steps), np.int64)
        schedule.runner.run(inputs + results, schedule.on_stop, next(self._call_numbers), clock, sizes=values)
        self._write_back(arrays, inputs, results)
        for op, nanoseconds in zip(schedule.lowered.owners, clock.tolist(), strict=True):
            seconds[op] += nanoseconds * 1e-9
        return dict(seconds)

    def kernel(self, id: str) -> str:
        """Returns the name of the kernel for the product with this id."""
        return self._lowered.kernel(id)

    def __str__(self) -> str:
        lowered = self._lowered
        return "\n".join(
            f"{step.kernel} ×{step.tasks}  {op.type}  {lowered.kernels.get(op, '')}".rstrip()
            for step, op in zip(lowered.steps, lowered.owners, strict=True)
        )

    def _write_back(self, arrays: Sequence[Array], inputs: Sequence[Array], results: list[Array]) -> None:
        """Updates each mutated argument that the call used a copy of, and adds `_results_in_inputs` to `results`."""
        for index in self._mutated.values():
            if inputs[index] is not arrays[index]:
                arrays[index][...] = inputs[index]
        for number, index in self._results_in_inputs:
            results.insert(number, inputs[index])

    def _arrange(self, arrays: Sequence[Array], sizes: Mapping[str, int] | None) -> _Arranged:
        """Prepares a call: checks the inputs, allocates the results, and finds or compiles the schedule."""
        given, returned = self._split_types
        inputs, results = self._inputs(arrays, given), [*itertools.starmap(np.empty, returned)]
        return self._schedule(tuple([array.strides for array in inputs])), inputs, results, ()

    def _inputs(self, arrays: Sequence[Array], types: Sequence[tuple[Shape, DType]]) -> list[Array]:
        """Checks the arguments' types and writability. Unaligned and byte-swapped arrays are replaced by copies."""
        inputs = [
            array if (array.shape, array.dtype) == expected and array.flags.aligned else _native(array, name, *expected)
            for array, expected, name in zip(arrays, types, self._names, strict=True)
        ]
        if self._mutated:
            require_writable(self._mutated, dict(zip(self._names, arrays, strict=True)))
        return inputs


class SizedExecutable(Executable):
    """An executable for a graph with named sizes. One schedule serves every shape with the same `Layout`.

    A `Layout` gives an array's order of axes in memory, their directions, and which strides have gaps.

    An *extension* is a result that appends to an input, such as a growing key-value cache. It is allocated with spare
    capacity, so that the next call can append in place.
    """

    def _first_schedule(self) -> _Schedule:
        """Builds the tables that `_arrange` uses, and compiles the schedule for example inputs in C order."""
        graph, results = self._computed, self._computed.results
        self._size_names = graph.sizes.names
        #: The distinct types, and for each input and result the index of its type among them (its *kind*). A call then
        #: evaluates each symbolic shape only once.
        self._distinct = [*dict.fromkeys(self._types)]
        self._kinds = [*map(self._distinct.index, self._types)]
        self._is_sized = [is_symbolic(shape) for shape, _ in self._distinct]
        #: For each extension, by its index among the results: the index of the input that it extends, and the axis.
        self._extensions = {
            results.index(op): (graph.inputs.index(op.operands[0]), vars(op.operator)["axis"])
            for op in extensions(graph)
        }
        #: The kinds of the inputs and the extensions, which are the arrays whose layouts a schedule depends on.
        count = len(graph.inputs)
        self._given = [*self._kinds[:count], *(self._kinds[count + number] for number in self._extensions)]
        example = dict(graph.sizes.values)
        arrays = [np.empty(substituted(op.type.shape, example), op.type.dtype) for op in graph.inputs]
        return self._arrange(arrays, example)[0]

    def _arrange(self, arrays: Sequence[Array], sizes: Mapping[str, int] | None) -> _Arranged:
        """Prepares a call at these sizes: allocates the results, and finds the schedule for the arrays' layouts."""
        if sizes is None:
            raise ArgumentError(f"{self.graph.name} has named sizes; call it through motune.compile")
        distinct = [(substituted(shape, sizes), dtype) for shape, dtype in self._distinct]
        types = [*map(distinct.__getitem__, self._kinds)]
        inputs, results = self._inputs(arrays, types[: len(self._names)]), list[Array]()
        for number, (shape, dtype) in enumerate(types[len(inputs) :]):
            if extension := self._extensions.get(number):
                index, axis = extension
                results.append(extended(inputs[index], shape, axis))
                if results[-1].base is not inputs[index].base:
                    # The input was copied to new memory. The call reads the copy, whose layout later calls share.
                    inputs[index] = results[-1][tuple(map(slice, inputs[index].shape))]
            else:
                results.append(np.empty(shape, dtype))
        # `values` are the numbers that the call passes: the named sizes, and then the gaps. `places` is the key by
        # which the schedule is cached.
        values, found, places = [sizes[name] for name in self._size_names], dict[Hashable, _Placed](), list[_Placed]()
        for index, array in enumerate([*inputs, *map(results.__getitem__, self._extensions)]):
            # Arrays of one type and the same strides share the names of their gaps.
            if (place := found.get(key := (kind := self._given[index], array.strides))) is None:
                if not self._is_sized[kind]:
                    place = found[key] = array.strides
                elif layout := layout_of(array.shape, array.strides, array.itemsize):
                    place = found[key] = _SizedLayout(layout[0], len(values))
                    values += layout[1]
                else:
                    # No `Layout` describes this array (a sliding window, say), so the call reads a copy in C order.
                    inputs[index], place = np.array(array, order="C"), _SizedLayout(c_order(array.ndim), len(values))
            places.append(place)
        return self._schedule(tuple(places)), inputs, results, values


def _compile(graph: Graph, isa: Isa, threads: int, cache: Cache, placed: tuple[_Placed, ...]) -> _Schedule:
    """Lowers and encodes the graph for one layout of its arrays. Each gap becomes one more named size."""
    spaced = [each for each in placed if isinstance(each, _SizedLayout)]
    end = max((x.first_gap + sum(has_gap for *_, has_gap in x.layout) for x in spaced), default=0)
    # The gaps are numbered after the graph's sizes. The 1 is only an example value for the compiler's heuristics.
    gaps = [(gap_name(number), 1) for number in range(len(graph.sizes.names), end)]
    with assuming(replace(graph.sizes, values=(*graph.sizes.values, *gaps))) as scope:
        strides = [
            strides_of(x.layout, op.type.shape, op.type.dtype.itemsize, x.first_gap)
            if isinstance(x, _SizedLayout)
            else x
            for x, op in zip(placed, (*graph.inputs, *extensions(graph)), strict=False)
        ]
        lowered = lower(graph, isa, strides, cache, limited := list[Op]())
        schedule = encode(lowered.steps, lowered.externals)
    return _Schedule(lowered, Runner(schedule, threads, ledger_size(graph), scope.sizes, cache.memory), limited)


def _array_at(address: int, type: TensorType) -> Array:
    """Returns a NumPy view of the dense array at a raw address."""
    return np.ndarray(type.shape, type.dtype, memoryview((ctypes.c_char * type.nbytes).from_address(address)))


def _native(array: Array, name: str, shape: Shape, dtype: DType) -> Array:
    """Returns an aligned copy in this machine's byte order. Raises `ArgumentError` for another shape or dtype."""
    if (array.shape, array.dtype.newbyteorder("=")) != (shape, dtype):
        raise ArgumentError(
            f"argument {name!r} is {array.dtype} of shape {array.shape}, and this program was compiled for "
            f"{TensorType(dtype, shape)}; convert it, or compile the program for it"
        )
    return array.astype(dtype)
