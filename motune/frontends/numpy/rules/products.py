"""Matrix products. Each of NumPy's spellings becomes one `MatMul` between operands of rank two or more."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from motune.frontends.numpy.recorder import Recorder
from motune.frontends.numpy.rules.elementwise import apply_ufunc, loop_dtypes
from motune.frontends.numpy.rules.operands import as_tensor, deliver, read_as
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Tensor
from motune.ir.graph import Op
from motune.ir.ops import MatMul, Reshape, Transpose
from motune.ir.types import BOOL, DTYPES, DType


def _product(a: Tensor, b: Tensor, left: Op, right: Op) -> Op:
    """`left @ right`, which are `a` and `b` in the product's dtype and shapes."""
    r = a.recorder
    if left.type.dtype == BOOL:
        return r.cast(r.add(MatMul(), r.cast(left, DTYPES["i64"]), r.cast(right, DTYPES["i64"])), BOOL)
    return r.add(MatMul(r.site_key([a.origins, b.origins])), left, right)


def _matmul(a: Tensor, b: Tensor, dtype: DType) -> Op:
    r = a.recorder
    _require_aligned(a, b)
    left = r.add(Reshape(a.shape if a.rank > 1 else (1, *a.shape)), read_as(r, a, dtype))
    right = r.add(Reshape(b.shape if b.rank > 1 else (*b.shape, 1)), read_as(r, b, dtype))
    value = _product(a, b, left, right)
    # The axis that made a matrix of a vector goes again.
    shape = (*value.type.shape[:-2], *a.shape[-2:-1], *(b.shape[-1:] if b.rank > 1 else ()))
    return r.add(Reshape(shape), value)


def _require_aligned(a: Tensor, b: Tensor) -> None:
    if not a.rank or not b.rank or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} are not aligned")


@rule(np.matmul, np.linalg.matmul, takes_recorder=True)
def matmul(r: Recorder, x: Any, y: Any, out: Any = None, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    a, b = as_tensor(r, x), as_tensor(r, y)
    value = _matmul(a, b, loop_dtypes(np.matmul, [a, b], out, dtype, casting)[0])
    # Batch axes follow the operands' memory order.
    return deliver(r, value, out, like=[a, b] if max(a.rank, b.rank) > 2 else [])


@rule(np.dot, np.ndarray.dot)
def dot(a: Tensor, b: Any, out: Any = None) -> Tensor:
    r, b = a.recorder, as_tensor(a.recorder, b)
    if not a.rank or not b.rank:
        return deliver(r, apply_ufunc(np.multiply, r, a, b).read(), out, like=[a, b])
    dtype = np.result_type(a.dtype, b.dtype)
    if b.rank <= 2:
        return deliver(r, _matmul(a, b, dtype), out)
    # Every row of a meets every column of every matrix in b.
    _require_aligned(a, b)
    rows, depth, columns = a.shape[:-1], a.shape[-1], (*b.shape[:-2], b.shape[-1])
    depth_first = r.add(Transpose((b.rank - 2, *range(b.rank - 2), b.rank - 1)), read_as(r, b, dtype))
    left = r.add(Reshape((math.prod(rows), depth)), read_as(r, a, dtype))
    right = r.add(Reshape((depth, math.prod(columns))), depth_first)
    return deliver(r, r.add(Reshape((*rows, *columns)), _product(a, b, left, right)), out)


@rule(np.vdot)
def vdot(a: Tensor, b: Any) -> Tensor:
    b = as_tensor(a.recorder, b)
    return dot(a.reshape((a.type.size,)), b.reshape((b.type.size,)))


@rule(np.outer)
def outer(a: Tensor, b: Any, out: Any = None) -> Tensor:
    """No sums, so no site: a broadcast multiplication is exact and fuses with its neighbours."""
    b = as_tensor(a.recorder, b)
    column, row = a.reshape((a.type.size, 1)), b.reshape((1, b.type.size))
    return apply_ufunc(np.multiply, a.recorder, column, row, out=None if out is None else (out,))
