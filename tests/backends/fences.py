"""Runs programs with each buffer against a page that faults: arguments, results, constants and temporaries.

A stray access ends the process, and pytest's fault handler names the test.
"""

import contextlib
import ctypes
import functools
import mmap
from dataclasses import replace
from unittest import mock

import numpy as np
from numpy.lib.array_utils import byte_bounds

from motune.backends.arena import ALIGNMENT, round_up
from motune.backends.cpu import executable, runner
from motune.backends.cpu.encoding import encode
from motune.backends.cpu.gemm import operands
from motune.backends.cpu.schedule import STOP_FLAG
from motune.backends.llvm.module import Kernel
from motune.backends.tensors import Address, Buffer
from motune.ir.sizes import substituted

LIBC = ctypes.CDLL(None)


def fenced(array, at_end):
    """A copy with the same strides. The page after its last byte faults, or the one before its first."""
    low, high = byte_bounds(array)
    inner = round_up(high - low, mmap.PAGESIZE)
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * mmap.PAGESIZE), np.uint8)
    for page in (0, mmap.PAGESIZE + inner):
        assert LIBC.mprotect(ctypes.c_void_p(memory.ctypes.data + page), mmap.PAGESIZE, 0) == 0
    start = mmap.PAGESIZE + (inner - (high - low)) * at_end
    ctypes.memmove(memory.ctypes.data + start, low, high - low)
    return np.ndarray(array.shape, array.dtype, memory, start + array.ctypes.data - low, array.strides)


@contextlib.contextmanager
def fences(at_end):
    """A context in which programs run on fenced memory alone. It gives the set of their kernels."""
    fence, kernels, lengths = functools.partial(fenced, at_end=at_end), set(), {}

    def aligned(nbytes):
        return fence(np.zeros(round_up(nbytes, ALIGNMENT), np.uint8))

    def encode_without_arena(steps, externals):
        buffers = {word.buffer for step in steps for word in step.words if isinstance(word, Address)}
        temporaries = [each for each in buffers - {*externals, STOP_FLAG.buffer} if each.data is None]
        schedule = encode(steps, [*externals, *temporaries])
        kernels.update(each for each in schedule.residents if isinstance(each, Kernel))
        residents = tuple(replace(x, data=fence(x.data)) if isinstance(x, Buffer) else x for x in schedule.residents)
        lengths[id(schedule.code)] = tuple(each.nbytes for each in temporaries)
        return replace(schedule, residents=residents)

    class Runner(runner.Runner):
        def __init__(self, schedule, threads, cells=0, sizes=None, memory=None):
            super().__init__(schedule, threads, cells, sizes)
            self.lengths, self.names = lengths[id(schedule.code)], sizes.names if sizes else []

        def run(self, externals, on_stop=None, call_index=0, clock=None, on_end=None, always=False, sizes=()):
            copies = [*map(fence, externals)]
            temporaries = (
                aligned(max(n, 0)) for n in substituted(self.lengths, dict(zip(self.names, sizes, strict=True)))
            )
            super().run([*copies, *temporaries], on_stop, call_index, clock, on_end, always, sizes)
            for external, copy in zip(externals, copies, strict=True):
                if external.flags.writeable:
                    external[...] = copy

    with (
        mock.patch.multiple(executable, encode=encode_without_arena, Runner=Runner),
        mock.patch.multiple(operands, encode=encode_without_arena, Runner=Runner),
        mock.patch.object(runner, "aligned_bytes", aligned),
    ):
        yield kernels
