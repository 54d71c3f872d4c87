"""The `fuse` pass groups ops into regions that each become one kernel, so that the values inside never reach memory.

A pointwise op joins a fused loop when nothing outside that loop uses it and it has as many elements as the loop. So no
value is computed twice, whether for two users or under a broadcast.

A matrix product absorbs a scalar factor and an addend, as in `c - 2 * (a @ b)`. Or else it absorbs the pointwise loop
that follows it, as in `tanh(a @ b)`, which is then its *epilogue*. A factor on an operand, as in `(s * a) @ b`, stays
where it is, since it may be there to keep the product in range.

If only reshapes and transposes lie between an activation and its producer, the activation is first hoisted above them.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from motune.ir.analysis.sites import is_float_product, needs_constant
from motune.ir.control import map_regions
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Cell, Constant, Elementwise, MatMul, Pointwise, Reduce, Reshape, Transpose, View
from motune.ir.regions import FusedLoop, FusedProduct, Group, has_groups, outlined, region_of
from motune.passes.manager import Context, Pass, register

#: The most pointwise ops in a fused loop. A Python loop can unroll into any number, and kernels must compile quickly.
MAX_FUSED = 32


@register
@dataclass(frozen=True)
class Fuse(Pass):
    """Makes `fused_loop` and `fused_product` ops. An op that fuses with no other stays as it is."""

    name = "fuse"
    supports_named_sizes = True

    def is_done(self, graph: Graph) -> bool:
        return has_groups(graph)

    def run(self, graph: Graph, context: Context) -> Graph:
        return fuse(graph)


def fuse(graph: Graph) -> Graph:
    """Returns the graph with its ops fused, including those inside loops and branches."""
    graph = _hoist_above_views(map_regions(graph, fuse))
    groups, fused = _Groups(graph), dict[Op, tuple[Group, Sequence[Op]]]()
    # The previous group if that is a bare matrix product, ignoring groups that run no kernel, such as views.
    latest: Op | None = None
    for root, members in reversed(groups.members.items()):
        is_loop = root in groups.loops
        # Fusing moves the product down to its epilogue. Only the latest product may move, since an earlier product
        # would keep its operands alive for longer.
        is_epilogue = latest and groups.users[latest] == {root} and root.type == latest.type
        if latest and is_epilogue and is_loop and isinstance(root.operator, Pointwise):
            body, operands = region_of([latest, *members])
            fused[root] = FusedProduct(body, epilogue=True), operands
        elif len(members) > 1:
            body, operands = region_of(members)
            fused[root] = FusedLoop(body) if is_loop else FusedProduct(body), operands
        if not isinstance(root.operator, View | Constant | Cell):
            latest = root if _is_matrix_product(root) else None
    return outlined(graph, fused)


def _hoist_above_views(graph: Graph) -> Graph:
    """Turns `f(view(g(x)))` into `view(f(g(x)))`, for a pointwise `f` whose other operands are scalars.

    `g` is pointwise, a product or a reduction, whose kernel can then absorb `f`.
    """
    users = graph.users()
    #: For each view of such a `g` that nothing else reads, the chain of views from `g` to it.
    chains: dict[Op, list[Op]] = {}
    #: Maps each view in `chains` to itself, and each pointwise op whose array operands all derive from that one view to
    #: the view. These ops are the candidates for hoisting.
    origins: dict[Op, Op] = {}
    for op in graph.ops:
        if isinstance(op.operator, Reshape | Transpose) and op.type.rank and users[source := op.operands[0]] == {op}:
            if source in chains or (isinstance(source.operator, Pointwise | MatMul | Reduce) and source not in origins):
                chains[op], origins[op] = [*chains.get(source, []), op], op
        elif isinstance(op.operator, Pointwise):
            origin, *others = {origins.get(x) for x in op.operands if x.type.rank} or [None]
            if origin and not others:
                origins[op] = origin
    # Hoisting pays only if other ops read just one of the values derived from a view. Two would need one more loop.
    exits = Counter(view for op, view in origins.items() if any(x not in origins or x in chains for x in users[op]))
    moved = {op: view for op, view in origins.items() if exits[view] == 1 and op is not view}
    #: Maps each view and each hoisted op to its new value in the shape of `g`, before the views are applied.
    ahead: dict[Op, Op] = {}

    def move(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op:
        if op in chains:
            ahead[op] = ahead.get(op.operands[0], operands[0])
        if op not in moved:
            return builder.keep(op, operands)
        sources = (ahead[old] if old.type.rank else new for old, new in zip(op.operands, operands, strict=True))
        result = ahead[op] = builder.add(op.operator, *sources)
        for view in chains[moved[op]]:
            result = builder.add(view.operator, result)
        return result

    return graph.rewrite(move).pruned() if moved else graph


class _Groups:
    """Assigns each live op to a fusion group, from the outputs backwards. A group's key is its last op, the *root*."""

    def __init__(self, graph: Graph) -> None:
        self._uses = Counter([*(operand for op in graph.ops for operand in op.operands), *graph.outputs])
        self.members: dict[Op, list[Op]] = {}
        #: For each value, the roots of the groups that read it, with None if it is an output of the graph.
        self.users: dict[Op, set[Op | None]] = defaultdict(set, {output: {None} for output in graph.outputs})
        #: The roots of the groups that are loops, each with its number of pointwise ops.
        self.loops: dict[Op, int] = {}
        for op in reversed(graph.ops):
            if self.users[op] or op.operator.has_effect:
                self._place(op)

    def _place(self, op: Op) -> None:
        """Adds an op to its users' loop if they are all in one loop that it can join, or else starts a new group."""
        root, *others = self.users[op] or [None]
        if root and not others and self._can_join(op, root):
            self.members[root].insert(0, op)
            self.loops[root] += 1
            added = [op]
        else:
            root, added = op, self._product_ending_in(op) or [op]
            self.members[root] = added
            if added == [op] and isinstance(op.operator, Pointwise | Reduce):
                self.loops[root] = int(isinstance(op.operator, Pointwise))
        for operand in {x for member in added for x in member.operands}.difference(added):
            self.users[operand].add(root)

    def _can_join(self, op: Op, root: Op) -> bool:
        # A group that is not a loop counts as full.
        if self.loops.get(root, MAX_FUSED) >= MAX_FUSED or not isinstance(op.operator, Pointwise):
            return False
        # The loop runs over the root's elements, or over its operand's if the root is a reduction. Broadcasting only
        # adds elements, so an equal count means that no element of `op` is computed twice.
        return op.type.size == (root if isinstance(root.operator, Pointwise) else root.operands[0]).type.size

    def _product_ending_in(self, root: Op) -> list[Op]:
        """Returns the ops of `addend ± factor * (a @ b)` ending in `root`, or []. Addend and factor are optional."""
        if root.operator not in (Elementwise("add"), Elementwise("subtract")):
            return self._term(root)
        orders = [root.operands] if root.operator == Elementwise("subtract") else [root.operands, root.operands[::-1]]
        for addend, term in orders:
            if addend.type == term.type and self._uses[term] == 1 and (members := self._term(term)):
                return [*members, root]
        return []

    def _term(self, op: Op) -> list[Op]:
        """Returns the ops of a product, or of a scalar times a product, that ends in `op`. Otherwise []."""
        if op.operator == Elementwise("multiply"):
            for product, factor in (op.operands, op.operands[::-1]):
                if factor.type.rank == 0 and _is_matrix_product(product) and self._uses[product] == 1:
                    return [product, op]
        return [op] if _is_matrix_product(op) else []


def _is_matrix_product(op: Op) -> bool:
    """Returns whether the op is a float product whose kernel takes an epilogue.

    That excludes products with a vector or an empty operand, and products with weights quantised ahead of time.
    """
    is_product = is_float_product(op) and not needs_constant(op)
    return is_product and 1 not in op.type.shape[-2:] and all(operand.type.size for operand in op.operands)
