"""Defines the memory layout of a matrix product's packed operands, which the packers and the micro-kernel share.

A *level* is the precision at which the product runs, such as int8. It cuts K, the axis that is summed over, into
*blocks*, each with its own scale factor. A *line* is a row of A or a column of B. A packed line is its blocks one after
another, so any whole number of blocks can be multiplied alone.

    A, per row and block      | scale, padded to 64 bytes | values, padded with zeros to 64 bytes |
    B, per panel and block    | a scale per column | a starting sum per column | a word per column | ... |

A *panel* is as many columns as the micro-kernel's tile of C is wide. A *word* holds the consecutive values along K that
one lane of the dot-product instruction takes, padded with zeros. Some instructions need A's values unsigned, so an
offset is added to them. The micro-kernel's sums then begin at the *starting sums*, which cancel that offset. A level
whose operands keep the program's dtype has no scales or starting sums. If the instruction is *planar*, a vector of
words is stored as every word's first value, and then every word's second.
"""

from __future__ import annotations

from dataclasses import dataclass

from motune.backends.arena import round_up
from motune.backends.cpu.instructions import Dot
from motune.backends.cpu.isa import Isa
from motune.backends.llvm.emitter import CACHE_LINE
from motune.ir.sizes import ceil_div
from motune.ir.types import DType
from motune.levels import BlockedLevel

#: The bytes that B's header reserves for each column's scale factor. The starting sums follow the scales.
SCALE_BYTES = 8
#: B's rows are packed at least this many at a time.
ROWS_TOGETHER = 4


@dataclass(frozen=True)
class Side:
    """The sizes of one operand's packed form, per line."""

    #: How many lines are packed together.
    group: int
    #: The bytes that come before the values in each block.
    header: int
    itemsize: int
    #: Values are padded to a multiple of this many.
    multiple: int
    #: The number of values along K in a full block.
    block: int

    def nbytes(self, depth: int) -> int:
        """Returns the packed size of one line of `depth` values."""
        return ceil_div(depth, self.block) * self.header + round_up(depth, self.multiple) * self.itemsize

    @property
    def block_bytes(self) -> int:
        return self.nbytes(self.block)


@dataclass(frozen=True)
class Format:
    """The packed layout and the tile shape for one level on one instruction set. `dtype` is the unpacked type."""

    isa: Isa
    level: BlockedLevel
    dtype: DType

    @property
    def dot(self) -> Dot:
        return self.isa.dot(self.level)

    @property
    def offset(self) -> int:
        """The amount added to A's values to make them unsigned, if the instruction needs that; otherwise 0."""
        # `peak` is the largest magnitude of a rounded value, such as 127.
        return (self.level.peak + 1) * self.dot.is_unsigned

    @property
    def is_converted(self) -> bool:
        """Whether packing changes the operands' type."""
        return self.level.operands != self.dtype

    @property
    def is_scaled(self) -> bool:
        """Whether operands get scale factors. Integer operands do not: they are only narrowed, and must fit."""
        return self.is_converted and self.dtype.kind == "f"

    @property
    def lanes(self) -> int:
        """The number of accumulators in one SIMD vector."""
        return self.isa.lanes(self.level.sums)

    @property
    def word(self) -> int:
        """The number of values along K that one lane multiplies at once."""
        return self.dot.rows * self.level.sums.itemsize // self.dot.operands.itemsize

    @property
    def unit(self) -> int:
        """The multiple to which K is padded.

        It covers all that one dot instruction takes. Some levels mix each group of `rotation` values by a Hadamard
        transform, which makes the padding non-zero, so the unit covers a whole group too.
        """
        return max(self.word * self.dot.steps, self.level.rotation)

    @property
    def tile_rows(self) -> int:
        return self.dot.most_rows or self.isa.tile[0]

    @property
    def panel(self) -> int:
        """The number of columns in a panel."""
        return self.isa.tile[1] * self.lanes

    @property
    def left(self) -> Side:
        """The sizes of packed A.

        A is stored in the type that the instruction takes, so that a word is broadcast straight from memory.
        """
        itemsize = self.dot.operands.itemsize
        return Side(1, CACHE_LINE * self.is_scaled, itemsize, CACHE_LINE // itemsize, self.level.block)

    @property
    def right(self) -> Side:
        """The sizes of packed B.

        B is stored in the level's type even if the instruction takes a wider type, to save memory traffic for a
        constant.
        """
        header, multiple = 2 * SCALE_BYTES * self.is_converted, max(ROWS_TOGETHER, self.unit)
        return Side(self.panel, header, self.level.operands.itemsize, multiple, self.level.block)
