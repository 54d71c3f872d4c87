"""NumPy's dense solvers. As in NumPy, they work in float64, and round the result if every operand is float32."""

from __future__ import annotations

from typing import Any

import numpy as np

from motune.frontends.numpy.recorder import Recorder
from motune.frontends.numpy.rules.factorisations import Solver, diagonal, flipped, working_copy
from motune.frontends.numpy.rules.operands import as_tensor, read_as
from motune.frontends.numpy.rules.systems import (
    fold_last,
    identity,
    new_array,
    require_definite,
    require_regular,
    require_square,
    right_hand_side,
    solution,
    swap_sign,
)
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Tensor
from motune.ir.graph import Op
from motune.ir.types import DTYPES, DType

_WORKING = DTYPES["f64"]
_SlogdetResult: Any = type(np.linalg.slogdet(np.empty((0, 0))))


def _result_dtype(*operands: Tensor) -> DType:
    return DTYPES["f32"] if all(x.dtype == DTYPES["f32"] for x in operands) else _WORKING


def _working_matrix(a: Tensor) -> Tensor:
    return working_copy(a.recorder, read_as(a.recorder, require_square(a), _WORKING))


@rule(np.linalg.cholesky)
def cholesky(a: Tensor, *, upper: bool = False) -> Tensor:
    r, factor = a.recorder, _working_matrix(a if upper else flipped(require_square(a)))
    Solver(r, [a]).cholesky(factor)
    require_definite(factor)
    return new_array(r, read_as(r, factor if upper else flipped(factor), _result_dtype(a)))


@rule(np.linalg.solve, takes_recorder=True)
def solve(r: Recorder, a: Any, b: Any) -> Tensor:
    a, b = as_tensor(r, a), as_tensor(r, b)
    solver, factors = Solver(r, [a, b]), _working_matrix(a)
    x = right_hand_side(a, b, _WORKING)
    pivots = solver.lu(factors)
    require_regular(factors)
    solver.lu_solve(factors, pivots, x)
    return solution(x, b, _result_dtype(a, b))


@rule(np.linalg.inv)
def inv(a: Tensor) -> Tensor:
    return solve(a.recorder, a, identity(require_square(a), _result_dtype(a)))


def _sign_and_log(a: Tensor) -> tuple[Op, Op]:
    r, factors = a.recorder, _working_matrix(a)
    pivots = Solver(r, [a]).lu(factors)
    entries = diagonal(r, factors.read())
    sign = r.apply("multiply", swap_sign(r, pivots), fold_last(r, "multiply", r.apply("sign", entries)))
    # Adding zero turns the sign of a singular matrix from -0 into 0.
    return r.apply("add", sign, 0), fold_last(r, "add", r.apply("log", r.apply("absolute", entries)))


@rule(np.linalg.slogdet)
def slogdet(a: Tensor) -> Any:
    r = a.recorder
    return _SlogdetResult(*(new_array(r, r.cast(part, _result_dtype(a))) for part in _sign_and_log(a)))


@rule(np.linalg.det)
def det(a: Tensor) -> Tensor:
    r, (sign, log) = a.recorder, _sign_and_log(a)
    return new_array(r, r.cast(r.apply("multiply", sign, r.apply("exp", log)), _result_dtype(a)))
