"""Tracing rules for the NumPy functions that amount to indexing: takes, flips, splits, diagonals and triangles.

Most are written with the subscript rules of `indexing.py`: `getitem` and `setitem` trace `a[index]`, `select` takes a
basic index, and `along` indexes one axis. A `Tensor` is a traced array as the user's code sees it, and `compute`
records a ufunc. A function under `@view_rule` returns views, so a write to its result reaches the original array.
`is_symbolic` tests for dimensions that vary between calls: index arrays for such a dimension must be computed by the
graph, and cannot be constants.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from motune.frontends import decompositions
from motune.frontends.numpy.indirect import Diagonal, Sliding
from motune.frontends.numpy.recorder import Untraceable
from motune.frontends.numpy.rules.creation import array
from motune.frontends.numpy.rules.elementwise import compute, where
from motune.frontends.numpy.rules.indexing import along, assign, getitem, select, setitem
from motune.frontends.numpy.rules.operands import as_tensor, deliver, integers
from motune.frontends.numpy.rules.reductions import fold
from motune.frontends.numpy.rules.shapes import dataless_array, flatten, transpose, view_rule
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Tensor
from motune.ir.sizes import Size, is_symbolic
from motune.ir.types import INDEX


def along_axis(a: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """Returns the array and its non-negative axis. As in NumPy, `axis=None` means axis 0 of the flattened array."""
    return (flatten(a), 0) if axis is None else (a, normalize_axis_index(operator.index(axis), a.rank))


@rule(np.take, np.ndarray.take)
def take(a: Tensor, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Tensor:
    r, (a, axis) = a.recorder, along_axis(a, axis)
    picks = as_tensor(r, indices)
    if picks.dtype.kind == "b":
        picks = array(picks, INDEX)
    if mode == "wrap":
        picks = compute(np.remainder, picks, a.shape[axis])
    elif mode == "clip":
        picks = compute(np.minimum, compute(np.maximum, picks, 0), a.shape[axis] - 1)
    return deliver(getitem(a, (*[slice(None)] * axis, picks)).read(), out)


def _index_along(a: Tensor, indices: Any, axis: int) -> tuple[Any, ...]:
    """Returns the advanced index for `take_along_axis`: `indices` on `axis`, and a full range on each other axis."""
    picks = as_tensor(a.recorder, indices)
    if picks.rank != a.rank:
        raise ValueError("the indices must have as many axes as the array")
    grid: Sequence[Any]
    if is_symbolic(a.shape):
        grid = [Tensor.fresh(each) for each in decompositions.grid(a.recorder, a.shape)]
    else:
        grid = np.indices(a.shape, sparse=True)
    return (*grid[:axis], picks, *grid[axis + 1 :])


@rule(np.take_along_axis)
def take_along_axis(a: Tensor, indices: Any, axis: int | None = -1) -> Tensor:
    a, axis = along_axis(a, axis)
    return getitem(a, _index_along(a, indices, axis))


@rule(np.put_along_axis)
def put_along_axis(a: Tensor, indices: Any, values: Any, axis: int) -> None:
    setitem(a, _index_along(a, indices, normalize_axis_index(axis, a.rank)), values)


@rule(np.ix_)
def ix_(first: Tensor, *others: Any) -> tuple[Tensor, ...]:
    """Traces `np.ix_`: vector i becomes a view that has its elements along axis i, and extent 1 on the other axes."""
    vectors = [first, *(as_tensor(first.recorder, other) for other in others)]
    if any(vector.rank != 1 or vector.dtype.kind not in "iu" for vector in vectors):
        raise Untraceable("np.ix_ can be traced only with vectors of integers")
    every = range(len(vectors))
    return tuple(select(v, [slice(None) if j == i else None for j in every]) for i, v in enumerate(vectors))


@view_rule(np.flip)
def flip(a: Tensor, axis: Any = None) -> Tensor:
    axes = range(a.rank) if axis is None else normalize_axis_tuple(integers(axis), a.rank)
    return getitem(a, tuple(slice(None, None, -1 if i in axes else 1) for i in range(a.rank)))


view_rule(np.flipud)(functools.partial(flip, axis=0))
view_rule(np.fliplr)(functools.partial(flip, axis=1))


#: The types for which `indices_or_sections` is a number of sections, and not a list of indices.
_COUNTS = (int, np.integer, Size)


@view_rule(np.array_split)
def array_split(a: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    axis = normalize_axis_index(axis, a.rank)
    extent, cuts = a.shape[axis], integers(indices_or_sections)
    if not isinstance(indices_or_sections, _COUNTS):
        return [along(a, axis, slice(start, stop)) for start, stop in itertools.pairwise((0, *cuts, extent))]
    if cuts[0] < 1:
        raise ValueError("the number of sections must be larger than 0")
    # `cuts[0]` is the number of sections. The first `extent % cuts[0]` sections get one more element.
    parts = decompositions.split(extent // cuts[0] + (part < extent % cuts[0]) for part in range(cuts[0]))
    return [along(a, axis, slice(part.start, part.start + part.size)) for part in parts]


@view_rule(np.split)
def split(a: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    parts = array_split(a, indices_or_sections, axis)
    if isinstance(indices_or_sections, _COUNTS) and a.shape[axis] % len(parts):
        raise ValueError(f"{a.shape[axis]} elements do not split into {len(parts)} equal sections")
    return parts


view_rule(np.vsplit)(functools.partial(split, axis=0))
view_rule(np.dsplit)(functools.partial(split, axis=2))


@view_rule(np.hsplit)
def hsplit(a: Tensor, indices_or_sections: Any) -> list[Tensor]:
    return split(a, indices_or_sections, min(a.rank - 1, 1))


@view_rule(np.unstack)
def unstack(a: Tensor, *, axis: int = 0) -> tuple[Tensor, ...]:
    axis = normalize_axis_index(axis, a.rank)
    return tuple(getitem(a, (*[slice(None)] * axis, i)) for i in range(a.shape[axis]))


@view_rule(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(x: Tensor, window_shape: Any, axis: Any = None) -> Tensor:
    axes = range(x.rank) if axis is None else normalize_axis_tuple(integers(axis), x.rank, allow_duplicate=True)
    for each, size in zip(axes, integers(window_shape), strict=True):
        if not 0 <= size <= x.shape[each]:
            raise ValueError(f"a window of {size} does not fit an axis with size {x.shape[each]}")
        x = x.view(Sliding(each, size))
    return x


@view_rule(np.diagonal, np.ndarray.diagonal)
def diagonal(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tensor:
    """Traces `np.diagonal`, as the main diagonal of the square block that starts at `offset`."""
    pair, offset = normalize_axis_tuple((axis1, axis2), a.rank), operator.index(offset)
    matrices = transpose(a, [*(axis for axis in range(a.rank) if axis not in pair), *pair])
    corner = select(matrices, [..., slice(max(-offset, 0), None), slice(max(offset, 0), None)])
    side = slice(min(corner.shape[-2:]))
    return select(corner, [..., side, side]).view(Diagonal())


@rule(np.trace, np.ndarray.trace)
def trace(a: Tensor, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None, out: Any = None) -> Tensor:
    return fold(np.add, diagonal(a, offset, axis1, axis2), -1, dtype, out)


@rule(np.diagflat)
def diagflat(v: Tensor, k: int = 0) -> Tensor:
    side = v.type.size + abs(k)
    # The matrix starts as a constant, and becomes a value of the graph when its diagonal is written.
    matrix = Tensor.static(v.recorder, np.zeros((side, side), v.dtype))
    assign(diagonal(matrix, k), flatten(v))
    return matrix


@rule(np.diag)
def diag(v: Tensor, k: int = 0) -> Tensor:
    if v.rank not in (1, 2):
        raise ValueError("the input must have one or two axes")
    return diagflat(v, k) if v.rank == 1 else diagonal(v, k)


@rule(np.fill_diagonal)
def fill_diagonal(a: Tensor, val: Any) -> None:
    if a.rank < 2 or (a.rank > 2 and len(set(a.shape)) > 1):
        raise ValueError("the array must be a matrix, or have axes of one extent")
    while a.rank > 1:
        a = diagonal(a)
    # NumPy repeats or cuts the values to fit.
    values = flatten(as_tensor(a.recorder, val))
    assign(a, values if values.type.size in (1, a.type.size) else take(values, np.arange(a.type.size), mode="wrap"))


def _triangle(keeps: np.ufunc, m: Tensor, k: int = 0) -> Tensor:
    """Traces `np.triu` or `np.tril`: it zeroes the elements for which `keeps(column, row + k)` is false."""
    # As in NumPy, a vector of length n is treated as an n×n matrix of equal rows.
    r, (rows, columns) = m.recorder, (m.shape * 2)[-2:]
    # `diagonals` builds the matrix of column minus row. `m.dtype.type()` is a zero of the array's dtype.
    if is_symbolic(rows, columns, k):
        return where(compute(keeps, Tensor.fresh(decompositions.diagonals(r, rows, columns)), k), m, m.dtype.type())
    # The graph compares two index vectors, since a precomputed mask would be a constant as large as the matrix.
    across, down = np.arange(columns, dtype=np.int32), np.arange(rows, dtype=np.int32)[:, None]
    return where(compute(keeps, as_tensor(r, across), down + operator.index(k)), m, m.dtype.type())


rule(np.triu)(functools.partial(_triangle, np.greater_equal))
rule(np.tril)(functools.partial(_triangle, np.less_equal))


def _indices_from(function: Any, arr: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Calls a function such as `np.triu_indices_from`, which needs only the shape, on an array without data."""
    return function(dataless_array(arr.shape), *args, **kwargs)


for _function in (np.diag_indices_from, np.triu_indices_from, np.tril_indices_from):
    rule(_function)(functools.partial(_indices_from, _function))
