"""Kernels whose threads are independent: none shares memory with another, or waits for one.

So a kernel is the work of one thread, and a test can run a whole grid in a loop on the CPU.
"""

from __future__ import annotations

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.machine import Machine
from motune.backends.llvm.module import Module, assembly
from motune.backends.llvm.values import I32, I64, Value

SYMBOL = "kernel"
BLOCK_THREADS = 256
#: The driver compiles this PTX for any later GPU too.
MACHINE = Machine("nvptx64-nvidia-cuda", "sm_80")


@dataclass(frozen=True)
class GridKernel(ABC):
    @property
    @abstractmethod
    def words(self) -> int:
        """How many it takes after the number of threads."""

    @abstractmethod
    def emit_thread(self, e: Emitter, index: Value, words: Iterator[Value]) -> None: ...


@functools.lru_cache(256)
def ptx(kernel: GridKernel) -> str:
    module = Module(MACHINE.triple)
    e = module.public(SYMBOL, [I64] * (1 + kernel.words), None, MACHINE)
    e.builder.function.calling_convention = "ptx_kernel"
    block, thread = (e.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32).cast(I64) for name in ("ctaid", "tid"))
    index, (count, *words) = block * BLOCK_THREADS + thread, e.parameters
    with e.when(index < count):
        kernel.emit_thread(e, index, iter(words))
    e.finish()
    return assembly(str(module))
