"""Strides, in elements. They decide whether NumPy's reshape gives a view or a copy."""

from __future__ import annotations

from dataclasses import dataclass

from motune.frontends.numpy.indirect import Diagonal, Indirect, Sliding, Window
from motune.ir.ops.core import Broadcast, Reshape, Slice, Transpose, View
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
        return 0 in self.shape or [stride for _, stride in self._runs()] in ([], [1])

    @property
    def is_c_ordered(self) -> bool:
        """Whether a copy that keeps the order of the axes in memory is contiguous."""
        steps = [abs(stride) for _, stride in self._runs()]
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
        return self._reshaped(view.shape)

    def _reshaped(self, shape: Shape) -> Layout | None:
        if 0 in shape:
            return Layout.contiguous(shape)
        runs, strides = self._runs(), []
        left, stride = 1, 0
        for extent in reversed(shape):
            if left == 1 and extent > 1:
                left, stride = runs.pop()
            if left % extent:
                return None
            strides.append(stride)
            left, stride = left // extent, stride * extent
        return Layout(shape, tuple(reversed(strides)))

    def _runs(self) -> list[tuple[int, int]]:
        """The extent and stride of each longest group of axes that steps evenly through memory."""
        runs: list[tuple[int, int]] = []
        for extent, stride in zip(self.shape, self.strides, strict=True):
            if extent > 1 and runs and runs[-1][1] == extent * stride:
                runs[-1] = runs[-1][0] * extent, stride
            elif extent > 1:
                runs.append((extent, stride))
        return runs
