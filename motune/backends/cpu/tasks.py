"""Defines the base classes of CPU kernels, and the calling convention by which a kernel gets its arguments.

A compiled program is a list of *steps*, and a step is a set of independent *tasks*. Its kernel runs one task, and reads
everything else from a *record* of 64-bit words: sizes, strides in bytes, and addresses of data or of other kernels. A
record is a generic named tuple, filled with `Word`s at compile time and with emitted LLVM values when the kernel reads
it, so the planner and the kernel share one declaration. A *walk* is a part of a record that lists the extents and
strides of any number of axes.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from motune.backends.cpu.isa import Isa
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.machine import Machine
from motune.backends.llvm.module import Kernel
from motune.backends.llvm.values import I64, Pointer, Value
from motune.backends.tensors import Address, Tensor
from motune.ir.sizes import Size
from motune.ir.strides import Axis, axes_of, merge_axes


@dataclass(frozen=True)
class Pick:
    """The address of one of several kernels, by an index that is known only at run time."""

    index: int
    options: tuple[Kernel, ...]


#: One word of a record, as it is known at compile time. An `int` may be a symbolic `Size`.
Word = int | Address | Kernel | Pick
#: The type of a record's fields: `Word` at compile time, or `Value` inside a kernel.
W = TypeVar("W")
Record = TypeVar("Record", bound=tuple[Any, ...])


@dataclass(frozen=True)
class CpuKernel(Kernel):
    """A generated function for one instruction set."""

    isa: Isa

    @property
    def machine(self) -> Machine:
        return self.isa.machine


@dataclass(frozen=True)
class BaselineKernel(Kernel):
    """A generated function of the runtime, which every CPU of an architecture can run."""

    baseline: Machine

    @property
    def machine(self) -> Machine:
        return self.baseline


@dataclass(frozen=True)
class Task:
    """The arguments that a kernel gets for one task, beside the record."""

    index: Value
    #: The task of this step that the same thread ran last, or −1. A kernel can reuse what that task left in the scratch
    #: memory.
    previous: Value
    #: The address of this thread's private memory.
    scratch: Value


@dataclass(frozen=True)
class TaskKernel(CpuKernel):
    """A kernel that a step can run, as `kernel(record, index, previous, scratch)`."""

    parameters = 4

    def __str__(self) -> str:
        """Returns the name by which a listing of the steps shows the kernel."""
        return type(self).__name__.lower()

    def emit(self, e: Emitter) -> None:
        record, *task = e.parameters
        self.emit_task(e, Reader(e, record.pointer(I64)), Task(*task))

    @abstractmethod
    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        """Emits the code for one task."""


def pick(index: int, options: Sequence[Kernel]) -> Word:
    """Returns `options[index]`, or a `Pick` if the index is symbolic."""
    return Pick(index, tuple(options)) if type(index) is Size else options[index]


def split_index(index: Value, extent: Value, tile: Value) -> tuple[Value, Value, Value]:
    """Decodes a task's flat index, whose innermost part numbers the tiles of an axis of `extent` elements.

    Returns the index over the outer axes, and the tile's start and length. For an extent of 10 in tiles of 4, index 5
    gives (1, 8, 2).
    """
    tiles = (extent + tile - 1) // tile
    start = index % tiles * tile
    return index // tiles, start, tile.min(extent - start)


def walk_words(axes: Sequence[Axis]) -> Iterator[Word]:
    """Yields a walk, for `Reader.walk`: the rank, and then each axis's extent and strides, innermost first."""
    yield len(axes)
    for axis in reversed(axes):
        yield axis.extent
        yield from axis.strides


def batch_words(*matrices: Tensor) -> Iterator[Word]:
    """Yields a walk over the batch axes, which are all but the last two. The tensors must agree in their extents."""
    return walk_words(merge_axes(axes_of(matrices[0].shape[:-2], (x.strides[:-2] for x in matrices))))


@dataclass(frozen=True)
class Walk:
    """A walk as a kernel sees it. The axes are given at run time, so that one kernel serves every rank."""

    emitter: Emitter
    rank: Value
    axes: Pointer
    #: The number of strides that each axis has.
    operands: int

    def advance(self, addresses: Sequence[Value], index: Value) -> list[Value]:
        """Returns each operand's address, moved to the element with this flat index over the axes."""
        e = self.emitter
        moved, rest = [e.variable(address) for address in addresses], e.variable(index)
        with e.range(0, self.rank) as number:
            axis, position = self.axes + number * (1 + self.operands), e.variable(rest.value)
            # The outermost axis takes all that is left of the index, which saves a division.
            with e.when(number + 1 < self.rank):
                position.value, rest.value = rest.value % axis[0], rest.value // axis[0]
            for operand, address in enumerate(moved):
                address.value += position.value * axis[1 + operand]
        return [address.value for address in moved]


class Reader:
    """Emits the loads that read a step's record, from front to back."""

    def __init__(self, emitter: Emitter, words: Pointer) -> None:
        self._emitter = emitter
        #: A pointer to the first word that has not been read.
        self.rest = words

    def words(self, count: int) -> list[Value]:
        words = [self.rest[index] for index in range(count)]
        self.rest += count
        return words

    def skip(self, count: Value) -> Pointer:
        """Skips a number of words that is known only at run time, and returns a pointer to the first of them."""
        first, self.rest = self.rest, self.rest + count
        return first

    def record(self, kind: type[Record]) -> Record:
        """Reads one word for each field of the named tuple `kind`."""
        return kind(*self.words(len(kind._fields)))  # type: ignore[arg-type, attr-defined]

    def walk(self, operands: int) -> Walk:
        """Reads a walk that has strides for this many operands."""
        (rank,) = self.words(1)
        return Walk(self._emitter, rank, self.skip(rank * (1 + operands)), operands)
