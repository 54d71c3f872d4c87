"""Defines the base class of GPU kernels and the thread-block primitives that they use, and compiles them to PTX.

A kernel is a frozen dataclass that emits the LLVM IR of one thread. It takes its addresses and sizes at run time, as
64-bit arguments called *words*, so one compiled kernel serves many shapes. Every block has `THREADS` threads.
"""

from __future__ import annotations

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from llvmlite import ir

from motune.backends.llvm.emitter import Emitter, Index
from motune.backends.llvm.machine import Machine
from motune.backends.llvm.module import Module, assembly
from motune.backends.llvm.values import I32, I64, POINTER, U8, Operand, Pointer, Value, integer_like, llvm_type
from motune.ir.types import DType

SYMBOL = "kernel"
THREADS, WARP = 256, 32
#: The widest load or store, in bytes. Every buffer starts at a multiple of this.
VECTOR_BYTES = 16
#: The most words that a kernel can take, since its parameters are limited to 4 KiB.
MOST_WORDS = 512
#: PTX is generated for Ampere. The driver compiles it for any later GPU too.
MACHINE = Machine("nvptx64-nvidia-cuda", "sm_80")
#: NVPTX's address spaces.
_GLOBAL, _SHARED = 1, 3


@dataclass(frozen=True)
class Kernel(ABC):
    """The description of one GPU kernel. Equal instances share their compiled code."""

    @abstractmethod
    def emit(self, block: Block) -> None:
        """Emits the code of one thread."""

    def __str__(self) -> str:
        return type(self).__name__.lower()


class Block:
    """The interface through which a kernel emits one thread's code: arguments, memory, and block-wide operations.

    `words` and `pointer` consume the kernel's arguments in order, so a kernel must call them in the order in which its
    launch lists the words. All threads of a block must reach each `barrier`, `shuffle` and `reduce` together.
    """

    def __init__(self, e: Emitter, words: Iterable[Value]) -> None:
        self.e, self.unread = e, iter(words)
        #: The thread's number in its block, the block's number in the grid, and how many blocks there are.
        self.thread, self.index, self.count = map(self.register, ("tid", "ctaid", "nctaid"))

    def words(self, count: int) -> list[Value]:
        """Consumes and returns the kernel's next `count` arguments."""
        return list(itertools.islice(self.unread, count))

    def pointer(self, dtype: DType) -> Pointer:
        """Consumes the kernel's next argument, and returns it as a pointer to global memory."""
        return self.memory(next(self.unread), dtype)

    def grid(self, count: Value, lanes: int = 1) -> AbstractContextManager[Value]:
        """Emits a grid-stride loop that shares `count` elements among all threads of the grid, `lanes` at a time."""
        return self.e.range((self.index * THREADS + self.thread) * lanes, count, self.count * (THREADS * lanes))

    def spread(self, start: Index, stop: Index) -> AbstractContextManager[Value]:
        """Emits a loop that shares a range of indices among the threads of this block."""
        return self.e.range(self.thread + start, stop, THREADS)

    def load(self, pointer: Pointer, lanes: int) -> Value:
        """Loads a vector in one access. It must be aligned to its size, or to `VECTOR_BYTES` if that is less."""
        return pointer.load(lanes, align=self.alignment(pointer, lanes))

    def store(self, pointer: Pointer, vector: Value) -> None:
        """Stores a vector in one access, with the same alignment as `load` requires."""
        pointer.store(vector, align=self.alignment(pointer, vector.lanes))

    def alignment(self, pointer: Pointer, lanes: int) -> int:
        return min(pointer.dtype.itemsize * lanes, VECTOR_BYTES)

    def atomic(self, operation: str, pointer: Pointer, operand: Operand) -> Value:
        """Emits an `atomicrmw` with relaxed ordering, and returns the old value."""
        builder, value = self.e.builder, self.e.constant(0, pointer.dtype).like(operand)
        return Value(builder, builder.atomic_rmw(operation, pointer.llvm, value.llvm, "monotonic"), value.dtype)

    def reduce(self, value: Value, combine: Callable[[Value, Value], Value], team: int = THREADS) -> Value:
        """Reduces a scalar over each group of `team` neighbouring threads, and gives each thread its group's result.

        The order of the operations is fixed, so a float sum is the same in every run.
        """
        for stage in range(min(team, WARP).bit_length() - 1):
            value = combine(value, self.shuffle(value, 1 << stage))
        if team <= WARP:
            return value
        # Shuffles work only within a warp, so a larger team combines its warps' totals through shared memory.
        totals, warps = self.shared(value.dtype, THREADS // WARP), team // WARP
        with self.e.when(self.thread % WARP == 0):
            totals[self.thread // WARP] = value
        self.barrier()
        value = functools.reduce(combine, (totals[self.thread // team * warps + n] for n in range(warps)))
        self.barrier()
        return value

    def shuffle(self, value: Value, distance: int) -> Value:
        """Returns `value` from the thread of this warp whose number is this thread's xor `distance`."""
        bits = value.view(integer_like(value.dtype)) if value.dtype.kind == "f" else value
        # The instruction moves 32 bits, so a 64-bit value takes two exchanges.
        moved = self.exchange(bits.cast(I32), distance).cast(I64) & 0xFFFF_FFFF
        if value.dtype.itemsize == I64.itemsize:
            moved |= self.exchange((bits >> 32).cast(I32), distance).cast(I64) << 32
        return moved.cast(bits.dtype).view(value.dtype)

    # The methods below emit GPU-only instructions. The tests override them to run kernels on a CPU.

    def register(self, name: str) -> Value:
        """Reads the x component of a special register, such as `tid`."""
        return self.e.call(f"llvm.nvvm.read.ptx.sreg.{name}.x", I32).cast(I64)

    def memory(self, address: Value, dtype: DType) -> Pointer:
        """Converts an integer address to a pointer to global memory."""
        builder = self.e.builder
        return Pointer(
            builder,
            builder.addrspacecast(builder.inttoptr(address.llvm, ir.PointerType(addrspace=_GLOBAL)), POINTER),
            dtype,
        )

    def shared(self, dtype: DType, count: int) -> Pointer:
        """Allocates an uninitialised array in the block's shared memory."""
        module, builder = self.e.module, self.e.builder
        type = ir.ArrayType(llvm_type(U8), count * dtype.itemsize)
        variable = ir.GlobalVariable(module, type, module.get_unique_name("shared"), addrspace=_SHARED)
        variable.initializer, variable.linkage, variable.align = type(ir.Undefined), "internal", VECTOR_BYTES
        return Pointer(builder, builder.addrspacecast(variable, POINTER), dtype)

    def barrier(self) -> None:
        """Waits for the block's other threads, and makes their earlier stores visible."""
        self.e.procedure("llvm.nvvm.barrier.cta.sync.aligned.all", self.e.constant(0, I32))

    def fence(self) -> None:
        """Emits a memory fence, so that the threads of other blocks see this thread's accesses in order."""
        self.e.procedure("llvm.nvvm.membar.gl")

    def exchange(self, bits: Value, distance: int) -> Value:
        """Emits the butterfly shuffle of one int32, on which `shuffle` is built."""
        all_threads, other, last = (self.e.constant(number, I32) for number in (-1, distance, WARP - 1))
        return self.e.call("llvm.nvvm.shfl.sync.bfly.i32", I32, all_threads, bits, other, last)


@functools.lru_cache(1024)
def ptx(kernel: Kernel, words: int) -> str:
    """Compiles a kernel that takes `words` arguments, and returns its PTX."""
    module = Module(MACHINE.triple)
    e = module.public(SYMBOL, [I64] * words, None, MACHINE)
    e.builder.function.calling_convention = "ptx_kernel"
    # Unless it knows the block's size, the assembler may use more registers than a block of `THREADS` threads can have.
    e.builder.function.attributes.update([f'"nvvm.reqntid"="{THREADS}"'])
    kernel.emit(Block(e, e.parameters))
    e.finish()
    return assembly(str(module))
