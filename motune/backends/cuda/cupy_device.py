"""A real GPU, through CuPy. Only this module imports it."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import runtime

from motune.backends.cuda.device import Gemm, Matrix
from motune.backends.cuda.kernels import BLOCK_THREADS, SYMBOL, GridKernel, ptx
from motune.errors import TargetError
from motune.ir.types import DType, Shape

#: The values of `cudaDataType`, and of `cublasComputeType_t` by the type of the sums.
_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "int8": 3, "int32": 10, "bfloat16": 14}
_COMPUTE_TYPES, _COMPUTE_TF32 = {"float32": 68, "float64": 70, "int32": 72}, 77
_DEFAULT_ALGORITHM = -1
#: Ampere's, the first with TF32 and BF16.
_LEAST_MAJOR = 8


class CupyDevice:
    def __init__(self) -> None:
        try:
            self._device = cupy.cuda.Device()
            self._properties = runtime.getDeviceProperties(self._device.id)
            from cupy.cuda import cublas

            self._cublas = cublas
            cupy.cuda.device.get_cublas_handle()
        except (RuntimeError, ImportError, OSError) as error:
            raise TargetError(
                f"the target cuda has no GPU to run on ({error}); it needs an NVIDIA GPU, its driver and cuBLAS"
            ) from None
        if self._properties["major"] < _LEAST_MAJOR:
            raise TargetError(f"the GPU is {self.description}, and motune needs sm_{_LEAST_MAJOR}0; tune for the CPU")
        self._function = functools.cache(self._load)

    @property
    def description(self) -> str:
        name, major, minor, size = (self._properties[key] for key in ("name", "major", "minor", "totalGlobalMem"))
        return f"{name.decode()}, sm_{major}{minor}, {size / 2**30:.0f} GiB"

    def empty(self, shape: Shape, dtype: DType) -> Any:
        with self._device:
            return cupy.empty(shape, dtype)

    def borrow(self, array: Any) -> Any:
        borrowed = cupy.from_dlpack(array)
        if borrowed.device.id != self._device.id:
            raise TargetError(f"an array is on GPU {borrowed.device.id}, and motune runs on {self._device.id}; move it")
        return borrowed

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def copy(self, to: int, source: int, nbytes: int) -> None:
        with self._device:
            stream = cupy.cuda.get_current_stream()
            runtime.memcpyAsync(to, source, nbytes, runtime.memcpyDefault, stream.ptr)
            stream.synchronize()

    def launch(self, kernel: GridKernel, words: Sequence[int]) -> None:
        with self._device:
            blocks = -(-words[0] // BLOCK_THREADS)
            self._function(kernel)((blocks,), (BLOCK_THREADS,), tuple(map(np.int64, words)))

    def gemm(self, call: Gemm[int]) -> None:
        def operand(x: Matrix[int]) -> tuple[int, int, int, int]:
            return x.data, _DATA_TYPES[x.dtype.name], x.leading, x.stride

        cublas, (one, zero) = self._cublas, (np.array(x, call.c.dtype) for x in (1, 0))
        operations = (cublas.CUBLAS_OP_T if x.is_transposed else cublas.CUBLAS_OP_N for x in (call.a, call.b))
        compute = _COMPUTE_TF32 if call.is_tf32 else _COMPUTE_TYPES[call.c.dtype.name]
        with self._device:
            # CuPy leaves the handle in the default math mode, in which float32 never becomes TF32 unasked.
            cublas.gemmStridedBatchedEx(
                *(cupy.cuda.device.get_cublas_handle(), *operations, call.m, call.n, call.k),
                *(one.ctypes.data, *operand(call.a), *operand(call.b), zero.ctypes.data, *operand(call.c)),
                *(call.batch, compute, _DEFAULT_ALGORITHM),
            )

    def event(self) -> Any:
        with self._device:
            (event := cupy.cuda.Event()).record()
        return event

    def seconds(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(cupy.cuda.get_elapsed_time(start, end)) / 1e3

    def _load(self, kernel: GridKernel) -> Any:
        module = cupy.cuda.function.Module()
        module.load(ptx(kernel).encode())
        return module.get_function(SYMBOL)
