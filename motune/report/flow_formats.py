"""Writes the output of `motune graph` as terminal text, DOT, JSON or SVG.

The input is a `Flow`: the data flow between a program's matrix products. Each node is a *site* (one product in the
source) or a single execution of a site, and is coloured by its *level*, the precision at which it runs.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator

from rich.text import Text

from motune.report import names, wording
from motune.report.flow import Flow, Node
from motune.report.palette import colour

#: The version of the graph's JSON. It rises when a key is removed or changes its meaning, and not when one is added.
JSON_VERSION = 1
#: The most predecessors that a node's line of text lists.
_LISTED = 4


def as_text(flow: Flow) -> Text:
    """Returns a table with a line for each node, in execution order.

    The columns are padded here, since `rich.Table` would take seconds over thousands of rows.
    """
    noun = "execution" if flow.has_executions else "site"
    related = f": site {flow.focus} and the operators related to it" if flow.focus else ""
    text = Text(f"{wording.printable(flow.program)}, {wording.count(len(flow.nodes), noun)}{related}\n")
    if not flow.nodes:
        return text
    rows = [(noun, "level", "count", "M×K×N", "reads", "source"), *map(_cells, flow.nodes)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row, node in zip(rows, (None, *flow.nodes), strict=True):
        id, level, count, shape, reads, source = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        style = f"{colour(node.level).ink} on {colour(node.level).fill}" if node else ""
        rest = (shape, reads, source) if flow.has_executions else (count, shape, reads, source)
        text.append(f"\n{id} ").append(f" {level} ", style).append(f" {'  '.join(rest)}".rstrip())
    return text.append("\n")


def _cells(node: Node) -> tuple[str, ...]:
    more = f" and {len(node.reads) - _LISTED} more" if node.reads[_LISTED:] else ""
    reads = ", ".join(node.reads[:_LISTED]) + more or "-"
    source = f"{wording.place(node.source)}  {wording.printable(node.code)}"
    return node.id, wording.printable(node.level), str(node.executions), wording.product(node.shape), reads, source


def as_json(flow: Flow) -> str:
    nodes = [dataclasses.asdict(node) for node in flow.nodes]
    kind = "executions" if flow.has_executions else "sites"
    fields = {"version": JSON_VERSION, "program": flow.program, "kind": kind, "focus": flow.focus, "nodes": nodes}
    return json.dumps(fields, indent=2) + "\n"


def as_svg(flow: Flow) -> str:
    from motune.report import layout  # Loading Graphviz would slow every command's start.

    return layout.svg(as_dot(flow))


def as_dot(flow: Flow) -> str:
    statements = "".join(f"  {statement};\n" for statement in _statements(flow))
    return f"digraph {_quoted(flow.program)} {{\n{statements}}}\n"


def _statements(flow: Flow) -> Iterator[str]:
    """Yields the DOT statements. Solid edges show data flow, and dotted edges join consecutive nodes that have none."""
    yield f"graph [label={_quoted(flow.program)}, labelloc=t, fontname=Helvetica, ranksep=0.6]"
    yield 'node [shape=box, style="rounded,filled", fontname=Helvetica]'
    for position, node in enumerate(flow.nodes, 1):
        order = f" #{position}" if flow.has_executions else ""
        repeats = f" ×{node.executions}" if node.executions > 1 else ""
        label = _quoted(
            node.id + repeats, node.level + order, *([names.name(node.source, node.code)] if node.source else [])
        )
        paint = f'fillcolor="{colour(node.level).fill}", fontcolor="{colour(node.level).ink}"'
        border = ", penwidth=3" if node.site == flow.focus else ""
        yield f'"{node.id}" [label={label}, tooltip={_quoted(node.code)}, {paint}{border}]'
    yield from (f'"{source}" -> "{target}"' for source, target in flow.edges.edges)
    for first, second in itertools.pairwise(flow.edges):
        if not flow.edges.has_edge(first, second):
            yield f'"{first}" -> "{second}" [style=dotted, color=gray, constraint=false]'


def _quoted(*lines: str) -> str:
    """Returns the lines as one quoted DOT string, escaping the backslashes and HTML entities that Graphviz acts on."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "\\n".join(wording.printable(line).translate(escapes) for line in lines) + '"'
