"""A GPU's few calls, on the CPU. A kernel's own body runs over its grid, and a product holds cuBLAS's rules."""

import ctypes
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from motune.backends.cpu.tasks import CpuKernel, Reader
from motune.backends.cuda.kernels import GridKernel
from motune.backends.llvm import jit
from motune.backends.llvm.values import I64
from motune.levels.tensor import to_tf32
from tests.backends.harness import HOST

#: The types of the operands and of the sums that `cublasGemmEx` takes together.
TYPES = {("float64",) * 2, ("float32",) * 2, ("float16", "float32"), ("bfloat16", "float32"), ("int8", "int32")}


@dataclass(frozen=True)
class Grid(CpuKernel):
    """It goes backwards, so that a thread that relies on an earlier one fails."""

    parameters = 1
    kernel: GridKernel

    def emit(self, e):
        count, *words = Reader(e, e.parameters[0].pointer(I64)).words(1 + self.kernel.words)
        with e.range(0, count) as number:
            self.kernel.emit_thread(e, count - 1 - number, iter(words))


class DeviceArray:
    """NumPy cannot see into it."""

    def __init__(self, shape, dtype):
        self.shape, self.dtype, self.flags = shape, np.dtype(dtype), SimpleNamespace(c_contiguous=True)
        self.nbytes = int(np.prod(shape)) * self.dtype.itemsize
        # NaN in every float type, so that padding which was never written shows.
        self.memory = np.full(self.nbytes + 256, 0xFF, np.uint8)
        self.address = self.memory.ctypes.data + -self.memory.ctypes.data % 256

    def __dlpack_device__(self):
        return 2, 0


class Double:
    description = "a test double"

    def __init__(self):
        self.kernels, self.gemms, self.copied, self.capacity = {}, [], 0, 1 << 30

    def empty(self, shape, dtype):
        if np.prod(shape) * dtype.itemsize > self.capacity:
            raise MemoryError("out of memory")
        return DeviceArray(shape, dtype)

    def borrow(self, array):
        return array

    def address(self, array):
        return array.address

    def copy(self, to, source, nbytes):
        self.copied += nbytes
        ctypes.memmove(to, source, nbytes)

    def launch(self, kernel, words):
        assert words[0] > 0
        assert len(words) == 1 + kernel.words <= 512
        code = self.kernels[kernel] = jit.load(Grid(HOST.isa, kernel))
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address)((ctypes.c_int64 * len(words))(*words))

    def gemm(self, call):
        self.gemms.append(call)
        assert call.a.dtype == call.b.dtype
        assert (call.a.dtype.name, call.c.dtype.name) in TYPES
        assert min(call.m, call.n, call.k, call.batch) > 0
        assert not call.c.is_transposed
        assert call.batch == 1 or call.c.stride
        if call.a.dtype.itemsize < 4:
            figures = [
                call.m,
                call.n,
                call.k,
                *(y for x in (call.a, call.b, call.c) for y in (x.data, x.leading, x.stride)),
            ]
            assert not np.remainder(figures, 16).any()
            assert call.a.dtype != np.int8 or (call.a.is_transposed, call.b.is_transposed) == (True, False)
        a, b, c = (
            matrices(*each, call.batch)
            for each in ((call.a, call.m, call.k), (call.b, call.k, call.n), (call.c, call.m, call.n))
        )
        assert not any(np.shares_memory(x, c) for x in (a, b))
        with np.errstate(all="ignore"):
            left, right = ((to_tf32(x.copy()) if call.is_tf32 else x).astype(float) for x in (a, b))
            c[...] = (left @ right).astype(np.int64) if c.dtype.kind == "i" else left @ right

    def event(self):
        return time.perf_counter()

    def seconds(self, start, end):
        return end - start


def matrices(x, rows, columns, batch):
    rows, columns = (columns, rows) if x.is_transposed else (rows, columns)
    assert x.leading >= rows
    assert x.data % x.dtype.itemsize == 0
    first = np.frombuffer((ctypes.c_char * x.dtype.itemsize).from_address(x.data), f"u{x.dtype.itemsize}")
    stored = as_strided(first, (batch, rows, columns), x.dtype.itemsize * np.array([x.stride, 1, x.leading]))
    return (stored.mT if x.is_transposed else stored).view(x.dtype)
