"""Operators for the unblocked steps of dense factorisations and solves, on batches of float matrices.

They are correct at any size, but fast only on small blocks. A front end builds the blocked algorithms from them and
from `MatMul`, so that nearly all the work is in products whose precision can be tuned. These operators raise no error:
a singular or indefinite matrix shows on the diagonal, where a later `Check` op can test for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from motune.ir.ops.bundles import Bundled
from motune.ir.ops.core import Operator, Overwrite, PassThrough, View, common_dtype, expect, require
from motune.ir.types import INDEX, Array, TensorType


@dataclass(frozen=True)
class SolverValue(PassThrough, View):
    """Marks its operand as an input or the result of a blocked factorisation or triangular solve, and returns it.

    The rounding errors of a solver's many ops act like one error in its input (a backward error). The guard, which
    predicts errors at run time, needs these marks to find where a solver begins and ends.
    """

    #: The roles of a triangular matrix say which half is read, and whether the diagonal is assumed to be all ones.
    TRIANGLES: ClassVar = ("lower", "upper", "unit_lower", "unit_upper")
    INPUTS: ClassVar = ("matrix", "right_side", *TRIANGLES)
    RESULTS: ClassVar = ("upper_factor", "lu_factors", "solution")

    mnemonic = "solver"
    role: str

    def infer(self, a: TensorType) -> TensorType:
        roles = (*self.INPUTS, *self.RESULTS)
        require(self.role in roles, f"a solver's value is one of {', '.join(roles)}")
        return _square(a) if self.role in (*self.TRIANGLES, "upper_factor") else _matrices(a)


@dataclass(frozen=True)
class Cholesky(Operator):
    """Computes the lower Cholesky factor, reading only the lower triangle.

    A pivot that is not positive is left on the diagonal as it is.
    """

    mnemonic = "cholesky"

    def infer(self, a: TensorType) -> TensorType:
        return _square(a)

    def evaluate(self, a: Array) -> Array:
        factor = np.tril(a)
        for j in range(factor.shape[-1]):
            column = factor[..., j:, j : j + 1] - factor[..., j:, :j] @ factor[..., j : j + 1, :j].mT
            pivot = column[..., :1, :]
            root = np.where(pivot > 0, np.sqrt(pivot), pivot)
            factor[..., j:, j : j + 1] = column / root
            factor[..., j : j + 1, j : j + 1] = root
        return factor


@dataclass(frozen=True)
class TriangularSolve(Operator):
    """Solves A·X = B for X. It reads only one triangle of A, and with `unit` assumes a diagonal of ones."""

    mnemonic = "triangular_solve"
    lower: bool
    unit: bool = False

    def infer(self, a: TensorType, b: TensorType) -> TensorType:
        common_dtype(_square(a), b)
        require(a.shape[:-1] == b.shape[:-1], f"{a} and {b} differ in their batch or their rows")
        return b

    def evaluate(self, a: Array, b: Array) -> Array:
        # Reversing the rows and the columns turns an upper triangle into a lower triangle.
        a, b = (a, b) if self.lower else (a[..., ::-1, ::-1], b[..., ::-1, :])
        x = b.copy()
        for i in range(a.shape[-1]):
            row = x[..., i : i + 1, :] - a[..., i : i + 1, :i] @ x[..., :i, :]
            x[..., i : i + 1, :] = row if self.unit else row / a[..., i : i + 1, i : i + 1]
        return x if self.lower else x[..., ::-1, :]


@dataclass(frozen=True)
class PanelLU(Bundled):
    """LU with partial pivoting of matrices at least as tall as they are wide, as LAPACK's `getf2`.

    The results are the two factors in one matrix, and for each column the row that was swapped into its place.
    """

    mnemonic = "panel_lu"

    def result_types(self, *operands: TensorType) -> Sequence[TensorType]:
        (a,) = expect(operands, 1)
        require(_matrices(a).shape[-2] >= a.shape[-1], f"the matrices of {a} are wider than they are tall")
        return a, TensorType(INDEX, (*a.shape[:-2], a.shape[-1]))

    def results(self, *operands: Array) -> Sequence[Array]:
        factors = operands[0].copy()
        pivots = np.zeros((*factors.shape[:-2], factors.shape[-1]), INDEX)
        for j in range(factors.shape[-1]):
            # `fmax` turns NaN into 0, so that a NaN is not preferred as the pivot.
            pivots[..., j] = j + np.fmax(np.abs(factors[..., j:, j]), 0).argmax(axis=-1)
            _swap_rows(factors, j, pivots[..., j])
            pivot, below = factors[..., j : j + 1, j : j + 1], factors[..., j + 1 :, j : j + 1]
            below /= np.where(pivot == 0, 1, pivot)
            factors[..., j + 1 :, j + 1 :] -= below * factors[..., j : j + 1, j + 1 :]
        return factors, pivots


@dataclass(frozen=True)
class SwapRows(Overwrite):
    """Swaps row `start + i` with row `start + pivots[i]`, for each i in turn. A pivot out of range is clipped."""

    mnemonic = "swap_rows"
    start: int = 0

    def infer(self, a: TensorType, pivots: TensorType) -> TensorType:
        is_batch = pivots.dtype == INDEX and pivots.rank == _matrices(a).rank - 1 and pivots.shape[:-1] == a.shape[:-2]
        require(is_batch, f"{pivots} is not a list of i64 pivots for each matrix of {a}")
        require(0 <= self.start <= a.shape[-2] - pivots.shape[-1], f"{a} has too few rows for {pivots}")
        return a

    def apply(self, base: Array, pivots: Array) -> None:
        rows = base[..., self.start :, :]
        pivots = np.clip(pivots, 0, rows.shape[-2] - 1)
        for i in range(pivots.shape[-1]):
            _swap_rows(rows, i, pivots[..., i])


def _swap_rows(matrices: Array, row: int, others: Array) -> None:
    """In each matrix of the batch, swaps `row` in place with the row that `others` gives for that matrix."""
    index = (*np.indices(others.shape, sparse=True), others)
    matrices[index], matrices[..., row, :] = matrices[..., row, :].copy(), matrices[index].copy()


def _matrices(a: TensorType) -> TensorType:
    """Returns the type, after checking that it is a float matrix or a batch of them."""
    require(a.rank >= 2 and a.dtype.kind == "f", f"{a} is not a matrix of floats, or a batch of them")
    return a


def _square(a: TensorType) -> TensorType:
    """Returns the type, after checking that it is a square float matrix or a batch of them."""
    require(_matrices(a).shape[-1] == a.shape[-2], f"the matrices of {a} are not square")
    return a
