"""The functions of `scipy.special` that networks and likelihoods use."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from motune.frontends import decompositions
from motune.frontends.numpy.recorder import Recorder
from motune.frontends.numpy.rules.operands import deliver, read_as, value_of
from motune.frontends.numpy.rules.reductions import Reduction, float_dtype
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Tensor
from motune.ir.builder import Value
from motune.ir.graph import Op
from motune.ir.ops import Select

_FORMULAS: dict[str, Callable[[Recorder, Op], Op]] = {
    "erf": lambda r, x: r.apply("erf", x),
    "expit": lambda r, x: decompositions.sigmoid(Value(r, x)).op,
    "log_expit": lambda r, x: r.apply("negative", r.apply("logaddexp", 0, r.apply("negative", x))),
}


def _apply(name: str, x: Tensor, out: Any = None) -> Tensor:
    r = x.recorder
    # SciPy's loops differ in what they make of small integers, and whoever got here has imported it.
    dtype = getattr(importlib.import_module("scipy.special"), name).resolve_dtypes((x.dtype, None))[0]
    return deliver(r, _FORMULAS[name](r, read_as(r, x, dtype)), out, like=[x])


for _name in _FORMULAS:
    rule(f"scipy.special.{_name}")(functools.partial(_apply, _name))


def _over_axes(function: Callable[[Value, Sequence[int]], Value], x: Tensor, axis: Any = None) -> Tensor:
    value = function(value_of(x.recorder, x, float_dtype(x)), Reduction(x, axis, keepdims=True).axes)
    return Tensor.fresh(x.recorder, value.op, [x])


rule("scipy.special.softmax")(functools.partial(_over_axes, decompositions.softmax))
rule("scipy.special.log_softmax")(functools.partial(_over_axes, decompositions.log_softmax))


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
