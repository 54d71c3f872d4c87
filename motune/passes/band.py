"""The `band` pass tiles consecutive row-wise loops and matrix products, so that they run on a few rows at a time.

Softmax, LayerNorm and attention each make several passes over the same rows. Grouped into a *band*, they make one pass
over memory: each task takes one tile of rows through all the members, and the values in between stay in its cache. The
pass runs after `fuse`, for CPU targets. In a product `A @ B`, the rows are those of A.
"""

from __future__ import annotations

import functools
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

#: The most ops in a band, where a fused op counts as one.
MAX_MEMBERS = 8
#: The target size in bytes of one tile of the band's widest value. A band with no product should stay in the L1 cache.
#: A band with products needs more rows, to repay the cost of packing B for each tile.
LOOP_TILE_BYTES = 12 << 10
PRODUCT_TILE_BYTES = 96 << 10
MIN_PRODUCT_ROWS = 256
#: Values smaller than this stay in cache without a band.
MIN_BYTES = 256 << 10


@register
@dataclass(frozen=True)
class FormBands(Pass):
    """Replaces each group of row-wise ops by a `band` op, at the position of its last member, the *root*."""

    name = "band"
    requires = ("fuse",)
    supports_regions = supports_named_sizes = True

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
    """Returns the ops of `root`'s band, each described as a loop or a product (`Work`).

    They are the root, and the ops before it that work on the same rows and have no user outside the band.
    """
    members, pending = {root: work_of(root)}, {*root.operands} & position.keys()
    while pending and len(members) < MAX_MEMBERS:
        op = max(pending, key=position.__getitem__)
        pending.remove(op)
        # Every row of a product needs the whole of B, so B cannot be computed tile by tile.
        is_b = any(isinstance(work, ProductWork) and work.b is op for work in members.values())
        if users[op] <= members.keys() and not is_b and _is_rowwise(op, root):
            members[op] = work_of(op)
            pending |= {*op.operands} & position.keys()
    return members


def _is_rowwise(op: Op, root: Op) -> bool:
    """Returns whether the op has the root's rows, and each row needs only the same row of its operands."""
    # `varies` finds shapes that depend on the index of an enclosing loop.
    has_fixed_rows = op.type.rank >= 2 and not varies(tuple(x.type for x in (op, *op.operands)))
    if not has_fixed_rows or op.type.shape[:-1] != root.type.shape[:-1]:
        return False
    if isinstance(work := work_of(op), ProductWork):
        # Only a batched product with a run-time B qualifies. If B is constant, or all rows share it, it is better
        # packed once, outside any band. `needs_constant` means that an operand is quantised ahead of time.
        is_batched = typical(math.prod(work.b.type.shape[:-2])) > 1
        return is_batched and not is_constant(work.b) and not needs_constant(work.product)
    return isinstance(work, LoopWork) and (not work.reduce or work.reduce.axes == (op.type.rank - 1,))


def _tile_extents(root: Op, members: Mapping[Op, Work]) -> Shape | None:
    """Returns a tile's extents along the leading axes that are tiled, or None if a band would gain nothing.

    For example, (1, 256) on a root of shape (8, 1024, 64) means tiles of 256 rows, each from one of the 8 matrices.
    """
    has_products = any(isinstance(work, ProductWork) for work in members.values())
    shapes = [(work.shape if isinstance(work, LoopWork) else op.type.shape, op) for op, work in members.items()]
    row_bytes = maximum(*(shape[-1] * op.type.dtype.itemsize for shape, op in shapes))
    *leading, _ = root.type.shape
    if len(members) < 2 or typical(math.prod(leading) * row_bytes) < MIN_BYTES:
        return None
    rows = LOOP_TILE_BYTES // row_bytes + 1
    if has_products:
        rows = maximum(MIN_PRODUCT_ROWS, PRODUCT_TILE_BYTES // row_bytes)
    # A tile spans as many inner axes whole as `rows` allows. The next axis is split into near-equal parts.
    axis = len(leading) - 1
    while axis and surely(rows, leading[axis]):
        rows, axis = rows // leading[axis], axis - 1
    parts = ceil_div(leading[axis], rows)
    return (*[1] * axis, ceil_div(leading[axis], parts))


def _band(members: Sequence[Op], extents: Shape) -> tuple[Band, Sequence[Op]]:
    """Returns the `Band` operator for these ops, and its operands. A smaller last tile gets a second body, `rest`."""
    (region, operands), shape, axis = region_of(members), members[-1].type.shape, len(extents) - 1
    whole, outer = inlined(region).results[0], dict(zip(region.inputs, operands, strict=True))
    body, sources = _tile(whole, outer, extents)
    _, left_over = tiles_of(shape[axis], extents[-1])
    rest = _tile(whole, outer, (*extents[:-1], left_over))[0] if left_over != 0 else None
    return Band(body, rest=rest, shape=shape, axis=axis), sources


def _tile(root: Op, outer: Mapping[Op, Op], extents: Shape) -> tuple[Graph, list[Op]]:
    """Builds the fused graph that computes one tile of `root`.

    `outer` maps the inputs of `root`'s region to values of the enclosing graph. The second result lists, for each input
    of the new graph, the enclosing value of which it is a tile.
    """
    builder, rank, sources = Builder(""), root.type.rank, list[Op]()

    @functools.cache
    def make(op: Op, tiled_axes: int) -> Op:
        """Returns the op's tile, given that its first `tiled_axes` axes are tiled."""
        if op not in outer:
            # Every row of A meets the whole of B, so only B's batch axes are tiled.
            second = min(tiled_axes, rank - 2) if isinstance(op.operator, MatMul) else tiled_axes
            operands = [make(x, second if number == 1 else tiled_axes) for number, x in enumerate(op.operands)]
            builder.location = op.location
            return builder.add(op.operator, *operands)
        if isinstance(outer[op].operator, Constant) and not op.type.rank:
            return builder.add(outer[op].operator)
        sources.append(outer[op])
        # An outside value becomes an input of the tile's shape, but keeps the extent 1 where it is broadcast.
        shape = (*[1] * (rank - op.type.rank), *op.type.shape)
        divisions = (1 if whole == 1 else extent for whole, extent in zip(shape, extents[:tiled_axes], strict=False))
        part = (*divisions, *shape[tiled_axes:]) if op.type.rank else ()
        return builder.input(str(len(sources)), op.type.with_shape(part))

    return fuse(builder.finish([make(root, len(extents))])), sources
