"""Groups loops and products that work row by row, so that they can run on a few rows at a time.

Softmax, LayerNorm and attention are several passes over the same rows. As a *band* they make one pass over memory:
each task takes one tile of rows through all of them, and the values in between stay in its cache.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from motune.backends.fusion import FusedLoop, FusedProduct, Work
from motune.ir.constants import is_constant
from motune.ir.graph import Builder, Graph, Op
from motune.ir.operators import Constant, MatMul, Reduce
from motune.ir.sites import is_low_bit
from motune.ir.types import Shape

MAX_MEMBERS = 8
#: The widest value's share of a tile. Loops alone stay in L1; products need more rows to repay packing B.
LOOP_TILE_BYTES = 12 << 10
PRODUCT_TILE_BYTES = 96 << 10
MIN_PRODUCT_ROWS = 96
#: Values this small stay in cache without help.
MIN_BYTES = 256 << 10


@dataclass(frozen=True)
class Tile:
    """A band's work on one tile. The graph's last input is the result, which it writes."""

    graph: Graph
    #: For each other input, the band's operand that it is a part of, and how many leading axes the tiles divide.
    sources: list[tuple[Op, int]]
    #: The band's own product for each in the graph.
    products: dict[Op, Op]


@dataclass(frozen=True)
class Band:
    """Its tiles have one index on each axis before `axis`, and `length` indices on that."""

    root: Op
    operands: tuple[Op, ...]
    axis: int
    length: int

    def tile(self, length: int) -> Tile:
        builder, extents = Builder("tile"), (*[1] * self.axis, length)
        rank, sources, products = self.root.type.rank, [], {}
        made: dict[tuple[Op, int], Op] = {}

        def part_of(op: Op, divided: int) -> Shape:
            shape = (*[1] * (rank - op.type.rank), *op.type.shape)
            return (*map(min, shape, extents[:divided]), *shape[divided:]) if op.type.rank else ()

        def make(op: Op, divided: int) -> Op:
            if (op, divided) in made:
                return made[op, divided]
            if isinstance(op.operator, Constant) and not op.type.rank:
                new = builder.add(op.operator)
            elif op in self.operands:
                sources.append((op, divided))
                new = builder.input(str(len(sources)), op.type.with_shape(part_of(op, divided)))
            elif isinstance(op.operator, MatMul):
                # Every row of A meets the whole of B.
                new = builder.add(
                    op.operator, make(op.operands[0], divided), make(op.operands[1], min(divided, rank - 2))
                )
                products[new] = op
            else:
                new = builder.add(op.operator, *(make(operand, divided) for operand in op.operands))
            return made.setdefault((op, divided), new)

        value = make(self.root, len(extents))
        return Tile(builder.finish([], [(builder.input("result", value.type), value)]), sources, products)


def find_bands(graph: Graph, program: Mapping[Op, Work]) -> dict[Op, Work | Band]:
    """The program with each band in the place of its last member."""
    users: dict[Op, set[Op | None]] = defaultdict(set, {output: {None} for output in graph.outputs})
    for op, work in program.items():
        for operand in work.operands:
            users[operand].add(op)
    position = {op: number for number, op in enumerate(program)}
    banded: dict[Op, Work | Band] = dict(program)
    for root in reversed([*program]):
        if root in banded and _is_rowwise(root, program[root], root):
            members = _members(root, program, users, position)
            if band := _band(root, members):
                for member in members.keys() - {root}:
                    del banded[member]
                banded[root] = band
    return banded


def _members(
    root: Op, program: Mapping[Op, Work], users: Mapping[Op, set[Op | None]], position: Mapping[Op, int]
) -> dict[Op, Work]:
    """The root, and whatever works on the same rows for it alone."""
    members, pending = {root: program[root]}, {*program[root].operands} & program.keys()
    while pending and len(members) < MAX_MEMBERS:
        op = max(pending, key=position.__getitem__)
        pending.remove(op)
        is_b = any(isinstance(work, FusedProduct) and work.b is op for work in members.values())
        if users[op] <= members.keys() and not is_b and _is_rowwise(op, program[op], root):
            members[op] = program[op]
            pending |= {*program[op].operands} & program.keys()
    return members


def _is_rowwise(op: Op, work: Work, root: Op) -> bool:
    if op.type.rank < 2 or op.type.shape[:-1] != root.type.shape[:-1]:
        return False
    if isinstance(work, FusedProduct):
        # One B for all rows is better packed once, for all of them.
        return math.prod(work.b.type.shape[:-2]) > 1 and not is_constant(work.b) and not is_low_bit(work.product)
    return isinstance(work, FusedLoop) and (
        not isinstance(op.operator, Reduce) or op.operator.axes == (op.type.rank - 1,)
    )


def _band(root: Op, members: Mapping[Op, Work]) -> Band | None:
    has_products = any(isinstance(work, FusedProduct) for work in members.values())
    shapes = [(work.shape if isinstance(work, FusedLoop) else op.type.shape, op) for op, work in members.items()]
    row_bytes = max(shape[-1] * op.type.dtype.itemsize for shape, op in shapes)
    *leading, _ = root.type.shape
    if len(members) < 2 or math.prod(leading) * row_bytes < MIN_BYTES:
        return None
    rows = max(MIN_PRODUCT_ROWS, PRODUCT_TILE_BYTES // row_bytes) if has_products else LOOP_TILE_BYTES // row_bytes + 1
    axis = len(leading) - 1
    while axis and leading[axis] <= rows:
        rows, axis = rows // leading[axis], axis - 1
    parts = math.ceil(leading[axis] / rows)
    operands = dict.fromkeys(x for work in members.values() for x in work.operands if x not in members)
    return Band(root, tuple(operands), axis, math.ceil(leading[axis] / parts))
