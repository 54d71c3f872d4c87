"""Constant folding for the small integer tensors that an ONNX model computes from shapes, when some are symbolic.

The graph builder calls `compute` for an op whose operands hold *named sizes*: symbolic integers for the dimensions that
vary between calls. Such a tensor is an array of Python objects, so NumPy can rearrange it, and the sizes' overloaded
operators do the arithmetic.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from motune.ir.ops import SIZE_FUNCTIONS, Cast, Elementwise, Operator, Reduce, Select, Take, Update, View
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.sizes import is_symbolic
from motune.ir.types import Array, TensorType

#: The largest result that is folded. No shape has more entries than this.
MAX_ENTRIES = 64


def compute(function: Operator, operands: Sequence[Array], result: TensorType) -> Array | None:
    """Returns an operator's result as an array of ints and named sizes, or None if it must be computed at run time.

    `function` is the IR operator, `operands` has the contents of its operands, and `result` is its result type.
    """
    if result.dtype.kind not in "ib" or is_symbolic(function, result) or result.size > MAX_ENTRIES:
        return None
    first, *others = (x.astype(object) for x in operands)
    match function:
        case View() | Update():
            entries = function.evaluate(first, *others)
        # A gather is folded only if its indices are constants.
        case Take() if operands[1].dtype != object:
            entries = first[operands[1]]
        case Select():
            entries = np.where(operands[0], *others)
        case Cast() if result.dtype.kind == "i":
            entries = first
        # `SIZE_FUNCTIONS` names the elementwise functions that named sizes implement.
        case Elementwise(name) if name in SIZE_FUNCTIONS:
            entries = FUNCTIONS[name].ufunc(first, *others)
        case Reduce(name, axes):
            entries = FUNCTIONS[name].ufunc.reduce(first, axes, keepdims=True)
        case _:
            return None
    array = np.array(entries, object)
    # Python integers never wrap around as the real dtype would. So a result in a type narrower than int64 is folded
    # only if all its entries fit that type.
    fits = result.dtype.itemsize == 8 or result.dtype.kind == "b"
    return array if fits or all(abs(x) <= np.iinfo(result.dtype.name).max for x in array.flat) else None
