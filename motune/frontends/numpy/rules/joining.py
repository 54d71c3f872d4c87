"""Tracing rules for the NumPy functions that build an array from others: concatenation, tiling, padding and the like.

Each rule records its function as IR operators. It takes and returns `Tensor`s, the tracer's model of arrays.
`Tensor.fresh(value, like)` is a new array in the memory order of the operands `like`, and `Tensor.unordered` is a new
array whose order NumPy does not promise. A *static* tensor depends on no argument, so its contents are known while
tracing. `r` is the `Recorder`, which builds the graph. `read()` and `read_as` give a tensor's contents as a value of
the graph, and `at_least(n, a)` adds leading axes until `a` has rank n.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from motune.frontends import decompositions
from motune.frontends.numpy.recorder import Recorder, Untraceable
from motune.frontends.numpy.rules.creation import array
from motune.frontends.numpy.rules.indexing import along, getitem
from motune.frontends.numpy.rules.operands import as_tensor, deliver, integers, read_as
from motune.frontends.numpy.rules.picking import along_axis, take
from motune.frontends.numpy.rules.shapes import at_least, expand_dims, flatten, transpose
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Tensor
from motune.ir.builder import replaced
from motune.ir.ops import Broadcast, Reshape


def _parts(r: Recorder, arrays: Any) -> list[Tensor]:
    """Returns the arrays to join as tensors. A single array stands for the sequence of its slices along axis 0."""
    if isinstance(arrays, Tensor):
        return [getitem(arrays, i) for i in range(arrays.shape[0])]
    return [as_tensor(r, item) for item in arrays]


@rule(np.concatenate, takes_recorder=True)
def concatenate(r: Recorder, arrays: Any, axis: int | None = 0, out: Any = None, *, dtype: Any = None) -> Tensor:
    parts = _parts(r, arrays)
    if axis is None:
        if not all(part.rank for part in parts):
            raise Untraceable("joining scalars with axis=None cannot be traced; make arrays of them first")
        parts, axis = [flatten(part) for part in parts], 0
    common = np.result_type(*(part.dtype for part in parts)) if out is None else out.dtype
    values = [read_as(r, part, common if dtype is None else np.dtype(dtype)) for part in parts]
    return deliver(decompositions.concatenate(values, normalize_axis_index(axis, parts[0].rank)), out, like=parts)


@rule(np.stack, takes_recorder=True)
def stack(r: Recorder, arrays: Any, axis: int = 0, out: Any = None, *, dtype: Any = None) -> Tensor:
    return concatenate(r, [expand_dims(part, axis) for part in _parts(r, arrays)], axis, out, dtype=dtype)


@rule(np.vstack, takes_recorder=True)
def vstack(r: Recorder, arrays: Any, *, dtype: Any = None) -> Tensor:
    return concatenate(r, [at_least(2, part) for part in _parts(r, arrays)], 0, dtype=dtype)


@rule(np.hstack, takes_recorder=True)
def hstack(r: Recorder, arrays: Any, *, dtype: Any = None) -> Tensor:
    parts = [at_least(1, part) for part in _parts(r, arrays)]
    # Vectors are joined along axis 0, and all other arrays along axis 1.
    return concatenate(r, parts, min(parts[0].rank - 1, 1), dtype=dtype)


@rule(np.column_stack, takes_recorder=True)
def column_stack(r: Recorder, arrays: Any) -> Tensor:
    return concatenate(r, [part if part.rank > 1 else transpose(at_least(2, part)) for part in _parts(r, arrays)], 1)


@rule(np.dstack, takes_recorder=True)
def dstack(r: Recorder, arrays: Any) -> Tensor:
    parts = [part if part.rank > 2 else expand_dims(at_least(2, part), 2) for part in _parts(r, arrays)]
    return concatenate(r, parts, 2)


@rule(np.append)
def append(arr: Tensor, values: Any, axis: int | None = None) -> Tensor:
    parts = [arr, as_tensor(arr.recorder, values)]
    return concatenate(arr.recorder, [at_least(1, part) for part in parts] if axis is None else parts, axis)


@rule(np.block, takes_recorder=True)
def block(r: Recorder, arrays: Any) -> Tensor:
    def depth(blocks: Any) -> int:
        return 1 + depth(blocks[0]) if isinstance(blocks, list) else 0

    def rank(blocks: Any) -> int:
        return max(map(rank, blocks)) if isinstance(blocks, list) else as_tensor(r, blocks).rank

    def assemble(blocks: Any, axis: int) -> Tensor:
        """Joins nested lists from the inside out. `axis` is minus the depth of nesting that is left."""
        if not axis:
            return at_least(full_rank, as_tensor(r, blocks))
        return concatenate(r, [assemble(each, axis + 1) for each in blocks], axis)

    full_rank = max(depth(arrays), rank(arrays))
    return Tensor.unordered(assemble(arrays, -depth(arrays)).read())


@rule(np.tile)
def tile(a: Tensor, reps: Any) -> Tensor:
    counts = integers(reps)
    a = at_least(len(counts), a)
    return Tensor.fresh(decompositions.tile(a.read(), (1,) * (a.rank - len(counts)) + counts), [a])


@rule(np.repeat, np.ndarray.repeat)
def repeat(a: Tensor, repeats: Any, axis: int | None = None) -> Tensor:
    counts, (a, axis) = integers(repeats), along_axis(a, axis)
    # With a separate count for each element, the result is a gather at constant indices.
    if len(counts) != 1:
        return take(a, np.repeat(np.arange(a.shape[axis]), counts), axis)
    return Tensor.fresh(decompositions.repeat(a.read(), axis, counts[0]))


@rule(np.roll)
def roll(a: Tensor, shift: Any, axis: Any = None) -> Tensor:
    """Traces `np.roll`, by cutting each axis in two and joining the parts in the other order."""
    r = a.recorder
    if axis is None:
        return Tensor.fresh(roll(flatten(a), shift, 0).read().reshape(a.shape))
    rolled = a
    for distance, each in zip(*np.broadcast_arrays(integers(shift), integers(axis)), strict=True):
        each = normalize_axis_index(each, a.rank)
        cut = -int(distance) % max(a.shape[each], 1)
        rolled = concatenate(r, [along(rolled, each, slice(cut, None)), along(rolled, each, slice(cut))], each)
    return Tensor.fresh(rolled.read(), [a])


@rule(np.delete)
def delete(arr: Tensor, obj: Any, axis: int | None = None) -> Tensor:
    arr, axis = along_axis(arr, axis)
    if isinstance(obj, Tensor) and not obj.is_static:
        raise Untraceable("what np.delete removes depends on the arguments' data; pass it as a Python int")
    kept = np.delete(np.arange(arr.shape[axis]), obj.concrete() if isinstance(obj, Tensor) else obj)
    return Tensor.unordered(take(arr, kept, axis).read())


@rule(np.pad)
def pad(a: Tensor, pad_width: Any, mode: Any = "constant", *, constant_values: Any = 0) -> Tensor:
    """Traces `np.pad`, for widths that are known while tracing.

    Padding with a single constant is one step. Any other padding is added one axis at a time.
    """
    r, widths = a.recorder, as_tensor(a.recorder, pad_width)
    if not widths.is_static:
        raise Untraceable("the width of np.pad depends on the arguments' data; pass Python ints")
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise Untraceable(f"np.pad cannot be traced with mode={mode!r}; use constant, edge, reflect, symmetric or wrap")
    margins = [integers(pair) for pair in np.broadcast_to(widths.concrete(), (a.rank, 2))]
    if any(width < 0 for pair in margins for width in pair):
        raise ValueError("a width of np.pad is negative")
    fills, padded = as_tensor(r, constant_values), a.read()
    if mode == "constant" and not fills.rank:
        before, after = ([pair[end] for pair in margins] for end in (0, 1))
        return Tensor.fresh(decompositions.pad(padded, before, after, read_as(r, fills, a.dtype)), [a])
    for axis, pair in enumerate(margins):
        if mode == "constant":
            # `constant_values` broadcasts to a pair of fills, before and after, for each axis.
            ends = (
                read_as(r, getitem(array(fills).view(Broadcast((a.rank, 2))), (axis, end)), a.dtype) for end in (0, 1)
            )
            head, tail = (end.broadcast(replaced(padded.shape, axis, n)) for end, n in zip(ends, pair, strict=True))
            padded = decompositions.concatenate([head, padded, tail], axis)
        elif any(pair):
            padded = decompositions.pad_with_copies(padded, axis, pair[0], pair[1], mode)
    return Tensor.fresh(padded, [a])


@rule(np.meshgrid)
def meshgrid(first: Tensor, *others: Any, indexing: str = "xy") -> tuple[Tensor, ...]:
    vectors = [flatten(as_tensor(first.recorder, x)) for x in (first, *others)]
    order = list(range(len(vectors)))
    # Cartesian indexing swaps the first two axes.
    if indexing == "xy":
        order[:2] = order[1::-1]
    shape = tuple(vectors[i].type.size for i in order)
    reshaped = (v.view(Reshape(tuple(v.type.size if j == i else 1 for j in order))) for i, v in enumerate(vectors))
    return tuple(Tensor.fresh(vector.read().broadcast(shape)) for vector in reshaped)
