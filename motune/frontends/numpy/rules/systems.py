"""Helpers for the tracing rules of NumPy's and SciPy's linear solvers: operand shapes, and checks on the data.

A `Solver` factorises and solves in place, so operands become *working copies* that it may overwrite. A `Tensor` is a
traced array as the user's code sees it, and `.read()` gives its contents as a `Value` of the graph.

`require_square` raises while tracing. The other `require_` functions and `upper_factor` add checks to the graph, which
raise when the compiled program runs: a `LinAlgError` for the kind "linalg", and a `ValueError` for "value".
"""

from __future__ import annotations

import numpy as np

from motune.frontends.numpy.recorder import recorder_of
from motune.frontends.numpy.rules.factorisations import Solver, compare_indices, diagonal, transposed_view, working_copy
from motune.frontends.numpy.rules.operands import read_as
from motune.frontends.numpy.tensor import Buffer, Form, Tensor
from motune.ir.builder import Value, where
from motune.ir.types import INDEX, DType, broadcast_shapes


def require_square(a: Tensor) -> Tensor:
    if a.rank < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"the shape {a.shape} is not that of a square matrix, or a batch of them")
    return a


def right_hand_side(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """Returns a working copy of `b`, with one matrix for each system in the batch. A vector becomes one column."""
    shape = (*b.shape, 1) if b.rank == 1 else b.shape
    if not shape or shape[-2] != a.shape[-1]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} are not aligned")
    batch = broadcast_shapes(a.shape[:-2], shape[:-2])
    return working_copy(read_as(b.recorder, b, dtype).reshape(shape).broadcast((*batch, *shape[-2:])))


def working_matrix(a: Tensor, dtype: DType) -> Tensor:
    """Returns a copy of `a` in this dtype, for a `Solver` to overwrite."""
    return working_copy(read_as(a.recorder, a, dtype))


def solution(x: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """Returns the user's result from `x`, the solved working copy of `b`. The result is a vector if `b` is a vector."""
    return new_array(x.read().cast(dtype).reshape(x.shape[:-1] if b.rank == 1 else x.shape))


def identity(like: Tensor, dtype: DType) -> Tensor:
    """Returns an identity matrix with as many columns as `like`."""
    return working_copy(compare_indices(like.recorder, "equal", like.shape[-1]).cast(dtype))


def new_array(value: Value) -> Tensor:
    """Wraps a library function's result as a new array whose memory order is unknown. At rank 0 it is a scalar."""
    if value.rank < 2:
        return Tensor.fresh(value)
    # A `Buffer` that is given no layout has an unknown memory order. LAPACK's results may be in Fortran order.
    return Tensor.of(recorder_of(value), Buffer(value.op.type, value.op), Form.ARRAY)


def fold_last(function: str, x: Value) -> Value:
    """Reduces the last axis with `function`, and removes that axis."""
    return x.reduce(function, [-1]).squeeze([-1])


def swap_sign(pivots: Value) -> Value:
    """Returns the sign, in float64, of the permutation that LU's row swaps make.

    Row i was swapped with row `pivots[i]`, so each i that differs from its pivot flips the sign.
    """
    stays = pivots.apply("equal", pivots.builder.literal(np.arange(pivots.shape[-1], dtype=INDEX)))
    return fold_last("multiply", where(stays, pivots.builder.literal(1.0), -1))


def upper_factor(solver: Solver, a: Tensor, lower: bool, dtype: DType) -> Tensor:
    """Returns the upper Cholesky factor, from the `lower` or upper triangle of `a`, which must be positive definite.

    The graph checks that the factor's diagonal is positive. A NaN passes this check and `require_nonsingular`, since
    the LAPACK in NumPy and SciPy reports no error for a NaN.
    """
    # `Solver.cholesky` reads and writes the upper triangle.
    factor = working_matrix(transposed_view(require_square(a)) if lower else require_square(a), dtype)
    solver.cholesky(factor)
    factor.recorder.forbid("linalg", "the matrix is not positive definite", diagonal(factor) <= 0)
    return factor


def require_nonsingular(triangle: Tensor) -> None:
    """Checks that a triangular matrix, or the U of an LU factorisation, has no zero on its diagonal."""
    triangle.recorder.require(diagonal(triangle).apply("not_equal", 0), "linalg", "the matrix is singular")


def require_finite(*operands: Tensor) -> None:
    """Checks that no operand holds an infinity or a NaN, as SciPy's `check_finite` does."""
    for x in (x for x in operands if x.dtype.kind in "fc"):
        x.recorder.require(x.read().is_finite, "value", "an array holds an infinity or a NaN")
