"""Tracks the strides of traced arrays, in elements. They decide whether NumPy's reshape gives a view or a copy."""

from __future__ import annotations

from dataclasses import dataclass

from motune.frontends.numpy.indirect import Diagonal, Indirect, Sliding, Window
from motune.ir.ops.core import Broadcast, Reshape, Slice, Transpose, View
from motune.ir.strides import axes_of, merge_axes, reshaped_strides
from motune.ir.types import Shape


@dataclass(frozen=True, slots=True)
class Layout:
    shape: Shape
    strides: tuple[int, ...]

    @classmethod
    def contiguous(cls, shape: Shape) -> Layout:
        return cls._spaced(shape, [*shape])

    @classmethod
    def scattered(cls, shape: Shape) -> Layout:
        """A layout so padded that no two axes line up, however sliced. A view of it is a view of any."""
        return cls._spaced(shape, [2 * extent + 1 for extent in shape])

    @classmethod
    def _spaced(cls, shape: Shape, pitches: list[int]) -> Layout:
        strides = [1] * len(shape)
        for axis in reversed(range(1, len(shape))):
            strides[axis - 1] = strides[axis] * pitches[axis]
        return cls(shape, tuple(strides))

    @property
    def is_contiguous(self) -> bool:
        return 0 in self.shape or self._merged_strides() in ([], [1])

    @property
    def is_c_ordered(self) -> bool:
        """Whether a copy that keeps the order of the axes in memory is contiguous."""
        steps = [*map(abs, self._merged_strides())]
        return all(steps) and steps == sorted(steps, reverse=True)

    def after(self, view: View | Indirect) -> Layout | None:
        """The layout of a view, or None for a reshape that no strides can express."""
        match view:
            case Slice(_, sizes, steps):
                return Layout(sizes, tuple(s * step for s, step in zip(self.strides, steps, strict=True)))
            case Transpose(axes):
                return Layout(tuple(self.shape[i] for i in axes), tuple(self.strides[i] for i in axes))
            case Broadcast(shape):
                kept = [stride if n > 1 else 0 for n, stride in zip(self.shape, self.strides, strict=True)]
                return Layout(shape, (*[0] * (len(shape) - len(kept)), *kept))
            case Diagonal():
                return Layout(self.shape[:-1], (*self.strides[:-2], sum(self.strides[-2:])))
            case Sliding(axis, size):
                runs = (*self.shape[:axis], self.shape[axis] - size + 1, *self.shape[axis + 1 :], size)
                return Layout(runs, (*self.strides, self.strides[axis]))
            case Window(axis, _, size, step):
                extents, strides = [*self.shape], [*self.strides]
                extents[axis], strides[axis] = size, strides[axis] * step
                return Layout(tuple(extents), tuple(strides))
        assert isinstance(view, Reshape)
        reshaped = reshaped_strides(self.shape, self.strides, view.shape)
        if 0 in view.shape:
            return Layout.contiguous(view.shape)
        return None if reshaped is None else Layout(view.shape, reshaped)

    def _merged_strides(self) -> list[int]:
        """The stride of each longest group of axes that steps evenly through memory."""
        return [axis.strides[0] for axis in merge_axes(axes_of(self.shape, [self.strides])) if axis.extent]
