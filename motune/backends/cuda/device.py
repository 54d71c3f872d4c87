"""Defines `Device`, the interface through which the CUDA back end allocates, copies and runs work on a GPU.

The abstract methods are the few calls that need CuPy. `cupy_device.py` implements them for a real GPU, and the tests
implement them on the CPU. A *step* is one kernel launch, memset or library call of a compiled program.
"""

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
    """An allocation on the device. `address` stays valid while this object lives, since `array` owns the memory."""

    address: int
    array: Any


class Device(ABC):
    """A GPU on which work is queued on one stream, and runs in order.

    An `array` whose type is `Any` is a device array of the implementation's library, such as CuPy's.
    """

    def __init__(self) -> None:
        self._lock, self._process = threading.RLock(), os.getpid()

    def require_own_process(self) -> None:
        """Raises `TargetError` in a process that was forked after the device was opened."""
        if os.getpid() != self._process:
            raise TargetError(
                "this process was forked from one that had opened the GPU, and CUDA does not survive a fork; "
                "start workers with multiprocessing's 'spawn' or 'forkserver' method, or use threads"
            )

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Locks and selects the device for this thread, and on exit waits for all queued work, even after an error.

        Any array from `borrow` must be kept alive until the `with` block has ended.
        """
        self.require_own_process()
        with self._lock, self.selected():
            try:
                yield
            finally:
                self.wait()

    def run(self, steps: Iterable[Step], starts: Mapping[Buffer, int]) -> None:
        """Queues the steps. `starts` gives the device address of each buffer that they use."""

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
        """Queues a copy of a host array to new device memory, keeping its strides.

        The returned address is that of the array's first element, and is aligned for vector loads.
        """
        low, high = byte_bounds(constant)
        # With negative strides, the first element lies `before` bytes past the array's lowest address.
        before = constant.ctypes.data - low
        memory, padding = self.allocate(high - low + VECTOR_BYTES), -before % VECTOR_BYTES
        self.copy(memory.address + padding, low, high - low)
        return Memory(memory.address + padding + before, memory.array)

    def to_device(self, array: Array) -> Any:
        """Returns a contiguous device copy of a host array, with its axes in the same order in memory."""
        order = sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))
        dense = np.asarray(array.transpose(order), array.dtype.newbyteorder("="), order="C")
        with self.in_use():
            copy = self.empty(dense.shape, dense.dtype)
            self.copy(self.address(copy), dense.ctypes.data, dense.nbytes)
        return copy.transpose(np.argsort(order).tolist())

    def to_host(self, array: Any) -> Array:
        """Returns a host copy of a device array, which may have any strides."""
        # The whole byte range that the array spans is copied: `before` bytes below its first element, `after` from it.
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
    def description(self) -> str:
        """The GPU's name, architecture and memory size, for messages."""

    @abstractmethod
    def borrow(self, array: Any) -> Any:
        """Wraps any device array that has `__dlpack__`, without a copy.

        Work that is queued afterwards waits for the work that produces the array.
        """

    @abstractmethod
    def address(self, array: Any) -> int:
        """Returns the address of a device array's first element."""

    @abstractmethod
    def selected(self) -> AbstractContextManager[None]:
        """Returns a context that makes this the thread's current device, and turns CUDA errors into `TargetError`s.

        The methods below must be called inside it.
        """

    @abstractmethod
    def empty(self, shape: Shape, dtype: DType) -> Any:
        """Allocates an uninitialised device array, or raises `MemoryError`.

        The array may be dropped while queued work still uses it.
        """

    @abstractmethod
    def copy(self, to: int, source: int, nbytes: int) -> None:
        """Queues a copy. Either address may be in host memory, which must then be left alone until `wait`."""

    @abstractmethod
    def clear(self, address: int, nbytes: int) -> None:
        """Queues a memset to zero."""

    @abstractmethod
    def launch(self, kernel: Kernel, blocks: int, words: Sequence[int]) -> None:
        """Queues a kernel on a grid of `blocks` thread blocks. `words` are its 64-bit arguments."""

    @property
    @abstractmethod
    def stream(self) -> int:
        """The handle of the stream on which work is currently queued."""

    @abstractmethod
    def symbol(self, library: str, name: str) -> int:
        """Returns the address of a function in one of NVIDIA's libraries."""

    @abstractmethod
    def record(self, queue: Callable[[], None]) -> Callable[[], None]:
        """Calls `queue`, captures its work as a CUDA graph without running it, and returns the graph's launcher."""

    @abstractmethod
    def wait(self) -> None:
        """Blocks until all queued work has finished."""

    @abstractmethod
    def event(self) -> Any:
        """Records and returns a timing event, after all the work that is queued so far."""

    @abstractmethod
    def seconds(self, start: Any, end: Any) -> float:
        """Waits for the event `end`, and returns the time between the two events."""
