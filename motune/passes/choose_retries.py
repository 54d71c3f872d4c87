"""The `choose-retries` pass decides how a call recovers when a low-precision product exceeds its run-time limits.

The accuracy guard can limit a matrix product's magnitude and measured error. While the arguments are unmodified, the
whole call can stop and restart at full precision. Once the program has written to an argument, only the offending
product is recomputed, and the product's `redo` attribute requests that. No argument is written before the last loop or
branch, so a product inside a loop or branch always stops the call. The pass runs for CPU targets, before `fuse`.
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
    supports_named_sizes = True

    def run(self, graph: Graph, context: Context) -> Graph:
        if not any(isinstance(op.operator, MatMul) and op.operator.limits for op in graph.ops):
            return graph
        late = _from_first_write(graph)

        return update_products(graph, lambda op, product: replace(product, redo=op in late) if product.limits else None)


def _from_first_write(graph: Graph) -> set[Op]:
    """Returns the ops from the first write to an argument onwards, and earlier ops that may fuse with that write."""
    # The successive values of each written argument. `overwrites_behind` follows updates such as `x[1:] += y` back from
    # the final value.
    writes = {op for _, value in graph.writes for op in (value, *(x.operands[0] for x in overwrites_behind(value)))}
    stores = (n for n, op in enumerate(graph.ops) if op in writes and not isinstance(op.operator, View | Constant))
    first = next(stores, len(graph.ops))
    fused = set(graph.ops[first : first + 1])
    for op in reversed(graph.ops[: first + 1]):
        if op in fused and isinstance(op.operator, Pointwise | Overwrite):
            fused.update(op.operands)
    return fused.union(graph.ops[first:])
