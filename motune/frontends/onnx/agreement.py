"""Decides whether an imported ONNX model's outputs differ from another runtime's by more than rounding explains.

The ONNX front end uses it to check an import against ONNX Runtime or `onnx.reference`, and the PyTorch front end
against the module itself. Throughout, `ours` is what motune's interpreter computes from the imported graph, and
`theirs` is what the other runtime computes.
"""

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

#: A difference below this fraction of the largest magnitude is ignored, since runtimes approximate functions such as
#: `tanh`.
_TOLERANCE = 1e-4


def differ(ours: Array, theirs: Array) -> bool:
    """Returns whether two arrays differ. Floats may differ within the tolerance; shapes and other dtypes must match."""
    if ours.shape != theirs.shape or ours.dtype.kind != "f":
        return not np.array_equal(ours, theirs)
    peak = np.abs(theirs).max(where=np.isfinite(theirs), initial=0)
    return not np.allclose(ours, theirs, rtol=0, atol=_TOLERANCE * peak, equal_nan=True)


def disagreement(graph: Graph, inputs: Sequence[Array], ours: Sequence[Array], theirs: Sequence[Array]) -> str | None:
    """Returns a phrase that says how the two lists of outputs differ, or None if they agree.

    A difference beyond the tolerance is still accepted if rounding errors could cause it. `first_disagreement` tests
    that: it runs the graph again with small noise added to its ops, and measures how far each output moves.
    """
    first, second = (", ".join(str(TensorType.of(x)) for x in each) for each in (ours, theirs))
    if first != second:
        return f"it returns ({first}) for ({second})"
    if not (indices := [index for index, x in enumerate(ours) if differ(x, theirs[index])]):
        return None
    # If the noisy run takes too long, the difference counts as real.
    with contextlib.suppress(TooLongError):
        # Outputs within the tolerance are replaced by ours, so that only the differing outputs are examined.
        suspects = [theirs[index] if index in indices else x for index, x in enumerate(ours)]
        if not (found := first_disagreement(graph, inputs, ours, suspects)):
            return None
        indices = [found[0]]
    place = graph.results[indices[0]].location
    return f"output {indices[0]}{f', from {place.code},' if place else ''} has other values"


def first_differing_node(model: Model, inputs: Sequence[Array], theirs: Mapping[str, Array]) -> Node | None:
    """Returns the first node with an output that differs from the tensor of that name in `theirs`, or None.

    It imports the model again with all those tensors as outputs, and runs that graph in the interpreter.
    """
    nodes = {name: node for node in model.nodes for name in node.outputs if name in theirs}
    graph = import_model(replace(model, outputs=tuple(nodes)), [*map(TensorType.of, inputs)], {})
    ours = dict(zip(nodes, interpret(graph, inputs), strict=True))
    return next((node for name, node in nodes.items() if differ(ours[name], theirs[name])), None)
