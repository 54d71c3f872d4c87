"""Tracks the strides of traced arrays, in elements.

The IR's values have no strides. The tracer needs them only to decide whether NumPy's `reshape` or `ascontiguousarray`
would give a view or a copy, and so whether a later write is seen through both arrays.
"""

from __future__ import annotations

from dataclasses import dataclass

from motune.frontends.numpy.indirect import Component, Diagonal, Indirect, Sliding, Window
from motune.ir.builder import replaced
from motune.ir.ops import Broadcast, Slice, Transpose, View
from motune.ir.sizes import structurally
from motune.ir.strides import axes_of, broadcast_strides, merge_axes, reshaped_strides
from motune.ir.types import BOOL, Shape, TensorType


@dataclass(frozen=True, slots=True)
class Layout:
    """The shape of an array, and its strides in elements."""

    shape: Shape
    strides: tuple[int, ...]

    @classmethod
    def contiguous(cls, shape: Shape) -> Layout:
        return cls._spaced(shape, [*shape])

    @classmethod
    def scattered(cls, shape: Shape) -> Layout:
        """Returns a worst-case layout, padded so that no two axes can merge, however it is sliced.

        It stands for an unknown layout: a reshape that needs no copy in this layout needs none in any layout.
        """
        return cls._spaced(shape, [2 * extent + 1 for extent in shape])

    @classmethod
    def _spaced(cls, shape: Shape, pitches: list[int]) -> Layout:
        """Returns a row-major layout in which each axis takes up `pitches[axis]` elements, padding included."""
        strides = [1] * len(shape)
        for axis in reversed(range(1, len(shape))):
            strides[axis - 1] = strides[axis] * pitches[axis]
        return cls(shape, tuple(strides))

    @property
    def is_contiguous(self) -> bool:
        return 0 in self.shape or self._merged_strides() in ([], [1])

    @property
    def is_c_ordered(self) -> bool:
        """Whether the strides shrink from the first axis to the last, as in C order. Gaps are allowed."""
        steps = [*map(abs, self._merged_strides())]
        return all(steps) and steps == sorted(steps, reverse=True)

    def after(self, view: View | Indirect) -> Layout | None:
        """Returns the layout of a view of this array, or None for a reshape that no strides can express."""
        # Only the view's shape is needed, so any dtype will do.
        return self._after(view, view.infer(TensorType(BOOL, self.shape)).shape)

    # Symbolic dimensions are compared as expressions here, so axes merge only if they do in every call. A reshape that
    # counts as a copy here may then be a view in some calls, so `Tensor` marks such a copy as a possible alias.
    @structurally()
    def _after(self, view: View | Indirect, shape: Shape) -> Layout | None:
        old = self.strides
        match view:
            case Slice(_, _, steps):
                return Layout(shape, tuple(stride * step for stride, step in zip(old, steps, strict=True)))
            case Component():
                # `z.real` or `z.imag`: each complex element is two real ones.
                return Layout(shape, tuple(2 * stride for stride in old))
            case Transpose(axes):
                return Layout(shape, tuple(old[axis] for axis in axes))
            case Broadcast():
                return Layout(shape, broadcast_strides(self.shape, old, len(shape)))
            case Diagonal():
                return Layout(shape, (*old[:-2], sum(old[-2:])))
            case Sliding(axis):
                return Layout(shape, (*old, old[axis]))
            case Window(axis, _, _, step):
                return Layout(shape, replaced(old, axis, old[axis] * step))
        # The remaining case is a reshape.
        reshaped = Layout.contiguous(shape).strides if 0 in shape else reshaped_strides(self.shape, old, shape)
        return None if reshaped is None else Layout(shape, reshaped)

    @structurally()
    def _merged_strides(self) -> list[int]:
        """Merges adjacent axes that step evenly through memory, and returns the stride of each merged axis."""
        return [axis.strides[0] for axis in merge_axes(axes_of(self.shape, [self.strides])) if axis.extent]
