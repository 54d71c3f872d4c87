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
from motune.ir.builder import Value
from motune.ir.ops import MatMul
from motune.ir.types import BOOL, INDEX, DType


def _product(a: Tensor, b: Tensor, left: Value, right: Value) -> Value:
    """`left @ right`, which are `a` and `b` in the product's dtype and shapes."""
    if left.dtype == BOOL:
        return left.cast(INDEX).then(MatMul(), right.cast(INDEX)).cast(BOOL)
    return left.then(MatMul(a.recorder.site_key([a.origins, b.origins])), right)


def _matmul(a: Tensor, b: Tensor, dtype: DType) -> Value:
    _require_aligned(a, b)
    left, right = (read_as(a.recorder, x, dtype) for x in (a, b))
    value = _product(a, b, left if a.rank > 1 else left.unsqueeze(0), right if b.rank > 1 else right.unsqueeze(1))
    # The axis that made a matrix of a vector goes again.
    return value.squeeze([-2] * (a.rank == 1) + [-1] * (b.rank == 1))


def _require_aligned(a: Tensor, b: Tensor) -> None:
    if not a.rank or not b.rank or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} are not aligned")


@rule(np.matmul, np.linalg.matmul, takes_recorder=True)
def matmul(r: Recorder, x: Any, y: Any, out: Any = None, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    a, b = as_tensor(r, x), as_tensor(r, y)
    value = _matmul(a, b, loop_dtypes(np.matmul, [a, b], out, dtype, casting)[0])
    # Batch axes follow the operands' memory order.
    return deliver(value, out, like=[a, b] if max(a.rank, b.rank) > 2 else [])


@rule(np.dot, np.ndarray.dot)
def dot(a: Tensor, b: Any, out: Any = None) -> Tensor:
    r, b = a.recorder, as_tensor(a.recorder, b)
    if not a.rank or not b.rank:
        return deliver(apply_ufunc(np.multiply, r, a, b).read(), out, like=[a, b])
    dtype = np.result_type(a.dtype, b.dtype)
    if b.rank <= 2:
        return deliver(_matmul(a, b, dtype), out)
    # Every row of a meets every column of every matrix in b.
    _require_aligned(a, b)
    rows, depth, columns = a.shape[:-1], a.shape[-1], (*b.shape[:-2], b.shape[-1])
    left = read_as(r, a, dtype).reshape((math.prod(rows), depth))
    right = read_as(r, b, dtype).move_axis(-2, 0).reshape((depth, math.prod(columns)))
    return deliver(_product(a, b, left, right).reshape((*rows, *columns)), out)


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
