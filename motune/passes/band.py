"""The `band` pass groups loops and products that work row by row, so that they run on a few rows at a time.

Softmax, LayerNorm and attention are several passes over the same rows. As a *band* they make one pass over memory:
each task takes one tile of rows through all of them, and the values in between stay in its cache.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from motune.backends.work import LoopWork, ProductWork, Work, work_of
from motune.ir.analysis.constants import is_constant
from motune.ir.analysis.sites import needs_constant
from motune.ir.control import map_regions
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Constant, MatMul
from motune.ir.regions import Band, inlined, outlined, region_of, tiles_of
from motune.ir.sizes import ceil_div, maximum, surely, typical, varies
from motune.ir.types import Shape
from motune.passes.fuse import fuse
from motune.passes.manager import Context, Pass, register

MAX_MEMBERS = 8
#: The widest value's share of a tile. Loops alone stay in L1; products need more rows to repay packing B.
LOOP_TILE_BYTES = 12 << 10
PRODUCT_TILE_BYTES = 96 << 10
MIN_PRODUCT_ROWS = 256
#: Values this small stay in cache without help.
MIN_BYTES = 256 << 10


@register
@dataclass(frozen=True)
class FormBands(Pass):
    """Makes `band` ops, each in the place of its last member."""

    name = "band"
    requires = ("fuse",)
    sees_regions = sees_sizes = True

    def run(self, graph: Graph, context: Context) -> Graph:
        graph = map_regions(graph, lambda region: self.run(region, context))
        users = graph.users()
        position, bands, taken = {op: number for number, op in enumerate(graph.ops)}, {}, set[Op]()
        for root in reversed(graph.ops):
            if root not in taken and _is_rowwise(root, root):
                members = _members(root, users, position)
                if extents := _tile_extents(root, members):
                    bands[root] = _band(sorted(members, key=position.__getitem__), extents)
                    taken.update(members)
        return outlined(graph, bands) if bands else graph


def _members(root: Op, users: Mapping[Op, set[Op | None]], position: Mapping[Op, int]) -> dict[Op, Work]:
    """The root, and the ops that work on the same rows and that nothing outside the band uses."""
    members, pending = {root: work_of(root)}, {*root.operands} & position.keys()
    while pending and len(members) < MAX_MEMBERS:
        op = max(pending, key=position.__getitem__)
        pending.remove(op)
        is_b = any(isinstance(work, ProductWork) and work.b is op for work in members.values())
        if users[op] <= members.keys() and not is_b and _is_rowwise(op, root):
            members[op] = work_of(op)
            pending |= {*op.operands} & position.keys()
    return members


def _is_rowwise(op: Op, root: Op) -> bool:
    """Whether each row of the op needs only the same row of its operands, and it has the root's rows."""
    if (
        op.type.rank < 2
        or varies(tuple(x.type for x in (op, *op.operands)))
        or op.type.shape[:-1] != root.type.shape[:-1]
    ):
        return False
    if isinstance(work := work_of(op), ProductWork):
        # One B for all rows is better packed once, for all of them.
        return (
            typical(math.prod(work.b.type.shape[:-2])) > 1
            and not is_constant(work.b)
            and not needs_constant(work.product)
        )
    return isinstance(work, LoopWork) and (not work.reduce or work.reduce.axes == (op.type.rank - 1,))


def _tile_extents(root: Op, members: Mapping[Op, Work]) -> Shape | None:
    """The extents of a tile on the leading axes that the tiles divide. None if a band would gain nothing."""
    has_products = any(isinstance(work, ProductWork) for work in members.values())
    shapes = [(work.shape if isinstance(work, LoopWork) else op.type.shape, op) for op, work in members.items()]
    row_bytes = maximum(*(shape[-1] * op.type.dtype.itemsize for shape, op in shapes))
    *leading, _ = root.type.shape
    if len(members) < 2 or typical(math.prod(leading) * row_bytes) < MIN_BYTES:
        return None
    rows = LOOP_TILE_BYTES // row_bytes + 1
    if has_products:
        rows = maximum(MIN_PRODUCT_ROWS, PRODUCT_TILE_BYTES // row_bytes)
    axis = len(leading) - 1
    while axis and surely(rows, leading[axis]):
        rows, axis = rows // leading[axis], axis - 1
    parts = ceil_div(leading[axis], rows)
    return (*[1] * axis, ceil_div(leading[axis], parts))


def _band(members: Sequence[Op], extents: Shape) -> tuple[Band, Sequence[Op]]:
    """The operator for these ops, and its operands."""
    (region, operands), shape, axis = region_of(members), members[-1].type.shape, len(extents) - 1
    whole, outer = inlined(region).results[0], dict(zip(region.inputs, operands, strict=True))
    body, sources = _tile(whole, outer, extents)
    _, left_over = tiles_of(shape[axis], extents[-1])
    rest = _tile(whole, outer, (*extents[:-1], left_over))[0] if left_over != 0 else None
    return Band(body, rest=rest, shape=shape, axis=axis), sources


def _tile(root: Op, outer: Mapping[Op, Op], extents: Shape) -> tuple[Graph, list[Op]]:
    """The fused graph for one tile of `root`, and for each of its inputs the value of `outer` that it is a part of."""
    builder, rank, sources = Builder(""), root.type.rank, list[Op]()

    @functools.cache
    def make(op: Op, divided: int) -> Op:
        """The op's part, where the tiles divide its first `divided` axes."""
        if op not in outer:
            # Every row of A meets the whole of B.
            counts = [divided, min(divided, rank - 2)] if isinstance(op.operator, MatMul) else itertools.repeat(divided)
            operands = [*map(make, op.operands, counts)]
            builder.location = op.location
            return builder.add(op.operator, *operands)
        if isinstance(outer[op].operator, Constant) and not op.type.rank:
            return builder.add(outer[op].operator)
        sources.append(outer[op])
        shape = (*[1] * (rank - op.type.rank), *op.type.shape)
        divisions = (1 if whole == 1 else extent for whole, extent in zip(shape, extents[:divided], strict=False))
        part = (*divisions, *shape[divided:]) if op.type.rank else ()
        return builder.input(str(len(sources)), op.type.with_shape(part))

    return fuse(builder.finish([make(root, len(extents))])), sources
