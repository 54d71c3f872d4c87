"""Where a flow's nodes and edges go on the page.

networkx sorts the nodes into layers, which run from left to right. Real programs are long or wide, so the layers
wrap into bands like lines of text, and a layer too tall for a column becomes a block of its own. As on a circuit
diagram, an edge that would cross the page is not drawn but named at both ends. Size and time stay linear.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import mean

import networkx as nx

from motune.report.flow import Flow, Node

#: In pixels. Edges run in the gaps, and the names of far edges stand in the gap between rows.
NODE_WIDTH, NODE_HEIGHT = 46, 30
_GAP_X, _GAP_Y, _MARGIN = 24, 32, 22
_MAX_COLUMNS, _MAX_ROWS = 12, 10
#: Where there are several bands, an edge is drawn across at most this many columns.
_MAX_SPAN = 3

Point = tuple[float, float]


@dataclass(frozen=True)
class Box:
    node: Node
    #: The top left corner.
    x: float
    y: float
    #: The other ends of its edges that are not drawn.
    far_sources: Sequence[str]
    far_readers: Sequence[str]


@dataclass(frozen=True)
class Wire:
    source: str
    target: str
    #: SVG path data.
    path: str


@dataclass(frozen=True)
class Band:
    y: float
    height: float
    #: Whether it is one layer, whose nodes do not wait for each other.
    is_block: bool


@dataclass(frozen=True)
class Drawing:
    width: float
    height: float
    bands: Sequence[Band]
    boxes: Sequence[Box]
    wires: Sequence[Wire]
    #: From a node to the one that runs next, where they are near and no data joins them.
    steps: Sequence[Wire]


@dataclass(frozen=True)
class _Cell:
    band: int
    column: int
    #: Counted down the whole drawing.
    row: int

    @property
    def x(self) -> float:
        return _MARGIN + self.column * (NODE_WIDTH + _GAP_X)

    @property
    def y(self) -> float:
        return _MARGIN + self.row * (NODE_HEIGHT + _GAP_Y) + self.band * (2 * _MARGIN - _GAP_Y)


def draw(flow: Flow) -> Drawing:
    cells: dict[str, _Cell] = {}
    bands, top = [], 0
    for index, layers in enumerate(_bands(_layers(flow))):
        is_block = len(layers[0]) > _MAX_ROWS
        places = _block(layers[0]) if is_block else _columns(layers, flow)
        cells |= {id: _Cell(index, column, top + row) for id, (column, row) in places.items()}
        rows = 1 + max(row for _, row in places.values())
        height = rows * (NODE_HEIGHT + _GAP_Y) - _GAP_Y + 2 * _MARGIN
        bands.append(Band(_Cell(index, 0, top).y - _MARGIN, height, is_block))
        top += rows

    def is_near(source: str, target: str) -> bool:
        a, b = cells[source], cells[target]
        is_short = a.band == b.band and not bands[a.band].is_block and abs(a.column - b.column) <= _MAX_SPAN
        return source == target or is_short or (len(bands) == 1 and not bands[0].is_block)

    def box(node: Node) -> Box:
        sources = [id for id in flow.edges.pred[node.id] if not is_near(id, node.id)]
        readers = [id for id in flow.edges.succ[node.id] if not is_near(node.id, id)]
        return Box(node, cells[node.id].x, cells[node.id].y, sources, readers)

    taken = set(cells.values())
    wires = [Wire(a, b, _route(cells[a], cells[b], taken)) for a, b in flow.edges.edges if is_near(a, b)]
    steps = [
        Wire(a, b, path)
        for a, b in itertools.pairwise(flow.edges)
        if not (flow.edges.has_edge(a, b) or bands[cells[a].band].is_block) and (path := _step(cells[a], cells[b]))
    ]
    width = max((cell.x for cell in taken), default=0) + NODE_WIDTH + _MARGIN
    bottom = bands[-1].y + bands[-1].height if bands else 0
    return Drawing(width, bottom, bands, [box(node) for node in flow.nodes], wires, steps)


def _layers(flow: Flow) -> list[list[str]]:
    """An edge back to a site in a loop sets no layer. What that site passes on still comes after the edge's source."""
    order = {node.id: index for index, node in enumerate(flow.nodes)}
    sources = [[order[id] for id in flow.edges.pred[node.id]] for node in flow.nodes]
    forward: nx.DiGraph[int] = nx.DiGraph()
    forward.add_nodes_from(order.values())
    for target, direct in enumerate(sources):
        for source in (index for index in direct if index < target):
            latest = max((index for index in sources[source] if source < index < target), default=source)
            forward.add_edges_from([(source, target), (latest, target)])
    return [[flow.nodes[index].id for index in sorted(layer)] for layer in nx.topological_generations(forward)]


def _bands(layers: Sequence[Sequence[str]]) -> Iterator[Sequence[Sequence[str]]]:
    for is_tall, group in itertools.groupby(layers, key=lambda layer: len(layer) > _MAX_ROWS):
        run, size = list(group), 1 if is_tall else _MAX_COLUMNS
        yield from (run[start : start + size] for start in range(0, len(run), size))


def _block(layer: Sequence[str]) -> Mapping[str, tuple[int, int]]:
    return {id: (index % _MAX_COLUMNS, index // _MAX_COLUMNS) for index, id in enumerate(layer)}


def _columns(layers: Sequence[Sequence[str]], flow: Flow) -> Mapping[str, tuple[int, int]]:
    """Each node's column and row: as near to its sources' mean row as its neighbours allow."""
    rows = max(map(len, layers))
    places: dict[str, tuple[int, int]] = {}
    for column, layer in enumerate(layers):
        wishes = {
            id: mean([places[source][1] for source in flow.edges.pred[id] if source in places] or [0]) for id in layer
        }
        row = -1
        for index, id in enumerate(sorted(layer, key=wishes.__getitem__)):
            row = min(max(row + 1, math.floor(wishes[id])), rows - len(layer) + index)
            places[id] = column, row
    return places


def _route(a: _Cell, b: _Cell, taken: set[_Cell]) -> str:
    """From the right of `a` to the left of `b`: along a's row if it is clear, and else between two rows."""
    (x0, y0), (x1, y1) = (a.x + NODE_WIDTH, a.y + NODE_HEIGHT / 2), (b.x, b.y + NODE_HEIGHT / 2)
    between = (_Cell(a.band, column, a.row) for column in range(a.column + 1, b.column))
    if a.column < b.column and taken.isdisjoint(between):
        return f"M{x0:g},{y0:g}H{x1 - _GAP_X:g}C{x1 - 10:g},{y0:g} {x1 - 20:g},{y1:g} {x1 - 5:g},{y1:g}H{x1:g}"
    # Forward edges pass above the target and backward ones below, in one of three lanes between the names.
    side = -1 if a.column < b.column else 1
    lane = y1 + side * (NODE_HEIGHT / 2 + 13 + 3 * (a.column % 3))
    return _rounded([(x0, y0), (x0 + 7, y0), (x0 + 7, lane), (x1 - 12, lane), (x1 - 12, y1), (x1, y1)])


def _step(a: _Cell, b: _Cell) -> str | None:
    """A straight line to the node below or to the right."""
    if b == _Cell(a.band, a.column, a.row + 1):
        return f"M{a.x + NODE_WIDTH / 2:g},{a.y + NODE_HEIGHT:g}V{b.y:g}"
    if b == _Cell(a.band, a.column + 1, a.row):
        return f"M{a.x + NODE_WIDTH:g},{a.y + NODE_HEIGHT / 2:g}H{b.x:g}"
    return None


def _rounded(points: Sequence[Point], radius: float = 5) -> str:
    """A path of horizontal and vertical runs, with its corners rounded."""

    def towards(corner: Point, other: Point) -> str:
        x, y = (start + max(-radius, min(radius, end - start)) for start, end in zip(corner, other, strict=True))
        return f"{x:g},{y:g}"

    corners = (
        f"L{towards(corner, before)}Q{towards(corner, corner)} {towards(corner, after)}"
        for before, corner, after in zip(points, points[1:], points[2:], strict=False)
    )
    (x0, y0), *_, (x1, y1) = points
    return f"M{x0:g},{y0:g}{''.join(corners)}L{x1:g},{y1:g}"
