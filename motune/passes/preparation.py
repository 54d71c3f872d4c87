"""The passes that every captured graph goes through first."""

from __future__ import annotations

from motune.ir.graph import Graph
from motune.passes.context import Context
from motune.passes.manager import Pipeline
from motune.passes.marker import Marker
from motune.passes.simplify import Simplify


def prepare(graph: Graph, context: Context) -> Graph:
    """A captured graph as the search and the report see it."""
    return Pipeline((Simplify(), Marker())).run(graph, context)
