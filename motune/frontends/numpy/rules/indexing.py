"""Tracing rules for reading and assigning `a[index]`, with NumPy's basic and advanced indexing.

An *entry* is one element of an index tuple. The slices and integers among the entries select a view. Any index arrays
then pick from that view: the axes that they index move to the front and merge into a single axis, along which the IR's
`Take` gathers and `Put` scatters. A `Tensor` is *traced* if its contents depend on the program's arguments, and
`.read()` gives its contents as a `Value` of the graph. A `Size` is a symbolic integer, and a `Span` is a `range` that
may have symbolic bounds.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from motune.frontends.numpy.flat import get_flat, set_flat
from motune.frontends.numpy.recorder import Recorder, Untraceable
from motune.frontends.numpy.rules.operands import as_tensor, integer, read_as, require_fit, weak_or_tensor, write_where
from motune.frontends.numpy.rules.positions import element_window, in_range, is_traced, slice_window
from motune.frontends.numpy.rules.shapes import flatten, transpose, view_rule
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.builder import Value
from motune.ir.ops import Put, Reshape, Take, Transpose
from motune.ir.sizes import Size, Span, same
from motune.ir.types import BOOL, INDEX, DType, Shape
from motune.ir.views import inverse, normal_slice

MASK_ADVICE = "how many elements a mask selects depends on the data; use np.where(mask, x, y), or where=mask"
#: The types of entry that NumPy counts as advanced indices, once an index has an array.
_ADVANCED_TYPES = (int, Size, Tensor)


def _entry(r: Recorder, entry: Any) -> Any:
    """Returns one entry of an index normalised to None, Ellipsis, a slice, an int or a tensor."""
    if entry is None or entry is ... or isinstance(entry, slice) or type(entry) in (int, Size):
        return entry
    if not isinstance(entry, Tensor | np.ndarray | list | tuple | range | bool | np.bool_):
        return operator.index(entry)
    # An empty list is an integer index, although `np.asarray([])` is a float array.
    is_empty = isinstance(entry, list | tuple | range) and not entry
    tensor = as_tensor(r, np.zeros(0, INDEX) if is_empty else entry)
    if tensor.dtype == BOOL and not tensor.rank:
        raise Untraceable("indexing by a single truth value cannot be traced; use np.where")
    return tensor


def _entries(r: Recorder, index: Any) -> list[Any]:
    return [_entry(r, entry) for entry in (index if isinstance(index, tuple) else (index,))]


def _is_array(entry: Any) -> bool:
    return isinstance(entry, Tensor) and entry.form is Form.ARRAY


def _axes_consumed(entry: Any) -> int:
    """Returns how many of the indexed array's axes an entry consumes."""
    if entry is None or entry is ...:
        return 0
    return entry.rank if _is_array(entry) and entry.dtype == BOOL else 1


def _expanded(a: Tensor, entries: list[Any]) -> list[Any]:
    """Returns the entries with a full slice for each axis that they leave out, in place of any ellipsis."""
    spare = a.rank - sum(map(_axes_consumed, entries))
    if spare < 0 or entries.count(...) > 1:
        raise IndexError(f"too many indices for an array of shape {a.shape}")
    at = entries.index(...) if ... in entries else len(entries)
    return [*entries[:at], *[slice(None)] * spare, *entries[at + 1 :]]


def select(a: Tensor, entries: list[Any]) -> Tensor:
    """Returns the view that a basic index selects. Its integers and slice bounds may be traced scalars."""
    spans: list[Span] = []
    shape = []
    for entry in _expanded(a, entries):
        if entry is None:
            shape.append(1)
            continue
        axis, extent = len(spans), a.shape[len(spans)]
        # A traced index or slice first narrows the axis to a window at a run-time offset, and the entry that remains
        # takes the whole window.
        if is_traced(entry):
            a, entry = a.view(element_window(entry, axis, extent)), 0
        elif isinstance(entry, slice) and any(map(is_traced, (entry.start, entry.stop, entry.step))):
            a, entry = a.view(slice_window(entry, axis, extent)), slice(None)
        if isinstance(entry, slice):
            spans.append(Span.of(a.shape[axis], entry))
            shape.append(spans[-1].size)
        elif -extent <= (entry := integer(entry)) < extent:
            spans.append(Span(entry + extent if entry < 0 else entry, 1))
        else:
            raise IndexError(f"index {entry} is out of bounds for axis {axis} with size {extent}")
    # The three arguments are the spans' starts, sizes and steps. The reshape then drops the axes of integer entries,
    # and adds those of `None` entries.
    region = normal_slice(*(tuple(span[field] for span in spans) for field in range(3)))
    return a.view(region).view(Reshape(tuple(shape)))


def along(a: Tensor, axis: int, part: slice | int) -> Tensor:
    """Returns the view `a[:, ..., :, part]`, where `part` indexes `axis`."""
    return select(a, [*[slice(None)] * axis, part])


@dataclass(frozen=True)
class _AdvancedIndex:
    """An index that has arrays, resolved against the array that it indexes, ready to be read or written.

    A *pick* is one combination of the index arrays' elements, and an *item* is the subarray that a pick selects. For
    `a[rows, :]`, each element of `rows` is a pick, and each row of `a` is an item.
    """

    #: The view that the slices and integers select, transposed so that the axes which the arrays index come first.
    table: Tensor
    #: The index arrays: integers, or boolean masks.
    arrays: Sequence[Tensor]
    #: How many of an item's axes come before the picks' axes in the result. It is 1 for `a[:, columns]`.
    place: int

    @classmethod
    def of(cls, a: Tensor, entries: list[Any]) -> _AdvancedIndex:
        """Applies the basic entries to `a`, and works out where NumPy puts the picks' axes in the result."""
        # NumPy counts an integer as an advanced index too. If all the advanced entries are adjacent, the picks' axes
        # take their place in the result. Otherwise the picks' axes come first.
        places = [i for i, entry in enumerate(entries) if isinstance(entry, _ADVANCED_TYPES)]
        are_adjacent = places[-1] - places[0] < len(places)
        # `basic` is the index with full slices in place of the arrays. `picked` lists the axes of its view that the
        # arrays index, and `others` lists the remaining axes.
        basic: list[Any] = []
        picked: list[int] = []
        others: list[int] = []
        place = None
        for entry in _expanded(a, entries):
            if isinstance(entry, _ADVANCED_TYPES) and place is None:
                place = len(others)
            if _is_array(entry):
                basic += [slice(None)] * _axes_consumed(entry)
                picked += [len(picked) + len(others) + i for i in range(_axes_consumed(entry))]
            else:
                basic.append(entry)
                others += [] if isinstance(entry, _ADVANCED_TYPES) else [len(picked) + len(others)]
        table = transpose(select(a, basic), [*picked, *others])
        return cls(table, [*filter(_is_array, entries)], place if are_adjacent and place else 0)

    @property
    def item_shape(self) -> Shape:
        return self.table.shape[sum(map(_axes_consumed, self.arrays)) :]

    def read(self) -> Value:
        """Gathers the picked items, with the axes in NumPy's order."""
        positions = self._positions()
        return self._items().then(Take(), positions).then(self._to_numpy_order(positions.rank))

    def write(self, source: Tensor | float) -> None:
        """Scatters `source` to the picked items."""
        first, *others = self.arrays
        is_scalar = not isinstance(source, Tensor) or not source.rank
        # `a[mask] = 0` needs no scatter. A traced mask allows none, since the number of its picks is unknown.
        if first.dtype == BOOL and not others and (is_scalar or is_traced(first)):
            self._write_where(first, source)
            return
        positions = self._positions()
        values = self._broadcast_source(source, positions.shape).reshape((positions.size, *self.item_shape))
        items = self._items().then(Put(), positions.reshape((positions.size,)), values)
        self.table.write(items.reshape(self.table.shape))

    def _write_where(self, mask: Tensor, source: Tensor | float) -> None:
        """Writes the same value to every item that a mask selects, as a `where`, which needs no count of the picks."""
        item = self.item_shape
        _require_mask_shape(mask, self.table.shape[: mask.rank])
        # The picks' axis, counted from the end. A source that varies along that axis would need the count of the picks.
        axis = self.place - len(item) - 1
        if isinstance(source, Tensor) and source.rank >= -axis and source.shape[axis] != 1:
            raise Untraceable(MASK_ADVICE)
        value = self._broadcast_source(source, (1,)).reshape(item)
        write_where(self.table, value, mask.read().reshape((*mask.shape, *[1] * len(item))))

    def _items(self) -> Value:
        """Returns the table with its indexed axes merged into one leading axis."""
        count = math.prod(self.table.shape[: sum(map(_axes_consumed, self.arrays))])
        return self.table.read().reshape((count, *self.item_shape))

    def _positions(self) -> Value:
        """Returns each pick's index along the first axis of `_items`. Constant indices are added up while tracing."""
        r, axis = self.table.recorder, sum(map(_axes_consumed, self.arrays))
        # The position is the sum of each index times its stride. `fixed` sums the constant terms, and `traced` lists
        # the rest.
        fixed, traced, stride = np.zeros((), INDEX), [], 1
        for array in reversed(self.arrays):
            extents = self.table.shape[axis - _axes_consumed(array) : axis]
            if array.dtype == BOOL and is_traced(array):
                raise Untraceable(MASK_ADVICE)
            if array.dtype == BOOL:
                _require_mask_shape(array, extents)
                fixed = fixed + np.flatnonzero(array.concrete()) * stride
            elif isinstance(indices := in_range(array, extents[0]), Value):
                traced.append(indices if same(stride, 1) else indices * stride)
            else:
                fixed = fixed + indices * stride
            axis, stride = axis - len(extents), stride * math.prod(extents)
        # A constant part that is the scalar 0 is left out of the sum.
        first = traced.pop() if traced and not fixed.ndim and not fixed else r.literal(fixed)
        return sum(traced, first)

    def _to_numpy_order(self, rank: int) -> Transpose:
        """Returns the transpose that moves the picks' `rank` leading axes to where NumPy puts them."""
        others = range(rank, rank + len(self.item_shape))
        return Transpose((*others[: self.place], *range(rank), *others[self.place :]))

    def _broadcast_source(self, source: Tensor | float, picks: Shape) -> Value:
        """Returns `source` broadcast to one item for each pick, with the picks' axes first."""
        r, item = self.table.recorder, self.item_shape
        shape = (*item[: self.place], *picks, *item[self.place :])
        return (
            _assigned(r, source, self.table.dtype, len(shape))
            .broadcast(shape)
            .then(inverse(self._to_numpy_order(len(picks))))
        )


def _require_mask_shape(mask: Tensor, extents: Shape) -> None:
    if mask.shape != extents:
        raise IndexError(f"a mask of shape {mask.shape} does not match axes of shape {extents}")


def _assigned(r: Recorder, source: Tensor | float, dtype: DType, rank: int) -> Value:
    """Returns the right side of an assignment in `dtype`, without the leading axes of extent 1 that exceed `rank`."""
    value = read_as(r, source, dtype)
    return value.reshape(value.shape[max(value.rank - rank, 0) :])


@view_rule(operator.getitem)
def getitem(a: Tensor, index: Any) -> Tensor:
    """Traces `a[index]`: a view for a basic index, and a copy for an advanced index.

    If neither the array nor any part of an advanced index is traced, this raises `Untraceable`. The tracer then lets
    NumPy compute the result.
    """
    entries = _entries(a.recorder, index)
    array = a if a.form is Form.ARRAY else Tensor.fresh(a.read(), form=Form.ARRAY)
    if not any(map(_is_array, entries)):
        view = select(array, entries)
        # As in NumPy, `v[0]` is a scalar, and `v[0, ...]` is a 0-d array.
        return view if view.rank or ... in entries else view.element()
    picks = _AdvancedIndex.of(array, entries)
    if not any(map(is_traced, [picks.table, *picks.arrays])):
        raise Untraceable("what is fixed is left to NumPy")
    value = picks.read()
    return Tensor.unordered(value) if value.rank or ... not in entries else Tensor.fresh(value, form=Form.ARRAY)


@rule(operator.setitem)
def setitem(a: Tensor, index: Any, value: Any) -> None:
    entries = _entries(a.recorder, index)
    if any(map(_is_array, entries)):
        _AdvancedIndex.of(a, entries).write(weak_or_tensor(a.recorder, value))
    else:
        assign(select(a, entries), value)


@rule(np.ndarray.fill)
def assign(target: Tensor, value: Any) -> None:
    """Traces `target[...] = value`."""
    source = weak_or_tensor(target.recorder, value)
    # NumPy may raise an error for a scalar that the integer dtype cannot hold, so the graph checks the range.
    if isinstance(source, Tensor) and source.form is Form.SCALAR and target.dtype.kind == "i":
        require_fit(source, target.dtype)
    # `a[i] += x` ends by assigning the updated view `a[i]` to itself, which needs no write. Two tensors are the same
    # view if they have the same buffer and the same `steps`, the chain of views onto that buffer.
    if not (isinstance(source, Tensor) and source.buffer is target.buffer and source.steps == target.steps):
        target.write(_assigned(target.recorder, source, target.dtype, target.rank))


@rule(np.copyto, takes_recorder=True)
def copyto(r: Recorder, dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    target = as_tensor(r, dst)
    if where is True:
        assign(target, src)
    else:
        value = _assigned(r, weak_or_tensor(r, src), target.dtype, target.rank)
        write_where(target, value, read_as(r, as_tensor(r, where), BOOL))


@rule(get_flat)
def _get_flat(a: Tensor, index: Any) -> Tensor:
    """Traces `a.flat[index]`."""
    return Tensor.fresh(getitem(flatten(a), index).read())


@rule(set_flat)
def _set_flat(a: Tensor, index: Any, value: Any) -> None:
    """Traces `a.flat[index] = value`, by assigning to a flattened copy and writing the copy back."""
    flat = flatten(a)
    if as_tensor(a.recorder, value).rank > 1:
        raise Untraceable("NumPy repeats what is assigned to .flat, and does not broadcast it; ravel the value first")
    setitem(flat, index, value)
    a.write(flat.read().reshape(a.shape))
