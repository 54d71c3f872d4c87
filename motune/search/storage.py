"""Tests whether a float64 program's values fit float32's range.

If they fit on the samples, the search for precisions has one more thing to choose, called *storage*: whether to compute
and store the program's intermediate values in float32.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from motune.ir.arrays import as_pairs, unbroadcast
from motune.ir.graph import Graph, Op
from motune.ir.interpreter import evaluate_leniently, interpret
from motune.ir.ops import Constant, Extract, Overwrite, View
from motune.ir.types import Array
from motune.search.shadow import SHADOWED_ITERATIONS

#: The choices of storage type, each with the relative error of rounding one value to that type.
STORAGE_ERRORS = {"fp64": 0.0, "fp32": 2.0**-24}

#: A value's largest entry must lie within this factor of 1. That leaves 2²⁸ for other inputs to be larger, and
#: entries 2²⁶ times smaller, which no longer count in a norm, are still normal numbers.
_RANGE = 2.0**100


def has_wide_values(graph: Graph) -> bool:
    """Whether the graph has a float64 value other than a constant or a view."""
    return any(op.type.dtype == np.float64 and not isinstance(op.operator, Constant | View) for op in graph.walk())


def fits_narrow_range(graph: Graph, inputs: Sequence[Array]) -> bool:
    """Interprets one call, and returns whether every float64 value is well inside float32's range.

    Loops run for only their first few iterations.
    """
    fits = all(map(_fits, inputs))

    def evaluate(op: Op, operands: Sequence[Array]) -> Array:
        nonlocal fits
        value = evaluate_leniently(op, operands)
        # A view or an in-place update holds only values that were already tested. `Extract` is the exception: it is the
        # view that picks one result of an op with several, and those results have not been tested.
        is_new = isinstance(op.operator, Extract) or not isinstance(op.operator, View | Overwrite)
        fits = fits and (not is_new or _fits(value))
        return value

    interpret(graph, inputs, evaluate, SHADOWED_ITERATIONS)
    return fits


def _fits(value: Array) -> bool:
    """Whether an array's largest finite magnitude is 0 or within a factor `_RANGE` of 1. Other dtypes fit."""
    if value.dtype.kind == "c":
        return _fits(as_pairs(value))
    if value.dtype.type is not np.float64:
        return True
    stored = unbroadcast(np.asarray(value))
    finite = np.isfinite(stored)
    peak = max(stored.max(where=finite, initial=0), -stored.min(where=finite, initial=0))
    return bool(peak == 0 or 1 / _RANGE < peak < _RANGE)
