"""Compiles a graph for this process's CPU, and runs it on NumPy arrays."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from motune.backends.cpu.isa import Isa
from motune.backends.cpu.lowering import lower
from motune.backends.cpu.runner import Runner
from motune.backends.cpu.schedule import Step, encode
from motune.backends.planner import Strides
from motune.backends.signals import Listener, Signals
from motune.backends.tensors import Tensor, require_writable
from motune.backends.writer import Lowered
from motune.cache import Cache
from motune.errors import ArgumentError, GuardAlarm
from motune.ir.analysis.cells import ledger_size
from motune.ir.graph import Graph, Op
from motune.ir.ops import Check, HostCall, Input
from motune.ir.types import Array, TensorType

#: Schedules kept per executable, one for each way that its inputs have been laid out.
LAYOUTS = 8


@dataclass(frozen=True)
class _Schedule:
    """The steps for one layout of the inputs."""

    lowered: Lowered[Step]
    runner: Runner
    #: The products that the guard holds to limits, in the order by which a call reports one.
    limited: list[Op]

    def on_stop(self, step: int, words: list[int]) -> None:
        op = self.lowered.owners[step]
        if isinstance(op.operator, Check):
            raise op.operator.error()
        if not isinstance(op.operator, HostCall):
            raise GuardAlarm("a product is past the limits of its guard")
        values = (op, *op.operands)
        op.operator.fill(*map(_array_at, words[-len(values) :], (value.type for value in values)))

    def signal(self, listener: Listener, fired: int, missed: int, cells: Array) -> None:
        listener(Signals(cells, self.limited[fired - 1] if fired else None, bool(missed)))


class Executable:
    """Runs a graph in one native call, with each product at its `level`. Calls from several threads are safe.

    Inputs are read in place whatever their strides: a new layout gets its own schedule over the same kernels.
    A result is a new array, unless it is what a mutated input now holds: then it is that input.
    """

    def __init__(self, graph: Graph, isa: Isa, threads: int, cache: Cache) -> None:
        self.graph, self._turns = graph, itertools.count()
        self._input_types = [(op.type.shape, op.type.dtype) for op in graph.inputs]
        holders = {value: graph.inputs.index(written) for written, value in graph.writes}
        #: Pairs of a result's number and the mutated input that holds that result anyway.
        self._results_in_inputs = [(number, holders[op]) for number, op in enumerate(graph.results) if op in holders]
        computed = replace(graph, results=tuple(op for op in graph.results if op not in holders))
        self._result_types = [(op.type.shape, op.type.dtype) for op in computed.results]
        self._names = [vars(op.operator)["name"] for op in graph.inputs]
        self._mutated = [graph.inputs.index(written) for written, _ in graph.writes]
        self._schedule = functools.lru_cache(LAYOUTS)(functools.partial(_compile, computed, isa, threads, cache))
        self._lowered = self._schedule(tuple(Tensor.allocate(op.type).strides for op in graph.inputs)).lowered

    def __call__(
        self, arrays: Sequence[Array], listener: Listener | None = None, turn: int | None = None, always: bool = False
    ) -> list[Array]:
        """`turn` numbers the call. `listener` hears if the guard finds something, or with `always` after any call."""
        return self._run(arrays, None, listener, turn, always)

    def profile(self, arrays: Sequence[Array]) -> dict[Op, float]:
        seconds: dict[Op, float] = defaultdict(float)
        self._run(arrays, seconds, None, None, False)
        return dict(seconds)

    def kernel(self, id: str) -> str:
        return self._lowered.kernel(id)

    def __str__(self) -> str:
        lowered = self._lowered
        return "\n".join(
            f"{step.kernel} ×{step.tasks}  {op.type}  {lowered.kernels.get(op, '')}".rstrip()
            for step, op in zip(lowered.steps, lowered.owners, strict=True)
        )

    def _run(
        self,
        arrays: Sequence[Array],
        seconds: dict[Op, float] | None,
        listener: Listener | None,
        turn: int | None,
        always: bool,
    ) -> list[Array]:
        turn = next(self._turns) if turn is None else turn
        inputs = [
            array if (array.shape, array.dtype) == expected and array.flags.aligned else _native(array, op)
            for array, expected, op in zip(arrays, self._input_types, self.graph.inputs, strict=True)
        ]
        for index in self._mutated:
            require_writable(self._names[index], dict(zip(self._names, arrays, strict=True)))
        schedule = self._schedule(tuple([array.strides for array in inputs]))
        results = [np.empty(shape, dtype) for shape, dtype in self._result_types]
        if seconds is None:
            on_end = functools.partial(schedule.signal, listener) if listener else None
            schedule.runner.run(inputs + results, schedule.on_stop, turn, None, on_end, always)
        else:
            clock = np.zeros(len(schedule.lowered.steps) + 1, np.int64)
            schedule.runner.run(inputs + results, schedule.on_stop, turn, clock)
            for op, nanoseconds in zip(schedule.lowered.owners, np.diff(clock).tolist(), strict=True):
                seconds[op] += nanoseconds * 1e-9
        for index in self._mutated:
            if inputs[index] is not arrays[index]:
                arrays[index][...] = inputs[index]
        for number, index in self._results_in_inputs:
            results.insert(number, inputs[index])
        return results


def _compile(graph: Graph, isa: Isa, threads: int, cache: Cache, strides: tuple[Strides, ...]) -> _Schedule:
    limited: list[Op] = []
    lowered = lower(graph, isa, strides, cache, limited)
    return _Schedule(lowered, Runner(encode(lowered.steps, lowered.externals), threads, ledger_size(graph)), limited)


def _array_at(address: int, type: TensorType) -> Array:
    return np.ndarray(type.shape, type.dtype, memoryview((ctypes.c_char * type.nbytes).from_address(address)))


def _native(array: Array, op: Op) -> Array:
    """An aligned copy in this machine's byte order."""
    if (array.shape, array.dtype.newbyteorder("=")) != (op.type.shape, op.type.dtype):
        raise ArgumentError(
            f"{_name(op)} is {array.dtype} of shape {array.shape}, and this program was compiled for {op.type}; "
            "convert it, or compile the program for it"
        )
    return array.astype(op.type.dtype)


def _name(op: Op) -> str:
    assert isinstance(op.operator, Input)
    return f"argument {op.operator.name!r}"
