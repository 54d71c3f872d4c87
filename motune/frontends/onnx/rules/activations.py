"""Imports ONNX's activation operators, such as `Relu`, `Gelu` and `Softmax`, as elementwise IR ops and reductions.

`@rule` registers a function for the named operators. It gets the graph builder `e`, and then a node's inputs and
attributes. An input is a `Value` of the graph: arithmetic on it records IR ops, and so does `x.apply(name, ...)`, for
the elementwise function of that name.
"""

from __future__ import annotations

import math

from motune.frontends import decompositions
from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value, where
from motune.ir.ops import require


@rule("Relu")
def relu(e: Importer, x: Value) -> Value:
    return x.apply("maximum", 0)


@rule("LeakyRelu", "PRelu")
def leaky_relu(e: Importer, x: Value, alpha: Value | float = 0.01) -> Value:
    """Imports `LeakyRelu`, whose slope `alpha` is an attribute, and `PRelu`, whose slope is its second input."""
    return where(x < 0, x * alpha, x)


@rule("ThresholdedRelu")
def thresholded_relu(e: Importer, x: Value, *, alpha: float = 1.0) -> Value:
    return where(x > alpha, x, 0)


@rule("Elu")
def elu(e: Importer, x: Value, *, alpha: float = 1.0) -> Value:
    return where(x < 0, alpha * x.apply("expm1"), x)


@rule("Selu")
def selu(e: Importer, x: Value, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323) -> Value:
    return gamma * elu(e, x, alpha=alpha)


@rule("Celu")
def celu(e: Importer, x: Value, *, alpha: float = 1.0) -> Value:
    return where(x < 0, alpha * (x / alpha).apply("expm1"), x)


@rule("Gelu")
def gelu(e: Importer, x: Value, *, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"), f"there is no approximation {approximate!r}")
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * (x * x * x))).apply("tanh"))
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).apply("erf"))


@rule("Sigmoid")
def sigmoid(e: Importer, x: Value) -> Value:
    return decompositions.sigmoid(x)


@rule("Swish")
def swish(e: Importer, x: Value, *, alpha: float = 1.0) -> Value:
    return x * sigmoid(e, alpha * x)


@rule("HardSigmoid")
def hard_sigmoid(e: Importer, x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return decompositions.clip(alpha * x + beta, 0, 1)


@rule("HardSwish")
def hard_swish(e: Importer, x: Value) -> Value:
    return x * hard_sigmoid(e, x, alpha=1 / 6)


@rule("Softplus")
def softplus(e: Importer, x: Value) -> Value:
    return x.apply("logaddexp", 0)


@rule("Softsign")
def softsign(e: Importer, x: Value) -> Value:
    return x / (1 + abs(x))


@rule("Mish")
def mish(e: Importer, x: Value) -> Value:
    return x * softplus(e, x).apply("tanh")


@rule("Softmax")
def softmax(e: Importer, x: Value, *, axis: int | None = None) -> Value:
    return decompositions.softmax(x, _softmax_axes(e, x, axis))


@rule("LogSoftmax")
def log_softmax(e: Importer, x: Value, *, axis: int | None = None) -> Value:
    # `keeps_remainder` computes the logarithm with `log1p`, so that tiny terms survive, as ONNX's tests require.
    return decompositions.log_softmax(x, _softmax_axes(e, x, axis), keeps_remainder=True)


def _softmax_axes(e: Importer, x: Value, axis: int | None) -> list[int]:
    """Returns the axes that a softmax normalises over: `axis` alone, or before opset 13 all axes from `axis` on."""
    if e.node.version < 13:
        return list(range(x.axis(1 if axis is None else axis), x.rank))
    return [-1 if axis is None else axis]
