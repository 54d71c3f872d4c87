"""Implements the CUDA back end's `Device` interface for a real GPU, through CuPy.

Only this module imports CuPy, and `target.py` imports it when a GPU is first needed. Work is queued on CuPy's current
stream. `device.py` documents the methods.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cupy
import numpy as np
from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib
from cupy.cuda import driver, runtime

from motune.backends.cuda.device import Device
from motune.backends.cuda.kernels import SYMBOL, THREADS, Kernel, ptx
from motune.errors import ArgumentError, TargetError
from motune.ir.types import DType, Shape

#: The lowest supported major compute capability. 8 is Ampere, the first architecture with TF32 and BF16.
_LEAST_MAJOR = 8


class CupyDevice(Device):
    """The process's current GPU. Creating one raises `TargetError` if there is none, or if it is too old."""

    def __init__(self) -> None:
        super().__init__()
        try:
            self._device = cupy.cuda.Device()
            self._properties = runtime.getDeviceProperties(self._device.id)
        except RuntimeError as error:
            raise TargetError(
                f"the target cuda has no GPU to run on ({error}); it needs an NVIDIA GPU and its driver"
            ) from None
        if self._properties["major"] < _LEAST_MAJOR:
            raise TargetError(f"the GPU is {self.description}, and motune needs sm_{_LEAST_MAJOR}0; tune for the CPU")
        self._function = functools.cache(_load)

    @property
    def description(self) -> str:
        name, major, minor, size = (self._properties[key] for key in ("name", "major", "minor", "totalGlobalMem"))
        return f"{name.decode()}, sm_{major}{minor}, {size / 2**30:.0f} GiB"

    def borrow(self, array: Any) -> Any:
        try:
            borrowed = cupy.from_dlpack(array)
        except (BufferError, RuntimeError, TypeError) as error:
            raise ArgumentError(
                f"an argument on the GPU cannot be read through DLPack ({error}); pass a plain copy"
            ) from None
        if borrowed.device.id != self._device.id:
            raise TargetError(f"an array is on GPU {borrowed.device.id}, and motune runs on {self._device.id}; move it")
        return borrowed

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    @contextlib.contextmanager
    def selected(self) -> Iterator[None]:
        try:
            with self._device:
                yield
        except (runtime.CUDARuntimeError, driver.CUDADriverError) as error:
            raise TargetError(
                f"the GPU reports an error ({error}); its state may be lost, so start the process again"
            ) from None

    def empty(self, shape: Shape, dtype: DType) -> Any:
        return cupy.empty(shape, dtype)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        if nbytes:
            runtime.memcpyAsync(to, source, nbytes, runtime.memcpyDefault, self.stream)

    def clear(self, address: int, nbytes: int) -> None:
        runtime.memsetAsync(address, 0, nbytes, self.stream)

    def launch(self, kernel: Kernel, blocks: int, words: Sequence[int]) -> None:
        self._function(kernel, len(words))((blocks,), (THREADS,), tuple(map(np.int64, words)))

    @property
    def stream(self) -> int:
        return int(cupy.cuda.get_current_stream().ptr)

    def symbol(self, library: str, name: str) -> int:
        try:
            function = ctypes.CDLL(load_nvidia_dynamic_lib(library).abs_path)[name]
        except DynamicLibNotFoundError:
            raise TargetError(
                f"the target cuda needs NVIDIA's library {library}; install the CUDA toolkit, or motune's extra for it"
            ) from None
        return ctypes.cast(function, ctypes.c_void_p).value or 0

    def record(self, queue: Callable[[], None]) -> Callable[[], None]:
        # The current stream is restored by hand. Leaving a `with stream:` block would restore the stream of the
        # enclosing `with`, and so lose a stream that the user had selected with `Stream.use`.
        current, stream = cupy.cuda.get_current_stream(), self._capturing_stream
        stream.use()
        try:
            stream.begin_capture()
            try:
                queue()
            finally:
                graph = stream.end_capture()
        finally:
            current.use()
        launch: Callable[[], None] = graph.launch
        return launch

    @functools.cached_property
    def _capturing_stream(self) -> Any:
        """The non-blocking stream on which CUDA graphs are captured.

        The default stream cannot be captured, and capturing a blocking stream would make the work that other threads
        queue on the default stream fail.
        """
        return cupy.cuda.Stream(non_blocking=True)

    def wait(self) -> None:
        cupy.cuda.get_current_stream().synchronize()

    def event(self) -> Any:
        return cupy.cuda.get_current_stream().record()

    def seconds(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3


def _load(kernel: Kernel, words: int) -> Any:
    """Compiles a kernel with `words` 64-bit parameters to PTX, loads it, and returns CuPy's function for it."""
    module = cupy.cuda.function.Module()
    module.load(ptx(kernel, words).encode())
    return module.get_function(SYMBOL)
