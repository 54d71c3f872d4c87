"""Imports ONNX's normalisation layers, in inference mode, as reductions and elementwise IR ops.

Each function under `@rule` gets the graph builder `e`, and then a node's inputs and attributes. Channels are on axis 1.
An input is a `Value` of the graph, whose arithmetic records IR ops. A `Value` is always truthy, so `if bias` tests only
for None. `stash_type` is ONNX's number for the type in which the statistics are kept, and 1 is float32.
"""

from __future__ import annotations

from collections.abc import Sequence

from motune.frontends.decompositions import mean, norm, pad
from motune.frontends.onnx.builder import Importer
from motune.frontends.onnx.model import ELEMENT_TYPES
from motune.frontends.onnx.rules.table import rule
from motune.ir.builder import Value, where
from motune.ir.ops import Windows, require


@rule("LayerNormalization")
def layer_norm(
    e: Importer,
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> list[Value]:
    """Returns the normalised tensor, the mean and the inverse standard deviation.

    The statistics are computed in the type of `x`, which is never narrower than float32, and then cast to `stash_type`.
    """
    normal, centre, deviation = _standardised(x, range(x.axis(axis), x.rank), epsilon)
    statistics = [each.cast(ELEMENT_TYPES[stash_type]) for each in (centre, 1 / deviation)]
    return [normal * scale + bias if bias else normal * scale, *statistics]


@rule("RMSNormalization")
def rms_norm(
    e: Importer, x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return (x / _root_mean_square(x, range(x.axis(axis), x.rank), epsilon)).cast(scale.dtype) * scale


@rule("BatchNormalization")
def batch_norm(
    e: Importer,
    x: Value,
    scale: Value,
    bias: Value,
    centre: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Value:
    require(not training_mode, "training mode is not supported; call model.eval() before the export")
    factor = _per_channel(scale, x) / (_per_channel(variance, x) + epsilon).apply("sqrt")
    return (x - _per_channel(centre, x)) * factor + _per_channel(bias, x)


@rule("InstanceNormalization")
def instance_norm(e: Importer, x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    normal, _, _ = _standardised(x, range(2, x.rank), epsilon)
    return normal * _per_channel(scale, x) + _per_channel(bias, x)


@rule("GroupNormalization")
def group_norm(
    e: Importer, x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    batch, channels, *space = x.shape
    groups = x.reshape((batch, num_groups, channels // num_groups, *space))
    normal, _, _ = _standardised(groups, range(2, groups.rank), epsilon)
    # Before opset 21 there is a scale for each group, and from opset 21 on a scale for each channel. This shape suits
    # both.
    shape = (num_groups, scale.size // num_groups, *[1] * len(space))
    return (normal * scale.reshape(shape) + bias.reshape(shape)).reshape(x.shape)


@rule("LpNormalization")
def unit_length(e: Importer, x: Value, *, axis: int = -1, p: int = 2) -> Value:
    """Divides `x` by its p-norm along `axis`. A vector of zeros stays as it is."""
    require(p in (1, 2), f"p is {p}, and must be 1 or 2")
    length = norm(x, p, [axis])
    return x / where(length.apply("equal", 0), 1, length)


@rule("LRN")
def local_response_norm(
    e: Importer, x: Value, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    """Returns `x / (bias + alpha / size * s) ** beta`, where s sums the squares over `size` neighbouring channels."""
    x, others = x.move_axis(1, -1), [0] * (x.rank - 1)
    # `Windows` is a sliding-window view, which puts the elements of each window on a new last axis.
    windows = pad(x * x, [*others, (size - 1) // 2], [*others, size // 2], 0).then(Windows(x.rank - 1, size))
    sums = windows.reduce("add", [-1]).squeeze([-1])
    return (x / (bias + alpha / size * sums).apply("power", beta)).move_axis(-1, 1)


def _standardised(x: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """Returns `x` normalised to mean 0 and variance 1 over `axes`, then its mean and its standard deviation."""
    centre = mean(x, axes)
    centred = x - centre
    deviation = _root_mean_square(centred, axes, epsilon)
    return centred / deviation, centre, deviation


def _root_mean_square(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return (mean(x * x, axes) + epsilon).apply("sqrt")


def _per_channel(vector: Value, x: Value) -> Value:
    """Returns a vector in the dtype of `x`, shaped to broadcast along its channel axis."""
    return vector.cast(x.dtype).reshape((vector.size, *[1] * (x.rank - 2)))
