"""The views that NumPy has and the IR lacks. Each reads and writes through several operators."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from motune.frontends.tracing.recorder import Recorder
from motune.ir import views
from motune.ir.graph import Op
from motune.ir.indexing import Put, Take
from motune.ir.operators import Reshape, Slice, Transpose, Update
from motune.ir.types import Array, TensorType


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
        lead = self._lead(whole)
        return r.add(views.inverse(lead), r.add(Take(), r.add(lead, whole), self.positions))

    def write(self, r: Recorder, whole: Op, value: Op) -> Op:
        lead = self._lead(whole)
        return r.add(views.inverse(lead), r.add(Put(), r.add(lead, whole), self.positions, r.add(lead, value)))

    def _lead(self, whole: Op) -> Transpose:
        return Transpose((self.axis, *(axis for axis in range(whole.type.rank) if axis != self.axis)))


Indirect = Diagonal | Window
