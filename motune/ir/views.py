"""The algebra of view operators: when one does nothing, and when two in a row are one."""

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
                same(step, 1) or _is_short(n) for n, step in zip(sizes, steps, strict=True)
            )
    return False


def compose(first: View, second: View) -> View | None:
    """The one view that does `first` and then `second`, if they are of a kind."""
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
    """A slice whose starts and steps are 0 and 1 wherever they select nothing, so equal regions are equal."""
    return Slice(
        tuple(0 if same(size, 0) else start for start, size in zip(starts, sizes, strict=True)),
        sizes,
        tuple(1 if _is_short(size) else step for step, size in zip(steps, sizes, strict=True)),
    )


def _is_short(extent: int) -> bool:
    return same(extent, 0) or same(extent, 1)


def inverse(transpose: Transpose) -> Transpose:
    return Transpose(tuple(map(transpose.axes.index, range(len(transpose.axes)))))
