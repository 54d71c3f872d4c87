"""The gather (`take`), scatter (`put`) and prefix scan (`scan`) operators.

An index out of range is clipped, so that no graph can access memory outside its buffers. Where the source program would
raise an error instead, the front end puts a `Check` op first.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from motune.ir.ops.core import Operator, Overwrite, Reduce, common_dtype, require
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.types import INDEX, Array, TensorType


@dataclass(frozen=True)
class Take(Operator):
    """`table[indices]`, along the first axis."""

    mnemonic = "take"

    def infer(self, table: TensorType, indices: TensorType) -> TensorType:
        require(indices.dtype == INDEX, f"the indices are {indices}, and must be i64")
        require(table.rank > 0, "a scalar cannot be indexed")
        require(table.shape[0] > 0 or indices.size == 0, f"{table} has nothing to index")
        return table.with_shape((*indices.shape, *table.shape[1:]))

    def evaluate(self, table: Array, indices: Array) -> Array:
        return np.asarray(table[_clipped(indices, table)])


@dataclass(frozen=True)
class Put(Overwrite):
    """`table[indices] = values`, along the first axis. If an index repeats, its last value wins."""

    mnemonic = "put"

    def infer(self, table: TensorType, indices: TensorType, values: TensorType) -> TensorType:
        common_dtype(table, values)
        require(indices.rank == 1, f"the indices are {indices}, and must have rank 1")
        require(values == Take().infer(table, indices), f"{values} is not one item of {table} for each of {indices}")
        return table

    def apply(self, base: Array, indices: Array, values: Array) -> None:
        base[_clipped(indices, base)] = values.copy()


@dataclass(frozen=True)
class Scan(Operator):
    """The cumulative reduction along one axis. With the function `add` it is `np.cumsum`."""

    mnemonic = "scan"
    function: str
    axis: int

    def infer(self, x: TensorType) -> TensorType:
        Reduce(self.function, (self.axis,)).infer(x.with_shape((1,) * x.rank))
        return x

    def evaluate(self, x: Array) -> Array:
        return FUNCTIONS[self.function].ufunc.accumulate(x, self.axis, x.dtype)


def _clipped(indices: Array, table: Array) -> Array:
    return np.asarray(np.clip(indices, 0, len(table) - 1))
