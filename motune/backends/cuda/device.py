"""A GPU, as the rest of the back end sees it. A subclass supplies the few calls that need CuPy."""

from __future__ import annotations

import contextlib
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from motune.backends.cuda.kernels import VECTOR_BYTES, Kernel
from motune.backends.cuda.libraries import Libraries
from motune.backends.cuda.steps import Clear, Launch, Step
from motune.backends.tensors import Address, Buffer
from motune.errors import TargetError
from motune.ir.types import DTYPES, Array, DType, Shape


@dataclass(frozen=True, eq=False)
class Memory:
    """An address that is valid while this object lives."""

    address: int
    array: Any


class Device(ABC):
    """Work is queued on one stream, and runs in order. An *array* is whatever the device's own library makes."""

    def __init__(self) -> None:
        self._lock, self._process = threading.RLock(), os.getpid()

    def require_own_process(self) -> None:
        if os.getpid() != self._process:
            raise TargetError(
                "this process was forked from one that had opened the GPU, and CUDA does not survive a fork; "
                "start workers with multiprocessing's 'spawn' or 'forkserver' method, or use threads"
            )

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps other threads off the device, and waits at the end for all that was queued, even after an error.

        Until then the caller must keep alive any array that it has borrowed.
        """
        self.require_own_process()
        with self._lock, self.selected():
            try:
                yield
            finally:
                self.wait()

    def run(self, steps: Iterable[Step], starts: Mapping[Buffer, int]) -> None:
        """Queues steps, given the address of each buffer."""

        def at(word: int | Address) -> int:
            return starts[word.buffer] + word.offset if isinstance(word, Address) else word

        for step in steps:
            match step:
                case Launch(kernel, blocks, words):
                    self.launch(kernel, blocks, [*map(at, words)])
                case Clear(target):
                    self.clear(at(target.address), target.type.nbytes)
                case _:
                    self._libraries.run(step, lambda x: at(x.address), self.stream)

    def allocate(self, nbytes: int) -> Memory:
        array = self.empty((nbytes,), DTYPES["u8"])
        return Memory(self.address(array), array)

    def upload(self, constant: Array) -> Memory:
        """With its strides as they are. The address is that of its first element, and is aligned for vectors."""
        low, high = byte_bounds(constant)
        before = constant.ctypes.data - low
        memory, padding = self.allocate(high - low + VECTOR_BYTES), -before % VECTOR_BYTES
        self.copy(memory.address + padding, low, high - low)
        return Memory(memory.address + padding + before, memory.array)

    def to_device(self, array: Array) -> Any:
        """A copy whose axes lie in the same order."""
        order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        dense = np.asarray(array.transpose(order), array.dtype.newbyteorder("="), order="C")
        with self.in_use():
            copy = self.empty(dense.shape, dense.dtype)
            self.copy(self.address(copy), dense.ctypes.data, dense.nbytes)
        return copy.transpose(np.argsort(order).tolist())

    def to_host(self, array: Any) -> Array:
        """The same the other way, for any strides."""
        reaches = [stride * (extent - 1) for extent, stride in zip(array.shape, array.strides, strict=True)]
        before, after = -sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0) + array.dtype.itemsize
        if 0 in array.shape:
            return np.empty(array.shape, array.dtype)
        span = np.empty(before + after, np.uint8)
        with self.in_use():
            self.copy(span.ctypes.data, self.address(array) - before, len(span))
        return np.array(np.ndarray(array.shape, array.dtype, span, before, array.strides))

    @cached_property
    def _libraries(self) -> Libraries:
        return Libraries(self.symbol, self.allocate)

    @property
    @abstractmethod
    def description(self) -> str: ...

    @abstractmethod
    def borrow(self, array: Any) -> Any:
        """The same memory as any array that has `__dlpack__`. The stream first waits for the array's producer."""

    @abstractmethod
    def address(self, array: Any) -> int: ...

    @abstractmethod
    def selected(self) -> AbstractContextManager[None]:
        """Makes it this thread's device, and turns its errors into `TargetError`s. The calls below need this."""

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Any:
        """It may be dropped while queued work still uses it. Raises `MemoryError` if there is no room."""

    @abstractmethod
    def copy(self, to: int, source: int, nbytes: int) -> None:
        """Either address may be the host's. That memory must then be left alone until after `wait`."""

    @abstractmethod
    def clear(self, address: int, nbytes: int) -> None: ...

    @abstractmethod
    def launch(self, kernel: Kernel, blocks: int, words: Sequence[int]) -> None: ...

    @property
    @abstractmethod
    def stream(self) -> int:
        """The handle of the stream that takes work now."""

    @abstractmethod
    def symbol(self, library: str, name: str) -> int:
        """The address of a function in one of NVIDIA's libraries."""

    @abstractmethod
    def record(self, queue: Callable[[], None]) -> Callable[[], None]:
        """Captures what `queue` queues as a CUDA graph, without running it. The result queues that graph."""

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def event(self) -> Any:
        """Recorded after all work so far."""

    @abstractmethod
    def seconds(self, start: Any, end: Any) -> float:
        """Waits for the second event."""
