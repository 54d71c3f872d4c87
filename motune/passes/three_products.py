"""The `three-products` pass makes a large complex product of three real ones.

With ac and bd at hand, ad + bc is (a + b)(c + d) − ac − bd. The error in the imaginary part is then relative to the
whole value, and no longer to that part. At a lowered level, the search and the guard measure that. At its own
precision, a product takes this way only in calls where it is no loss: where each row of a is about as large as b's.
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

#: With a shorter side, the extra sums cost more than the fourth product; and at its own precision, those and the test.
_LEAST_EXTENT, _LEAST_TESTED_EXTENT = 128, 512
#: The two parts of a row may differ in size by this factor.
_BALANCE = 4


@register
@dataclass(frozen=True)
class ThreeProducts(Pass):
    name = "three-products"
    sees_sizes = True

    def is_done(self, graph: Graph) -> bool:
        return not any(
            isinstance(op.operator, MatMul) and op.operator.key.endswith(COMPLEX_SITE) for op in graph.walk()
        )

    def run(self, graph: Graph, context: Context) -> Graph:
        levels = planned_levels(graph, graph.plan).items()
        lowered = {vars(op.operator)["key"]: level != level_of(op) for op, level in levels if not level.needs_constant}
        return _rewritten(graph, {key: x for key, x in lowered.items() if key.endswith(COMPLEX_SITE)}, context)


def _rewritten(graph: Graph, lowered: Mapping[str, bool], context: Context) -> Graph:
    """`lowered` says of each site, by its key, whether the plan lowers it."""
    products: dict[tuple[Op, ...], Op] = {}

    def rule(outer: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
        if isinstance(op.operator, MatMul) and op.operator.key in lowered:
            return products.setdefault(operands, outer.keep(op, operands))
        if op.operator != Elementwise("add") or not all(products.get(x.operands) is x for x in operands):
            return None
        (a, d), (b, c) = (x.operands for x in operands)
        first, second = (x.operator for x in operands)
        if (a, c) not in products or (b, d) not in products:
            return None
        builder, extent = GraphBuilder(""), min(map(typical, (*a.type.shape[-2:], c.type.shape[-1])))
        builder.ops, builder.location = outer.ops, outer.location
        values = [a, b, c, d, products[a, c], products[b, d]]
        if lowered[vars(first)["key"]]:
            return _by_three(builder, first, values, context) if extent >= _LEAST_EXTENT else None
        if extent < _LEAST_TESTED_EXTENT or not context.target.takes_control or any(map(is_constant, values)):
            return None

        def by_three(inner: GraphBuilder, x: Sequence[Op]) -> list[Op]:
            return [_by_three(inner, first, x[1:], context)]

        def by_four(inner: GraphBuilder, x: Sequence[Op]) -> list[Op]:
            return [inner.add(op.operator, inner.add(first, x[1], x[4]), inner.add(second, x[2], x[3]))]

        x, y = (abs(Value(builder, part)).reduce("add", [-1]) for part in (a, b))
        is_balanced = ((x < y * _BALANCE) & (y < x * _BALANCE)).overall("minimum").op
        return add_if(builder, is_balanced, [zeros(builder, op.type)], values, by_three, by_four)[0]

    return map_regions(graph, lambda region: _rewritten(region, lowered, context)).rewrite(rule).pruned()


def _by_three(builder: GraphBuilder, product: Operator, values: Sequence[Op], context: Context) -> Op:
    a, b, c, d, ac, bd = (Value(builder, op) for op in values)
    return (_sum(a, b, context).then(product, _sum(c, d, context)) - ac - bd).op


def _sum(x: Value, y: Value, context: Context) -> Value:
    """`x + y`. The sum of two constants is a constant too, so that it is packed ahead."""
    if not (is_constant(x.op) and is_constant(y.op)):
        return x + y
    key = "sum", *(link.operator for part in (x, y) for link in view_chain(part.op))
    total = context.cache.get(key, lambda: Constant(constant_value(x.op) + constant_value(y.op)))
    return Value(x.builder, x.builder.add(total))
