"""The `apply-levels` pass copies the precision levels that tuning chose from the graph's plan to its matrix products.

The *plan* names a *level*, such as int8, for each *site* (the products from one place in the source). The pass runs
early in `finalize`, so that later passes and the back end read each level from its op.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from motune.guard.insertion import can_start_again
from motune.ir.analysis.cells import ledger_size
from motune.ir.analysis.sites import at_level, level_of, planned_levels, sites, update_products
from motune.ir.graph import Graph, Op
from motune.ir.ops import MatMul
from motune.ir.plan import LEVEL
from motune.ir.readings import Squares
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class ApplyLevels(Pass):
    """Sets every float product's `level` to the plan's, or else to its current precision. The ops keep their order.

    If the plan has a guard (a run-time accuracy check), each product whose level changes also gets four *cells*,
    run-time accumulators for the squared magnitudes of its error, its result and its two operands. The cells are
    entries of the *ledger*, a float64 array that each call starts with zeros. From them the guard predicts the error of
    each output. If one is too large, the call is *restarted*: its writes to its arguments are undone, and it runs again
    at full precision.

    Normally only the outputs' predicted errors have limits. A product can also get its own upper limits, on the root
    mean square of its result, and on its measured absolute and relative error (see `Readings`). It gets them if the
    plan asks for that (`watches_products`), or if the call cannot be restarted. That is so when the call overwrites
    more than 16 MiB of its arguments in all, since no backup is then kept (see `can_start_again`).
    """

    name = "apply-levels"
    requires = "split-complex", "apply-ranges"
    supports_named_sizes = True

    def is_done(self, graph: Graph) -> bool:
        # `site.executions` holds the site's `matmul` ops: one for each time that the product appears in the graph.
        products = (op for site in sites(graph) for op in site.executions)
        # A product's `level` is empty until it is set. `vars` reads it without narrowing the operator's static type.
        return not graph.plan.of_kind(LEVEL) and all(vars(op.operator)["level"] for op in products)

    def run(self, graph: Graph, context: Context) -> Graph:
        levels, guard = planned_levels(graph, graph.plan), graph.plan.guard
        keys = {op: site.key for site in sites(graph) for op in site.executions}
        # This yields the first cell of each new group of four, after the ledger's cells that the graph already uses.
        cells = itertools.count(ledger_size(graph), len(Squares._fields))
        # `guard.sites` holds the limits that tuning calibrated for each site's products, and may be empty.
        has_limits = guard and (guard.watches_products or (guard.sites and not can_start_again(graph)))

        def assign(op: Op, _: MatMul) -> MatMul | None:
            if op not in levels:
                return None
            product = at_level(op, levels[op])
            if guard and levels[op] != level_of(op):
                limits = tuple(guard.product_limits(keys[op], op.operands[0].type.shape[-1])) if has_limits else ()
                # A guard loaded from a `.motune` file (a saved program) of format version 1 has no limits on outputs,
                # and so does not estimate their errors. The product then needs no cells, which -1 stands for.
                product = replace(product, limits=limits, cell=-1 if guard.outputs is None else next(cells))
            return product

        return replace(update_products(graph, assign), plan=graph.plan.applied(LEVEL))
