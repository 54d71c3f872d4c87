"""The sliding-window view operator, from which front ends build convolution and pooling."""

from __future__ import annotations

from dataclasses import dataclass

from numpy.lib.stride_tricks import sliding_window_view

from motune.ir.ops.core import View, require
from motune.ir.types import Array, TensorType


@dataclass(frozen=True)
class Windows(View):
    """Views every window of `size` consecutive elements along an axis, as NumPy's `sliding_window_view` does.

    In the result, that axis selects the window, and a new last axis the element within it. The windows overlap, so
    nothing may write through this view.
    """

    mnemonic = "windows"
    axis: int
    size: int

    def infer(self, x: TensorType) -> TensorType:
        require(0 <= self.axis < x.rank, f"{x} has no axis {self.axis}")
        require(0 < self.size <= x.shape[self.axis], f"a window of {self.size} does not fit axis {self.axis} of {x}")
        count = x.shape[self.axis] - self.size + 1
        return x.with_shape((*x.shape[: self.axis], count, *x.shape[self.axis + 1 :], self.size))

    def evaluate(self, x: Array) -> Array:
        return sliding_window_view(x, self.size, self.axis)
