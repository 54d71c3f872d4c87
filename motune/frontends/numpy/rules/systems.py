"""What NumPy's and SciPy's solvers share: the shapes of a linear system, and the checks on its data."""

from __future__ import annotations

import numpy as np

from motune.frontends.numpy.recorder import Recorder
from motune.frontends.numpy.rules.factorisations import compare_indices, diagonal, working_copy
from motune.frontends.numpy.rules.operands import read_as
from motune.frontends.numpy.tensor import Buffer, Form, Tensor
from motune.ir.graph import Op
from motune.ir.ops import Broadcast, Reduce, Reshape, Select
from motune.ir.types import DTYPES, INDEX, DType, broadcast_shapes


def require_square(a: Tensor) -> Tensor:
    if a.rank < 2 or a.shape[-1] != a.shape[-2]:
        raise ValueError(f"the shape {a.shape} is not that of a square matrix, or a batch of them")
    return a


def right_hand_side(a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """A working copy of `b`, as one matrix for each system in the batch."""
    r, shape = a.recorder, (*b.shape, 1) if b.rank == 1 else b.shape
    if not shape or shape[-2] != a.shape[-1]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} are not aligned")
    batch = broadcast_shapes(a.shape[:-2], shape[:-2])
    return working_copy(r, r.add(Broadcast((*batch, *shape[-2:])), r.add(Reshape(shape), read_as(r, b, dtype))))


def solution(x: Tensor, b: Tensor, dtype: DType) -> Tensor:
    """What the user gets for the working copy of `b`: vectors, if `b` is one."""
    r = x.recorder
    return new_array(r, r.add(Reshape(x.shape[:-1] if b.rank == 1 else x.shape), read_as(r, x, dtype)))


def identity(like: Tensor, dtype: DType) -> Tensor:
    r = like.recorder
    return working_copy(r, r.cast(compare_indices(r, "equal", like.shape[-1]), dtype))


def new_array(recorder: Recorder, value: Op) -> Tensor:
    """A library's result, in a memory order that is the library's own affair. At rank 0 it is a scalar."""
    if value.type.rank < 2:
        return Tensor.fresh(recorder, value)
    return Tensor.of(recorder, Buffer(value.type, value), Form.ARRAY)


def fold_last(recorder: Recorder, function: str, x: Op) -> Op:
    return recorder.add(Reshape(x.type.shape[:-1]), recorder.add(Reduce(function, (x.type.rank - 1,)), x))


def swap_sign(r: Recorder, pivots: Op) -> Op:
    """The sign of the permutation that these swaps make, in float64."""
    stays = r.apply("equal", pivots, r.constant(np.arange(pivots.type.shape[-1], dtype=INDEX)))
    return fold_last(r, "multiply", r.add(Select(), stays, r.scalar(1, DTYPES["f64"]), r.scalar(-1, DTYPES["f64"])))


def require_definite(factor: Tensor) -> None:
    """A NaN passes, here and in `require_regular`, as it does in the LAPACK that NumPy and SciPy ship."""
    r = factor.recorder
    r.forbid("linalg", "the matrix is not positive definite", r.apply("less_equal", diagonal(r, factor.read()), 0))


def require_regular(triangle: Tensor) -> None:
    r = triangle.recorder
    r.require(r.apply("not_equal", diagonal(r, triangle.read()), 0), "linalg", "the matrix is singular")


def require_finite(r: Recorder, *operands: Tensor) -> None:
    for x in (x for x in operands if x.dtype.kind in "fc"):
        r.require(r.is_finite(x.read()), "value", "an array holds an infinity or a NaN")
