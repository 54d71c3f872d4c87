"""Operators that pick elements by index. An index out of range is an error."""

from __future__ import annotations

import math

from motune.frontends import decompositions
from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value, replaced
from motune.ir.ops import Put, require
from motune.ir.sizes import Span
from motune.ir.types import INDEX


@rule("Gather")
def gather(e: Importer, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = x.axis(axis)
    indices = _checked(e, indices, x.shape[axis])
    if (known := e.entries(indices.op)) is not None and known.size == 1:
        return x.sliced(axis, Span(known.item(), 1)).reshape(replaced(x.shape, axis, *indices.shape))
    return decompositions.gather(x, axis, indices)


@rule("GatherElements")
def gather_elements(e: Importer, x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = x.axis(axis)
    fits = all(theirs <= ours for theirs, ours in zip(replaced(indices.shape, axis, 0), x.shape, strict=True))
    require(fits, f"the indices are {indices.op.type}, which is larger than {x.op.type}")
    coordinates = decompositions.grid(e, indices.shape)
    coordinates[axis] = _checked(e, indices, x.shape[axis])
    return decompositions.gather(x.reshape((x.size,)), 0, decompositions.flat_index(coordinates, x.shape))


@rule("GatherND")
def gather_nd(e: Importer, x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    items, offsets = _addressed(e, x, indices, batch_dims)
    return decompositions.gather(items, 0, offsets)


@rule("ScatterND")
def scatter_nd(e: Importer, x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    require(reduction == "none", f"the reduction {reduction!r} is not supported")
    items, offsets = _addressed(e, x, indices, 0)
    listed = updates.reshape((offsets.size, *items.shape[1:]))
    return items.then(Put(), offsets.reshape((offsets.size,)), listed).reshape(x.shape)


def _addressed(e: Importer, x: Value, indices: Value, batch: int) -> tuple[Value, Value]:
    """`x` with the indexed axes as one, and the index along that axis of each tuple in `indices`."""
    depth = batch + indices.shape[-1]
    require(depth <= x.rank, f"{indices.op.type} indexes more axes than {x.op.type} has")
    require(x.shape[:batch] == indices.shape[:batch], f"{x.op.type} and {indices.op.type} differ in their batch")
    coordinates = decompositions.grid(e, indices.shape[:-1])[:batch]
    for place, extent in enumerate(x.shape[batch:depth]):
        coordinates.append(_checked(e, indices.sliced(-1, range(place, place + 1)).squeeze([-1]), extent))
    offsets = decompositions.flat_index(coordinates, x.shape[:depth])
    return x.reshape((math.prod(x.shape[:depth]), *x.shape[depth:])), offsets


def _checked(e: Importer, indices: Value, extent: int) -> Value:
    """The indices, none of them negative."""
    indices = indices.cast(INDEX)
    e.check("index", decompositions.is_index(indices, extent), f"an index is out of range for an axis of {extent}")
    return decompositions.from_start(indices, extent)
