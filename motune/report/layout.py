"""Lays out graphs with Graphviz: the blocks of the HTML report's graph, and the SVG of `motune graph`.

A *block* is a group of matrix products. Its *parts* are products or smaller blocks, and its *wires* are the edges
between them. Each block is laid out once, with its parts closed. When the reader opens a part, the page's script
stretches the drawing around it. So the page needs no layout engine, and equal blocks are drawn alike. A *closed* part
is drawn as a single box, and an *open* part shows the parts inside it.
"""

from __future__ import annotations

import functools
import itertools
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass

import pygraphviz

Point = tuple[float, float]
Edge = tuple[int, int]

#: Points per inch. Graphviz takes sizes in inches, and gives positions in points, which this file treats as pixels.
_INCH = 72
_GAP_X, _GAP_Y = 16, 26
#: Parts that do not depend on each other wrap into rows of this many.
_COLUMNS = 3
#: `dot` takes minutes over a thousand nodes, so an SVG of more than this many uses a grid with cells of this size.
_MANY_NODES, _CELL_WIDTH, _CELL_HEIGHT = 200, 200, 100
#: Graphviz has global state, so only one thread may call it at a time.
_LOCK = threading.Lock()


@dataclass(frozen=True)
class Wire:
    """The curve of an edge between two parts, which are given by their indices."""

    source: int
    target: int
    #: The control points of a chain of cubic Bézier curves, from the source to the target.
    points: list[Point]


@dataclass(frozen=True)
class Drawing:
    """The layout of one block, in pixels from its top left corner."""

    size: Point
    #: Each part's left, top, width and height.
    boxes: list[tuple[float, float, float, float]]
    wires: list[Wire]


@functools.lru_cache(maxsize=256)
def draw(sizes: tuple[Point, ...], edges: tuple[Edge, ...]) -> Drawing:
    """Lays out parts of these sizes from top to bottom, in their order. An edge to an earlier part runs upwards."""
    with _LOCK:
        graph = pygraphviz.AGraph(directed=True, strict=False, nodesep=_GAP_X / _INCH, ranksep=_GAP_Y / _INCH)
        for index, (width, height) in enumerate(sizes):
            graph.add_node(index, shape="box", label="", fixedsize=True, width=width / _INCH, height=height / _INCH)
        # Graphviz gets every edge pointing down. The curve of an upward edge is reversed afterwards.
        for key, edge in enumerate(edges):
            graph.add_edge(*sorted(edge), key=str(key), dir="none")
        rows = _rows(len(sizes), edges)
        for row in rows:
            graph.add_subgraph(row, rank="same")
        # Invisible edges between the rows keep them in order and above each other.
        for above, below in itertools.pairwise(rows):
            unjoined = [pair for pair in itertools.product(above, below) if not graph.has_edge(*pair)]
            graph.add_edges_from(unjoined, style="invis")
        graph.layout("dot")
        left, bottom, right, top = map(float, graph.graph_attr["bb"].split(","))
        centres = [graph.get_node(index).attr["pos"] for index in range(len(sizes))]
        curves = [graph.get_edge(*sorted(edge), key=str(key)).attr["pos"] for key, edge in enumerate(edges)]

    def point(text: str) -> Point:
        x, y = map(float, text.split(","))
        return round(x - left, 1), round(top - y, 1)

    boxes = [(x - w / 2, y - h / 2, w, h) for (x, y), (w, h) in zip(map(point, centres), sizes, strict=True)]
    wires = [
        Wire(source, target, [*map(point, curve.split())][:: 1 if source < target else -1])
        for (source, target), curve in zip(edges, curves, strict=True)
    ]
    return Drawing((right - left, top - bottom), boxes, wires)


def svg(dot: str) -> str:
    """Renders a graph in the DOT language as SVG."""
    with _LOCK:
        graph = pygraphviz.AGraph(string=dot)
        if is_large := len(graph) > _MANY_NODES:
            _place_in_rows(graph)
        # The layout program `nop` keeps the positions that the nodes already have.
        return str(graph.draw(format="svg", prog="nop" if is_large else "dot").decode())


def _place_in_rows(graph: pygraphviz.AGraph) -> None:
    """Puts each node in the row below its sources, in linear time. It drops the dotted execution-order edges."""
    graph.remove_edges_from([edge for edge in graph.edges() if edge.attr["style"] == "dotted"])
    graph.graph_attr.update(splines="false", outputorder="edgesfirst")
    rows, filled = dict[str, int](), Counter[int]()
    for node in graph.nodes():
        rows[node] = row = 1 + max((rows.get(source, 0) for source in graph.predecessors(node)), default=0)
        node.attr["pos"] = f"{filled[row] * _CELL_WIDTH},{-row * _CELL_HEIGHT}"
        filled[row] += 1


def _rows(count: int, edges: tuple[Edge, ...]) -> list[list[int]]:
    """Returns the parts in each row.

    A part goes below every earlier part with which it shares an edge, in the first such row that is not full.
    """
    rows: dict[int, list[int]] = defaultdict(list)
    row_of: dict[int, int] = {}
    for part in range(count):
        first = 1 + max((row_of[min(edge)] for edge in edges if max(edge) == part), default=-1)
        row_of[part] = next(row for row in itertools.count(first) if len(rows[row]) < _COLUMNS)
        rows[row_of[part]].append(part)
    return [rows[row] for row in sorted(rows)]
