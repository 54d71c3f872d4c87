"""Describes how arrays of run-time sizes lie in memory, in a form that stays the same as their sizes change."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence

import numpy as np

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
    """Memory with room to grow along one axis. `latest` has the longest view of it so far, by its id."""

    latest: dict[int, weakref.ref[Array]]


def extended(old: Array, shape: Shape, axis: int) -> Array:
    """An array of this shape that starts with the elements of `old`, and has room after it along `axis`.

    If `old` came from here and nothing has extended it yet, the result is a longer view of the same memory. So a cache
    that grows a step at a time is copied only when it has doubled.
    """
    store = old.base
    # Of two threads that extend one array, only one gets its entry.
    is_latest = type(store) is _Store and (entry := store.latest.pop(id(old), None)) is not None and entry() is old
    if not (
        is_latest and isinstance(store, _Store) and old.strides == store.strides and shape[axis] < store.shape[axis]
    ):
        store = _Store((*shape[:axis], 2 * shape[axis], *shape[axis + 1 :]), old.dtype)
        np.ndarray(old.shape, old.dtype, store, 0, store.strides)[...] = old
    view: Array = np.ndarray(shape, old.dtype, store, 0, store.strides)
    store.latest = {id(view): weakref.ref(view)}
    return view
