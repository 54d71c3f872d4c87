"""Tracing rules for the `scipy.special` functions that neural networks and likelihoods use.

They record `erf`, `expit`, `log_expit`, `softmax`, `log_softmax` and `logsumexp` as elementwise IR operators and
reductions. SciPy is optional, so each rule is registered under its function's name. A `Tensor` is a traced array as the
user's code sees it, and `read_as` gives its contents as a `Value` of the graph. A `Reduction` resolves a call's `axis`
and `keepdims`, and its `fold` reduces over those axes.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

from motune.frontends import decompositions
from motune.frontends.numpy.rules.operands import deliver, read_as
from motune.frontends.numpy.rules.reductions import Reduction, float_dtype
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Tensor
from motune.ir.builder import Value, where

_FORMULAS: dict[str, Callable[[Value], Value]] = {
    "erf": lambda x: x.apply("erf"),
    "expit": decompositions.sigmoid,
    "log_expit": lambda x: -x.coerce(0).apply("logaddexp", -x),
}


def _apply(name: str, x: Tensor, out: Any = None) -> Tensor:
    """Traces the ufunc with this name in `_FORMULAS`, in the dtype that SciPy would use."""
    # SciPy's ufuncs differ in how they promote small integers, so the real ufunc is asked for the dtype. The user's
    # code has already imported `scipy.special`.
    dtype = getattr(importlib.import_module("scipy.special"), name).resolve_dtypes((x.dtype, None))[0]
    return deliver(_FORMULAS[name](read_as(x.recorder, x, dtype)), out, like=[x])


for _name in _FORMULAS:
    rule(f"scipy.special.{_name}")(functools.partial(_apply, _name))


def _over_axes(function: Callable[[Value, Sequence[int]], Value], x: Tensor, axis: Any = None) -> Tensor:
    """Traces `softmax` or `log_softmax`, by applying `function` over the axes that `axis` names."""
    value = function(read_as(x.recorder, x, float_dtype(x)), Reduction(x, axis, keepdims=True).axes)
    return Tensor.fresh(value, [x])


rule("scipy.special.softmax")(functools.partial(_over_axes, decompositions.softmax))
rule("scipy.special.log_softmax")(functools.partial(_over_axes, decompositions.log_softmax))


@rule("scipy.special.logsumexp")
def logsumexp(a: Tensor, axis: Any = None, *, keepdims: bool = False) -> Tensor:
    """Traces `logsumexp` as `peak + log(peaks) + log1p(rest / peaks)`, which is also SciPy's formula.

    `peak` is the largest element, `peaks` is how many elements equal it, and `rest` is the sum of `exp(x - peak)` over
    the other elements. Leaving the largest terms out of that sum keeps tiny terms from being rounded away.
    """
    reduction, x = Reduction(a, axis, keepdims), read_as(a.recorder, a, float_dtype(a))
    peak = reduction.fold("maximum", x)
    is_peak = x.apply("equal", peak)
    peaks = reduction.fold("add", is_peak.cast(x.dtype))
    rest = reduction.fold("add", where(is_peak, 0, (x - peak).apply("exp")))
    return reduction.result((rest / peaks).apply("log1p") + peaks.apply("log") + peak)
