"""The views that NumPy has and the IR lacks. Each reads and writes through several operators."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from motune.frontends import decompositions
from motune.frontends.numpy.recorder import Recorder
from motune.ir import views
from motune.ir.builder import Value
from motune.ir.graph import Op
from motune.ir.ops import IMAGINARY, REAL, Complex, Part, Put, Reshape, Slice, Transpose, Update
from motune.ir.types import INDEX, Array, TensorType, real_dtype


@dataclass(frozen=True)
class Diagonal:
    """The diagonal of the last two axes, which have one extent."""

    def infer(self, whole: TensorType) -> TensorType:
        return whole.with_shape(whole.shape[:-1])

    def evaluate(self, whole: Array) -> Array:
        # Unlike `np.diagonal`, this view can be written to.
        return np.asarray(np.einsum("...ii->...i", whole))

    def read(self, r: Recorder, whole: Op) -> Op:
        return r.add(self._region(whole), self._unrolled(r, whole))

    def write(self, r: Recorder, whole: Op, value: Op) -> Op:
        region = self._region(whole)
        updated = r.add(Update(region.starts, region.steps), self._unrolled(r, whole), value)
        return r.add(Reshape(whole.type.shape), updated)

    def _unrolled(self, r: Recorder, whole: Op) -> Op:
        *batch, _, n = whole.type.shape
        return r.add(Reshape((*batch, n * n)), whole)

    def _region(self, whole: Op) -> Slice:
        *batch, _, n = whole.type.shape
        return views.normal_slice((0,) * (len(batch) + 1), (*batch, n), (*[1] * len(batch), n + 1))


@dataclass(frozen=True)
class Window:
    """A slice of one axis whose start is known only at run time."""

    axis: int
    start: Op
    size: int
    step: int
    #: The index of each element, which a check has shown to be in range.
    positions: Op = field(compare=False)

    def infer(self, whole: TensorType) -> TensorType:
        return whole.with_shape((*whole.shape[: self.axis], self.size, *whole.shape[self.axis + 1 :]))

    def read(self, r: Recorder, whole: Op) -> Op:
        return decompositions.gather(Value(r, whole), self.axis, Value(r, self.positions)).op

    def write(self, r: Recorder, whole: Op, value: Op) -> Op:
        lead = _lead(self.axis, whole)
        return r.add(views.inverse(lead), r.add(Put(), r.add(lead, whole), self.positions, r.add(lead, value)))


@dataclass(frozen=True)
class Sliding:
    """Every run of `size` elements along one axis. The runs are a new last axis, and overlap."""

    axis: int
    size: int

    def infer(self, whole: TensorType) -> TensorType:
        before, extent, after = whole.shape[: self.axis], whole.shape[self.axis], whole.shape[self.axis + 1 :]
        return whole.with_shape((*before, extent - self.size + 1, *after, self.size))

    def evaluate(self, whole: Array) -> Array:
        return sliding_window_view(whole, self.size, self.axis)

    def read(self, r: Recorder, whole: Op) -> Op:
        runs = sliding_window_view(np.arange(whole.type.shape[self.axis], dtype=INDEX), self.size)
        return decompositions.gather(Value(r, whole), self.axis, r.literal(runs)).move_axis(self.axis + 1, -1).op


@dataclass(frozen=True)
class Component:
    """`z.real` or `z.imag`."""

    part: Part

    def infer(self, whole: TensorType) -> TensorType:
        return TensorType(real_dtype(whole.dtype), whole.shape)

    def evaluate(self, whole: Array) -> Array:
        return self.part.evaluate(whole)

    def read(self, r: Recorder, whole: Op) -> Op:
        return r.add(self.part, whole)

    def write(self, r: Recorder, whole: Op, value: Op) -> Op:
        return r.add(Complex(), *(value if part == self.part else r.add(part, whole) for part in (REAL, IMAGINARY)))


def _lead(axis: int, whole: Op) -> Transpose:
    return Transpose((axis, *(other for other in range(whole.type.rank) if other != axis)))


Indirect = Diagonal | Window | Sliding | Component
