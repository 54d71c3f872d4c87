"""The operators that only a graph with named sizes needs."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from motune.ir.ops.core import Operator, common_dtype, require
from motune.ir.types import INDEX, Array, Shape, TensorType

#: The elementwise functions that Python's operators can compute on named sizes.
SIZE_FUNCTIONS = {"add", "subtract", "multiply", "floor_divide", "remainder", "negative", "absolute"}
SIZE_FUNCTIONS |= {"minimum", "maximum", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}


@dataclass(frozen=True)
class SizeValue(Operator):
    """Expressions over the named sizes, as data."""

    mnemonic = "size_value"

    values: tuple[int, ...]
    shape: Shape = ()

    def infer(self) -> TensorType:
        require(len(self.values) == math.prod(self.shape), f"{len(self.values)} values do not fill {self.shape}")
        return TensorType(INDEX, self.shape)

    def evaluate(self) -> Array:
        require(all(abs(value) < 2**63 for value in self.values), "a size does not fit 64 bits")
        return np.array(self.values, INDEX).reshape(self.shape)


@dataclass(frozen=True)
class Append(Operator):
    """Joins two operands along an axis. Where it extends an input into a result, the two may share their memory."""

    mnemonic = "append"

    axis: int

    def infer(self, old: TensorType, new: TensorType) -> TensorType:
        axis = self.axis
        before, after = old.shape[:axis], old.shape[axis + 1 :]
        fits = 0 <= axis < old.rank == new.rank and (before, after) == (new.shape[:axis], new.shape[axis + 1 :])
        require(fits, f"{old} and {new} do not line up to join along axis {axis}")
        return TensorType(common_dtype(old, new), (*before, old.shape[axis] + new.shape[axis], *after))

    def evaluate(self, *operands: Array) -> Array:
        return np.concatenate(operands, self.axis)
