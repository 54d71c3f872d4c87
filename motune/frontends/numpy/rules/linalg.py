"""Tracing rules for `np.linalg.cholesky`, `solve`, `inv`, `det` and `slogdet`.

Each records a blocked factorisation in the graph through `Solver`, which overwrites a working copy of the matrix. Where
NumPy would raise `LinAlgError`, the graph has a run-time check. As in NumPy, the work is done in float64, and the
result is rounded to float32 if every operand is float32.

A `Tensor` is a traced array as the user's code sees it, and `.read()` gives its contents as a `Value` of the graph.
`new_array` wraps a `Value` as a result for the user.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from motune.frontends.numpy.recorder import Recorder
from motune.frontends.numpy.rules.factorisations import Solver, diagonal, transposed_view
from motune.frontends.numpy.rules.operands import as_tensor
from motune.frontends.numpy.rules.systems import (
    fold_last,
    identity,
    new_array,
    require_nonsingular,
    require_square,
    right_hand_side,
    solution,
    swap_sign,
    upper_factor,
    working_matrix,
)
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Tensor
from motune.ir.builder import Value
from motune.ir.types import DTYPES, DType

#: The dtype in which the factorisations are computed.
_WORKING = DTYPES["f64"]
#: The named tuple that `slogdet` returns, which NumPy does not export.
_SlogdetResult: Any = type(np.linalg.slogdet(np.empty((0, 0))))


def _result_dtype(*operands: Tensor) -> DType:
    return DTYPES["f32"] if all(x.dtype == DTYPES["f32"] for x in operands) else _WORKING


@rule(np.linalg.cholesky)
def cholesky(a: Tensor, *, upper: bool = False) -> Tensor:
    factor = upper_factor(Solver(a.recorder, [a]), a, lower=not upper, dtype=_WORKING)
    return new_array((factor if upper else transposed_view(factor)).read().cast(_result_dtype(a)))


@rule(np.linalg.solve, takes_recorder=True)
def solve(r: Recorder, a: Any, b: Any) -> Tensor:
    a, b = as_tensor(r, a), as_tensor(r, b)
    solver, factors = Solver(r, [a, b]), working_matrix(require_square(a), _WORKING)
    x = right_hand_side(a, b, _WORKING)
    pivots = solver.lu(factors)
    require_nonsingular(factors)
    solver.lu_solve(factors, pivots, x)
    return solution(x, b, _result_dtype(a, b))


@rule(np.linalg.inv)
def inv(a: Tensor) -> Tensor:
    return solve(a.recorder, a, identity(require_square(a), _result_dtype(a)))


def _sign_and_log(a: Tensor) -> tuple[Value, Value]:
    """Returns the determinant's sign and the logarithm of its magnitude, from an LU factorisation."""
    factors = working_matrix(require_square(a), _WORKING)
    pivots = Solver(a.recorder, [a]).lu(factors)
    entries = diagonal(factors)
    sign = swap_sign(pivots) * fold_last("multiply", entries.apply("sign"))
    # Adding zero turns the sign of a singular matrix from -0 into 0.
    return sign + 0, fold_last("add", abs(entries).apply("log"))


@rule(np.linalg.slogdet)
def slogdet(a: Tensor) -> Any:
    return _SlogdetResult(*(new_array(part.cast(_result_dtype(a))) for part in _sign_and_log(a)))


@rule(np.linalg.det)
def det(a: Tensor) -> Tensor:
    sign, log = _sign_and_log(a)
    return new_array((sign * log.apply("exp")).cast(_result_dtype(a)))
