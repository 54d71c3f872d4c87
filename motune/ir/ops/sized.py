"""Operators for graphs with *named sizes*: symbolic extents, such as a batch size, that are known only at run time."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from motune.ir.ops.core import Operator, common_dtype, require
from motune.ir.types import INDEX, Array, Shape, TensorType

#: The elementwise functions that a front end can apply to symbolic sizes directly, without adding an op.
SIZE_FUNCTIONS = {"add", "subtract", "multiply", "floor_divide", "remainder", "negative", "absolute"}
SIZE_FUNCTIONS |= {"minimum", "maximum", "equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}


@dataclass(frozen=True)
class SizeValue(Operator):
    """An i64 tensor whose elements are expressions over the named sizes, so that a program can compute with them."""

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
    """Concatenates two operands along an axis.

    If the first operand is a graph input and the result is a graph result, as with a decoder's key-value cache, that
    input and the result may share memory.
    """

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
