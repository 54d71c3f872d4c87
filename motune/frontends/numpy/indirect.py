"""The NumPy views for which the IR has no view operator: diagonals, run-time slices, sliding windows and complex parts.

The tracer models an array as a `Tensor`: a buffer and a chain of views onto it. These classes are links in that chain,
so that a write through such a view still reaches the buffer. In each class, `whole` is the array being viewed, and:

infer     returns the view's type
evaluate  takes the view of a real array (`Window` cannot)
read      records the ops that compute the view's contents
write     records the ops that store `value` through the view, and returns the new whole (`Sliding` is read-only)
"""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from motune.frontends import decompositions
from motune.ir import views
from motune.ir.builder import Value, replaced
from motune.ir.graph import Op
from motune.ir.ops import Part, Put, Update
from motune.ir.sizes import Span
from motune.ir.types import INDEX, Array, TensorType, real_dtype


@dataclass(frozen=True)
class Diagonal:
    """The diagonal of the last two axes, which have equal extents."""

    def infer(self, whole: TensorType) -> TensorType:
        return whole.with_shape(whole.shape[:-1])

    def evaluate(self, whole: Array) -> Array:
        # Unlike `np.diagonal`, this view can be written to.
        return np.asarray(np.einsum("...ii->...i", whole))

    def read(self, whole: Value) -> Value:
        n = whole.shape[-1]
        # In a flattened n x n matrix, the diagonal is n elements that lie n + 1 apart.
        return whole.reshape((*whole.shape[:-2], n * n)).sliced(-1, Span(0, n, n + 1))

    def write(self, whole: Value, value: Value) -> Value:
        *batch, _, n = whole.shape
        region = views.normal_slice((0,) * value.rank, (*batch, n), (*[1] * len(batch), n + 1))
        return whole.reshape((*batch, n * n)).then(Update(region.starts, region.steps), value).reshape(whole.shape)


@dataclass(frozen=True)
class Window:
    """A slice of one axis whose start is known only at run time, such as `x[i : i + 4]` for a traced `i`."""

    axis: int
    start: Op
    size: int
    step: int
    #: The index along `axis` of each element of the slice. A run-time check ensures that all are in range.
    positions: Value = field(compare=False)

    def infer(self, whole: TensorType) -> TensorType:
        return whole.with_shape(replaced(whole.shape, self.axis, self.size))

    def read(self, whole: Value) -> Value:
        return decompositions.gather(whole, self.axis, self.positions)

    def write(self, whole: Value, value: Value) -> Value:
        table, items = whole.move_axis(self.axis, 0), value.move_axis(self.axis, 0)
        return table.then(Put(), self.positions, items).move_axis(0, self.axis)


@dataclass(frozen=True)
class Sliding:
    """All the overlapping windows of `size` elements along one axis. A new last axis indexes within a window."""

    axis: int
    size: int

    def infer(self, whole: TensorType) -> TensorType:
        return whole.with_shape((*replaced(whole.shape, self.axis, whole.shape[self.axis] - self.size + 1), self.size))

    def evaluate(self, whole: Array) -> Array:
        return sliding_window_view(whole, self.size, self.axis)

    def read(self, whole: Value) -> Value:
        runs = sliding_window_view(np.arange(whole.shape[self.axis], dtype=INDEX), self.size)
        return decompositions.gather(whole, self.axis, whole.builder.literal(runs)).move_axis(self.axis + 1, -1)


@dataclass(frozen=True)
class Component:
    """The real or the imaginary part of a complex array: `z.real` or `z.imag`."""

    part: Part

    def infer(self, whole: TensorType) -> TensorType:
        return TensorType(real_dtype(whole.dtype), whole.shape)

    def evaluate(self, whole: Array) -> Array:
        return self.part.evaluate(whole)

    def read(self, whole: Value) -> Value:
        return whole.then(self.part)

    def write(self, whole: Value, value: Value) -> Value:
        return whole.real.plus_i(value) if self.part.imaginary else value.plus_i(whole.imag)


Indirect = Diagonal | Window | Sliding | Component
