"""The `three-products` pass makes a complex product of three real ones, where a plan has lowered it.

With ac and bd at hand, ad + bc is (a + b)(c + d) − ac − bd. The error in the imaginary part is then relative to the
whole value, and no longer to that part. So a product at its own precision keeps all four, and agrees with NumPy.
"""

from __future__ import annotations

from dataclasses import dataclass

from motune.ir.analysis.constants import constant_value, is_constant, view_chain
from motune.ir.analysis.sites import level_of, planned_levels
from motune.ir.builder import GraphBuilder
from motune.ir.control import map_regions
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Constant, Elementwise, MatMul
from motune.ir.sizes import typical
from motune.passes.manager import Context, Pass, register
from motune.passes.split_complex import COMPLEX_SITE

#: With a shorter side, the extra sums cost more than the fourth product.
_LEAST_EXTENT = 128


@register
@dataclass(frozen=True)
class ThreeProducts(Pass):
    name = "three-products"
    sees_sizes = True

    def is_done(self, graph: Graph) -> bool:
        return not any(choice.key.endswith(COMPLEX_SITE) for choice in graph.plan.choices)

    def run(self, graph: Graph, context: Context) -> Graph:
        levels = planned_levels(graph, graph.plan).items()
        keys = {vars(op.operator)["key"] for op, level in levels if level != level_of(op) and not level.needs_constant}
        return _rewritten(graph, {key for key in keys if key.endswith(COMPLEX_SITE)}, context)


def _rewritten(graph: Graph, keys: set[str], context: Context) -> Graph:
    products: dict[tuple[Op, ...], Op] = {}

    def rule(outer: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
        if isinstance(op.operator, MatMul) and op.operator.key in keys:
            return products.setdefault(operands, outer.keep(op, operands))
        if op.operator != Elementwise("add") or not all(products.get(x.operands) is x for x in operands):
            return None
        (a, d), (b, c) = (x.operands for x in operands)
        is_large = min(map(typical, (*a.type.shape[-2:], c.type.shape[-1]))) >= _LEAST_EXTENT
        if not (is_large and (a, c) in products and (b, d) in products):
            return None
        builder = GraphBuilder("")
        builder.ops, builder.location = outer.ops, outer.location
        whole = builder.add(operands[0].operator, _sum(builder, a, b, context), _sum(builder, c, d, context))
        return builder.apply("subtract", builder.apply("subtract", whole, products[a, c]), products[b, d])

    return map_regions(graph, lambda region: _rewritten(region, keys, context)).rewrite(rule).pruned()


def _sum(builder: GraphBuilder, x: Op, y: Op, context: Context) -> Op:
    """That of two constants is one too, so that it is packed ahead."""
    if not (is_constant(x) and is_constant(y)):
        return builder.apply("add", x, y)
    key = "sum", *(link.operator for op in (x, y) for link in view_chain(op))
    return builder.add(context.cache.get(key, lambda: Constant(constant_value(x) + constant_value(y))))
