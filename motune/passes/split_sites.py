"""The `split-sites` pass lets a matrix product have one precision in calls with few rows, and another in the rest.

A *site* is the set of products from one place in the source. They share a `key`, by which tuning assigns a precision
*level*. In a graph where the site has few rows, this pass adds a suffix to the key, and so creates a second site. "Few
rows" means a constant matrix times a few vectors, or else a single row. A language model, for example, multiplies its
weights by one vector to decode and by hundreds for a prompt, and the two cases need different kernels.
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
    """Appends `FEW_ROWS` to the key of each site in `keys` that has few rows in this graph.

    If the row count is symbolic, the graph becomes valid only for calls on the same side of the threshold.
    """

    name = "split-sites"
    supports_named_sizes = True

    keys: tuple[str, ...]

    def run(self, graph: Graph, context: Context) -> Graph:
        moved = {op for site in sites(graph) if site.key in self.keys and _has_few_rows(site) for op in site.executions}

        if not moved:
            return graph
        return update_products(graph, lambda op, x: replace(x, key=x.key + FEW_ROWS) if op in moved else None)


def keys_to_split(found: Iterable[Site]) -> list[str]:
    """Returns the keys of the sites that have few rows in one sample's graph and many in another's."""
    # The distinct pairs of a key and whether it has few rows. Products with no key cannot be matched across graphs.
    kinds = dict.fromkeys((site.key, _has_few_rows(site)) for site in found if vars(site.executions[0].operator)["key"])
    return [key for key, is_small in kinds if is_small and (key, False) in kinds]


def pins_for_split_sites(pins: tuple[tuple[int, str], ...], found: Sequence[Site]) -> tuple[tuple[int, str], ...]:
    """Extends the user's pins to both halves of each split site.

    A *pin* is a pair of a site's id and the level that the site must take. A half that the user pinned separately keeps
    its pin.
    """
    levels = dict(pins)
    by_key = {site.key.removesuffix(FEW_ROWS): levels[site.id] for site in found if site.id in levels}
    halves = {x.id: by_key[key] for x in found if (key := x.key.removesuffix(FEW_ROWS)) in by_key}
    return tuple((halves | levels).items())


def _has_few_rows(site: Site) -> bool:
    return all(map(has_few_rows, site.executions))
