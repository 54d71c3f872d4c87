"""The `three-products` pass computes a large complex matrix product with three real products instead of four.

`split-complex` has expanded `(a + ib)(c + id)` into the real part `ac − bd` and the imaginary part `ad + bc`. With ac
and bd at hand, the imaginary part is `(a + b)(c + d) − ac − bd`. Its error is then relative to the whole value, not to
the imaginary part alone.

If tuning lowered the product's precision, the search and the run-time guard measure that error, so the rewrite is
unconditional. At the program's own precision, a run-time branch uses three products only where that loses no accuracy:
where each row of a is about as large as the same row of b.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from motune.ir.analysis.constants import constant_value, is_constant, view_chain
from motune.ir.analysis.sites import level_of, planned_levels
from motune.ir.builder import GraphBuilder, Value
from motune.ir.control import add_if, map_regions, zeros
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Constant, Elementwise, MatMul, Operator
from motune.ir.sizes import typical
from motune.passes.manager import Context, Pass, register
from motune.passes.split_complex import COMPLEX_SITE

#: The least M, K and N at which saving a product repays the extra sums, and the least at which it also repays the
#: run-time test of the rows' magnitudes.
_LEAST_EXTENT, _LEAST_TESTED_EXTENT = 128, 512
#: The run-time test lets the real and imaginary parts of a row differ in size by less than this factor.
_BALANCE = 4


@register
@dataclass(frozen=True)
class ThreeProducts(Pass):
    """Rewrites the imaginary part of each complex product that is large enough. It runs before `apply-levels`."""

    name = "three-products"
    supports_named_sizes = True

    def is_done(self, graph: Graph) -> bool:
        return not any(
            isinstance(op.operator, MatMul) and op.operator.key.endswith(COMPLEX_SITE) for op in graph.walk()
        )

    def run(self, graph: Graph, context: Context) -> Graph:
        levels = planned_levels(graph, graph.plan).items()
        # A product's key names its place in the source. Products whose weights are quantised ahead of time
        # (`needs_constant`) are left out.
        lowered = {vars(op.operator)["key"]: level != level_of(op) for op, level in levels if not level.needs_constant}
        return _rewritten(graph, {key: x for key, x in lowered.items() if key.endswith(COMPLEX_SITE)}, context)


def _rewritten(graph: Graph, lowered: Mapping[str, bool], context: Context) -> Graph:
    """Returns the graph with each `ad + bc` rewritten where that pays.

    `lowered` has the keys of the products to consider, and says of each whether its precision is lowered.
    """
    #: The real products seen so far, by their pairs of operands.
    products: dict[tuple[Op, ...], Op] = {}

    def rule(outer: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
        if isinstance(op.operator, MatMul) and op.operator.key in lowered:
            return products.setdefault(operands, outer.keep(op, operands))
        # Only a sum of two such products, `ad + bc`, is rewritten, and only if ac and bd exist too.
        if op.operator != Elementwise("add") or not all(products.get(x.operands) is x for x in operands):
            return None
        (a, d), (b, c) = (x.operands for x in operands)
        first, second = (x.operator for x in operands)
        if (a, c) not in products or (b, d) not in products:
            return None
        builder, extent = GraphBuilder.appending_to(outer), min(map(typical, (*a.type.shape[-2:], c.type.shape[-1])))
        values = [a, b, c, d, products[a, c], products[b, d]]
        if lowered[vars(first)["key"]]:
            return _by_three(builder, first, values, context) if extent >= _LEAST_EXTENT else None
        if extent < _LEAST_TESTED_EXTENT or not context.target.takes_control or any(map(is_constant, values)):
            return None

        # Each arm's inputs `x` are a placeholder for the result, and then a, b, c, d, ac and bd.
        def by_three(inner: GraphBuilder, x: Sequence[Op]) -> list[Op]:
            return [_by_three(inner, first, x[1:], context)]

        def by_four(inner: GraphBuilder, x: Sequence[Op]) -> list[Op]:
            return [inner.add(op.operator, inner.add(first, x[1], x[4]), inner.add(second, x[2], x[3]))]

        x, y = (abs(Value(builder, part)).reduce("add", [-1]) for part in (a, b))
        is_balanced = ((x < y * _BALANCE) & (y < x * _BALANCE)).overall("minimum").op
        return add_if(builder, is_balanced, [zeros(builder, op.type)], values, by_three, by_four)[0]

    return map_regions(graph, lambda region: _rewritten(region, lowered, context)).rewrite(rule).pruned()


def _by_three(builder: GraphBuilder, product: Operator, values: Sequence[Op], context: Context) -> Op:
    """Adds `(a + b) @ (c + d) - ac - bd`. `values` are a, b, c, d, ac and bd."""
    a, b, c, d, ac, bd = (Value(builder, op) for op in values)
    return (_sum(a, b, context).then(product, _sum(c, d, context)) - ac - bd).op


def _sum(x: Value, y: Value, context: Context) -> Value:
    """Returns `x + y`. The sum of two constants is folded, so that the back end can pack it at compile time."""
    if not (is_constant(x.op) and is_constant(y.op)):
        return x + y
    key = "sum", *(link.operator for part in (x, y) for link in view_chain(part.op))
    total = context.cache.get(key, lambda: Constant(constant_value(x.op) + constant_value(y.op)))
    return Value(x.builder, x.builder.add(total))
