"""The `choose-retries` pass decides what follows when a product passes the limits of its guard.

While the arguments are as they came, the whole call can stop and start again at full precision. Once the program has
written to one, that is no longer possible, and the product alone is done again. No argument is written before the
last loop or branch, so a product in one always stops the call.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from motune.ir.analysis.constants import overwrites_behind
from motune.ir.analysis.sites import update_products
from motune.ir.graph import Graph, Op
from motune.ir.ops import Constant, MatMul, Overwrite, Pointwise, View
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class ChooseRetries(Pass):
    """Sets `redo` on each product with limits that comes after the first write to an argument, or is part of it."""

    name = "choose-retries"
    sees_sizes = True

    def run(self, graph: Graph, context: Context) -> Graph:
        if not any(isinstance(op.operator, MatMul) and op.operator.limits for op in graph.ops):
            return graph
        late = _from_first_write(graph)

        return update_products(graph, lambda op, product: replace(product, redo=op in late) if product.limits else None)


def _from_first_write(graph: Graph) -> set[Op]:
    """The ops from the first write on, and the earlier ones that may be fused with it and computed in its place."""
    writes = {op for _, value in graph.writes for op in (value, *(x.operands[0] for x in overwrites_behind(value)))}
    stores = (n for n, op in enumerate(graph.ops) if op in writes and not isinstance(op.operator, View | Constant))
    first = next(stores, len(graph.ops))
    fused = set(graph.ops[first : first + 1])
    for op in reversed(graph.ops[: first + 1]):
        if op in fused and isinstance(op.operator, Pointwise | Overwrite):
            fused.update(op.operands)
    return fused.union(graph.ops[first:])
