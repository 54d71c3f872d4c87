"""Imports ONNX's gather and scatter operators, `TopK` and `OneHot` as IR ops.

The IR gathers and scatters only along the first axis, so other forms flatten the tensor and compute offsets into it. A
run-time check makes an index that is out of range an error. Each rule gets the graph builder `e`, and then a node's
inputs and attributes. Inputs listed in `static` must be known at import, and with `as_arrays` arrive as NumPy arrays.
`replaced(shape, axis, *new)` is a shape with one extent replaced, and `extremes(dtype)` is the lowest and the highest
value of a dtype.
"""

from __future__ import annotations

import json
import math

from motune.frontends import decompositions
from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value, normal_axis, replaced, where
from motune.ir.ops import HostCall, Put, require
from motune.ir.sizes import Span, pinned
from motune.ir.types import BOOL, INDEX, Array, TensorType, extremes

#: The IR function that combines the updates, for each `reduction` of `ScatterElements`.
_REDUCTIONS = {"add": "add", "mul": "multiply", "max": "maximum", "min": "minimum", "mean": "add"}
#: Up to this k, `TopK` finds the elements one by one, in compiled code. For a larger k, it calls NumPy to sort.
_MAX_UNSORTED_K = 16


@rule("Gather")
def gather(e: Importer, x: Value, indices: Value, *, axis: int = 0) -> Value:
    """Imports `Gather`. A single index that is known at import becomes a slice."""
    axis = x.axis(axis)
    indices = _checked(e, indices, x.shape[axis])
    if (known := e.entries(indices.op)) is not None and known.size == 1:
        return x.sliced(axis, Span(known.item(), 1)).reshape(replaced(x.shape, axis, *indices.shape))
    return decompositions.gather(x, axis, indices)


@rule("GatherElements")
def gather_elements(e: Importer, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = x.axis(axis)
    return _elements(x, axis, _checked(e, indices, x.shape[axis]))


@rule("ScatterElements")
def scatter_elements(
    e: Importer, x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: str = "none"
) -> Value:
    """Imports `ScatterElements`.

    The IR's `Put` has no reduction: if an index repeats, its last update wins. So for a reduction the updates are
    sorted by index and accumulated, which leaves each index's total in its last update.
    """
    axis = x.axis(axis)
    require(reduction in ("none", *_REDUCTIONS), f"the reduction {reduction!r} is not supported")
    is_wide = x.dtype.kind == "f" or x.dtype.itemsize == 8
    require(reduction != "mean" or is_wide, "the reduction 'mean' is not supported on integers of under 64 bits")
    require(indices.shape == updates.shape, f"the updates are {updates.op.type}, and the indices {indices.op.type}")
    indices = _checked(e, indices, x.shape[axis])
    if reduction != "none":
        order, function = _sort_order(indices, axis), _REDUCTIONS[reduction]
        indices, updates = _elements(indices, axis, order), _elements(updates, axis, order)
        updates = _elements(x, axis, indices).apply(function, _running_totals(indices, updates, axis, function))
    if reduction == "mean":
        # The mean includes the element that was already in `x`, hence the 1.
        counts = _running_totals(indices, x.coerce(1).broadcast(indices.shape), axis, "add") + 1
        updates = updates.apply("divide" if x.dtype.kind == "f" else "floor_divide", counts)
    offsets, listed = (each.reshape((indices.size,)) for each in (_offsets(x, axis, indices), updates))
    return x.reshape((x.size,)).then(Put(), offsets, listed).reshape(x.shape)


def _running_totals(indices: Value, totals: Value, axis: int, function: str) -> Value:
    """Returns a cumulative reduction of `totals` by `function`, which restarts wherever the sorted `indices` change.

    This segmented scan takes a logarithmic number of passes. Each pass combines elements that are `gap` apart and have
    the same index, and `gap` doubles from pass to pass.
    """
    count = int(indices.shape[axis])
    for gap in (1 << bit for bit in range(max(count - 1, 0).bit_length())):
        early, late = range(count - gap), range(gap, count)
        is_run, own = indices.sliced(axis, early).apply("equal", indices.sliced(axis, late)), totals.sliced(axis, late)
        joined = where(is_run, totals.sliced(axis, early).apply(function, own), own)
        totals = totals.updated(replaced((0,) * totals.rank, axis, gap), joined)
    return totals


@rule("TopK", static=["k"], as_arrays=True)
def top_k(e: Importer, x: Value, k: Array, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    """Imports `TopK`. The result is always sorted, ties keep their order, and a NaN counts as infinity."""
    axis, count, is_float = x.axis(axis), k.item(), x.dtype.kind == "f"
    require(0 <= count <= x.shape[axis], f"axis {axis} of {x.op.type} does not have {count} elements")
    keys = where(x.is_nan, math.inf, x) if is_float else x
    # The largest elements have the smallest keys. Integers use `~x`, since `-x` can overflow.
    keys = keys.apply("negative" if is_float else "invert") if largest else keys
    if 0 < count <= _MAX_UNSORTED_K:
        indices = _smallest_indices(keys, axis, int(count))
    else:
        indices = _sort_order(keys, axis).sliced(axis, Span(0, count))
    return [_elements(x, axis, indices), indices]


def _smallest_indices(x: Value, axis: int, count: int) -> Value:
    """Returns the indices of the `count` smallest elements, in stable ascending order, by repeated minimums."""
    # `places` has each element's index along the axis, and `is_left` masks the elements that are not yet taken.
    places, is_left, found = decompositions.grid(x.builder, x.shape)[axis], x.builder.literal(True, BOOL), []
    for _ in range(count):
        least = where(is_left, x, extremes(x.dtype)[1]).reduce("minimum", [axis])
        found.append(where(is_left & x.apply("equal", least), places, x.shape[axis]).reduce("minimum", [axis]))
        is_left = is_left & places.apply("not_equal", found[-1])
    return decompositions.concatenate(found, axis)


def _sort_order(x: Value, axis: int) -> Value:
    """Returns a stable `np.argsort` of `x`, for which the compiled program calls back into NumPy.

    Such a call needs a fixed result shape, so `pinned` specialises the graph to the present value of any symbolic size.
    """
    arguments = json.dumps([[{"operand": 0}, axis], {"kind": "stable"}])
    return x.results(HostCall("numpy.argsort", arguments, (TensorType(INDEX, pinned(x.shape)),)))[0]


@rule("OneHot", static=["depth"], as_arrays=True)
def one_hot(e: Importer, indices: Value, depth: Array, values: Value, *, axis: int = -1) -> Value:
    """Imports `OneHot`. An index that is out of range is no error here, and gives only "off" values."""
    # An array of dtype `object` holds a symbolic size, which `int` would fix at its present value.
    axis, count = normal_axis(axis, indices.rank + 1), depth.item() if depth.dtype == object else int(depth.item())
    require(values.shape == (2,), f"the values are {values.op.type}, and must be a pair")
    off, on = (values.sliced(0, Span(place, 1)) for place in range(2))
    chosen = decompositions.from_start(indices.cast(INDEX), count).unsqueeze(axis)
    classes = decompositions.positions(e, count).reshape(replaced((1,) * chosen.rank, axis, count))
    return where(chosen.apply("equal", classes), on, off)


def _elements(x: Value, axis: int, indices: Value) -> Value:
    """Gathers as `np.take_along_axis` does."""
    return decompositions.gather(x.reshape((x.size,)), 0, _offsets(x, axis, indices))


def _offsets(x: Value, axis: int, indices: Value) -> Value:
    """Returns, for each of `indices`, the offset in the flattened `x` of the element that it selects along `axis`."""
    # On every axis but `axis`, the indices must be no longer than `x`.
    fits = all(theirs <= ours for theirs, ours in zip(replaced(indices.shape, axis, 0), x.shape, strict=True))
    require(fits, f"the indices are {indices.op.type}, which is larger than {x.op.type}")
    coordinates = decompositions.grid(x.builder, indices.shape)
    coordinates[axis] = indices
    return decompositions.flat_index(coordinates, x.shape)


@rule("GatherND")
def gather_nd(e: Importer, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    items, offsets = _flatten_indexed_axes(e, x, indices, batch_dims)
    return decompositions.gather(items, 0, offsets)


@rule("ScatterND")
def scatter_nd(e: Importer, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    require(reduction == "none", f"the reduction {reduction!r} is not supported")
    items, offsets = _flatten_indexed_axes(e, x, indices, 0)
    listed = updates.reshape((offsets.size, *items.shape[1:]))
    return items.then(Put(), offsets.reshape((offsets.size,)), listed).reshape(x.shape)


def _flatten_indexed_axes(e: Importer, x: Value, indices: Value, batch: int) -> tuple[Value, Value]:
    """Returns `x` with its batch and indexed axes merged into one, and each index tuple's position along that axis."""
    depth = batch + indices.shape[-1]
    require(depth <= x.rank, f"{indices.op.type} indexes more axes than {x.op.type} has")
    require(x.shape[:batch] == indices.shape[:batch], f"{x.op.type} and {indices.op.type} differ in their batch")
    coordinates = decompositions.grid(e, indices.shape[:-1])[:batch]
    for place, extent in enumerate(x.shape[batch:depth]):
        coordinates.append(_checked(e, indices.sliced(-1, range(place, place + 1)).squeeze([-1]), extent))
    offsets = decompositions.flat_index(coordinates, x.shape[:depth])
    return x.reshape((math.prod(x.shape[:depth]), *x.shape[depth:])), offsets


def _checked(e: Importer, indices: Value, extent: int) -> Value:
    """Adds a run-time check that the indices are in range, and returns them with `extent` added to negative ones."""
    indices = indices.cast(INDEX)
    e.check("index", decompositions.is_index(indices, extent), f"an index is out of range for an axis of {extent}")
    return decompositions.from_start(indices, extent)
