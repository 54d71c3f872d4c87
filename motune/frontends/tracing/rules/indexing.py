"""Basic indexing, to read and to write, and the functions that are slices by another name."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from motune.frontends.tracing.recorder import Recorder, Untraceable
from motune.frontends.tracing.rules.operands import as_tensor, integers, read_as, weak_or_tensor
from motune.frontends.tracing.rules.shapes import view_rule
from motune.frontends.tracing.rules.table import rule
from motune.frontends.tracing.tensor import Form, Tensor
from motune.ir.operators import Reshape
from motune.ir.views import normal_slice


def _entries(index: Any) -> list[Any]:
    """An index as a list of ints, slices, None and Ellipsis."""
    entries = []
    for entry in index if isinstance(index, tuple) else (index,):
        is_array = isinstance(entry, np.ndarray) or (isinstance(entry, Tensor) and entry.form is Form.ARRAY)
        if is_array or isinstance(entry, list | tuple | range | bool | np.bool_):
            raise Untraceable("indexing by an array, a list or a mask cannot be traced; use slices or np.where")
        entries.append(entry if entry is None or entry is ... or isinstance(entry, slice) else operator.index(entry))
    return entries


def _select(a: Tensor, entries: list[Any]) -> Tensor:
    """The view that an index selects."""
    spare = a.rank - sum(entry is not None and entry is not ... for entry in entries)
    if spare < 0 or entries.count(...) > 1:
        raise IndexError(f"too many indices for an array of shape {a.shape}")
    at = entries.index(...) if ... in entries else len(entries)
    ranges: list[range] = []
    shape = []
    for entry in (*entries[:at], *[slice(None)] * spare, *entries[at + 1 :]):
        if entry is None:
            shape.append(1)
            continue
        extent = a.shape[len(ranges)]
        if isinstance(entry, slice):
            ranges.append(range(extent)[entry])
            shape.append(len(ranges[-1]))
        elif -extent <= entry < extent:
            ranges.append(range(entry % extent, entry % extent + 1))
        else:
            raise IndexError(f"index {entry} is out of bounds for axis {len(ranges)} with size {extent}")
    region = normal_slice(tuple(r.start for r in ranges), tuple(map(len, ranges)), tuple(r.step for r in ranges))
    return a.view(region).view(Reshape(tuple(shape)))


@view_rule(operator.getitem)
def getitem(a: Tensor, index: Any) -> Tensor:
    entries = _entries(index)
    array = a if a.form is Form.ARRAY else Tensor.fresh(a.recorder, a.read(), form=Form.ARRAY)
    view = _select(array, entries)
    return view if view.rank or ... in entries else view.element()


@rule(operator.setitem)
def setitem(a: Tensor, index: Any, value: Any) -> None:
    _assign(_select(a, _entries(index)), value)


@rule(np.ndarray.fill)
def _assign(target: Tensor, value: Any) -> None:
    r = target.recorder
    source = weak_or_tensor(r, value)
    # `a[i] += x` ends by assigning the view that it has just updated to itself.
    if isinstance(source, Tensor) and source.buffer is target.buffer and source.steps == target.steps:
        return
    op = read_as(r, source, target.dtype)
    extra = max(op.type.rank - target.rank, 0)
    target.write(r.add(Reshape(op.type.shape[extra:]), op))


@rule(np.copyto, takes_recorder=True)
def copyto(r: Recorder, dst: Any, src: Any) -> None:
    _assign(as_tensor(r, dst), src)


@view_rule(np.flip)
def flip(a: Tensor, axis: Any = None) -> Tensor:
    axes = range(a.rank) if axis is None else normalize_axis_tuple(integers(axis), a.rank)
    return getitem(a, tuple(slice(None, None, -1 if i in axes else 1) for i in range(a.rank)))


@view_rule(np.split)
def split(a: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    axis = normalize_axis_index(axis, a.rank)
    extent, cuts = a.shape[axis], integers(indices_or_sections)
    if isinstance(indices_or_sections, int | np.integer):
        (sections,) = cuts
        if sections < 1 or extent % sections:
            raise ValueError(f"{extent} elements do not split into {sections} equal sections")
        cuts = tuple(i * extent // sections for i in range(1, sections))
    bounds = itertools.pairwise((0, *cuts, extent))
    return [_select(a, [*[slice(None)] * axis, slice(start, stop)]) for start, stop in bounds]
