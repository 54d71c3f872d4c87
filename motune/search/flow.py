"""Finds which of a search's decisions can change another decision's operands, an output or a comparison.

A *site* is one matrix product, and a *decision* chooses one site's precision. Decisions are numbered as the sites are.
Any later one, such as float32 storage for a float64 program, affects the whole program.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence, Set
from functools import cached_property

import networkx as nx

from motune.guard.ties import deciding
from motune.ir.analysis.sites import Site, output_sites, related, sites
from motune.ir.graph import Graph
from motune.search.environment import Environment


class DecisionFlow:
    """The data flow between `count` decisions, over all of a program's graphs. `merged` has those graphs' sites."""

    def __init__(self, graphs: Collection[Graph], merged: Sequence[Site], count: int, context: Environment) -> None:
        self._graphs, self._count, self._context = graphs, count, context
        #: The index of the decision for each site's key.
        self.indices = {site.key: index for index, site in enumerate(merged)}
        self._program_wide = range(len(merged), count)
        #: The cache of `reaching`.
        self._feeders: dict[int, Set[int]] = {}

    def decision_of(self, graph: Graph) -> dict[int, int]:
        """Returns the index of the decision for each of a graph's site ids."""
        return {site.id: self.indices[site.key] for site in self._context.analysis(sites, graph)}

    def related(self, decision: int) -> Set[int]:
        """Returns the decisions of all sites upstream of this one's."""
        return nx.ancestors(self._edges, decision)

    def reaching(self, output: int) -> Set[int]:
        """Returns the decisions of all sites upstream of an output, and those that affect the whole program."""
        if output not in self._feeders:
            layers = nx.bfs_layers(self._edges.reverse(copy=False), list(self.last_sites[output]))
            self._feeders[output] = {*itertools.chain(*layers), *self._program_wide}
        return self._feeders[output]

    def tie_feeders(self) -> frozenset[int]:
        """Returns the decisions whose errors can reach a comparison, a rounding or a sort that a result depends on."""
        found = {
            self.indices[site.key]
            for graph in self._graphs
            for site in self._context.analysis(sites, graph)
            if not self._context.analysis(deciding, graph).isdisjoint(site.executions)
        }
        return frozenset([*found, *self._program_wide] if found else [])

    @cached_property
    def last_sites(self) -> dict[int, set[int]]:
        """For each output, the decisions whose results reach it directly."""
        last: dict[int, set[int]] = defaultdict(set)
        for graph in self._graphs:
            index = self.decision_of(graph)
            for output, ids in enumerate(self._context.analysis(output_sites, graph)):
                last[output].update(index[id] for id in ids)
        return last

    @cached_property
    def _edges(self) -> nx.DiGraph[int]:
        """A graph of the decisions, in which an edge a→b means that b's site reads what a's wrote."""
        edges: nx.DiGraph[int] = nx.DiGraph()
        edges.add_nodes_from(range(self._count))
        for graph in self._graphs:
            index = self.decision_of(graph)
            edges.add_edges_from((index[a], index[b]) for a, b in self._context.analysis(related, graph).edges)
        return edges
