"""The functions of `scipy.special` that networks and likelihoods use."""

from __future__ import annotations

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

from motune.frontends.numpy.recorder import Recorder
from motune.frontends.numpy.rules.operands import deliver, read_as
from motune.frontends.numpy.rules.reductions import Reduction, float_dtype
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Tensor
from motune.ir.graph import Op
from motune.ir.ops.core import Select

_FORMULAS: dict[str, Callable[[Recorder, Op], Op]] = {
    "erf": lambda r, x: r.apply("erf", x),
    "expit": lambda r, x: r.apply("divide", 1, r.apply("add", 1, r.apply("exp", r.apply("negative", x)))),
    "log_expit": lambda r, x: r.apply("negative", r.apply("logaddexp", 0, r.apply("negative", x))),
}


def _apply(name: str, x: Tensor, out: Any = None) -> Tensor:
    r = x.recorder
    # SciPy's loops differ in what they make of small integers, and whoever got here has imported it.
    dtype = getattr(importlib.import_module("scipy.special"), name).resolve_dtypes((x.dtype, None))[0]
    return deliver(r, _FORMULAS[name](r, read_as(r, x, dtype)), out, like=[x])


for _name in _FORMULAS:
    rule(f"scipy.special.{_name}")(functools.partial(_apply, _name))


def _finite_peak(reduction: Reduction, x: Op) -> Op:
    r, peak = reduction.recorder, reduction.fold("maximum", x)
    is_finite = r.apply("less", r.apply("absolute", peak), math.inf)
    return r.add(Select(), is_finite, peak, r.scalar(0, peak.type.dtype))


@rule("scipy.special.softmax")
def softmax(x: Tensor, axis: Any = None) -> Tensor:
    r, reduction = x.recorder, Reduction(x, axis, keepdims=True)
    value = read_as(r, x, float_dtype(x))
    weights = r.apply("exp", r.apply("subtract", value, reduction.fold("maximum", value)))
    return Tensor.fresh(r, r.apply("divide", weights, reduction.fold("add", weights)), [x])


@rule("scipy.special.log_softmax")
def log_softmax(x: Tensor, axis: Any = None) -> Tensor:
    r, reduction = x.recorder, Reduction(x, axis, keepdims=True)
    value = read_as(r, x, float_dtype(x))
    shifted = r.apply("subtract", value, _finite_peak(reduction, value))
    total = reduction.fold("add", r.apply("exp", shifted))
    return Tensor.fresh(r, r.apply("subtract", shifted, r.apply("log", total)), [x])


@rule("scipy.special.logsumexp")
def logsumexp(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """As in SciPy, the largest terms stay out of the sum, so that `log1p` keeps the digits of the others."""
    r, reduction = a.recorder, Reduction(a, axis, keepdims)
    value = read_as(r, a, float_dtype(a))
    dtype, peak = value.type.dtype, reduction.fold("maximum", value)
    is_peak = r.apply("equal", value, peak)
    peaks = reduction.fold("add", r.cast(is_peak, dtype))
    terms = r.add(Select(), is_peak, r.scalar(0, dtype), r.apply("exp", r.apply("subtract", value, peak)))
    rest = r.apply("log1p", r.apply("divide", reduction.fold("add", terms), peaks))
    return reduction.result(r.apply("add", r.apply("add", rest, r.apply("log", peaks)), peak), None)
