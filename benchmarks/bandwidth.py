"""How fast one core can read memory."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from motune.backends.arena import aligned_bytes
from motune.backends.cpu import Target
from motune.backends.cpu.tasks import CpuKernel
from motune.backends.llvm import jit
from motune.backends.llvm.emitter import CACHE_LINE, Emitter
from motune.backends.llvm.values import I64

#: Well past any cache.
BYTES = 256 << 20


@dataclass(frozen=True)
class _Read(CpuKernel):
    """`read(data)` goes through equal parts of it side by side."""

    parameters = 1
    streams: int

    def emit(self, e: Emitter) -> None:
        data, lanes, part = e.parameters[0].pointer(I64), CACHE_LINE // I64.itemsize, BYTES // self.streams
        total = e.variable(e.constant(0, I64, lanes))
        with e.range(0, part, CACHE_LINE) as offset:
            for stream in range(self.streams):
                data.offset(offset + stream * part + 1024).prefetch()
                total.value |= data.offset(offset + stream * part).load(lanes)
        data.store(total.value)


def readers() -> dict[str, Callable[[], object]]:
    """Ways to read `BYTES`. The fastest gives the bandwidth."""
    data = aligned_bytes(BYTES)
    data[:] = 1

    def read(code: jit.Code) -> None:
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(code.address)(data.ctypes.data)

    return {f"{n} streams": partial(read, jit.load(_Read(Target.named(None).isa, n))) for n in (1, 2, 4)}
