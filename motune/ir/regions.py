"""Operators for fused groups of ops, and the rewrites that outline ops into a group and inline them again.

A group holds its ops as a *region*: a nested graph that sees only its own inputs, which stand for the op's operands.
The `fuse` and `band` passes create groups to tell a back end which ops to run together. Grouping does not change what
the ops compute. Loops and branches, which also have regions, are in `control.py`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from motune.ir.control import OpenRegion, rewrite_all
from motune.ir.graph import Builder, Graph, Op
from motune.ir.interpreter import interpret
from motune.ir.ops import MatMul, Operator, Pointwise, Reduce, require
from motune.ir.sizes import is_symbolic
from motune.ir.types import Array, Shape, TensorType


@dataclass(frozen=True)
class Group(Operator):
    """The base class of fused groups. A group's value is that of the last op in `body`."""

    region_names: ClassVar[tuple[str, ...]] = ("body",)
    body: Graph

    def infer(self, *operands: TensorType) -> TensorType:
        require(operands == tuple(op.type for op in self.body.inputs), "the body's inputs must be like the operands")
        return _result_type(self.body)

    def evaluate(self, *operands: Array) -> Array:
        return interpret(self.body, operands)[0]


@dataclass(frozen=True)
class FusedLoop(Group):
    """Pointwise ops, and perhaps a `reduce` after them, that run as one loop."""

    mnemonic = "fused_loop"

    def infer(self, *operands: TensorType) -> TensorType:
        result, ops = super().infer(*operands), self.body.ops
        require(_are_pointwise(ops[:-1] if isinstance(ops[-1].operator, Reduce) else ops), "it takes pointwise ops")
        return result


@dataclass(frozen=True)
class FusedProduct(Group):
    """A `matmul` fused with the pointwise ops that follow it.

    Unless `epilogue` is set, the ops may only be a scalar factor, an addition or both, as in `c - 0.5 * (a @ b)`, and
    the product's micro-kernel applies them.
    """

    mnemonic = "fused_product"
    #: Whether the ops after the product run as a separate loop, over each part of the result while it is in cache.
    epilogue: bool = False

    def infer(self, *operands: TensorType) -> TensorType:
        result, (first, *rest) = super().infer(*operands), self.body.ops
        require(isinstance(first.operator, MatMul) and _are_pointwise(rest), "it takes a matmul and then pointwise ops")
        require(bool(rest) and result.shape == first.type.shape, "the ops after the matmul must keep its shape")
        require(
            self.epilogue or _is_scale_and_add(first, rest),
            "with no `epilogue`, it takes only `addend ± factor * product`",
        )
        return result


@dataclass(frozen=True, kw_only=True)
class Band(Group):
    """A tiled group: runs `body` on one tile of rows after another, and `rest` on a shorter last tile.

    Tiling keeps the values between the ops in cache. A tile has extent 1 on each axis before `axis`, the extent of the
    body's result on `axis`, and the full extent on later axes. An operand is tiled along each axis on which the body's
    input differs from it in extent.
    """

    mnemonic = "band"
    region_names = "body", "rest"
    rest: Graph | None = None
    #: The shape of the whole result.
    shape: Shape
    axis: int

    def infer(self, *operands: TensorType) -> TensorType:
        tile = _result_type(self.body)
        require(0 <= self.axis < tile.rank == len(self.shape) and tile.size > 0, f"{tile} is no tile of {self.shape}")
        _, left_over = tiles_of(self.shape[self.axis], tile.shape[self.axis])
        require((left_over != 0) == bool(self.rest), "`rest` is for a shorter tile")
        for body in filter(None, [self.body, self.rest]):
            length = left_over if body is self.rest else tile.shape[self.axis]
            parts = [*(op.type for op in body.inputs), _result_type(body)]
            pairs = zip(parts, (*operands, tile.with_shape(self.shape)), strict=False)
            fits = len(body.inputs) == len(operands) and all(self._is_tile_of(*pair, length) for pair in pairs)
            require(fits, "the body's inputs and result must be tiles of the operands and of `shape`")
        return tile.with_shape(self.shape)

    def _is_tile_of(self, part: TensorType, whole: TensorType, length: int) -> bool:
        """Whether `part` is the type of one tile of `whole`, for tiles of `length` along `axis`.

        Each axis of `part` must have the extent that `whole` has. If `whole` spans the band's full `shape` on an axis,
        `part` may have the tile's extent there instead.
        """
        tile = (*[1] * self.axis, length, *self.shape[self.axis + 1 :])
        # Shapes are aligned from the last axis, as in broadcasting. Below, `extent` is from `part`, `own` from `whole`,
        # `small` from the tile and `full` from `shape`.
        axes = zip(part.shape[::-1], (*whole.shape[::-1], *[1] * part.rank), tile[::-1], self.shape[::-1], strict=False)
        is_alike = part.dtype == whole.dtype and whole.rank <= part.rank and part.rank in (0, len(tile))
        return is_alike and all(extent == own or (extent, own) == (small, full) for extent, own, small, full in axes)


def tiles_of(extent: int, length: int) -> tuple[int, int]:
    """Returns the number of full tiles of `length` in `extent`, and the length of the remainder.

    If either argument is symbolic, the last tile always counts as the remainder, which is therefore never 0.
    """
    count = (extent - 1) // length if is_symbolic(extent, length) else extent // length
    return count, extent - count * length


def _result_type(body: Graph) -> TensorType:
    """Returns the type of a group's body, after checking that it has no side effect and returns only its last op."""
    is_pure = not body.writes and not any(op.operator.has_effect for op in body.ops)
    require(is_pure and len(body.results) == 1 and body.results == body.ops[-1:], "a body must only return its last op")
    return body.results[0].type


def _is_scale_and_add(product: Op, rest: Sequence[Op]) -> bool:
    """Whether the ops in `rest` compute `addend ± factor * product`, where the addend or the factor may be absent.

    The factor must be a scalar input, and the addend an input with the product's type.
    """
    functions = [vars(op.operator).get("function") for op in rest]
    for value, op, function in zip([product, *rest], rest, functions, strict=False):
        others = [x for x in op.operands if x is not value]
        wanted = product.type.with_shape(()) if function == "multiply" else product.type
        # Each op must combine the previous value with one input (which has no operands), and `product - addend` is
        # ruled out.
        if [(x.type, x.operands) for x in others] != [(wanted, ())] or (
            function == "subtract" and op.operands[0] is value
        ):
            return False
    # After an optional `multiply`, at most one `add` or `subtract` may follow.
    return functions[functions[0] == "multiply" :] in ([], ["add"], ["subtract"])


def _are_pointwise(ops: Sequence[Op]) -> bool:
    return all(isinstance(op.operator, Pointwise) for op in ops)


def region_of(members: Sequence[Op]) -> tuple[Graph, Sequence[Op]]:
    """Returns a graph of these ops whose result is the last op, and the outside values that its inputs stand for."""
    region = OpenRegion(members, members[-1:])
    return region.closed(operands := region.free()), operands


def outlined(graph: Graph, groups: Mapping[Op, tuple[Group, Sequence[Op]]]) -> Graph:
    """Replaces each op in `groups` by the group and operands that it maps to, and drops the ops left unused."""
    new = {op: op for op in graph.inputs}

    def outline(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op:
        if op not in groups:
            return new.setdefault(op, builder.keep(op, operands))
        group, sources = groups[op]
        return new.setdefault(op, builder.add(group, *(new[x] for x in sources)))

    return graph.rewrite(outline).pruned()


def has_groups(graph: Graph) -> bool:
    return any(isinstance(op.operator, Group) for op in graph.walk())


def inlined(graph: Graph) -> Graph:
    """Replaces each group by the ops of its body. A band's ops then work on whole operands, and not on tiles."""
    return rewrite_all(graph, _inline)


def _inline(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
    if not isinstance(op.operator, Group):
        return None
    body = op.operator.body
    new = dict(zip(body.inputs, operands, strict=True))
    for inner in body.ops:
        builder.location, sources = inner.location, tuple(new[x] for x in inner.operands)
        new[inner] = _inline(builder, inner, sources) or builder.add(inner.operator, *sources)
    return new[body.results[0]]
