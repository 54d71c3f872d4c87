"""Simplification rules for view operators (reshape, broadcast, transpose, slice): identity, composition, inverse.

The graph builder and the `simplify` pass use them. Extents may be symbolic, so they are compared with `same`, which is
true only if two are equal in every call.
"""

from __future__ import annotations

from motune.ir.ops import Broadcast, Reshape, Slice, Transpose, View
from motune.ir.sizes import same
from motune.ir.types import Shape


def is_identity(view: View, shape: Shape) -> bool:
    """Whether `view` leaves every element of a tensor of this shape where it is."""
    match view:
        case Reshape() | Broadcast():
            return same(view.shape, shape)
        case Transpose(axes):
            return axes == tuple(range(len(shape)))
        case Slice(_, sizes, steps):
            return same(sizes, shape) and all(
                same(step, 1) or _is_zero_or_one(n) for n, step in zip(sizes, steps, strict=True)
            )
    return False


def compose(first: View, second: View) -> View | None:
    """Returns one view that does `first` and then `second`, or None if they are not the same kind of view."""
    match first, second:
        case (Reshape(), Reshape()) | (Broadcast(), Broadcast()):
            return second
        case Transpose(inner), Transpose(outer):
            return Transpose(tuple(inner[axis] for axis in outer))
        case Slice(origins, _, strides), Slice(starts, sizes, steps):
            return normal_slice(
                tuple(o + start * s for o, start, s in zip(origins, starts, strides, strict=True)),
                sizes,
                tuple(step * stride for step, stride in zip(steps, strides, strict=True)),
            )
    return None


def normal_slice(starts: tuple[int, ...], sizes: Shape, steps: tuple[int, ...]) -> Slice:
    """Returns a slice in canonical form, so that slices of the same elements compare equal.

    The start is 0 on an empty axis, and the step is 1 on an axis with at most one element.
    """
    return Slice(
        tuple(0 if same(size, 0) else start for start, size in zip(starts, sizes, strict=True)),
        sizes,
        tuple(1 if _is_zero_or_one(size) else step for step, size in zip(steps, sizes, strict=True)),
    )


def _is_zero_or_one(extent: int) -> bool:
    return same(extent, 0) or same(extent, 1)


def inverse(transpose: Transpose) -> Transpose:
    return Transpose(tuple(map(transpose.axes.index, range(len(transpose.axes)))))
