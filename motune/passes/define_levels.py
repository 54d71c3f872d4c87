"""The `define-levels` pass, for a target that computes something else than a CPU does under a level's name."""

from __future__ import annotations

from dataclasses import dataclass, replace

from motune.ir.analysis.sites import update_products
from motune.ir.graph import Graph
from motune.passes.manager import Context, Pass, register


@register
@dataclass(frozen=True)
class DefineLevels(Pass):
    """Spells each product's level as the target defines it, so that the interpreter computes what the target does."""

    name = "define-levels"
    sees_sizes = True

    def run(self, graph: Graph, context: Context) -> Graph:
        spelling = context.target.spelling
        return update_products(graph, lambda _, x: replace(x, level=spelling(x.level)) if x.level else None)
