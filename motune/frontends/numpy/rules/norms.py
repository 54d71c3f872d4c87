"""The norms of vectors and matrices. Those that need singular values are left to NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from motune.frontends.numpy.recorder import Recorder
from motune.frontends.numpy.rules.host import call_host
from motune.frontends.numpy.rules.operands import as_tensor, integers, read_as
from motune.frontends.numpy.rules.systems import require_finite
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.graph import Op
from motune.ir.ops.core import Reduce, Reshape
from motune.ir.types import DTYPES


@rule(np.linalg.norm)
def norm(a: Tensor, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    r = a.recorder
    axes = tuple(range(a.rank)) if axis is None else normalize_axis_tuple(integers(axis), a.rank)
    if len(axes) not in (1, 2) and (ord is not None or axis is not None):
        raise ValueError("a norm is taken over one axis or two")
    x = read_as(r, a, a.dtype if a.dtype.kind == "f" else DTYPES["f64"])
    if ord is None or (len(axes) == 2 and ord in ("fro", "f")):
        value = _euclidean(r, x, axes)
    elif len(axes) == 1 and isinstance(ord, int | float) and x.type.size:
        value = _vector_norm(r, x, ord, axes)
    elif len(axes) == 2 and ord in (1, -1, np.inf, -np.inf) and x.type.size:
        summed, compared = axes if abs(ord) == 1 else axes[::-1]
        sums = r.add(Reduce("add", (summed,)), r.apply("absolute", x))
        value = r.add(Reduce("maximum" if ord > 0 else "minimum", (compared,)), sums)
    else:
        return call_host("numpy.linalg.norm", r, a, ord, axis, keepdims)
    shape = value.type.shape if keepdims else tuple(n for i, n in enumerate(a.shape) if i not in axes)
    return Tensor.fresh(r, r.add(Reshape(shape), value), like=[a])


def _euclidean(r: Recorder, x: Op, axes: tuple[int, ...]) -> Op:
    return r.apply("sqrt", r.add(Reduce("add", tuple(sorted(axes))), r.apply("multiply", x, x)))


def _vector_norm(r: Recorder, x: Op, ord: float, axes: tuple[int, ...]) -> Op:
    if ord == 2:
        return _euclidean(r, x, axes)
    if ord == 0:
        return r.add(Reduce("add", axes), r.cast(r.apply("not_equal", x, 0), x.type.dtype))
    if function := {1: "add", np.inf: "maximum", -np.inf: "minimum"}.get(ord):
        return r.add(Reduce(function, axes), r.apply("absolute", x))
    return r.apply("power", r.add(Reduce("add", axes), r.apply("power", r.apply("absolute", x), ord)), 1 / ord)


@rule(np.linalg.matrix_norm)
def matrix_norm(a: Tensor, *, keepdims: bool = False, ord: Any = "fro") -> Any:
    return norm(a, ord, (-2, -1), keepdims)


@rule(np.linalg.vector_norm)
def vector_norm(a: Tensor, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Tensor:
    r = a.recorder
    axes = tuple(range(a.rank) if axis is None else sorted(normalize_axis_tuple(integers(axis), a.rank)))
    value = _vector_norm(r, read_as(r, a, a.dtype if a.dtype.kind == "f" else DTYPES["f64"]), ord, axes)
    shape = value.type.shape if keepdims else tuple(n for i, n in enumerate(a.shape) if i not in axes)
    return Tensor.fresh(r, r.add(Reshape(shape), value), like=[a])


@rule("scipy.linalg.norm", takes_recorder=True)
def scipy_norm(
    r: Recorder, a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True
) -> Any:
    """NumPy's norm, except that BLAS and LAPACK compute some of those of a whole array, and return a Python float."""
    a = as_tensor(r, a)
    if check_finite:
        require_finite(r, a)
    is_whole = a.type.size and a.dtype.kind == "f" and axis is None and not keepdims
    if not is_whole or (a.rank, ord) not in ((1, None), (1, 2), (2, 1), (2, np.inf)):
        return norm(a, ord, axis, keepdims)
    value = _scaled_length(r, a.read()) if a.rank == 1 else norm(a, ord).read()
    return Tensor.fresh(r, r.cast(value, DTYPES["f64"]), form=Form.NUMBER)


def _scaled_length(r: Recorder, x: Op) -> Op:
    """As BLAS's `nrm2`, which neither overflows nor underflows in the squares."""
    limits = np.finfo(x.type.dtype)
    largest = r.add(Reduce("maximum", (0,)), r.apply("absolute", x))
    scale = r.apply("minimum", r.apply("maximum", largest, float(limits.tiny)), float(limits.max))
    return r.add(Reshape(()), r.apply("multiply", scale, _euclidean(r, r.apply("divide", x, scale), (0,))))
