"""The `define-levels` pass replaces each matrix product's precision level by the target's variant of that level.

A GPU rounds differently from a CPU under the same level name, so `int8` becomes `int8{on=gpu}` there. Once the graph
names the exact variant, the NumPy interpreter computes the same values as the target, and can serve as its reference.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from motune.ir.analysis.sites import update_products
from motune.ir.graph import Graph
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class DefineLevels(Pass):
    """Rewrites each product's `level` by `context.target.spelling`. A product with no level stays as it is."""

    name = "define-levels"
    supports_named_sizes = True

    def run(self, graph: Graph, context: Context) -> Graph:
        spelling = context.target.spelling
        return update_products(graph, lambda _, x: replace(x, level=spelling(x.level)) if x.level else None)
