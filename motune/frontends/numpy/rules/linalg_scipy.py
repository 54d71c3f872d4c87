"""Tracing rules for the dense solvers of `scipy.linalg`: Cholesky, LU, triangular solves, `solve`, `inv` and `det`.

Each records a blocked algorithm in the graph through `Solver`, with run-time checks for the errors that SciPy raises.
As in SciPy, the work is done in float32 if float32 can hold every operand, and otherwise in float64.

A `Tensor` is a traced array as the user's code sees it, and `r` is the `Recorder`, which builds the graph. `Solver`
works in place, on the copies that `working_matrix` and `right_hand_side` make. So these rules never change an operand,
although `overwrite_a` and `overwrite_b` allow SciPy to destroy it.
"""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from motune.frontends.numpy.recorder import WARNING, Recorder, Untraceable
from motune.frontends.numpy.rules.factorisations import (
    Solver,
    compare_indices,
    diagonal,
    transposed_view,
    triangle_mask,
    working_copy,
)
from motune.frontends.numpy.rules.host import call_host
from motune.frontends.numpy.rules.operands import as_tensor, read_as
from motune.frontends.numpy.rules.shapes import at_least
from motune.frontends.numpy.rules.systems import (
    fold_last,
    identity,
    new_array,
    require_finite,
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
from motune.ir.builder import Value, where
from motune.ir.ops import BRANCH, Select
from motune.ir.types import DTYPES, INDEX, DType

_SINGLE, _DOUBLE = DTYPES["f32"], DTYPES["f64"]
#: For each value of SciPy's `trans` argument, whether the system is transposed.
_IS_TRANSPOSED = {0: False, "N": False, 1: True, "T": True, 2: True, "C": True}


def _operands(r: Recorder, check_finite: bool, *pairs: tuple[Any, bool]) -> list[Tensor]:
    """Returns a tensor for each pair of an operand and its `overwrite_*` flag, and adds the checks of `check_finite`.

    An argument that may be overwritten is noted in the recorder. When the trace is compared with the original function,
    SciPy's change to that argument then does not count as a mismatch.
    """
    tensors = [as_tensor(r, value) for value, _ in pairs]
    r.overwritable_arguments.update(
        x.buffer.argument for x, (_, overwrite) in zip(tensors, pairs, strict=True) if overwrite
    )
    if check_finite:
        require_finite(*tensors)
    return tensors


def _precision(*operands: Tensor) -> DType:
    return _SINGLE if all(np.can_cast(x.dtype, _SINGLE) for x in operands) else _DOUBLE


def _is_transposed(trans: Any) -> bool:
    if trans not in _IS_TRANSPOSED:
        raise ValueError(f"trans is {trans!r}, and must be one of 0, 1, 2, 'N', 'T' and 'C'")
    return _IS_TRANSPOSED[trans]


@rule("scipy.linalg.cholesky", takes_recorder=True)
def cholesky(r: Recorder, a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True) -> Tensor:
    (a,) = _operands(r, check_finite, (a, overwrite_a))
    factor = upper_factor(Solver(r, [a]), at_least(2, a), lower, _precision(a))
    return new_array((transposed_view(factor) if lower else factor).read())


@rule("scipy.linalg.cho_factor", takes_recorder=True)
def cho_factor(
    r: Recorder, a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Tensor, Any]:
    """Traces `cho_factor`, and imitates the installed version of SciPy, which is tried on a 2×2 matrix.

    Before SciPy 1.18, the triangle outside the factor keeps the entries of `a`, and the returned `lower` flag for a
    single matrix is a bool and not an array.
    """
    a = at_least(2, as_tensor(r, a))
    factor = cholesky(r, a, lower, overwrite_a, check_finite)
    trial, flag = importlib.import_module("scipy.linalg").cho_factor(np.eye(2) + 1)
    # A nonzero below the diagonal shows that SciPy keeps the other triangle.
    if trial[1, 0]:
        is_factor = triangle_mask(r, a.shape[-1], lower)
        factor = new_array(where(is_factor, factor.read(), read_as(r, a, factor.dtype)))
    return factor, lower if a.rank == 2 and type(flag) is bool else np.full(a.shape[:-2], lower)


def _split_factor(c: Tensor, lower: bool) -> list[Tensor]:
    """Returns `[factor, other_triangle]` if `cho_factor` merged those two into `c`, and otherwise `[c]`.

    This undoes the `where` in `cho_factor`, so that the solve reads the factorisation's result directly. Only then can
    the `refine-solves` pass, which adds iterative refinement, match the solve with its factorisation.
    """
    r, op = c.recorder, c.read().op
    if isinstance(op.operator, Select) and all(x.type == op.type for x in op.operands[1:]):
        (mask, factor, other), wanted = (Value(r, x) for x in op.operands), triangle_mask(r, c.shape[-1], lower).op
        if (mask.op.operator, mask.op.operands) == (wanted.operator, wanted.operands):
            return [new_array(factor), new_array(where(mask, 0, other))]
    return [c]


@rule("scipy.linalg.cho_solve", takes_recorder=True)
def cho_solve(r: Recorder, c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True) -> Tensor:
    c, lower = (as_tensor(r, each) for each in c_and_lower)
    if not lower.is_static or len(np.unique(lower.concrete())) > 1:
        raise Untraceable("cho_solve cannot be traced unless `lower` is one Python bool; pass it as that")
    c, *unread = _split_factor(require_square(c), bool(lower.concrete().any()))
    c, b, *_ = _operands(r, check_finite, (c, False), (b, overwrite_b))
    # With `check_finite`, SciPy also checks the triangle that the solve does not read.
    require_finite(*unread * check_finite)
    dtype = _precision(c, b)
    factor, x = working_matrix(c, dtype), right_hand_side(c, b, dtype)
    Solver(r, [c, b]).cholesky_solve(transposed_view(factor) if lower.concrete().any() else factor, x)
    return solution(x, b, dtype)


@rule("scipy.linalg.solve_triangular", takes_recorder=True)
def solve_triangular(
    r: Recorder,
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tensor:
    a, b = _operands(r, check_finite, (a, False), (b, overwrite_b))
    dtype, is_transposed = _precision(a, b), _is_transposed(trans)
    triangle, x = working_matrix(require_square(a), dtype), right_hand_side(a, b, dtype)
    if not unit_diagonal:
        require_nonsingular(triangle)
    triangle = transposed_view(triangle) if is_transposed else triangle
    Solver(r, [a, b]).triangular_solve(triangle, x, bool(lower) != is_transposed, bool(unit_diagonal))
    return solution(x, b, dtype)


@rule("scipy.linalg.lu_factor", takes_recorder=True)
def lu_factor(r: Recorder, a: Any, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Tensor, Tensor]:
    (a,) = _operands(r, check_finite, (a, overwrite_a))
    if a.rank < 2:
        raise ValueError(f"the shape {a.shape} is not that of a matrix, or a batch of them")
    factors = working_matrix(a, _precision(a))
    pivots = Solver(r, [a]).lu(factors)
    return new_array(factors.read()), new_array(pivots.cast(DTYPES["i32"]))


@rule("scipy.linalg.lu_solve", takes_recorder=True)
def lu_solve(
    r: Recorder, lu_and_piv: Any, b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Tensor:
    lu, pivots = (as_tensor(r, part) for part in lu_and_piv)
    (b,) = _operands(r, check_finite, (b, overwrite_b))
    dtype = _precision(lu, b)
    factors, x = working_matrix(require_square(lu), dtype), right_hand_side(lu, b, dtype)
    Solver(r, [lu, b]).lu_solve(factors, read_as(r, pivots, INDEX), x, _is_transposed(trans))
    return solution(x, b, dtype)


@rule("scipy.linalg.solve", takes_recorder=True)
def solve(
    r: Recorder,
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Tensor:
    a, b = _operands(r, check_finite, (a, overwrite_a), (b, overwrite_b))
    dtype = _SINGLE if np.result_type(a.dtype, b.dtype) == _SINGLE else _DOUBLE
    return _solve(at_least(2, a), at_least(1, b), dtype, assume_a, lower, transposed)


@rule("scipy.linalg.inv", takes_recorder=True)
def inv(
    r: Recorder,
    a: Any,
    overwrite_a: bool = False,
    check_finite: bool = True,
    *,
    assume_a: str | None = None,
    lower: bool = False,
) -> Tensor:
    (a,) = _operands(r, check_finite, (a, overwrite_a))
    return _solve(a, identity(require_square(a), _precision(a)), _precision(a), assume_a, lower, transposed=False)


def _solve(a: Tensor, b: Tensor, dtype: DType, structure: str | None, lower: bool, transposed: bool) -> Tensor:
    """Solves `a @ x = b` by Cholesky, substitution or LU, according to `structure`, which is SciPy's `assume_a`."""
    r = a.recorder
    if WARNING in r.visible_errors:
        # The user's code would notice SciPy's warning, which comes when SciPy's estimate of the condition number passes
        # 1 / eps. The graph cannot warn. So it calls NumPy for the condition number in the 1-norm, and a `BRANCH` check
        # (which rejects data that the compiled code does not cover) accepts only matrices well below that limit.
        whole = _as_assumed(working_matrix(a, _DOUBLE), structure, lower)
        is_well_conditioned = call_host("numpy.linalg.cond", r, whole, 1).read() < 0.1 / float(np.finfo(dtype).eps)
        r.require(
            is_well_conditioned, BRANCH, "the matrix is ill-conditioned, which gives a warning that the program can see"
        )
    solver, x = Solver(r, [a, b]), right_hand_side(require_square(a), b, dtype)
    if structure in ("pos", "positive definite"):
        solver.cholesky_solve(upper_factor(solver, a, lower, dtype), x)
    elif structure in ("upper triangular", "lower triangular"):
        triangle, is_lower = working_matrix(a, dtype), structure == "lower triangular"
        require_nonsingular(triangle)
        solver.triangular_solve(transposed_view(triangle) if transposed else triangle, x, is_lower != bool(transposed))
    else:
        whole = _as_assumed(working_matrix(a, dtype), structure, lower)
        factors = working_matrix(transposed_view(whole) if transposed else whole, dtype)
        pivots = solver.lu(factors)
        require_nonsingular(factors)
        solver.lu_solve(factors, pivots, x)
    return solution(x, b, dtype)


def _as_assumed(a: Tensor, structure: str | None, lower: bool) -> Tensor:
    """Returns the full matrix implied by the entries that SciPy reads for this `assume_a` structure.

    A symmetric matrix is mirrored from one triangle, and a triangular, diagonal or tridiagonal matrix is zeroed outside
    its band.
    """
    r, n = a.recorder, a.shape[-1]
    if structure in (None, "gen", "general", "banded"):
        return a
    if structure in ("upper triangular", "lower triangular"):
        return working_copy(where(triangle_mask(r, n, structure == "lower triangular"), a.read(), 0))
    if structure in ("sym", "symmetric", "her", "hermitian", "pos", "positive definite"):
        return working_copy(where(triangle_mask(r, n, lower), a.read(), transposed_view(a).read()))
    if structure in ("diagonal", "tridiagonal"):
        is_read = abs(compare_indices(r, "subtract", n)) <= int(structure == "tridiagonal")
        return working_copy(where(is_read, a.read(), 0))
    raise ValueError(f"{structure!r} is not a structure that assume_a takes")


@rule("scipy.linalg.det", takes_recorder=True)
def det(r: Recorder, a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Tensor:
    (a,) = _operands(r, check_finite, (a, overwrite_a))
    factors = working_matrix(require_square(a), _precision(a))
    sign = swap_sign(Solver(r, [a]).lu(factors))
    return new_array(sign * fold_last("multiply", diagonal(factors).cast(_DOUBLE)))
