"""Support for operators with several results, in an IR where each op defines exactly one value.

The op's value is a *bundle*: a byte vector that holds the results in C order, each starting on a new cache line. Each
result is an `Extract` op that views its part of the bundle. The text form hides the bundle, and names each result:
`(%lu, %pivots) = panel_lu %a`.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from motune.ir.ops.core import Operator, View, require
from motune.ir.types import DTYPES, Array, DType, Shape, TensorType

BYTE = DTYPES["u8"]
_ALIGNMENT = 64


@dataclass(frozen=True)
class Extract(View):
    """One result of an op that has several results: a typed view of the bundle, starting at the byte `offset`."""

    mnemonic = "extract"
    offset: int
    dtype: DType
    shape: Shape

    def infer(self, bundle: TensorType) -> TensorType:
        result = TensorType(self.dtype, self.shape)
        require(bundle.dtype == BYTE and bundle.rank == 1, f"{bundle} is not a bundle of results")
        is_inside = 0 <= self.offset <= bundle.size - result.nbytes and self.offset % _ALIGNMENT == 0
        require(is_inside, f"{bundle} holds no {result} at offset {self.offset}")
        return result

    def evaluate(self, bundle: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, np.ascontiguousarray(bundle), self.offset)


@dataclass(frozen=True)
class Result(Extract):
    """One result of a loop or an `if`. Their results are not packed into bytes, so `offset` is the result's index."""

    mnemonic = "result"

    def infer(self, bundle: TensorType) -> TensorType:
        return TensorType(self.dtype, self.shape)

    def evaluate(self, bundle: Array) -> Array:
        return np.asarray(bundle[self.offset])


class Bundled(Operator):
    """The base class of operators with several results.

    A subclass gives their types in `result_types`, and computes them in NumPy in `results`.
    """

    @abstractmethod
    def result_types(self, *operands: TensorType) -> Sequence[TensorType]: ...

    @abstractmethod
    def results(self, *operands: Array) -> Sequence[Array]: ...

    def extracts(self, *operands: TensorType) -> list[Extract]:
        """Returns, for each result, the operator that takes it from the bundle."""
        types = self.result_types(*operands)
        return [Extract(offset, type.dtype, type.shape) for offset, type in zip(_offsets(types), types, strict=False)]

    def infer(self, *operands: TensorType) -> TensorType:
        return TensorType(BYTE, (_offsets(self.result_types(*operands))[-1],))

    def evaluate(self, *operands: Array) -> Array:
        bundle = np.zeros(self.infer(*map(TensorType.of, operands)).shape, BYTE)
        self.fill(bundle, *operands)
        return bundle

    def fill(self, bundle: Array, *operands: Array) -> None:
        """Computes the results, and stores them into an existing bundle."""
        for extract, result in zip(self.extracts(*map(TensorType.of, operands)), self.results(*operands), strict=True):
            extract.evaluate(bundle)[...] = result


def _offsets(types: Sequence[TensorType]) -> list[int]:
    """Returns the byte offset of each result, followed by the size of the whole bundle."""
    return [0, *itertools.accumulate(-(-type.nbytes // _ALIGNMENT) * _ALIGNMENT for type in types)]
