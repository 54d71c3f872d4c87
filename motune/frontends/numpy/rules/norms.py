"""Tracing rules for NumPy's and SciPy's norms of vectors and matrices, which are recorded as IR reductions.

A norm that needs singular values is recorded as a *host call* instead: the compiled program calls NumPy for it. A
`Tensor` is a traced array as the user's code sees it, and `read_as` gives its contents as a `Value` of the graph. A
`Reduction` resolves a call's `axis` and `keepdims`, and its `result` gives a reduced value the shape that the call
returns.
"""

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
    """Traces `np.linalg.norm`. Vector norms, and the Frobenius, ±1 and ±inf norms of matrices, are compiled."""
    axes = tuple(range(a.rank)) if axis is None else normalize_axis_tuple(integers(axis), a.rank)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ValueError("a norm is taken over one axis or two")
    is_euclidean = ord is None or (len(axes) == 2 and ord in ("fro", "f"))
    if is_euclidean or (len(axes) == 1 and isinstance(ord, int | float) and a.type.size):
        return vector_norm(a, axis=axes, keepdims=keepdims, ord=2 if is_euclidean else ord)
    if len(axes) == 2 and ord in (1, -1, np.inf, -np.inf) and a.type.size:
        # The ±1 norms compare the column sums, and the ±inf norms compare the row sums.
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
    """Traces `scipy.linalg.norm`, which mostly calls `np.linalg.norm`.

    SciPy instead calls BLAS or LAPACK, and returns a Python float, for the 2-norm of a whole float vector, and for the
    1-norm and inf-norm of a whole float matrix.
    """
    a = as_tensor(r, a)
    if check_finite:
        require_finite(a)
    is_whole = a.type.size and a.dtype.kind == "f" and axis is None and not keepdims
    if not is_whole or (a.rank, ord) not in ((1, None), (1, 2), (2, 1), (2, np.inf)):
        return norm(a, ord, axis, keepdims)
    value = _scaled_length(a.read()) if a.rank == 1 else norm(a, ord).read()
    return Tensor.fresh(value.cast(DTYPES["f64"]), form=Form.NUMBER)


def _scaled_length(x: Value) -> Value:
    """Returns a vector's 2-norm, scaled as in BLAS's `nrm2` so that the squares neither overflow nor underflow."""
    limits = np.finfo(x.dtype)
    scale = decompositions.clip(abs(x).reduce("maximum", [0]), float(limits.tiny), float(limits.max))
    return (scale * decompositions.norm(x / scale, 2, [0])).reshape(())
