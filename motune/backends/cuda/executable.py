"""Runs a graph that is compiled for a GPU: lays out its memory, moves its arguments, and queues its steps.

A *step* is a kernel launch, a memset or a library call. The *externals* are the graph's inputs and then its results.
The *guard* is compiled-in code that checks the error of low-precision products. Its measurements go to float64 *cells*
in the *ledger*, a block of device memory that starts each call at zero. The ledger also holds the *verdict*: 0 after a
success, or else the number of the first run-time assertion (a *check*) or guard test that failed. The host reads the
verdict and the cells once, at the end of the call.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from motune.backends.arena import assign_offsets, round_up
from motune.backends.cuda.device import Device
from motune.backends.cuda.kernels import VECTOR_BYTES
from motune.backends.cuda.loops import plan_elementwise
from motune.backends.cuda.lowering import lower
from motune.backends.cuda.operands import cached
from motune.backends.cuda.replay import Part, Plan, Replay
from motune.backends.cuda.steps import Clear, Launch, Step, buffers_of
from motune.backends.signals import Listener, Signals
from motune.backends.tensors import Address, Buffer, Tensor, require_writable
from motune.backends.work import Formula
from motune.cache import Cache
from motune.errors import ArgumentError, CheckError, GuardAlarm, OutOfMemoryError
from motune.ir.graph import Graph, Op
from motune.ir.ops import Cast, Check, MatMul, Select
from motune.ir.types import BOOL, DTYPES, Array, TensorType

#: A stand-in buffer for the caller's device arrays. It starts at address 0, so an offset in it is an address.
_ABSOLUTE = Buffer(0)
#: The formula that writes back a mutated argument. Its operands are the verdict, the old value and the new value, and
#: it keeps the old value unless the verdict is 0.
_COMMIT = Formula(((Cast(BOOL), (0,)), (Select(), (3, 1, 2))))
_ALIGNMENT = 256


class Executable:
    """A compiled graph. A call queues all its steps on one stream, and waits for the device once.

    Arguments are NumPy arrays or device arrays. If any argument is a device array, the results other than scalars are
    device arrays too. A call works on copies of the arguments that it writes to, so a failed check or guard leaves them
    unchanged.
    """

    def __init__(self, graph: Graph, device: Device, cache: Cache) -> None:
        self.graph, self._device, self._cache, self._replay = graph, device, cache, Replay(device)
        self._mutated = [graph.inputs.index(written) for written, _ in graph.writes]
        with self._using_device():
            self._lowered, self._ledger, self._converted = lower(graph, device, cache)
            uses = [[*dict.fromkeys(buffers_of(step))] for step in self._lowered.steps]
            # The device memory of every constant. Lowering has already uploaded the constant operands that it prepared
            # for products, and the loop uploads the other constants unchanged.
            self._constants = {buffer: x for operand in self._converted for buffer, x in operand.memory.items()}
            for buffer in dict.fromkeys(itertools.chain(*uses)):
                if buffer.data is not None:
                    whole = Tensor.constant(buffer.data, cache=buffer.cache)
                    self._constants[buffer] = cached(whole, None, functools.partial(device.upload, buffer.data))

        # A call's memory holds the ledger, then the temporaries, and then the externals that are not used in place. The
        # first two take `_own_bytes`. If no step uses the ledger, a call neither clears it nor reads it.
        self._has_ledger = not {*self._ledger.zeroed}.isdisjoint(itertools.chain(*uses))
        self._offsets, self._zeroed_bytes = _consecutive_offsets(self._ledger.zeroed, 0)
        placed = {*self._constants, *self._lowered.externals, *self._ledger.zeroed}
        offsets, nbytes = assign_offsets([[x for x in buffers if x not in placed] for buffers in uses])
        self._offsets |= {buffer: self._zeroed_bytes + offset for buffer, offset in offsets.items()}
        self._own_bytes = round_up(self._zeroed_bytes + nbytes, _ALIGNMENT)

    def __call__(
        self,
        arrays: Sequence[Any],
        listener: Listener | None = None,
        call_index: int | None = None,
        always: bool = False,
        sizes: object = None,
    ) -> list[Any]:
        """Runs the graph and returns its results, or raises the error of the first check or guard that failed.

        `listener` is called with the guard's findings after a failure, or after any call if `always` is set.
        `call_index` and `sizes` belong to the back ends' common interface, and are not used on a GPU.
        """
        results, verdict, cells = self._run(arrays, None)
        # `stop` is the op that failed the call: a check, a `warn` op, or a product that exceeded its error limits.
        stop = self._ledger.stops[verdict - 1] if verdict else None
        if listener and (always or stop):
            listener(Signals(cells, stop if stop and isinstance(stop.operator, MatMul) else None))
        if stop:
            raise _error_of(stop)
        return results

    def profile(self, arrays: Sequence[Array]) -> dict[Op, float]:
        """Runs once, and returns each op's seconds, from device events. Copies to and from the host are excluded."""
        self._run(arrays, seconds := defaultdict[Op, float](float))
        return dict(seconds)

    def kernel(self, id: str) -> str:
        return self._lowered.kernel(id)

    def __str__(self) -> str:
        names = (str(x.kernel) if isinstance(x, Launch) else type(x).__name__.lower() for x in self._lowered.steps)
        return "\n".join(f"{name}  {op.type}" for name, op in zip(names, self._lowered.owners, strict=True))

    def _run(self, arrays: Sequence[Any], seconds: defaultdict[Op, float] | None) -> tuple[list[Any], int, Array]:
        """Runs one call, and returns the results, the verdict and the ledger's cells.

        The results are valid only if the verdict is 0. If `seconds` is given, each op's time is added to it.
        """
        device, types = self._device, [op.type for op in (*self.graph.inputs, *self.graph.results)]
        given = {n: self._tensor(x) for n, x in enumerate(arrays) if not isinstance(x, np.ndarray)}
        self._require_usable(arrays, given)
        # These dicts are keyed by an external's index. Device arrays are used `in_place`, or are `staged` through a
        # copy on the device. Host arrays are `sent` to the device, and `fetched` from it.
        in_place = {n: x.address.offset for n, x in given.items() if n not in self._mutated and _is_readable(x)}
        staged = {n: x for n, x in given.items() if n not in in_place and x.size}
        sent = {n: np.ascontiguousarray(x, types[n].dtype) for n, x in enumerate(arrays) if n not in given}
        fetched = {n: np.empty(types[n].shape, types[n].dtype) for n in self._mutated if n not in given}
        results, report = list[Any](), np.zeros(self._ledger.report.shape)

        with self._using_device():
            for n, type in enumerate(types[len(arrays) :], len(arrays)):
                if given and type.rank:
                    results.append(device.empty(type.shape, type.dtype))
                    in_place[n] = device.address(results[-1])
                else:
                    results.append(fetched.setdefault(n, np.empty(type.shape, type.dtype)))
            start, externals = self._place(in_place)
            for n, x in sent.items():
                device.copy(externals[n], x.ctypes.data, x.nbytes)
            plan = functools.partial(self._plan, start, externals, staged, is_timed=seconds is not None)
            # The key has everything that the plan depends on, so calls with equal keys can replay one CUDA graph.
            with self._replay.parts((start, *externals, *staged.items(), seconds is None), plan) as parts:
                self._queue(parts, seconds)
            for n, x in fetched.items():
                device.copy(x.ctypes.data, externals[n], x.nbytes)
            if self._has_ledger:
                device.copy(report.ctypes.data, start, report.nbytes)

        # The report's first word is the verdict. Mutated host arguments are updated only after a success.
        if not (verdict := int(report.view(np.int64)[0])):
            for n in filter(fetched.__contains__, self._mutated):
                arrays[n][...] = fetched[n]
        return results, verdict, report[1:]

    def _place(self, in_place: Mapping[int, int]) -> tuple[int, list[int]]:
        """Returns the address of the call's memory, and the address of each external.

        `in_place` has the addresses of the externals that need no space in that memory, by index.

        All executables of one program share one block of memory and keep it between calls. The same addresses therefore
        recur, which lets a captured CUDA graph be replayed.
        """
        externals, blocks = self._lowered.externals, self._cache.memory
        offsets, nbytes = _consecutive_offsets(
            [x for n, x in enumerate(externals) if n not in in_place], self._own_bytes
        )
        if not blocks or blocks[0].array.nbytes < nbytes:
            blocks.clear()
            blocks.append(self._device.allocate(nbytes))
        start = blocks[0].address
        return start, [in_place[n] if n in in_place else start + offsets[x] for n, x in enumerate(externals)]

    def _plan(self, start: int, externals: Sequence[int], staged: Mapping[int, Tensor], is_timed: bool) -> Plan:
        """Returns all the steps of a call, and the address of each buffer.

        Before the graph's steps, the ledger is zeroed and the `staged` device arguments are copied into the call's
        memory. After the graph's steps, each staged argument that the graph mutates is copied back. With `is_timed`,
        each of the graph's steps is paired with the op that its time is charged to.
        """
        lowered, ledger, before, after = self._lowered, self._ledger, list[Step](), list[Step]()
        if self._has_ledger:
            before.append(Clear(Tensor(ledger.report.address, DTYPES["u8"], (self._zeroed_bytes,), (1,))))
        for n, given in staged.items():
            # `own` is the contiguous copy in the call's memory, and `theirs` is the caller's array.
            own, theirs = (
                replace(Tensor.allocate(given.type), address=Address(lowered.externals[n])).as_reals,
                given.as_reals,
            )
            before.append(plan_elementwise(Formula(), own, [theirs]))
            if n in self._mutated and self._has_ledger:
                after.append(plan_elementwise(_COMMIT, theirs, [ledger.verdict.broadcast(own.shape), theirs, own]))
            elif n in self._mutated:
                after.append(plan_elementwise(Formula(), theirs, [own]))

        timed = ((op if is_timed else None, step) for op, step in zip(lowered.owners, lowered.steps, strict=True))
        starts = {buffer: start + offset for buffer, offset in self._offsets.items()} | {_ABSOLUTE: 0}
        starts |= {buffer: memory.address for buffer, memory in self._constants.items()}
        starts |= zip(lowered.externals, externals, strict=True)
        return [*((None, x) for x in before), *timed, *((None, x) for x in after)], starts

    def _queue(self, parts: Sequence[Part], seconds: defaultdict[Op, float] | None) -> None:
        """Queues the parts of a call. If `seconds` is given, each part's time is added to its op's entry.

        A part is a run of consecutive steps: the op that they belong to, and a function that queues them.
        """
        if seconds is None:
            for _, queue in parts:
                queue()
            return
        events = [self._device.event()]
        for _, queue in parts:
            queue()
            events.append(self._device.event())
        for (op, _), pair in zip(parts, itertools.pairwise(events), strict=True):
            if op:
                seconds[op] += self._device.seconds(*pair)

    def _tensor(self, array: Any) -> Tensor:
        return Tensor(Address(_ABSOLUTE, self._device.address(array)), array.dtype, array.shape, array.strides)

    def _require_usable(self, arrays: Sequence[Any], given: Mapping[int, Tensor]) -> None:
        """Raises `ArgumentError` for an argument of the wrong type or alignment, or one that is unsafe to write to.

        `given` has the arguments that are device arrays, by index.
        """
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
        """Holds the device for this thread, and turns a `MemoryError` into motune's `OutOfMemoryError`."""
        try:
            with self._device.in_use():
                yield
        except MemoryError as error:
            raise OutOfMemoryError(
                f"the GPU has not enough memory for {self.graph.name} ({error}); free some, or use smaller arrays"
            ) from None


def _consecutive_offsets(buffers: Sequence[Buffer], start: int) -> tuple[dict[Buffer, int], int]:
    """Lays out buffers one after another from the offset `start`, and returns their offsets and the end."""
    *offsets, end = itertools.accumulate((round_up(x.nbytes, _ALIGNMENT) for x in buffers), initial=start)
    return dict(zip(buffers, offsets, strict=True)), end


def _is_readable(x: Tensor) -> bool:
    """Returns whether a device argument has the layout that the kernels assume: C order, aligned for vector loads."""
    return x.is_dense and x.address.offset % VECTOR_BYTES == 0


def _error_of(stop: Op) -> CheckError:
    """Returns the exception for the check, product or `warn` op that set the verdict.

    A `warn` op fires when the guard predicts that an output misses the user's error budget. Like a product past its
    limits, it gives a `GuardAlarm`, so that the call is rerun at full precision. The CPU back end only warns in that
    case, since it has overwritten the arguments by then.
    """
    if isinstance(stop.operator, Check):
        return stop.operator.error()
    is_product = isinstance(stop.operator, MatMul)
    return GuardAlarm(
        "a product is past the limits of its guard" if is_product else "an output is predicted to miss the budget"
    )
