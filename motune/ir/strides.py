"""Arithmetic on strides, which the tracer needs to know what NumPy would copy, and a back end to plan its loops."""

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
    return [Axis(extent, tuple(along)) for extent, *along in zip(shape, *strides, strict=True)]


def merge_axes(axes: Iterable[Axis]) -> list[Axis]:
    """The same walk on the fewest axes: those of extent 1 go, and neighbours that stride evenly join."""
    merged: list[Axis] = []
    for axis in axes:
        if axis.extent == 1:
            continue
        if merged and merged[-1].strides == tuple(stride * axis.extent for stride in axis.strides):
            axis = Axis(merged.pop().extent * axis.extent, axis.strides)
        merged.append(axis)
    return merged


def broadcast_strides(old: Shape, old_strides: Sequence[int], rank: int) -> tuple[int, ...]:
    return (*[0] * (rank - len(old)), *(0 if n == 1 else stride for n, stride in zip(old, old_strides, strict=True)))


def reshaped_strides(old: Shape, old_strides: Sequence[int], shape: Shape) -> tuple[int, ...] | None:
    """The strides under which a reshape is a view, or None if it has to copy."""
    if 0 in old:
        return (0,) * len(shape)
    # Each new axis must lie within one evenly strided run of the old ones.
    runs = merge_axes(axes_of(old, [old_strides]))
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
