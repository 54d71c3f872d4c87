"""A graph compiled for a GPU."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from motune.backends.arena import assign_offsets
from motune.backends.cuda.device import Device, Gemm, Matrix
from motune.backends.cuda.lowering import lower
from motune.backends.cuda.steps import CompareSketches, Evaluate, Launch, Record, Step, Verify, buffers_of
from motune.backends.signals import Listener, Signals
from motune.backends.tensors import Address, Buffer, Tensor, require_writable
from motune.cache import Cache
from motune.errors import ArgumentError, CheckError, GuardAlarm, OutOfMemoryError
from motune.ir.analysis.cells import ledger_size
from motune.ir.graph import Graph, Op
from motune.ir.ops import Check, Estimate
from motune.ir.readings import Squares, components_of, readings_of, sampling_tolerance
from motune.ir.types import DTYPES, Array, TensorType


class Executable:
    """Runs a graph's steps on one stream. Arguments are NumPy arrays or the device's own.

    If any is the device's, the results are too. It works on copies of the arguments that it writes to, so a failed
    check or a fired guard leaves them as they were.
    """

    def __init__(self, graph: Graph, device: Device, cache: Cache) -> None:
        self.graph, self._device, self._lowered, self._cells = graph, device, lower(graph, cache), ledger_size(graph)
        self._mutated = [graph.inputs.index(written) for written, _ in graph.writes]
        uses, externals = [[*dict.fromkeys(buffers_of(x))] for x in self._lowered.steps], {*self._lowered.externals}
        temporaries = [[x for x in buffers if x.data is None and x not in externals] for buffers in uses]
        self._offsets, self._arena_bytes = assign_offsets(temporaries)
        self._memory: list[Any] = []
        with self._needing_memory():
            constants = {x: x.data for buffers in uses for x in buffers if x.data is not None}
            self._constants = {buffer: self._upload(data) for buffer, data in constants.items()}

    def __call__(
        self,
        arrays: Sequence[Any],
        listener: Listener | None = None,
        turn: int | None = None,
        always: bool = False,
        sizes: object = None,
    ) -> list[Any]:
        signals = Signals(np.zeros(self._cells))
        try:
            return self._run(arrays, None, signals)
        except CheckError:
            always = True
            raise
        finally:
            if listener and (always or signals.missed):
                listener(signals)

    def profile(self, arrays: Sequence[Array]) -> dict[Op, float]:
        """The seconds between events on the device, so without the copies from and to the host."""
        events: list[Any] = []
        self._run(arrays, events, Signals(np.zeros(self._cells)))
        seconds: dict[Op, float] = defaultdict(float)
        for op, start, end in zip(self._lowered.owners, events, events[1:], strict=False):
            seconds[op] += self._device.seconds(start, end)
        return dict(seconds)

    def kernel(self, id: str) -> str:
        return self._lowered.kernel(id)

    def __str__(self) -> str:
        names = (
            str(step.kernel) if isinstance(step, Launch) else type(step).__name__.lower()
            for step in self._lowered.steps
        )
        return "\n".join(f"{name}  {op.type}" for name, op in zip(names, self._lowered.owners, strict=True))

    def _run(self, arrays: Sequence[Any], events: list[Any] | None, signals: Signals) -> list[Any]:
        device, graph = self._device, self.graph
        self._require_usable(arrays)
        with self._needing_memory():
            inputs = [
                self._on_device(x, op.type, n in self._mutated)
                for n, (x, op) in enumerate(zip(arrays, graph.inputs, strict=True))
            ]
            results = [device.empty(op.type.shape, op.type.dtype) for op in graph.results]
            arena = device.empty((self._arena_bytes,), DTYPES["u8"])
        starts = dict(zip(self._lowered.externals, map(device.address, (*inputs, *results)), strict=True))
        starts |= self._constants | {buffer: device.address(arena) + offset for buffer, offset in self._offsets.items()}
        for step, op in zip(self._lowered.steps, self._lowered.owners, strict=True):
            if events is not None:
                events.append(device.event())
            self._perform(step, op, starts, signals)
        if events is not None:
            events.append(device.event())

        for index in self._mutated:
            source, type = device.address(inputs[index]), graph.inputs[index].type
            if isinstance(arrays[index], np.ndarray):
                arrays[index][...] = download(device, source, type)
            else:
                device.copy(device.address(arrays[index]), source, type.nbytes)
        if not all(isinstance(x, np.ndarray) for x in arrays):
            return results
        return [download(device, device.address(x), op.type) for x, op in zip(results, graph.results, strict=True)]

    def _perform(self, step: Step, op: Op, starts: Mapping[Buffer, int], signals: Signals) -> None:
        def at(word: int | Address) -> int:
            return starts[word.buffer] + word.offset if isinstance(word, Address) else word

        def read(x: Tensor) -> Array:
            return download(self._device, at(x.address), x.type)

        match step:
            case Launch(kernel, words):
                self._device.launch(kernel, [*map(at, words)])
            case Verify(condition) if isinstance(op.operator, Check):
                if not read(condition):
                    raise op.operator.error()
            case Verify(condition):
                signals.missed = not read(condition)
            case CompareSketches():
                _compare_sketches(step, op, signals, *map(read, (step.expected, step.found, *step.operands)))
            case Record(total, cell):
                signals.cells[cell] += read(total).item()
            case Evaluate(result):
                assert isinstance(op.operator, Estimate)
                value = op.operator.apply(signals.cells)
                self._device.copy(at(result.address), value.ctypes.data, value.nbytes)
            case _:
                a, b, c = (Matrix(at(x.data), *x[1:]) for x in (step.a, step.b, step.c))
                self._device.gemm(Gemm(step.m, step.n, step.k, a, b, c, step.batch, step.is_tf32))

    def _require_usable(self, arrays: Sequence[Any]) -> None:
        names = [vars(op.operator)["name"] for op in self.graph.inputs]
        for name, x, op in zip(names, arrays, self.graph.inputs, strict=True):
            if TensorType(x.dtype.newbyteorder("="), x.shape) != op.type:
                raise ArgumentError(f"argument {name!r} is {x.dtype} of shape {x.shape}, and must be {op.type}")
            if not (isinstance(x, np.ndarray) or x.flags.c_contiguous):
                raise ArgumentError(f"argument {name!r} is on the GPU, and not in C order; pass a contiguous copy")
        on_host = {name: x for name, x in zip(names, arrays, strict=True) if isinstance(x, np.ndarray)}
        spans = {
            name: (self._device.address(x), x.nbytes)
            for name, x in zip(names, arrays, strict=True)
            if name not in on_host
        }
        for name in map(names.__getitem__, self._mutated):
            if name in on_host:
                require_writable([name], on_host)
                continue
            start, size = spans[name]
            for other, (first, length) in spans.items():
                if other != name and max(start, first) < min(start + size, first + length):
                    raise ArgumentError(f"the program writes to {name!r}, which shares memory with {other!r}; copy one")

    def _on_device(self, array: Any, type: TensorType, is_written: bool) -> Any:
        device, is_on_host = self._device, isinstance(array, np.ndarray)
        if not (is_on_host or is_written):
            return array
        copy, source = (
            device.empty(type.shape, type.dtype),
            np.ascontiguousarray(array, type.dtype) if is_on_host else array,
        )
        if type.nbytes:
            device.copy(device.address(copy), source.ctypes.data if is_on_host else device.address(source), type.nbytes)
        return copy

    def _upload(self, constant: Array) -> int:
        """The address of its first element, with its strides as they are."""
        low, high = byte_bounds(constant)
        self._memory.append(self._device.empty((high - low,), DTYPES["u8"]))
        self._device.copy(start := self._device.address(self._memory[-1]), low, high - low)
        return start + constant.ctypes.data - low

    @contextlib.contextmanager
    def _needing_memory(self) -> Iterator[None]:
        try:
            yield
        except MemoryError as error:
            raise OutOfMemoryError(
                f"the GPU has not enough memory for {self.graph.name} ({error}); free some, or use smaller arrays"
            ) from None


def _compare_sketches(
    step: CompareSketches, op: Op, signals: Signals, expected: Array, found: Array, ua: Array, bv: Array
) -> None:
    """Take a product's readings from its sketches: compare them with its limits, and add them to the ledger."""
    (rows, depth, columns), product = step.extents, step.product
    if product.limits:
        readings = np.array(readings_of(expected, found, rows * columns, components_of(*step.extents)))
        count = min(rows, found.shape[-2]) * min(columns, found.shape[-1])
        limits = np.array(product.limits) * sampling_tolerance(count)
        if (np.where(np.isfinite(readings).all(), readings, np.inf) > limits).any():
            signals.past_limits = op
            raise GuardAlarm("a product is past the limits of its guard")
    if product.cell >= 0:
        with np.errstate(all="ignore"):
            error, size, a, b = (np.square(x, dtype=float).sum() for x in (found - expected, expected, ua, bv))
        signals.cells[[*Squares.from_cell(product.cell)]] += error, size, a * columns / depth, b * rows / depth


def download(device: Device, address: int, type: TensorType) -> Array:
    array = np.empty(type.shape, type.dtype)
    if type.nbytes:
        device.copy(array.ctypes.data, address, type.nbytes)
    return array
