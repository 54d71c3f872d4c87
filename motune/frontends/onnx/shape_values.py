"""Computes with the small integer tensors that a model makes of shapes, where some entries are named sizes.

Such a tensor is an array of Python objects, so NumPy rearranges it, and the sizes do their own arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from motune.ir.ops import SIZE_FUNCTIONS, Cast, Elementwise, Operator, Reduce, Select, Take, Update, View
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.sizes import is_symbolic
from motune.ir.types import Array, TensorType

#: No shape has more entries.
MAX_ENTRIES = 64


def compute(function: Operator, operands: Sequence[Array], result: TensorType) -> Array | None:
    """The op's entries, or None if it is left to run in each call."""
    if result.dtype.kind not in "ib" or is_symbolic(function, result) or result.size > MAX_ENTRIES:
        return None
    first, *others = (x.astype(object) for x in operands)
    match function:
        case View() | Update():
            entries = function.evaluate(first, *others)
        case Take() if operands[1].dtype != object:
            entries = first[operands[1]]
        case Select():
            entries = np.where(operands[0], *others)
        case Cast() if result.dtype.kind == "i":
            entries = first
        case Elementwise(name) if name in SIZE_FUNCTIONS:
            entries = FUNCTIONS[name].ufunc(first, *others)
        case Reduce(name, axes):
            entries = FUNCTIONS[name].ufunc.reduce(first, axes, keepdims=True)
        case _:
            return None
    array = np.array(entries, object)
    # A narrower type than int64 would wrap around.
    fits = result.dtype.itemsize == 8 or result.dtype.kind == "b"
    return array if fits or all(abs(x) <= np.iinfo(result.dtype.name).max for x in array.flat) else None
