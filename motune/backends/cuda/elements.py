"""How a kernel finds a tensor's elements, moves them as vectors, and evaluates a formula on them."""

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

#: How many neighbouring elements a thread takes at once, where the extent is a multiple of this.
LANES = 4


class Spacing(enum.Enum):
    #: The lanes are contiguous and aligned, so one instruction moves them.
    PACKED = enum.auto()
    #: The tensor is broadcast along the lanes.
    SAME = enum.auto()
    STRIDED = enum.auto()


@dataclass(frozen=True)
class Access:
    """How a thread moves its lanes of one tensor."""

    dtype: DType
    spacing: Spacing

    @staticmethod
    def of(x: Tensor, lanes: int, along: int, others: Iterable[int]) -> Access:
        """From the tensor's stride along the lanes, and its strides along all other axes."""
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
    """A formula in a kernel. Each thread keeps a sum for each tally, which `finish` adds to the tally's cell."""

    def __init__(self, block: Block, formula: Formula, addresses: Sequence[Value]) -> None:
        """`addresses` are the operands', among which are the cells."""
        self._block, self._formula, self._arithmetic = block, formula, DeviceArithmetic(block.e)
        self._tallies = {
            number: (block.e.variable(block.e.constant(0, F64)), block.memory(addresses[arguments[-1]], F64))
            for number, (step, arguments) in enumerate(formula.steps)
            if isinstance(step, Tally)
        }

    def values(self, operands: Sequence[Value], counted: Value | None = None) -> list[Value]:
        """All of them, by their numbers. The tallies leave out the lanes that are not `counted`."""
        values = list(operands)
        for number, (step, arguments) in enumerate(self._formula.steps):
            taken = [values[argument] for argument in arguments]
            if number in self._tallies:
                measured = taken[1].cast(F64) if counted is None else counted.select(taken[1].cast(F64), 0)
                self._tallies[number][0].value += fold(measured * measured, operator.add)
            values.append(taken[0] if number in self._tallies else self._arithmetic.apply(step, taken))
        return values

    def finish(self) -> None:
        for total, cell in self._tallies.values():
            add_to_cell(self._block, cell.address, total.value)


def add_to_cell(block: Block, cell: Value, share: Value) -> None:
    """Adds every thread's share to a float64 in memory, with one atomic for the block."""
    total = block.reduce(share, operator.add)
    with block.e.when(block.thread == 0):
        block.atomic("fadd", block.memory(cell, F64), total)


class Walk:
    """Several tensors over the same axes. Its words are those of `walk_words`."""

    def __init__(self, block: Block, tensors: int, rank: int) -> None:
        self._axes = [block.words(1 + tensors) for _ in range(rank)]

    @property
    def innermost(self) -> list[Value]:
        """Each tensor's stride along the last axis."""
        return self._axes[0][1:]

    def advance(self, addresses: Sequence[Value], index: Value) -> list[Value]:
        """The addresses of the elements that have this index in C order."""
        for number, (extent, *strides) in enumerate(self._axes, 1):
            rest = index // extent if number < len(self._axes) else index.like(0)
            addresses = [x + (index - rest * extent) * stride for x, stride in zip(addresses, strides, strict=True)]
            index = rest
        return list(addresses)


def walk_words(axes: Sequence[Axis]) -> Iterator[int]:
    return (word for axis in reversed(axes) for word in (axis.extent, *axis.strides))


def power_of_two_below(number: int) -> int:
    """The largest that is at most `number`, or 1."""
    return 1 << max(number, 1).bit_length() - 1
