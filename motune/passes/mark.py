"""The `mark` pass, or Marker, gives each float matrix product the id by which the search and the report refer to it.

A *site* is the set of products that come from one place in the source, and each product is one *execution* of the site.
An unrolled loop gives a site many executions. Sites are numbered from 1, in the order in which they first run.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from motune.ir.analysis.sites import execution_ids, update_products
from motune.ir.graph import Graph
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class Marker(Pass):
    """Gives every float product its id, such as `3_2` for execution 2 of site 3."""

    name = "mark"
    requires = ("split-complex",)
    supports_named_sizes = True

    def is_done(self, graph: Graph) -> bool:
        return all(vars(op.operator)["id"] == id for op, id in execution_ids(graph).items())

    def run(self, graph: Graph, context: Context) -> Graph:
        ids = context.analysis(execution_ids, graph)

        return update_products(graph, lambda op, product: replace(product, id=ids[op]) if op in ids else None)
