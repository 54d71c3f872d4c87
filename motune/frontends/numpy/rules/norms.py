"""The norms of vectors and matrices. Those that need singular values are left to NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from motune.frontends import decompositions
from motune.frontends.numpy.recorder import Recorder
from motune.frontends.numpy.rules.host import call_host
from motune.frontends.numpy.rules.operands import as_tensor, integers, read_as
from motune.frontends.numpy.rules.reductions import Reduction, float_dtype
from motune.frontends.numpy.rules.systems import require_finite
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.builder import Value
from motune.ir.types import DTYPES


@rule(np.linalg.norm)
def norm(a: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    axes = tuple(range(a.rank)) if axis is None else normalize_axis_tuple(integers(axis), a.rank)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ValueError("a norm is taken over one axis or two")
    is_euclidean = ord is None or (len(axes) == 2 and ord in ("fro", "f"))
    if is_euclidean or (len(axes) == 1 and isinstance(ord, int | float) and a.type.size):
        return vector_norm(a, axis=axes, keepdims=keepdims, ord=2 if is_euclidean else ord)
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf) and a.type.size:
        summed, compared = axes if abs(ord) == 1 else axes[::-1]
        sums = abs(read_as(a.recorder, a, float_dtype(a))).reduce("add", [summed])
        return Reduction(a, axes, keepdims).result(sums.reduce("maximum" if ord > 0 else "minimum", [compared]))
    return call_host("numpy.linalg.norm", a.recorder, a, ord, axis, keepdims)


@rule(np.linalg.matrix_norm)
def matrix_norm(a: Tensor, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(a, ord, (-2, -1), keepdims)


@rule(np.linalg.vector_norm)
def vector_norm(a: Tensor, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    reduction = Reduction(a, axis, keepdims)
    return reduction.result(decompositions.norm(read_as(a.recorder, a, float_dtype(a)), ord, reduction.axes))


@rule("scipy.linalg.norm", takes_recorder=True)
def scipy_norm(
    r: Recorder, a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True
) -> Any:
    """NumPy's norm, except that BLAS and LAPACK compute some of those of a whole array, and return a Python float."""
    a = as_tensor(r, a)
    if check_finite:
        require_finite(a)
    is_whole = a.type.size and a.dtype.kind == "f" and axis is None and not keepdims
    if not is_whole or (a.rank, ord) not in ((1, None), (1, 2), (2, 1), (2, np.inf)):
        return norm(a, ord, axis, keepdims)
    value = _scaled_length(a.read()) if a.rank == 1 else norm(a, ord).read()
    return Tensor.fresh(value.cast(DTYPES["f64"]), form=Form.NUMBER)


def _scaled_length(x: Value) -> Value:
    """As BLAS's `nrm2`, which neither overflows nor underflows in the squares."""
    limits = np.finfo(x.dtype)
    scale = decompositions.clip(abs(x).reduce("maximum", [0]), float(limits.tiny), float(limits.max))
    return (scale * decompositions.norm(x / scale, 2, [0])).reshape(())
