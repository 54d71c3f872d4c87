"""Describes how arrays of run-time sizes lie in memory, in a form that stays the same as their sizes change."""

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

#: An array's axes from the innermost out. Each has the sign of its stride, and whether there is a gap before its step.
Layout = tuple[tuple[int, int, bool], ...]


def layout_of(shape: Shape, strides: Sequence[int], itemsize: int) -> tuple[Layout, list[int]] | None:
    """The layout, and the bytes of each gap. None if the axes interleave, as those of overlapping windows do."""
    # An axis of one element has any stride, so it stays beside its outer neighbour, and adds no layout of its own.
    keys: list[float] = []
    for extent, stride in zip(shape, strides, strict=True):
        keys.append(abs(stride) if extent > 1 and stride else keys[-1] if keys else math.inf)
    layout, gaps, span = [], [], itemsize
    for axis in sorted(range(len(shape)), key=lambda axis: (keys[axis], -axis)):
        stride = strides[axis] if shape[axis] > 1 else span
        if 0 < abs(stride) < span:
            return None
        layout.append((axis, (stride > 0) - (stride < 0), abs(stride) > span))
        gaps += [abs(stride) - span] * (abs(stride) > span)
        span = abs(stride) * shape[axis] or span
    return tuple(layout), gaps


def c_order(rank: int) -> Layout:
    return tuple((axis, 1, False) for axis in reversed(range(rank)))


def strides_of(layout: Layout, shape: Shape, itemsize: int, first_gap: int) -> tuple[int, ...]:
    """The strides as expressions, in which the gaps are named sizes, numbered from `first_gap`."""
    strides, span = [0] * len(shape), itemsize
    for axis, sign, has_gap in layout:
        if has_gap:
            span, first_gap = span + Size.named(gap_name(first_gap)), first_gap + 1
        if sign:
            strides[axis], span = sign * span, span * shape[axis]
    return tuple(strides)


def gap_name(number: int) -> str:
    """No size of a graph can have this name."""
    return f"gap·{number}·"


class _Store(np.ndarray):  # type: ignore[type-arg, unused-ignore]
    """The bytes of an array that has room to grow along one axis."""

    #: Where the array starts, its strides, and the extent that the axis can reach.
    start: int
    steps: tuple[int, ...]
    capacity: int
    #: The longest view of it so far, by its id.
    latest: dict[int, weakref.ref[Array]]

    @staticmethod
    def holding(old: Array, axis: int, capacity: int) -> _Store:
        shape = replaced(old.shape, axis, capacity)
        store = _Store(math.prod(shape) * old.itemsize + ALIGNMENT, np.uint8)
        store.start, store.capacity = -store.ctypes.data % ALIGNMENT, capacity
        store.latest = {}
        store.steps = np.ndarray(shape, old.dtype, store, store.start).strides
        np.ndarray(old.shape, old.dtype, store, store.start, store.steps)[...] = old
        return store


def extended(old: Array, shape: Shape, axis: int) -> Array:
    """An array of this shape that starts with the elements of `old`, and has room after it along `axis`.

    If `old` came from here and nothing has extended it yet, the result is a longer view of the same memory. So a cache
    that grows a step at a time is copied only when it has doubled.
    """
    store: Any = old.base
    # Of two threads that extend one array, only one gets its entry.
    is_latest = type(store) is _Store and (entry := store.latest.pop(id(old), None)) is not None and entry() is old
    if not (is_latest and old.strides == store.steps and shape[axis] < store.capacity):
        store = _Store.holding(old, axis, 2 * shape[axis])
    view: Array = np.ndarray(shape, old.dtype, store, store.start, store.steps)
    store.latest[id(view)] = weakref.ref(view)
    return view
