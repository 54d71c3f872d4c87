"""Builds a model's graph for one set of input types, by applying the rule for each node in turn."""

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
    """The graph's inputs get these `names`, or else those of the model's ports."""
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
    ascribe_conditions(lambda: builder.location)
    try:
        with np.errstate(all="ignore"):
            apply_rules(builder, model.nodes)
        results = [builder.tensor(name).op for name in model.outputs]
    except CheckError:
        raise
    except (IRError, ArithmeticError, LookupError, MemoryError, TypeError, ValueError) as error:
        # A rule takes a node at its word, so one whose attributes contradict its operands can raise anything.
        inputs = ", ".join(f"{name}: {type}" for name, type in given.items())
        raise ArgumentError(f"{builder.location} ({builder.node}): {error}; the inputs are ({inputs})") from error
    return builder.finish(results).pruned()
