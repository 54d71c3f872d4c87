"""How operands lie in memory once packed: the contract between the packers and the tile kernel.

A *line* is a row of A or a column of B. K is cut into the level's blocks, and a packed line is its blocks one
after another, so any whole number of blocks can be multiplied alone.

    A, per row and block      | step, padded to 64 bytes | values, padded with zeros to 64 bytes |
    B, per panel and block    | a step per column | a starting sum per column | a word per column | ... |

A panel is as many columns as a tile is wide. A word holds the consecutive values along K that one lane of the dot
instruction takes, padded with zeros. A level at the program's own precision has no steps or starting sums.
Where the instruction is planar, each vector of words is stored value by value.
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

#: The room for a step in B's header, per column. The starting sums follow the steps.
STEP_BYTES = 8
#: B's rows are packed at least this many at a time.
ROWS_TOGETHER = 4


@dataclass(frozen=True)
class Side:
    """The sizes of one operand's packed form, per line."""

    #: How many lines are packed together.
    group: int
    header: int
    itemsize: int
    #: Values are padded to a multiple of this many.
    multiple: int
    block: int

    def nbytes(self, depth: int) -> int:
        """The size of one line of `depth` values."""
        return ceil_div(depth, self.block) * self.header + round_up(depth, self.multiple) * self.itemsize

    @property
    def block_bytes(self) -> int:
        return self.nbytes(self.block)


@dataclass(frozen=True)
class Format:
    """A level's packed form on one instruction set, for a program of one dtype."""

    isa: Isa
    level: BlockedLevel
    dtype: DType

    @property
    def dot(self) -> Dot:
        return self.isa.dot(self.level)

    @property
    def offset(self) -> int:
        """What is added to A's values, where the instruction takes them as unsigned."""
        return (self.level.peak + 1) * self.dot.is_unsigned

    @property
    def is_converted(self) -> bool:
        return self.level.operands != self.dtype

    @property
    def is_scaled(self) -> bool:
        """Integers are only narrowed, and must fit."""
        return self.is_converted and self.dtype.kind == "f"

    @property
    def lanes(self) -> int:
        """The sums in one vector."""
        return self.isa.lanes(self.level.sums)

    @property
    def word(self) -> int:
        """The values along K that one lane multiplies at once."""
        return self.dot.rows * self.level.sums.itemsize // self.dot.operands.itemsize

    @property
    def unit(self) -> int:
        """K is padded to a multiple of this. A rotation moves values into the padding of their group."""
        return max(self.word * self.dot.steps, self.level.rotation)

    @property
    def tile_rows(self) -> int:
        return self.dot.most_rows or self.isa.tile[0]

    @property
    def panel(self) -> int:
        return self.isa.tile[1] * self.lanes

    @property
    def left(self) -> Side:
        """A is stored as the instruction takes it, so that a word is broadcast straight from memory."""
        itemsize = self.dot.operands.itemsize
        return Side(1, CACHE_LINE * self.is_scaled, itemsize, CACHE_LINE // itemsize, self.level.block)

    @property
    def right(self) -> Side:
        """B is stored at the level's own width, so that a constant costs no more traffic than it must."""
        header, multiple = 2 * STEP_BYTES * self.is_converted, max(ROWS_TOGETHER, self.unit)
        return Side(self.panel, header, self.level.operands.itemsize, multiple, self.level.block)
