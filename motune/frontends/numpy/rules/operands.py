"""Turns what users pass to NumPy into tensors, dtypes and shapes, and puts results where they ask."""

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

_WEAK_TYPES = {"i": int, "f": float, "c": complex}


def as_tensor(recorder: Recorder, value: Any) -> Tensor:
    """What `np.asarray` would make of a value, except that a scalar stays one."""
    value = Tensor.of_size(recorder, value) if type(value) is Size else value
    if isinstance(value, Tensor):
        return replace(value, form=Form.SCALAR, was_number=True) if value.form is Form.NUMBER else value
    if isinstance(value, list | tuple) and any(isinstance(leaf, Tensor | Size) for leaf in leaves(value).values()):
        parts = [as_tensor(recorder, item) for item in value]
        dtype = np.result_type(*(part.dtype for part in parts))
        return Tensor.fresh(concatenate([part.read().cast(dtype).unsqueeze(0) for part in parts], 0))
    array = np.asanyarray(value)
    if type(array) not in PLAIN_ARRAYS or array.dtype not in ELEMENT_NAMES:
        raise Untraceable(f"an operand {why_unsupported(array)}")
    native = np.asarray(array, array.dtype.newbyteorder("="))
    if not array.dtype.isnative:
        # This is a copy, in which a write would be lost.
        native.flags.writeable = False
    tensor = Tensor.static(recorder, native)
    tensor.buffer.is_foreign = array is value
    return tensor if array is value or array.ndim else tensor.element()


def weak_or_tensor(recorder: Recorder, value: Any) -> Tensor | int | float:
    """An operand of a function under which Python numbers take the dtype of the arrays beside them."""
    if type(value) is Size:
        return Tensor.of_size(recorder, value)
    return value if isinstance(value, Tensor) or type(value) in (int, float, complex) else as_tensor(recorder, value)


def promotion_type(x: Tensor | int | float) -> Any:
    """The dtype, or for a Python number `int` or `float`, as `ufunc.resolve_dtypes` takes them."""
    if not isinstance(x, Tensor):
        return type(x)
    return _WEAK_TYPES.get(x.dtype.kind, x.dtype) if x.form is Form.NUMBER else x.dtype


def common_dtype(*operands: Tensor | int | float) -> DType:
    kinds = map(promotion_type, operands)
    return np.result_type(*(kind() if isinstance(kind, type) else kind for kind in kinds))


def read_as(recorder: Recorder, x: Tensor | int | float, dtype: DType) -> Value:
    """An operand's present value, converted as NumPy would convert it."""
    if not isinstance(x, Tensor):
        return recorder.literal(x, dtype)
    if (x.form is Form.NUMBER or x.was_number) and x.dtype.kind != "b":
        require_fit(x, dtype)
    # A fixed scalar is converted here, so that a rule can see its value.
    return recorder.literal(x.concrete(), dtype) if x.is_static and not x.rank else x.read().cast(dtype)


def fits(x: Value, dtype: DType) -> Value:
    """Whether integers or floats surely lie in an integer type's range. In float64, int64's very ends do not."""
    limits, wide = np.iinfo(dtype.name), x.cast(DTYPES["f64"])
    return (wide > limits.min - 1.0) & (wide < limits.max + 1.0)


def require_fit(scalar: Tensor, dtype: DType) -> None:
    """Checks that an integer type holds a number. If not, NumPy wraps it in some places, and raises in others."""
    if dtype.kind in "iu" and not scalar.is_static and not np.can_cast(scalar.dtype, dtype):
        cause = f"this number does not fit {dtype}, and only ones that do are compiled; convert it with .astype"
        scalar.recorder.require(fits(scalar.read(), dtype), BRANCH, cause)


def deliver(value: Value, out: Any, like: Sequence[Any] = ()) -> Tensor:
    """A result, in `out` if there is one, and otherwise in a new array laid out `like` the operands."""
    if out is None:
        return Tensor.fresh(value, [x for x in like if isinstance(x, Tensor)])
    target = as_tensor(recorder_of(value), out[0] if isinstance(out, tuple) else out)
    target.write(value)
    return target


def write_where(target: Tensor, value: Value, mask: Value) -> None:
    target.write(where(mask, value.cast(target.dtype), target.read()))


def integers(value: Any) -> Shape:
    """A shape or a list of axes, given as one integer or several."""
    if isinstance(value, Tensor) and value.rank and value.is_static:
        value = value.concrete()
    is_sequence = isinstance(value, tuple | list | range) or (isinstance(value, np.ndarray) and value.ndim)
    return tuple(map(integer, value if is_sequence else [value]))


def integer(value: Any) -> int:
    """As `operator.index`, which would pin a named size."""
    return value if type(value) is Size else operator.index(value)
