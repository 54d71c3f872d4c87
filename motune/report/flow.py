"""Builds the graph that `motune graph` shows: a program's matrix products, and the data flow between them.

A node is a *site*, which is one product in the source, or a single *execution* of a site. An edge a→b means that b
reads what a wrote, directly or through operators other than products. `related` and `related_executions` find those
edges in the IR. `flow_formats.py` writes the graph out. Tuning reports also use `essential_reads` to thin their edges.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

import networkx as nx

from motune.errors import ArgumentError
from motune.ir.analysis.sites import Site, execution_ids, related, related_executions, sites
from motune.ir.graph import Graph, Op
from motune.report.records import ReportFields

Id = TypeVar("Id", int, str)

#: `essential_reads` keeps all the edges into a node that has at most this many.
_FEW_SOURCES = 3
#: The most executions that a graph shows. An execution can read every earlier one, so the edges take quadratic time.
MAX_EXECUTIONS = 2000


@dataclass(frozen=True)
class Node:
    """One site or one execution. Its fields are public, as the keys of the graph's JSON."""

    #: `3` for a site, and `3_2` for an execution.
    id: str
    site: int
    level: str
    source: str
    code: str
    shape: tuple[int, ...]
    executions: int
    #: The ids of the nodes whose results this node reads, without those that `essential_reads` drops.
    reads: tuple[str, ...]


@dataclass(frozen=True)
class Flow:
    """A program's nodes, which hold the edges. They are executions if `has_executions`, and otherwise sites."""

    program: str
    #: The nodes, in order of first execution.
    nodes: tuple[Node, ...]
    has_executions: bool = False
    #: In a graph from `around`, the id of the site that it was asked for.
    focus: int | None = None

    @classmethod
    def of_report(cls, report: ReportFields) -> Flow:
        """Returns the sites of a tuned program, at the precision levels that were chosen for them."""
        nodes = (
            Node(str(s.id), s.id, s.level, s.source, s.code, s.shape, s.executions, tuple(map(str, s.reads)))
            for s in report.sites
        )
        return cls(report.program, tuple(nodes))

    @classmethod
    def of_sites(cls, graph: Graph) -> Flow:
        """Returns the sites of an IR graph, each at the precision that the graph gives it."""
        found, reads = sites(graph), essential_reads(related(graph))
        nodes = (_node(str(site.id), site, site.level.name, site.executions, reads[site.id]) for site in found)
        return cls(graph.name, tuple(nodes))

    @classmethod
    def of_executions(cls, graph: Graph, levels: Mapping[int, str]) -> Flow:
        """Returns a node for each execution in an IR graph. `levels` overrides the graph's precisions, by site id."""
        ids = execution_ids(graph)
        if len(ids) > MAX_EXECUTIONS:
            raise ArgumentError(
                f"{graph.name} runs {len(ids):,} products, and at most {MAX_EXECUTIONS:,} can be shown singly; "
                "leave out --executions to see its sites, or give an input with fewer steps or tiles"
            )
        owners = {op: (site, levels.get(site.id, site.level.name)) for site in sites(graph) for op in site.executions}
        reads = essential_reads(related_executions(graph))
        nodes = (_node(id, *owners[op], [op], reads[id]) for op, id in ids.items())
        return cls(graph.name, tuple(nodes), has_executions=True)

    @functools.cached_property
    def edges(self) -> nx.DiGraph[str]:
        edges: nx.DiGraph[str] = nx.DiGraph()
        edges.add_nodes_from(node.id for node in self.nodes)
        edges.add_edges_from((source, node.id) for node in self.nodes for source in node.reads)
        return edges

    def around(self, site: int) -> Flow:
        """Returns the subgraph of one site and its ancestors: the nodes whose results flow into it."""
        own = [node.id for node in self.nodes if node.site == site]
        if not own:
            last = max((node.site for node in self.nodes), default=0)
            known = f"choose from 1 to {last}" if last else "it has no float product"
            raise ArgumentError(f"{self.program} has no site {site}; {known}")
        kept = {id for layer in nx.bfs_layers(self.edges.reverse(copy=False), own) for id in layer}
        return Flow(self.program, tuple(node for node in self.nodes if node.id in kept), self.has_executions, site)


def essential_reads(flow: nx.DiGraph[Id]) -> dict[Id, tuple[Id, ...]]:
    """Returns each node's predecessors, after a transitive reduction of the edges into nodes that have many.

    Every node keeps the same ancestors. In a network with residual connections, every product reads all the earlier
    products, which is too many edges to store or to draw.

    Loops make the graph cyclic, so the backward and the forward edges (in the order of the nodes) are reduced in
    separate passes, each of which is acyclic. Bit masks make a pass linear in the edges, where
    `nx.transitive_reduction` takes minutes.
    """
    kept: set[tuple[Id, Id]] = set(nx.selfloop_edges(flow))
    for nodes in (list(flow)[::-1], list(flow)):
        order = {node: index for index, node in enumerate(nodes)}
        # For each node visited in this pass, a bit mask of its ancestors' positions in `order`.
        ancestors: dict[Id, int] = {}
        for node in nodes:
            reached, sources = 0, flow.pred[node]
            # Take the visited sources, nearest first. An edge is implied if a nearer source already reaches its source.
            for source in sorted(filter(ancestors.__contains__, sources), key=order.__getitem__, reverse=True):
                if len(sources) <= _FEW_SOURCES or not reached >> order[source] & 1:
                    kept.add((source, node))
                    reached |= 1 << order[source] | ancestors[source]
            ancestors[node] = reached
    return {
        node: tuple(sorted((s for s in flow.pred[node] if (s, node) in kept), key=order.__getitem__)) for node in flow
    }


def _node(id: str, site: Site, level: str, executions: Sequence[Op], reads: Iterable[int | str]) -> Node:
    """Returns the node for some executions of a site, with the first one's source line and the largest one's shape."""
    location, shape = executions[0].location, max(map(site.extents, executions), key=math.prod)
    source, code = (str(location), location.code) if location else ("", "")
    return Node(id, site.id, level, source, code, shape, len(executions), tuple(map(str, reads)))
