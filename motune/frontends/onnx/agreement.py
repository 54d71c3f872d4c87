"""Decides whether an imported model's outputs and another runtime's differ by more than their arithmetic explains."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from motune.frontends.numpy.agreement import first_disagreement
from motune.frontends.onnx.importer import import_model
from motune.frontends.onnx.model import Model, Node
from motune.ir.graph import Graph
from motune.ir.interpreter import TooLongError, interpret
from motune.ir.types import Array, TensorType

#: Runtimes approximate functions such as `tanh`, so a difference below this share of the largest value says nothing.
_TOLERANCE = 1e-4


def differ(ours: Array, theirs: Array) -> bool:
    if ours.shape != theirs.shape or ours.dtype.kind != "f":
        return not np.array_equal(ours, theirs)
    peak = np.abs(theirs).max(where=np.isfinite(theirs), initial=0)
    return not np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * peak, equal_nan=True)


def disagreement(graph: Graph, inputs: Sequence[Array], ours: Sequence[Array], theirs: Sequence[Array]) -> str | None:
    """How the outputs differ, unless the graph amplifies its own roundings as far."""
    first, second = (", ".join(str(TensorType.of(x)) for x in each) for each in (ours, theirs))
    if first != second:
        return f"it returns ({first}) for ({second})"
    if not (indices := [index for index, x in enumerate(ours) if differ(x, theirs[index])]):
        return None
    with contextlib.suppress(TooLongError):
        suspects = [theirs[index] if index in indices else x for index, x in enumerate(ours)]
        if not (found := first_disagreement(graph, inputs, ours, suspects)):
            return None
        indices = [found[0]]
    place = graph.results[indices[0]].location
    return f"output {indices[0]}{f', from {place.code},' if place else ''} has other values"


def first_differing_node(model: Model, inputs: Sequence[Array], theirs: Mapping[str, Array]) -> Node | None:
    """Interprets the model's import, and compares each tensor that another runtime has a value for, by its name."""
    nodes = {name: node for node in model.nodes for name in node.outputs if name in theirs}
    graph = import_model(replace(model, outputs=tuple(nodes)), [*map(TensorType.of, inputs)], {})
    ours = dict(zip(nodes, interpret(graph, inputs), strict=True))
    return next((node for name, node in nodes.items() if differ(ours[name], theirs[name])), None)
