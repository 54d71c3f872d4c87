"""Describes the memory layout of arrays whose sizes vary between calls, in a form that does not depend on the sizes.

`SizedExecutable` compiles one schedule for each `Layout`, with the strides as symbolic expressions in *named sizes*,
the extents that each call passes. A *gap* is the bytes by which an axis's stride exceeds the span of the axes inside
it, as in a slice of a wider array. Each gap is passed as one more named size.

`extended` allocates results that append to an input, such as a key-value cache, so that they can grow in place.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from motune.backends.arena import ALIGNMENT
from motune.ir.builder import replaced
from motune.ir.sizes import Size
from motune.ir.types import Array, Shape

#: An array's axes from the innermost out, each as (axis, the sign of its stride, whether its stride has a gap). The
#: sign is 0 for a broadcast axis.
Layout = tuple[tuple[int, int, bool], ...]


def layout_of(shape: Shape, strides: Sequence[int], itemsize: int) -> tuple[Layout, list[int]] | None:
    """Returns an array's layout and the bytes of each gap, or None if its axes interleave, as in sliding windows."""
    # An axis of one element can have any stride, so it takes the sort key of the axis before it. Its stride then cannot
    # make the layout differ. A broadcast axis is sorted in the same way.
    keys: list[float] = []
    for extent, stride in zip(shape, strides, strict=True):
        keys.append(abs(stride) if extent > 1 and stride else keys[-1] if keys else math.inf)
    # `span` is the bytes that the axes so far cover, which is the stride that the next axis would have with no gap.
    layout, gaps, span = [], [], itemsize
    for axis in sorted(range(len(shape)), key=lambda axis: (keys[axis], -axis)):
        stride = strides[axis] if shape[axis] > 1 else span
        if 0 < abs(stride) < span:
            return None
        layout.append((axis, (stride > 0) - (stride < 0), abs(stride) > span))
        if abs(stride) > span:
            gaps.append(abs(stride) - span)
        span = abs(stride) * shape[axis] or span
    return tuple(layout), gaps


def c_order(rank: int) -> Layout:
    return tuple((axis, 1, False) for axis in reversed(range(rank)))


def strides_of(layout: Layout, shape: Shape, itemsize: int, first_gap: int) -> tuple[int, ...]:
    """Returns a layout's strides as symbolic expressions. The gaps are named sizes, numbered from `first_gap`."""
    strides, span = [0] * len(shape), itemsize
    for axis, sign, has_gap in layout:
        if has_gap:
            span, first_gap = span + Size.named(gap_name(first_gap)), first_gap + 1
        if sign:
            strides[axis], span = sign * span, span * shape[axis]
    return tuple(strides)


def gap_name(number: int) -> str:
    """Returns the name of the size that stands for a gap. No size of a graph can have this name."""
    return f"gap·{number}·"


class _Growable(np.ndarray):  # type: ignore[type-arg, unused-ignore]
    """The bytes behind an array that has spare capacity along one axis."""

    #: The array's byte offset, its strides, and the extent that the axis can reach.
    start: int
    array_strides: tuple[int, ...]
    capacity: int
    #: A weak reference to the longest view so far, under the view's `id`. Only that view may be extended in place,
    #: since extending a shorter view would overwrite elements of the longest.
    latest: dict[int, weakref.ref[Array]]

    @staticmethod
    def holding(old: Array, axis: int, capacity: int) -> _Growable:
        """Allocates a buffer with this capacity along `axis`, and copies `old` into its start."""
        shape = replaced(old.shape, axis, capacity)
        store = _Growable(math.prod(shape) * old.itemsize + ALIGNMENT, np.uint8)
        store.start, store.capacity = -store.ctypes.data % ALIGNMENT, capacity
        store.latest = {}
        store.array_strides = np.ndarray(shape, old.dtype, store, store.start).strides
        np.ndarray(old.shape, old.dtype, store, store.start, store.array_strides)[...] = old
        return store


def extended(old: Array, shape: Shape, axis: int) -> Array:
    """Returns an array of `shape` that starts with the elements of `old`, and is uninitialised after them on `axis`.

    If this function returned `old` and nothing has extended it yet, the result is a longer view of the same memory. So
    a cache that grows a little at a time is copied only when it has doubled.
    """
    store: Any = old.base
    # `pop` is atomic, so if two threads extend the same array, one extends it in place and the other copies it.
    is_latest = type(store) is _Growable and (entry := store.latest.pop(id(old), None)) is not None and entry() is old
    if not (is_latest and old.strides == store.array_strides and shape[axis] < store.capacity):
        store = _Growable.holding(old, axis, 2 * shape[axis])
    view: Array = np.ndarray(shape, old.dtype, store, store.start, store.array_strides)
    store.latest[id(view)] = weakref.ref(view)
    return view
