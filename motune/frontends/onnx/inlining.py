"""Rejects an ONNX model that would be too large once its local functions are inlined, without inlining them.

`reading.py` runs this check before ONNX's inliner. Thirty functions that each call the next twice fit in a file of a
few kilobytes, and expand to a billion nodes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx

from motune.errors import ArgumentError
from motune.frontends.nesting import MAX_DEPTH
from motune.ir.limits import MAX_OPS


def require_few_nodes(model: onnx.ModelProto, path: Path) -> None:
    """Raises `ArgumentError` if the inlined model would pass `MAX_OPS` nodes, or its functions nest too deeply."""
    bodies = {(each.domain, each.name, each.overload): each.node for each in model.functions}

    def count(nodes: Iterable[onnx.NodeProto], depth: int) -> int:
        return sum(expanded((node.domain, node.op_type, node.overload), depth) for node in _with_subgraphs(nodes))

    @functools.cache
    def expanded(operator: tuple[str, str, str], depth: int) -> int:
        """Returns how many nodes one use of this operator or function expands to."""
        if operator not in bodies:
            return 1
        if depth == MAX_DEPTH:
            raise ArgumentError(
                f"{path}: its functions call themselves, or each other more than {MAX_DEPTH} deep; "
                "export it without functions"
            )
        return max(count(bodies[operator], depth + 1), 1)

    if (total := count(model.graph.node, 0)) > MAX_OPS:
        raise ArgumentError(
            f"{path} has {total:,} nodes, and the limit is {MAX_OPS:,}; cut out a part with onnx.utils.extract_model"
        )


def _with_subgraphs(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yields the nodes, and recursively those of their branches and loop bodies."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in (attribute.g, *attribute.graphs):
                yield from _with_subgraphs(graph.node)
