"""Tracing rules for `@`, `np.matmul`, `np.dot`, `np.vdot` and `np.outer`.

Each product that sums over an axis becomes one `MatMul` op between operands of rank two or more. That op is a *site*:
the tuner chooses its precision, under a key made from the call stack and the constants that the operands come from
(their `origins`).

A `Tensor` is a traced array as the user's code sees it. `read_as` gives its contents as a `Value` of the graph, and
`deliver` writes a result to `out` or wraps it as a new array.
"""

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
    """Records `left @ right`, which are `a` and `b` after casts and reshapes. `a` and `b` give the site's key.

    A product of bools is computed in integers. It has no precision to choose, and gets no key.
    """
    if left.dtype == BOOL:
        return left.cast(INDEX).then(MatMul(), right.cast(INDEX)).cast(BOOL)
    return left.then(MatMul(a.recorder.site_key([a.origins, b.origins])), right)


def _matmul(a: Tensor, b: Tensor, dtype: DType) -> Value:
    """Records `a @ b` in `dtype`, treating a vector as a matrix of one row or column, as `np.matmul` does."""
    _require_aligned(a, b)
    left, right = (read_as(a.recorder, x, dtype) for x in (a, b))
    value = _product(a, b, left if a.rank > 1 else left.unsqueeze(0), right if b.rank > 1 else right.unsqueeze(1))
    # The axis that was added to a vector operand is removed from the result.
    return value.squeeze([axis for axis, x in ((-2, a), (-1, b)) if x.rank == 1])


def _require_aligned(a: Tensor, b: Tensor) -> None:
    if not a.rank or not b.rank or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise ValueError(f"the shapes {a.shape} and {b.shape} are not aligned")


@rule(np.matmul, np.linalg.matmul, takes_recorder=True)
def matmul(r: Recorder, x: Any, y: Any, out: Any = None, dtype: Any = None, casting: str = "same_kind") -> Tensor:
    a, b = as_tensor(r, x), as_tensor(r, y)
    value = _matmul(a, b, loop_dtypes(np.matmul, [a, b], out, dtype, casting)[0])
    # NumPy lays out the result's batch axes in the operands' memory order. A single matrix is always in C order.
    return deliver(value, out, like=[a, b] if max(a.rank, b.rank) > 2 else [])


@rule(np.dot, np.ndarray.dot)
def dot(a: Tensor, b: Any, out: Any = None) -> Tensor:
    r, b = a.recorder, as_tensor(a.recorder, b)
    if not a.rank or not b.rank:
        return deliver(apply_ufunc(np.multiply, r, a, b).read(), out, like=[a, b])
    dtype = np.result_type(a.dtype, b.dtype)
    if b.rank <= 2:
        return deliver(_matmul(a, b, dtype), out)
    # `dot` multiplies every row of `a` by every column of every matrix in `b`, so both are flattened to one matrix.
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
    """Traces `np.outer` as a broadcast multiplication, which fuses with its neighbours.

    It has no sum, so it is not a site, and stays at full precision.
    """
    b = as_tensor(a.recorder, b)
    column, row = a.reshape((a.type.size, 1)), b.reshape((1, b.type.size))
    return apply_ufunc(np.multiply, a.recorder, column, row, out=None if out is None else (out,))
