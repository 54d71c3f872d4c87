"""The `split-sites` pass gives a site a second key in calls with few rows, so that it can take another level there.

A decoder's step reads its weights for one vector, and its prompt for hundreds. The two want different kernels.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from motune.ir.analysis.sites import Site, has_few_rows, sites, update_products
from motune.ir.graph import Graph
from motune.passes.manager import Context, Pass, register

FEW_ROWS = " with few rows"


@register
@dataclass(frozen=True)
class SplitSites(Pass):
    """Where the rows are a named size, their being few or many becomes a condition of the graph."""

    name = "split-sites"
    sees_sizes = True

    keys: tuple[str, ...]

    def run(self, graph: Graph, context: Context) -> Graph:
        moved = {op for site in sites(graph) if site.key in self.keys and _is_small(site) for op in site.executions}

        if not moved:
            return graph
        return update_products(graph, lambda op, x: replace(x, key=x.key + FEW_ROWS) if op in moved else None)


def keys_to_split(found: Iterable[Site]) -> list[str]:
    """Among the sites of a program's samples, those with few rows in one sample and many in another."""
    kinds = dict.fromkeys((site.key, _is_small(site)) for site in found if vars(site.executions[0].operator)["key"])
    return [key for key, is_small in kinds if is_small and (key, False) in kinds]


def with_twins(pins: tuple[tuple[int, str], ...], found: Sequence[Site]) -> tuple[tuple[int, str], ...]:
    """A pin on one half of a split site holds for the other too, unless that has its own."""
    levels = dict(pins)
    by_key = {site.key.removesuffix(FEW_ROWS): levels[site.id] for site in found if site.id in levels}
    return tuple(
        ({x.id: by_key[key] for x in found if (key := x.key.removesuffix(FEW_ROWS)) in by_key} | levels).items()
    )


def _is_small(site: Site) -> bool:
    return all(map(has_few_rows, site.executions))
