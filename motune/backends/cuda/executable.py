"""A graph compiled for a GPU."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from motune.backends.arena import assign_offsets, round_up
from motune.backends.cuda.device import Device
from motune.backends.cuda.kernels import VECTOR_BYTES
from motune.backends.cuda.loops import plan_elementwise
from motune.backends.cuda.lowering import lower
from motune.backends.cuda.operands import cached
from motune.backends.cuda.steps import Clear, Factorise, Launch, Step, buffers_of
from motune.backends.signals import Listener, Signals
from motune.backends.tensors import Address, Buffer, Tensor, require_writable
from motune.backends.work import Formula
from motune.cache import Cache
from motune.errors import ArgumentError, CheckError, GuardAlarm, OutOfMemoryError
from motune.ir.graph import Graph, Op
from motune.ir.ops import Cast, Check, MatMul, Select
from motune.ir.types import BOOL, DTYPES, Array, TensorType

#: The buffer of the caller's device arrays. It starts at 0, so an offset is an address.
_ANYWHERE = Buffer(0)
#: Over the verdict, an argument and its new value: the argument stays as it is unless the verdict is 0.
_COMMIT = Formula(((Cast(BOOL), (0,)), (Select(), (3, 1, 2))))
#: For how many sets of addresses a CUDA graph is kept.
_RECORDINGS = 8
_ALIGNMENT = 256

#: Queues a call's steps, given the address of each buffer and what distinguishes this call's from others.
_Queue = Callable[[Callable[[], list[Step]], Mapping[Buffer, int], Hashable], None]


class Executable:
    """Runs a graph's steps on one stream, and waits for them once. Arguments are NumPy arrays or the device's own.

    If any is the device's, the results are too, but for scalars. It works on copies of the arguments that it writes to,
    so a failed check or a fired guard leaves them as they were.
    """

    def __init__(self, graph: Graph, device: Device, cache: Cache) -> None:
        self.graph, self._device, self._cache = graph, device, cache
        self._mutated = [graph.inputs.index(written) for written, _ in graph.writes]
        with self._using_device():
            self._program = program = lower(graph, device, cache)
            self._lowered, self._ledger = program.lowered, program.ledger
            uses = [[*dict.fromkeys(buffers_of(step))] for step in self._lowered.steps]
            self._constants = {buffer: x for each in program.constants for buffer, x in each.memory.items()}
            for buffer in dict.fromkeys(itertools.chain(*uses)):
                if buffer.data is not None:
                    whole = Tensor.constant(buffer.data, cache=buffer.cache)
                    self._constants[buffer] = cached(whole, None, functools.partial(device.upload, buffer.data))
        placed = {*self._constants, *self._lowered.externals, *self._ledger.zeroed}
        self._offsets, arena_bytes = assign_offsets([[x for x in buffers if x not in placed] for buffers in uses])
        self._arena_bytes = _append(self._offsets, self._ledger.zeroed, arena_bytes)
        zeroed = self._arena_bytes - self._offsets[self._ledger.report.buffer]
        self._has_ledger = not {*self._ledger.zeroed}.isdisjoint(itertools.chain(*uses))
        self._clearing = Clear(Tensor(self._ledger.report.address, DTYPES["u8"], (zeroed,), (1,)))
        self._recordings = OrderedDict[Hashable, list[Callable[[], None]] | None]()

    def __call__(
        self,
        arrays: Sequence[Any],
        listener: Listener | None = None,
        turn: int | None = None,
        always: bool = False,
        sizes: object = None,
    ) -> list[Any]:
        results, report = self._run(arrays, self._replay)
        verdict, signals = int(report.view(np.int64)[0]), Signals(report[1:])
        stop = self._ledger.stops[verdict - 1] if verdict else None
        signals.past_limits = stop if stop and isinstance(stop.operator, MatMul) else None
        if listener and (always or stop):
            listener(signals)
        if stop:
            raise _error_of(stop)
        return results

    def profile(self, arrays: Sequence[Array]) -> dict[Op, float]:
        """The seconds between events on the device, so without the copies from and to the host."""
        device, seconds, own = self._device, defaultdict[Op, float](float), self._lowered
        owners = {id(step): op for step, op in zip(own.steps, own.owners, strict=True)}

        def timed(steps: Callable[[], list[Step]], starts: Mapping[Buffer, int], _: Hashable) -> None:
            ops, events = list[Op | None](), [device.event()]
            for op, run in itertools.groupby(steps(), lambda step: owners.get(id(step))):
                device.run(run, starts)
                ops.append(op)
                events.append(device.event())
            for op, (start, end) in zip(ops, itertools.pairwise(events), strict=True):
                if op:
                    seconds[op] += device.seconds(start, end)

        self._run(arrays, timed)
        return dict(seconds)

    def kernel(self, id: str) -> str:
        return self._lowered.kernel(id)

    def __str__(self) -> str:
        names = (str(x.kernel) if isinstance(x, Launch) else type(x).__name__.lower() for x in self._lowered.steps)
        return "\n".join(f"{name}  {op.type}" for name, op in zip(names, self._lowered.owners, strict=True))

    def _run(self, arrays: Sequence[Any], queue: _Queue) -> tuple[list[Any], Array]:
        """The results and the ledger's report. The results mean nothing unless its verdict is 0."""
        device, graph, externals = self._device, self.graph, self._lowered.externals
        given = {n: self._tensor(x) for n, x in enumerate(arrays) if not isinstance(x, np.ndarray)}
        self._require_usable(arrays, given)
        with self._using_device():
            results = [
                device.empty(op.type.shape, op.type.dtype)
                if given and op.type.rank
                else np.empty(op.type.shape, op.type.dtype)
                for op in graph.results
            ]
            in_place = {n: x.address.offset for n, x in given.items() if n not in self._mutated and _is_readable(x)}
            in_place |= {
                n: device.address(x) for n, x in enumerate(results, len(arrays)) if not isinstance(x, np.ndarray)
            }
            starts = self._starts(in_place)
            for n, (x, op) in enumerate(zip(arrays, graph.inputs, strict=True)):
                if n not in given:
                    dense = np.ascontiguousarray(x, op.type.dtype)
                    device.copy(starts[externals[n]], dense.ctypes.data, dense.nbytes)
            staged = {n: x for n, x in given.items() if n not in in_place and x.size}
            addresses = starts[self._ledger.report.buffer], *in_place.items(), *staged.items()
            queue(functools.partial(self._steps, staged), starts, addresses)

            report = np.zeros(self._ledger.report.shape)
            written = {
                n: np.empty_like(arrays[n], graph.inputs[n].type.dtype, "C") for n in self._mutated if n not in given
            }
            wanted = [
                (externals[n], x) for n, x in (*written.items(), *enumerate(results, len(arrays))) if n not in in_place
            ]
            for buffer, x in wanted + [(self._ledger.report.buffer, report)] * self._has_ledger:
                device.copy(x.ctypes.data, starts[buffer], x.nbytes)
        for n, x in () if report.view(np.int64)[0] else written.items():
            arrays[n][...] = x
        return results, report

    def _starts(self, in_place: Mapping[int, int]) -> dict[Buffer, int]:
        """Each buffer's address. The arguments and results that are not `in_place` lie after the arena.

        All the program's executables share that block of memory and keep it between calls, so its addresses recur.
        """
        externals, offsets, blocks = self._lowered.externals, dict(self._offsets), self._cache.memory
        nbytes = _append(offsets, [x for n, x in enumerate(externals) if n not in in_place], self._arena_bytes)
        if not blocks or blocks[0].array.nbytes < nbytes:
            blocks.clear()
            blocks.append(self._device.allocate(nbytes))
        starts = {buffer: blocks[0].address + offset for buffer, offset in offsets.items()}
        starts |= {buffer: memory.address for buffer, memory in self._constants.items()}
        return starts | {externals[n]: address for n, address in in_place.items()} | {_ANYWHERE: 0}

    def _steps(self, staged: Mapping[int, Tensor]) -> list[Step]:
        """The program's steps, between those that copy these device arguments in and write them back."""
        before, after = list[Step]([self._clearing] * self._has_ledger), list[Step]()
        for n, given in staged.items():
            own = Tensor(
                Address(self._lowered.externals[n]), given.dtype, given.shape, Tensor.allocate(given.type).strides
            )
            given, own = given.as_reals, own.as_reals
            before.append(plan_elementwise(Formula(), own, [given]))
            if n in self._mutated:
                choice = [self._ledger.verdict.broadcast(own.shape), given, own]
                after.append(
                    plan_elementwise(_COMMIT, given, choice)
                    if self._has_ledger
                    else plan_elementwise(Formula(), given, [own])
                )
        return [*before, *self._lowered.steps, *after]

    def _replay(self, steps: Callable[[], list[Step]], starts: Mapping[Buffer, int], addresses: Hashable) -> None:
        """Queues the steps one by one for new addresses, and as CUDA graphs for those that have come before.

        A graph holds its addresses. cuSOLVER does not promise that its calls can be captured, so they stay outside.
        """
        device, recordings = self._device, self._recordings
        if addresses not in recordings:
            device.run(steps(), starts)
            recordings[addresses] = None
            if len(recordings) > _RECORDINGS:
                recordings.popitem(last=False)
            return
        recordings.move_to_end(addresses)
        if (parts := recordings[addresses]) is None:
            runs = itertools.groupby(steps(), lambda step: isinstance(step, Factorise))
            queues = ((is_direct, functools.partial(device.run, [*run], starts)) for is_direct, run in runs)
            parts = recordings[addresses] = [x if is_direct else device.record(x) for is_direct, x in queues]
        for part in parts:
            part()

    def _tensor(self, array: Any) -> Tensor:
        return Tensor(Address(_ANYWHERE, self._device.address(array)), array.dtype, array.shape, array.strides)

    def _require_usable(self, arrays: Sequence[Any], given: Mapping[int, Tensor]) -> None:
        names = [vars(op.operator)["name"] for op in self.graph.inputs]
        for name, x, op in zip(names, arrays, self.graph.inputs, strict=True):
            if TensorType(x.dtype.newbyteorder("="), x.shape) != op.type:
                raise ArgumentError(f"argument {name!r} is {x.dtype} of shape {x.shape}, and must be {op.type}")
        for n, x in given.items():
            if any(number % x.as_reals.dtype.itemsize for number in (x.address.offset, *x.strides)):
                raise ArgumentError(
                    f"argument {names[n]!r} is on the GPU, and its elements are not aligned; pass a copy"
                )
        on_host = {names[n]: x for n, x in enumerate(arrays) if n not in given}
        require_writable([names[n] for n in self._mutated if n not in given], on_host)
        for n in filter(given.__contains__, self._mutated):
            start = f"the program writes to argument {names[n]!r}, which"
            if given[n].size and given[n].repeats_elements:
                raise ArgumentError(f"{start} is broadcast; pass a copy")
            for other in (other for other, x in given.items() if other != n and x.overlaps(given[n])):
                raise ArgumentError(f"{start} shares memory with argument {names[other]!r}; pass a copy of one")

    @contextlib.contextmanager
    def _using_device(self) -> Iterator[None]:
        try:
            with self._device.in_use():
                yield
        except MemoryError as error:
            raise OutOfMemoryError(
                f"the GPU has not enough memory for {self.graph.name} ({error}); free some, or use smaller arrays"
            ) from None


def _append(offsets: dict[Buffer, int], buffers: Sequence[Buffer], end: int) -> int:
    """Places buffers one after another from `end` on, and returns the new end."""
    for buffer in buffers:
        offsets[buffer] = round_up(end, _ALIGNMENT)
        end = offsets[buffer] + buffer.nbytes
    return end


def _is_readable(x: Tensor) -> bool:
    """Whether an argument lies as the kernels were planned for."""
    return x.is_dense and x.address.offset % VECTOR_BYTES == 0


def _error_of(stop: Op) -> CheckError:
    """A `warn` is an alarm too. On a CPU the arguments are overwritten by then, but here the call can start again."""
    if isinstance(stop.operator, Check):
        return stop.operator.error()
    is_product = isinstance(stop.operator, MatMul)
    return GuardAlarm(
        "a product is past the limits of its guard" if is_product else "an output is predicted to miss the budget"
    )
