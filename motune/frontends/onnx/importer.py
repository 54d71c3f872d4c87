"""Converts an ONNX model to an IR graph for one set of input types, by applying each node's rule in order.

A *rule* is the function in `rules/` that expresses one ONNX operator in the IR's operators. The ONNX and PyTorch front
ends call `import_model` whenever they need a graph for new input shapes.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from motune.errors import ArgumentError, CheckError, IRError
from motune.frontends.onnx.builder import Folded, Importer
from motune.frontends.onnx.model import Model
from motune.frontends.onnx.rules.table import apply_rules
from motune.ir.builder import Value
from motune.ir.graph import Graph
from motune.ir.sizes import ascribe_conditions
from motune.ir.types import TensorType


def import_model(model: Model, types: Sequence[TensorType], folded: Folded, names: Sequence[str] = ()) -> Graph:
    """Returns the model's graph for inputs of these types. A node that cannot take them raises `ArgumentError`.

    `folded` is the cache of folded constants that the model's graphs share. The graph's inputs get these `names`, or
    else the names that the model declares.
    """
    builder = Importer(model, folded)
    given = dict(zip(names or [port.name for port in model.inputs], types, strict=True))
    values = builder.values
    try:
        for port, (name, type) in zip(model.inputs, given.items(), strict=True):
            values[port.name] = Value(builder, builder.input(name, type))
        for name, weight in model.weights.items():
            values[name] = Value(builder, builder.add(weight))
    except IRError as error:
        raise ArgumentError(f"{model.file} ({name}): {error}") from None
    # A rule may assume something about a symbolic size, such as that it exceeds 1. The graph is then valid only under
    # that condition, and this callback gives the node to name as its source.
    ascribe_conditions(lambda: builder.location)
    try:
        with np.errstate(all="ignore"):
            apply_rules(builder, model.nodes)
        results = [builder.tensor(name).op for name in model.outputs]
    # A check on constants, such as an index out of range, fails at import with the error that a run would raise.
    except CheckError:
        raise
    except (IRError, ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
        # Rules do not validate everything, so a node whose attributes contradict its operands can raise any of these.
        inputs = ", ".join(f"{name}: {type}" for name, type in given.items())
        raise ArgumentError(f"{builder.location} ({builder.node}): {error}; the inputs are ({inputs})") from error
    return builder.finish(results).pruned()
