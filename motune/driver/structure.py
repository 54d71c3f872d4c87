"""Computes the labels of the tuning report's data-flow diagram: what encloses each site, and the ops that feed it.

A *site* is the set of matrix products from one place in the source, and is identified by its `key`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from motune.ir.analysis.sites import sites
from motune.ir.control import Control, Loop
from motune.ir.graph import Graph, Op
from motune.ir.ops import Cast, Constant, Elementwise, Input, Reduce, Result, Update, View
from motune.report import names, wording

#: In a traced program, a site's key starts with the enclosing function's name and a digest, as in `mlp.3fa94c01be`.
_TRACED_KEY = re.compile(r"(\w+)\.[0-9a-f]{10}")
_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min", "multiply": "prod"}


def scopes(graph: Graph) -> dict[str, tuple[str, ...]]:
    """Returns, by site key, the names of the loops around the site, outermost first, and then of its function.

    The function is left out if it is the program itself.
    """
    loops: dict[Op, list[str]] = defaultdict(list)
    for op in graph.walk():
        if isinstance(op.operator, Loop):
            name = f"{names.LOOP} at {wording.place(str(op.location))}" if op.location else names.LOOP
            for inner in op.walk():
                loops[inner].append(name)

    def function(key: str) -> list[str]:
        return [match[1]] if (match := _TRACED_KEY.match(key)) and match[1] != graph.name else []

    return {site.key: (*loops[site.executions[0]], *function(site.key)) for site in sites(graph)}


class _Trail(NamedTuple):
    """The names of the ops that a value has passed through since the latest product that it depends on."""

    #: That product's position in the program, or 0 if there is none.
    product: int = 0
    names: tuple[str, ...] = ()


def operators_before(graph: Graph) -> dict[str, tuple[str, ...]]:
    """Returns, by site key, the names of the ops between the site and the latest product that it reads, in order.

    For `relu(x @ a) @ b`, the second site gets the name of the ReLU's op. Paths from older products are ignored.
    Otherwise a residual connection, as in `x = x + f(x)`, would bring every earlier op to every site.
    """
    found = sites(graph)
    keys = {op: site.key for site in found for op in site.executions}
    positions = {op: position for position, op in enumerate(graph.walk(), 1)}
    paths = [names.modules(site.location.code) for site in found if site.location]
    # Every module of a model that contains a site, at any depth.
    site_modules = {path[:depth] for path in paths for depth in range(len(path) + 1)}
    before: dict[str, dict[str, None]] = {site.key: {} for site in found}

    def follow(block: Graph, inputs: Sequence[_Trail]) -> list[_Trail]:
        """Propagates trails through a graph or a region, fills in `before`, and returns its outputs' trails."""
        trails, carried = dict(zip(block.inputs, inputs, strict=True)), dict[Op, list[_Trail]]()
        for op in block.ops:
            operands = [trails[operand] for operand in op.operands]
            trails[op] = trail = _joined(operands)
            if isinstance(op.operator, Control):
                # A loop or branch: its first operand is the trip count or the condition, and the rest go to its
                # regions. A region returns its `flags`, such as whether to continue, before the values that it carries
                # out.
                ends = [follow(region, operands[1:])[len(op.operator.flags) :] for region in op.operator.regions]
                carried[op] = [*map(_joined, zip(*ends, strict=True))]
            elif isinstance(op.operator, Result):
                # `Result` picks one of the values that a loop or branch gives.
                trails[op] = carried[op.operands[0]][op.operator.offset]
            elif op in keys:
                before[keys[op]] |= dict.fromkeys(trail.names)
                trails[op] = _Trail(positions[op])
            elif (name := _name(op, site_modules)) and name not in trail.names:
                trails[op] = _Trail(trail.product, (*trail.names, name))
        return [trails[output] for output in block.outputs]

    follow(graph, [_Trail()] * len(graph.inputs))
    return {key: tuple(operators) for key, operators in before.items()}


def _joined(trails: Iterable[_Trail]) -> _Trail:
    """Merges the trails of an op's operands, keeping only those that start at the latest product."""
    trails = list(trails)
    latest = max((trail.product for trail in trails), default=0)
    return _Trail(latest, tuple(dict.fromkeys(name for x in trails if x.product == latest for name in x.names)))


def _name(op: Op, site_modules: set[tuple[str, ...]]) -> str | None:
    """Returns the name by which the user knows an op, or None if it only moves data or gives no float array.

    `site_modules` has the paths of the model's modules that contain a site.
    """
    operator = op.operator
    if isinstance(operator, Input | Constant | View | Update | Cast) or op.type.dtype.kind != "f" or not op.type.shape:
        return None
    if op.location and (node := names.node_operator(op.location.code)):
        # The op comes from a model's node. It is named after its module, such as LayerNorm, which says more than the
        # nodes into which an exporter has split it. A top-level module, or one that contains a site, is too broad.
        path = names.modules(op.location.code)
        return node if path in site_modules or not path[1:] else path[-1]
    if isinstance(operator, Reduce):
        return _REDUCTIONS.get(operator.function, operator.function)
    return operator.function if isinstance(operator, Elementwise) else operator.mnemonic
