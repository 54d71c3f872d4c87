"""Arithmetic on array strides: merging axes, broadcasting, and deciding whether a reshape can be a view.

The tracer uses it to know where NumPy would copy an array, and the back ends to plan their loops.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from motune.ir.types import Shape


@dataclass(frozen=True)
class Axis:
    """One axis of an iteration space, with each operand's stride along it."""

    extent: int
    strides: tuple[int, ...]


def axes_of(shape: Shape, strides: Iterable[Sequence[int]]) -> list[Axis]:
    """Returns the axes of an iteration space, from its shape and each operand's strides."""
    return [Axis(extent, tuple(along)) for extent, *along in zip(shape, *strides, strict=True)]


def merge_axes(axes: Iterable[Axis]) -> list[Axis]:
    """Returns the same iteration space, in the same order, on the fewest axes.

    Axes of extent 1 are dropped. Two adjacent axes merge if, for every operand, the outer stride is the inner stride
    times the inner extent.
    """
    merged: list[Axis] = []
    for axis in axes:
        if axis.extent == 1:
            continue
        if merged and merged[-1].strides == tuple(stride * axis.extent for stride in axis.strides):
            axis = Axis(merged.pop().extent * axis.extent, axis.strides)
        merged.append(axis)
    return merged


def broadcast_strides(old: Shape, old_strides: Sequence[int], rank: int) -> tuple[int, ...]:
    """Returns the strides of shape `old` when broadcast to `rank` axes: 0 on new axes and on extents of 1."""
    return (*[0] * (rank - len(old)), *(0 if n == 1 else stride for n, stride in zip(old, old_strides, strict=True)))


def reshaped_strides(old: Shape, old_strides: Sequence[int], shape: Shape) -> tuple[int, ...] | None:
    """Returns the strides that make a reshape from `old` to `shape` a view, or None if it has to copy."""
    if 0 in old:
        return (0,) * len(shape)
    # Each new axis must lie within one evenly strided run of the old ones.
    runs = merge_axes(axes_of(old, [old_strides]))
    # Going from the innermost axis outwards, `left` is the extent of the current run that no new axis has taken yet.
    strides, left, stride = [], 1, 0
    for extent in reversed(shape):
        if left == 1 != extent and runs:
            run = runs.pop()
            left, stride = run.extent, run.strides[0]
        if left % extent != 0:
            return None
        strides.append(stride)
        left, stride = left // extent, stride * extent
    return tuple(reversed(strides))
