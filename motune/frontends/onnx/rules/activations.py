"""Activation functions."""

from __future__ import annotations

import math

from motune.frontends.onnx.rules.elementwise import clip
from motune.frontends.onnx.rules.table import rule
from motune.frontends.onnx.values import Emitter, Value
from motune.ir.ops.core import require


@rule("Relu")
def relu(e: Emitter, x: Value) -> Value:
    return e.apply("maximum", x, 0)


@rule("LeakyRelu", "PRelu")
def leaky_relu(e: Emitter, x: Value, alpha: Value | float = 0.01) -> Value:
    return e.where(x < 0, x * alpha, x)


@rule("ThresholdedRelu")
def thresholded_relu(e: Emitter, x: Value, *, alpha: float = 1.0) -> Value:
    return e.where(x > alpha, x, 0)


@rule("Elu")
def elu(e: Emitter, x: Value, *, alpha: float = 1.0) -> Value:
    return e.where(x < 0, alpha * e.apply("expm1", x), x)


@rule("Selu")
def selu(e: Emitter, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return gamma * elu(e, x, alpha=alpha)


@rule("Celu")
def celu(e: Emitter, x: Value, *, alpha: float = 1.0) -> Value:
    return e.where(x < 0, alpha * e.apply("expm1", x / alpha), x)


@rule("Gelu")
def gelu(e: Emitter, x: Value, *, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"), f"there is no approximation {approximate!r}")
    if approximate == "tanh":
        return 0.5 * x * (1 + e.apply("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))))
    return 0.5 * x * (1 + e.apply("erf", x * math.sqrt(0.5)))


@rule("Sigmoid")
def sigmoid(e: Emitter, x: Value) -> Value:
    return 1 / (1 + e.apply("exp", -x))


@rule("Swish")
def swish(e: Emitter, x: Value, *, alpha: float = 1.0) -> Value:
    return x * sigmoid(e, alpha * x)


@rule("HardSigmoid")
def hard_sigmoid(e: Emitter, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return clip(e, alpha * x + beta, 0, 1)


@rule("HardSwish")
def hard_swish(e: Emitter, x: Value) -> Value:
    return x * hard_sigmoid(e, x, alpha=1 / 6)


@rule("Softplus")
def softplus(e: Emitter, x: Value) -> Value:
    return e.apply("logaddexp", x, 0)


@rule("Softsign")
def softsign(e: Emitter, x: Value) -> Value:
    return x / (1 + abs(x))


@rule("Mish")
def mish(e: Emitter, x: Value) -> Value:
    return x * e.apply("tanh", softplus(e, x))


@rule("Softmax")
def softmax(e: Emitter, x: Value, *, axis: int | None = None) -> Value:
    return softmax_over(e, x, _softmax_axes(e, x, axis))


@rule("LogSoftmax")
def log_softmax(e: Emitter, x: Value, *, axis: int | None = None) -> Value:
    axes = _softmax_axes(e, x, axis)
    shifted = _shifted(x, axes)
    # The peak's term of 1 stays out of the sum, where it would round away a tiny remainder.
    is_peak = e.apply("equal", shifted, 0)
    rest = e.where(is_peak, 0, e.apply("exp", shifted)).reduce("add", axes)
    ties = is_peak.cast(x.dtype).reduce("add", axes) - 1
    return shifted - e.apply("log1p", rest + ties)


def softmax_over(e: Emitter, x: Value, axes: list[int]) -> Value:
    weights = e.apply("exp", _shifted(x, axes))
    return weights / weights.reduce("add", axes)


def _shifted(x: Value, axes: list[int]) -> Value:
    return x - x.reduce("maximum", axes) if x.size else x


def _softmax_axes(e: Emitter, x: Value, axis: int | None) -> list[int]:
    if e.node.version < 13:
        return list(range(x.axis(1 if axis is None else axis), x.rank))
    return [-1 if axis is None else axis]
