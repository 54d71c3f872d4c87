"""Tracing rules for reshapes, transposes and broadcasts, and for queries such as `np.shape` and `np.result_type`.

A rule returns a view of its `Tensor` (the tracer's model of an array) wherever NumPy would, so that a later write
reaches the same buffer. An extent may be symbolic, a dimension that varies between calls. NumPy cannot take such an
extent, so several rules run the NumPy function on a dummy array, which also validates the arguments, and then map the
resulting shape back to the real extents.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from motune.frontends.decompositions import completed
from motune.frontends.numpy.recorder import Recorder, Untraceable
from motune.frontends.numpy.rules.operands import as_tensor, integers, promotion_type
from motune.frontends.numpy.rules.table import attribute, rule
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.ops import Broadcast, Reshape, Transpose
from motune.ir.sizes import current, is_symbolic
from motune.ir.types import Array, Shape, broadcast_shapes

#: Registers a rule that returns a view. Such a rule is used even for a static array (an array that depends on no
#: argument), which NumPy would otherwise handle. The view then shares the array's buffer, so traced values can be
#: written through the view.
view_rule = functools.partial(rule, on_static=True)


def dataless_array(shape: Shape) -> Array:
    """Returns an array of this shape with no data, on which NumPy can work out a shape or raise its own error."""
    return np.empty(shape, np.dtype([]))


def _require_c_or_f(order: str) -> None:
    if order not in ("C", "F"):
        raise Untraceable(f"order={order!r} depends on the arguments' memory order; give 'C' or 'F'")


@view_rule(np.reshape)
def reshape(a: Tensor, shape: Any, order: str = "C") -> Tensor:
    _require_c_or_f(order)
    shape = integers(shape)
    # Either way, a -1 is replaced by the extent that it stands for.
    shape = completed(shape, a.type) if is_symbolic(a.shape, shape) else dataless_array(a.shape).reshape(shape).shape
    # A reshape in Fortran order is a reshape in C order with all axes reversed before and after.
    return a.reshape(shape) if order == "C" else transpose(transpose(a).reshape(shape[::-1]))


@view_rule(np.ndarray.reshape)
def reshape_method(a: Tensor, *shape: Any, order: str = "C") -> Tensor:
    return reshape(a, shape[0] if len(shape) == 1 else shape, order)


@view_rule(np.ravel, np.ndarray.ravel)
def ravel(a: Tensor, order: str = "C") -> Tensor:
    _require_c_or_f(order)
    return (a if order == "C" else transpose(a)).contiguous().view(Reshape((a.type.size,)))


@rule(np.ndarray.flatten)
def flatten(a: Tensor, order: str = "C") -> Tensor:
    _require_c_or_f(order)
    return Tensor.fresh((a if order == "C" else transpose(a)).read().reshape((a.type.size,)))


@view_rule(np.squeeze, np.ndarray.squeeze)
def squeeze(a: Tensor, axis: Any = None) -> Tensor:
    asked = range(a.rank) if axis is None else [each % max(a.rank, 1) for each in integers(axis)]
    # In the dummy array, each axis that may be removed has extent 1, and any other axis i has extent i + 2. So the
    # squeezed shape, `marks`, tells which axes remain.
    marks = (
        dataless_array(tuple(1 if i in asked and n == 1 else i + 2 for i, n in enumerate(a.shape))).squeeze(axis).shape
    )
    return a.view(Reshape(tuple(1 if mark == 1 else a.shape[mark - 2] for mark in marks)))


@view_rule(np.expand_dims)
def expand_dims(a: Tensor, axis: Any) -> Tensor:
    # All extents of the dummy array are 0, so after the expansion the new axes are exactly the axes of extent 1.
    extents, are_new = iter(a.shape), np.expand_dims(dataless_array((0,) * a.rank), axis).shape
    return a.view(Reshape(tuple(1 if is_new else next(extents) for is_new in are_new)))


def at_least(rank: int, a: Tensor) -> Tensor:
    """Returns `a`, with leading axes of extent 1 added if it has fewer than `rank`."""
    return a if a.rank >= rank else a.view(Reshape((1,) * (rank - a.rank) + a.shape))


view_rule(np.atleast_1d)(functools.partial(at_least, 1))
view_rule(np.atleast_2d)(functools.partial(at_least, 2))


@view_rule(np.transpose, attribute("T"))
def transpose(a: Tensor, axes: Any = None) -> Tensor:
    order = range(a.rank)[::-1] if axes is None else normalize_axis_tuple(integers(axes), a.rank)
    return a.view(Transpose(tuple(order)))


@view_rule(np.ndarray.transpose)
def transpose_method(a: Tensor, *axes: Any) -> Tensor:
    return transpose(a, axes[0] if len(axes) == 1 else axes or None)


@view_rule(np.swapaxes, np.ndarray.swapaxes)
def swapaxes(a: Tensor, axis1: int, axis2: int) -> Tensor:
    i, j = (normalize_axis_index(operator.index(axis), a.rank) for axis in (axis1, axis2))
    return transpose(a, [{i: j, j: i}.get(axis, axis) for axis in range(a.rank)])


@view_rule(np.matrix_transpose, np.linalg.matrix_transpose, attribute("mT"))
def matrix_transpose(a: Tensor) -> Tensor:
    return swapaxes(a, -1, -2)


@view_rule(np.moveaxis)
def moveaxis(a: Tensor, source: Any, destination: Any) -> Tensor:
    # Each extent of the dummy array is its axis's number, so its shape after the move is the permutation.
    return transpose(a, np.moveaxis(dataless_array(tuple(range(a.rank))), source, destination).shape)


@view_rule(np.broadcast_to)
def broadcast_to(a: Tensor, shape: Any) -> Tensor:
    array = a if a.form is Form.ARRAY else Tensor.fresh(a.read(), form=Form.ARRAY)
    return array.view(Broadcast(integers(shape)))


@rule(np.broadcast_arrays)
def broadcast_arrays(first: Tensor, *others: Any) -> tuple[Tensor, ...]:
    arrays = [first, *(as_tensor(first.recorder, other) for other in others)]
    return tuple(broadcast_to(a, broadcast_shapes(*(each.shape for each in arrays))) for a in arrays)


@rule(np.shape)
def shape_of(a: Tensor) -> Shape:
    return a.shape


@rule(np.size)
def size(a: Tensor, axis: Any = None) -> int:
    return a.type.size if axis is None else math.prod(a.shape[i] for i in normalize_axis_tuple(integers(axis), a.rank))


def _query_types(function: Any, recorder: Recorder, *args: Any) -> Any:
    """Answers a query such as `np.result_type` by calling it on empty arrays or zeros of the tensors' types."""

    def stand_in(x: Any) -> Any:
        """Returns a real object of the same type as a tensor, or the present value of a symbolic size."""
        if not isinstance(x, Tensor):
            return current(x)
        if x.form is Form.ARRAY:
            return np.empty((0,) * x.rank, x.dtype)
        return kind() if isinstance(kind := promotion_type(x), type) else x.dtype.type()

    return function(*map(stand_in, args))


for _function in (np.ndim, np.result_type, np.isscalar, np.isrealobj, np.iscomplexobj):
    rule(_function, takes_recorder=True)(functools.partial(_query_types, _function))
