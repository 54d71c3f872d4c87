"""Holds the building blocks of the GPU's elementwise kernels: addressing, vector access, and formula evaluation.

Each thread handles a short vector of neighbouring elements, its *lanes*. A `Formula` is the straight-line body of a
fused loop. It may contain *tallies*: operators that measure a value for the run-time error check. `Tally(x, measured,
cell)` returns x, and adds the squares of `measured` to the *cell*, a float64 accumulator in memory. A kernel's *words*
are its 64-bit arguments, which it reads in order.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from motune.backends.cuda.arithmetic import DeviceArithmetic
from motune.backends.cuda.kernels import VECTOR_BYTES, Block
from motune.backends.llvm.emitter import fold, joined
from motune.backends.llvm.values import F64, Value
from motune.backends.tensors import Tensor
from motune.backends.work import Formula
from motune.ir.ops import Tally
from motune.ir.strides import Axis
from motune.ir.types import DType

#: How many neighbouring elements a thread takes at once, if the innermost extent is a multiple of `LANES`.
LANES = 4


class Spacing(enum.Enum):
    """How the lanes of one thread's vector lie in a tensor's memory."""

    #: The lanes are contiguous and aligned, so one instruction moves them.
    PACKED = enum.auto()
    #: The tensor is broadcast along the lanes.
    SAME = enum.auto()
    #: The lanes have any other stride or alignment, so each is moved separately.
    STRIDED = enum.auto()


@dataclass(frozen=True)
class Access:
    """Emits the loads and stores of one thread's vector of a tensor, in the way that its layout allows."""

    dtype: DType
    spacing: Spacing

    @staticmethod
    def of(x: Tensor, lanes: int, along: int, others: Iterable[int]) -> Access:
        """Chooses the access for `x`. `along` is its stride between lanes, and `others` are its other strides."""
        alignment = min(lanes * x.dtype.itemsize, VECTOR_BYTES)
        is_packed = along == x.dtype.itemsize and not any(n % alignment for n in (x.address.offset, *others))
        return Access(
            x.dtype, Spacing.PACKED if is_packed or lanes == 1 else Spacing.STRIDED if along else Spacing.SAME
        )

    def load(self, block: Block, address: Value, stride: Value, lanes: int) -> Value:
        first = block.memory(address, self.dtype)
        if self.spacing is Spacing.PACKED:
            return block.load(first, lanes)
        if self.spacing is Spacing.SAME:
            return first.load().splat(lanes)
        return joined([first.offset(stride * lane).load(1) for lane in range(lanes)])

    def store(self, block: Block, address: Value, stride: Value, vector: Value) -> None:
        first = block.memory(address, self.dtype)
        if self.spacing is Spacing.PACKED:
            block.store(first, vector)
            return
        for lane in range(vector.lanes):
            first.offset(stride * lane).store(vector.lane(lane))


class Evaluation:
    """Emits a formula inside a kernel. Each tally gets a per-thread sum, which `finish` adds to the tally's cell."""

    def __init__(self, block: Block, formula: Formula, addresses: Sequence[Value]) -> None:
        """Sets up the tallies. `addresses` has the address of each operand; a tally's cell is one of the operands."""
        self._block, self._formula, self._arithmetic = block, formula, DeviceArithmetic(block.e)
        # For each tally, by its position in the formula: this thread's sum of squares, and the pointer to the cell.
        self._tallies = {
            number: (block.e.variable(block.e.constant(0, F64)), block.memory(addresses[arguments[-1]], F64))
            for number, (step, arguments) in enumerate(formula.steps)
            if isinstance(step, Tally)
        }

    def values(self, operands: Sequence[Value], counted: Value | None = None) -> list[Value]:
        """Emits the formula, and returns all its values: the operands, and then the result of each operator.

        If the mask `counted` is given, the tallies leave out the lanes where it is false.
        """
        values = list(operands)
        for number, (step, arguments) in enumerate(self._formula.steps):
            taken = [values[argument] for argument in arguments]
            if number in self._tallies:
                measured = taken[1].cast(F64) if counted is None else counted.select(taken[1].cast(F64), 0)
                self._tallies[number][0].value += fold(measured * measured, operator.add)
            values.append(taken[0] if number in self._tallies else self._arithmetic.apply(step, taken))
        return values

    def finish(self) -> None:
        """Adds each tally's sums to its cell. All threads of the block must reach this code."""
        for total, cell in self._tallies.values():
            add_to_cell(self._block, cell.address, total.value)


def add_to_cell(block: Block, cell: Value, share: Value) -> None:
    """Adds every thread's `share` to the float64 at the address `cell`, with one atomic addition for the block."""
    total = block.reduce(share, operator.add)
    with block.e.when(block.thread == 0):
        block.atomic("fadd", block.memory(cell, F64), total)


class Walk:
    """Turns a flat index into an address in each of several tensors that are iterated over the same axes.

    It reads the extents and strides from the kernel's next words, which the host lays out with `walk_words`.
    """

    def __init__(self, block: Block, tensors: int, rank: int) -> None:
        self._axes = [block.words(1 + tensors) for _ in range(rank)]

    @property
    def innermost(self) -> list[Value]:
        """Each tensor's stride along the last axis."""
        return self._axes[0][1:]

    def advance(self, addresses: Sequence[Value], index: Value) -> list[Value]:
        """Returns the address in each tensor of element number `index` in C order, given their start `addresses`."""
        for number, (extent, *strides) in enumerate(self._axes, 1):
            # The axes run from the innermost. The outermost takes all that is left of the index, with no division.
            rest = index // extent if number < len(self._axes) else index.like(0)
            addresses = [x + (index - rest * extent) * stride for x, stride in zip(addresses, strides, strict=True)]
            index = rest
        return list(addresses)


def walk_words(axes: Sequence[Axis]) -> Iterator[int]:
    """Yields the kernel arguments that a `Walk` reads: each axis's extent and strides, innermost axis first."""
    return (word for axis in reversed(axes) for word in (axis.extent, *axis.strides))


def power_of_two_below(number: int) -> int:
    """Returns the largest power of two that is at most `number`, and at least 1."""
    return 1 << max(number, 1).bit_length() - 1
