"""Helpers for the tracing rules: they convert a NumPy call's arguments, and deliver its result.

A `Tensor` is the tracer's model of an array, a NumPy scalar or a Python number, as its `Form` says. A `Value` is an SSA
value of the graph, which the `Recorder` builds. A tensor is *static* if it depends on no argument, so that its contents
are known while tracing. A Python number is *weak*: it takes the dtype of the arrays beside it. A `Size` is a symbolic
integer, such as a dimension that varies between calls.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from motune.frontends.arguments import ELEMENT_NAMES, PLAIN_ARRAYS, why_unsupported
from motune.frontends.decompositions import concatenate
from motune.frontends.nesting import leaves
from motune.frontends.numpy.recorder import Recorder, Untraceable, recorder_of
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.builder import Value, where
from motune.ir.ops import BRANCH
from motune.ir.sizes import Size
from motune.ir.types import DTYPES, DType, Shape

#: The Python type of a weak number, by the kind of the dtype in which the graph holds it.
_WEAK_TYPES = {"i": int, "f": float, "c": complex}


def as_tensor(recorder: Recorder, value: Any) -> Tensor:
    """Converts a value to a tensor as `np.asarray` would, but a scalar stays a scalar. The result is not weak."""
    value = Tensor.of_size(recorder, value) if type(value) is Size else value
    if isinstance(value, Tensor):
        # `was_number` tells `read_as` that this scalar still needs the range check of a Python number.
        return replace(value, form=Form.SCALAR, was_number=True) if value.form is Form.NUMBER else value
    # A list with traced items, such as `[x, 2 * x]`, is stacked in the graph.
    if isinstance(value, list | tuple) and any(isinstance(leaf, Tensor | Size) for leaf in leaves(value).values()):
        parts = [as_tensor(recorder, item) for item in value]
        dtype = np.result_type(*(part.dtype for part in parts))
        return Tensor.fresh(concatenate([part.read().cast(dtype).unsqueeze(0) for part in parts], 0))
    array = np.asanyarray(value)
    if type(array) not in PLAIN_ARRAYS or array.dtype not in ELEMENT_NAMES:
        raise Untraceable(f"an operand {why_unsupported(array)}")
    native = np.asarray(array, array.dtype.newbyteorder("="))
    if not array.dtype.isnative:
        # Swapping the bytes made a copy, so a write to it would not reach the user's array.
        native.flags.writeable = False
    tensor = Tensor.static(recorder, native)
    # A foreign buffer is a real array that the user's code holds. Writing traced values to it is refused, since that
    # code would not see them.
    tensor.buffer.is_foreign = array is value
    return tensor if array is value or array.ndim else tensor.element()


def weak_or_tensor(recorder: Recorder, value: Any) -> Tensor | int | float:
    """Converts an operand as `as_tensor` does, except that a Python number, traced or not, stays weak."""
    if type(value) is Size:
        return Tensor.of_size(recorder, value)
    return value if isinstance(value, Tensor) or type(value) in (int, float, complex) else as_tensor(recorder, value)


def promotion_type(x: Tensor | int | float) -> Any:
    """Returns an operand's type as `ufunc.resolve_dtypes` takes it: its dtype, or a Python type if it is weak."""
    if not isinstance(x, Tensor):
        return type(x)
    return _WEAK_TYPES.get(x.dtype.kind, x.dtype) if x.form is Form.NUMBER else x.dtype


def common_dtype(*operands: Tensor | int | float) -> DType:
    """Returns the dtype that NumPy promotes these operands to."""
    kinds = map(promotion_type, operands)
    # NumPy treats a Python number as weak, but not its type, so `int` is passed as `int()`.
    return np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds))


def read_as(recorder: Recorder, x: Tensor | int | float, dtype: DType) -> Value:
    """Returns an operand's present contents as a value of the graph, converted to `dtype` as NumPy would convert it."""
    if not isinstance(x, Tensor):
        return recorder.literal(x, dtype)
    if (x.form is Form.NUMBER or x.was_number) and x.dtype.kind != "b":
        require_fit(x, dtype)
    # A static scalar is converted while tracing, so that the rule gets a constant whose value it can inspect.
    return recorder.literal(x.concrete(), dtype) if x.is_static and not x.rank else x.read().cast(dtype)


def fits(x: Value, dtype: DType) -> Value:
    """Returns a mask of the integers or floats in `x` that lie within the range of an integer `dtype`.

    The comparison is in float64, so values at the very ends of a 64-bit range count as outside.
    """
    limits, wide = np.iinfo(dtype.name), x.cast(DTYPES["f64"])
    return (wide > limits.min - 1.0) & (wide < limits.max + 1.0)


def require_fit(scalar: Tensor, dtype: DType) -> None:
    """Adds a run-time check that a traced scalar fits `dtype`, if `dtype` is an integer type that may be too narrow.

    NumPy wraps such a number around in some places and raises an error in others, so that case is not compiled. The
    check's kind, `BRANCH`, reports data that the compiled code does not cover.
    """
    if dtype.kind in "iu" and not scalar.is_static and not np.can_cast(scalar.dtype, dtype):
        cause = f"this number does not fit {dtype}, and only ones that do are compiled; convert it with .astype"
        scalar.recorder.require(fits(scalar.read(), dtype), BRANCH, cause)


def deliver(value: Value, out: Any, like: Sequence[Any] = ()) -> Tensor:
    """Writes a rule's result to `out` and returns `out`, or else returns a new array in the memory order of `like`.

    `out` may be a tuple of one array, as NumPy passes it for a ufunc.
    """
    if out is None:
        return Tensor.fresh(value, [x for x in like if isinstance(x, Tensor)])
    target = as_tensor(recorder_of(value), out[0] if isinstance(out, tuple) else out)
    target.write(value)
    return target


def write_where(target: Tensor, value: Value, mask: Value) -> None:
    """Writes `value` to the elements of `target` where `mask` is true."""
    target.write(where(mask, value.cast(target.dtype), target.read()))


def integers(value: Any) -> Shape:
    """Returns a tuple of ints for a shape or a list of axes, which may be given as one integer or as several."""
    if isinstance(value, Tensor) and value.rank and value.is_static:
        value = value.concrete()
    is_sequence = isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim)
    return tuple(map(integer, value if is_sequence else [value]))


def integer(value: Any) -> int:
    """Converts a value to an int with `operator.index`, except for a `Size`, which stays symbolic.

    `operator.index` would specialise the graph to the present value of the `Size`.
    """
    return value if type(value) is Size else operator.index(value)
