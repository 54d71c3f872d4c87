"""A GPU on the CPU. It replaces CuPy and NVIDIA's libraries, and all else of the back end runs as it would on a GPU.

A kernel's own body runs on `threads.c`, with only the instructions that a CPU lacks replaced. Work is done at once, but
what the host could see too early is held back until it waits.
"""

import contextlib
import ctypes
import functools
import itertools
import math
import subprocess
import tempfile
import time
import weakref
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from motune.backends.cpu.tasks import CpuKernel
from motune.backends.cuda.device import Device
from motune.backends.cuda.kernels import MOST_WORDS, Block, Kernel
from motune.backends.llvm import jit
from motune.backends.llvm.values import I32, I64, Value
from tests.backends.cuda.nvidia import Nvidia
from tests.backends.harness import HOST, at_page_end

#: The words of `struct thread`.
FIELDS = ["tid", "ctaid", "nctaid", "bits", "distance", "misaligned", "words", "shared", "pause"]
FAULTS = [None, "the threads of a block or a warp wait at different places", "a vector is not aligned"]
SHARED_BYTES, ALIGNMENT = 48 << 10, 256
MAIN_STREAM, CAPTURING_STREAM = 0x100, 0x200


@functools.cache
def scheduler():
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("threads.c"), Path(folder, "threads.so")
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", "-fcf-protection=none", source, "-o", library], check=True)
        run = ctypes.PyDLL(library).run_grid
    run.argtypes = ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p, ctypes.c_int
    return run


class CpuBlock(Block):
    def __init__(self, e, count):
        self._record, self._places, self._used = e.parameters[0].pointer(I64), itertools.count(1), 0
        words = self._field("words").load().pointer(I64)
        super().__init__(e, [words[n] for n in range(count)])

    def _field(self, name):
        return self._record + FIELDS.index(name)

    def register(self, name):
        return self._field(name).load()

    def memory(self, address, dtype):
        return address.pointer(dtype)

    def shared(self, dtype, count):
        start, self._used = self._used, self._used + -(-count * dtype.itemsize // 16) * 16
        assert self._used <= SHARED_BYTES
        return self._field("shared").load().pointer(dtype).offset(start)

    def alignment(self, pointer, lanes):
        self._field("misaligned")[0] |= pointer.address & (super().alignment(pointer, lanes) - 1)
        return 1

    def barrier(self):
        self.e.invoke(self._field("pause").load(), next(self._places))

    def fence(self):
        """One block runs at a time."""

    def exchange(self, bits, distance):
        self._field("bits")[0], self._field("distance")[0] = bits.cast(I64), distance
        self.e.invoke(self._field("pause").load(), -next(self._places))
        return self._field("bits").load().cast(I32)


def ptx_abs(x, usual=Value.__abs__):
    """PTX does not clear the sign of a NaN."""
    return (x != x).select(x, usual(x))


@dataclass(frozen=True)
class OnCpu(CpuKernel):
    parameters = 1
    kernel: Kernel
    words: int

    def emit(self, e):
        with mock.patch.object(Value, "__abs__", ptx_abs):
            self.kernel.emit(block := CpuBlock(e, self.words))
        assert next(block.unread, None) is None, "the kernel leaves words unread"


class DeviceArray:
    """NumPy cannot see into it. `view` shows a test its elements."""

    def __init__(self, shape=(), dtype=float, view=None, owner=None):
        self.view, self._owner = np.zeros(shape, dtype) if view is None else view, owner
        self.shape, self.dtype, self.strides, self.nbytes = (
            getattr(self.view, name) for name in ("shape", "dtype", "strides", "nbytes")
        )

    def __getitem__(self, index):
        return DeviceArray(view=self.view[index], owner=self)

    def transpose(self, axes):
        return DeviceArray(view=self.view.transpose(axes), owner=self)

    def __dlpack_device__(self):
        return 2, 0


class Double(Device):
    description = "a test double"

    def __init__(self):
        super().__init__()
        self.nvidia, self.capacity = Nvidia(self), 1 << 30
        #: Each kernel that was launched, with its number of words.
        self.kernels = {}
        #: The names of the kernels and of the libraries' routines that ran, and how often the host queued something.
        self.launches, self.submissions = [], 0
        #: How often the host had to wait for the GPU, and the bytes that it sent and fetched.
        self.stalls = self.uploaded = self.downloaded = 0
        #: Whether a borrowed array was given back while queued work might still read it.
        self.released_early = False
        self._is_busy, self._is_selected, self._captured, self._downloads = False, False, None, []
        self._spans, self._free = [], defaultdict(list)

    def count(self, run):
        """The launches of one call, with the other counts started afresh."""
        self.launches = []
        self.submissions = self.stalls = self.uploaded = self.downloaded = 0
        run()
        return self.launches

    def queue(self, name, work, stream):
        assert self._is_selected
        assert stream == self.stream
        if self._captured is None:
            self.submissions += 1
            self._perform([(name, work)])
        else:
            self._captured.append((name, work))

    def _perform(self, works):
        self._is_busy = True
        for name, work in works:
            self.launches += filter(None, [name])
            work()

    def borrow(self, array):
        def release():
            self.released_early |= self._is_busy

        weakref.finalize(borrowed := array[...], release)
        return borrowed

    def address(self, array):
        return array.view.ctypes.data

    @contextlib.contextmanager
    def selected(self):
        before, self._is_selected = self._is_selected, True
        try:
            yield
        finally:
            self._is_selected = before

    def empty(self, shape, dtype):
        """From a pool, as CuPy's are."""
        assert self._is_selected
        assert self._captured is None
        if (nbytes := math.prod(shape) * dtype.itemsize) > self.capacity:
            raise MemoryError("out of memory")
        if not (free := self._free[size := -(-max(nbytes, 1) // ALIGNMENT) * ALIGNMENT]):
            free.append(at_page_end(np.zeros(size, np.uint8)))
            self._spans.append(range(free[0].ctypes.data, free[0].ctypes.data + size))
        # NaN in every float type, so that what was never written shows.
        (memory := free.pop()).fill(0xFF)
        weakref.finalize(array := DeviceArray(view=memory[:nbytes].view(dtype).reshape(shape)), free.append, memory)
        return array

    def copy(self, to, source, nbytes):
        assert self._is_selected
        assert self._captured is None
        if any(to in span for span in self._spans):
            self.uploaded += nbytes
            ctypes.memmove(to, source, nbytes)
        else:
            # A copy to pageable memory may itself hold the host until the stream has come so far.
            self.downloaded += nbytes
            self._downloads.append((to, ctypes.string_at(source, nbytes)))
            self._stall()

    def clear(self, address, nbytes):
        self.queue(None, functools.partial(ctypes.memset, address, 0, nbytes), self.stream)

    def launch(self, kernel, blocks, words):
        assert 0 < blocks < 2**31
        assert len(words) <= MOST_WORDS
        assert self._captured is None or (kernel, len(words)) in self.kernels, "a kernel is loaded during a capture"
        code = self.kernels[kernel, len(words)] = jit.load(OnCpu(HOST.isa, kernel, len(words)))
        copied = np.array(words, np.int64)

        def run():
            fault = FAULTS[scheduler()(code.address, blocks, copied.ctypes.data, len(self.launches) % 2)]
            assert not fault, f"in {kernel}, {fault}"

        self.queue(str(kernel), run, self.stream)

    @property
    def stream(self):
        return MAIN_STREAM if self._captured is None else CAPTURING_STREAM

    def symbol(self, library, name):
        return self.nvidia.symbol(library, name)

    def record(self, queue):
        self._captured = works = []
        try:
            queue()
        finally:
            self._captured = None
        return functools.partial(self.queue, None, functools.partial(self._perform, works), MAIN_STREAM)

    def wait(self):
        self._stall()
        for to, data in self._downloads:
            ctypes.memmove(to, data, len(data))
        self._downloads.clear()
        self.nvidia.raise_failure()

    def _stall(self):
        self.stalls, self._is_busy = self.stalls + self._is_busy, False

    def event(self):
        return time.perf_counter()

    def seconds(self, start, end):
        return end - start
