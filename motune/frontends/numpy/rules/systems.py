"""What NumPy's and SciPy's solvers share: the shapes of a linear system, and the checks on its data."""

from __future__ import annotations

import numpy as np

from motune.frontends.numpy.recorder import recorder_of
from motune.frontends.numpy.rules.factorisations import compare_indices, diagonal, working_copy
from motune.frontends.numpy.rules.operands import read_as
from motune.frontends.numpy.tensor import Buffer, Form, Tensor
from motune.ir.builder import Value, where
from motune.ir.types import INDEX, DType, broadcast_shapes


def require_square(a: Tensor) -> Tensor:
    if a.rank < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"the shape {a.shape} is not that of a square matrix, or a batch of them")
    return a


def right_hand_side(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """A working copy of `b`, as one matrix for each system in the batch."""
    shape = (*b.shape, 1) if b.rank == 1 else b.shape
    if not shape or shape[-2] != a.shape[-1]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} are not aligned")
    batch = broadcast_shapes(a.shape[:-2], shape[:-2])
    return working_copy(read_as(b.recorder, b, dtype).reshape(shape).broadcast((*batch, *shape[-2:])))


def working_matrix(a: Tensor, dtype: DType) -> Tensor:
    """A copy in this dtype, for a `Solver` to overwrite."""
    return working_copy(read_as(a.recorder, a, dtype))


def solution(x: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """What the user gets for the working copy of `b`: vectors, if `b` is one."""
    return new_array(x.read().cast(dtype).reshape(x.shape[:-1] if b.rank == 1 else x.shape))


def identity(like: Tensor, dtype: DType) -> Tensor:
    return working_copy(compare_indices(like.recorder, "equal", like.shape[-1]).cast(dtype))


def new_array(value: Value) -> Tensor:
    """A library's result, in a memory order that is the library's own affair. At rank 0 it is a scalar."""
    if value.rank < 2:
        return Tensor.fresh(value)
    return Tensor.of(recorder_of(value), Buffer(value.op.type, value.op), Form.ARRAY)


def fold_last(function: str, x: Value) -> Value:
    return x.reduce(function, [-1]).squeeze([-1])


def swap_sign(pivots: Value) -> Value:
    """The sign of the permutation that these swaps make, in float64."""
    stays = pivots.apply("equal", pivots.builder.literal(np.arange(pivots.shape[-1], dtype=INDEX)))
    return fold_last("multiply", where(stays, pivots.builder.literal(1.0), -1))


def require_definite(factor: Tensor) -> None:
    """A NaN passes, here and in `require_regular`, as it does in the LAPACK that NumPy and SciPy ship."""
    factor.recorder.forbid("linalg", "the matrix is not positive definite", diagonal(factor) <= 0)


def require_regular(triangle: Tensor) -> None:
    triangle.recorder.require(diagonal(triangle).apply("not_equal", 0), "linalg", "the matrix is singular")


def require_finite(*operands: Tensor) -> None:
    for x in (x for x in operands if x.dtype.kind in "fc"):
        x.recorder.require(x.read().is_finite, "value", "an array holds an infinity or a NaN")
