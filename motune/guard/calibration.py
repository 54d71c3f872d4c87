"""Computes the limits of the run-time guard, by comparing predicted errors with the real ones on the tuning samples.

The guard's *error model* predicts each output's error during a call, and the call falls back to full precision if a
prediction exceeds its limit. The `calibrate` pass runs the samples under the chosen *plan* (the precision of each
matrix product) and calls `calibrated`. That function also limits the size (root mean square) and the error of each
*site*, the products from one place in the source. The site limits apply where the predictions are unreliable or the
call cannot be restarted.

A *margin* is the factor by which a limit exceeds the largest value seen on the samples.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from motune.guard.arguments import MANY, strided_sample
from motune.guard.observation import Observation, Tolerance
from motune.ir.analysis.sites import sites
from motune.ir.graph import Graph
from motune.ir.plan import ArgumentRange, Guard, SiteLimits
from motune.ir.readings import Readings
from motune.ir.types import Array

#: A float output's limit is at least this many times the largest prediction on the samples.
_LEAST_MARGIN = 1.5
#: The least and the greatest margin, for limits that are not derived from the error budget.
_MARGINS = (2.0, 8.0)
#: Real errors count as at least this share of the predicted errors, since errors that cancel on the samples may not
#: cancel in other calls.
_LEAST_SCALE = 0.3
#: If the model predicts this many times the real errors, it does not capture how they arise, so the site limits are
#: checked as well.
_OVERESTIMATE = 30.0
#: The least relative error that a product's run-time error measurement can resolve in float32.
RESOLUTION = 2.0**-23
#: A real error below this many units in the last place is the program's own rounding, and says nothing of the model.
_OWN_ROUNDING = 16
#: The relative error of a product in a loop may differ by this factor between iterations.
_ITERATION_SPREAD = 4.0
#: If a float64 program is stored in float32 and the error model is unusable, each argument's magnitude must stay within
#: this factor of its magnitudes in the samples.
_NARROW_RANGE = 2.0**12


@dataclass(frozen=True)
class Evidence:
    """The predicted and the real errors of one sample, run under the chosen plan."""

    graph: Graph
    #: The error model's predictions, and each product's measured size and error.
    observation: Observation
    #: The real relative error of each output.
    relative: Sequence[float]
    #: The real error of each output under the user's metric, converted to the units of `Tolerance.floats`. It is empty
    #: if `Tolerance.floats` is None.
    measured: Sequence[float]


@dataclass(frozen=True)
class Allowance:
    """The user's error budget, and what the search found about how much of it the plan uses."""

    #: The budget in the model's units: `floats` is the allowed root mean square error (None if the metric has no such
    #: form), and `others` is the share of an integer or bool output's entries that may change.
    tolerance: Tolerance
    #: The factor by which the plan's errors could grow within the budget.
    headroom: float
    #: Maps an output's index to the relative error that the search assumed for sites with no effect on any sample.
    assumed: Mapping[int, float]


def margin_for(headroom: float) -> float:
    """Returns the factor by which a call's measurements may exceed the samples'.

    `headroom` is the factor by which the plan's errors could grow and stay within the budget.
    """
    return float(np.clip(headroom, *_MARGINS))


def calibrated(evidence: Sequence[Evidence], allowance: Allowance, ranges: Iterable[ArgumentRange] = ()) -> Guard:
    """Returns the guard's limits for each output and each site.

    If the error model gave a non-finite value on any sample, the outputs get no limits, and the guard relies on the
    site limits and on the argument `ranges` instead. Otherwise `ranges` is unused.
    """
    margin = margin_for(allowance.headroom)
    count = max((len(each.relative) for each in evidence), default=0)
    if not all(each.observation.is_finite for each in evidence):
        return Guard(tuple(_site_limits(evidence, margin)), tuple(ranges), (math.inf,) * count)
    fits = [
        _output_limit(number, [x for x in evidence if number < len(x.relative)], allowance, margin)
        for number in range(count)
    ]
    limits, overestimates = tuple(limit for limit, _ in fits), any(overestimates for _, overestimates in fits)
    # There are no argument ranges, and the last field turns the site limits on for every call.
    return Guard(tuple(_site_limits(evidence, margin)), (), limits, allowance.tolerance.is_absolute, overestimates)


def _output_limit(number: int, evidence: Sequence[Evidence], allowance: Allowance, margin: float) -> tuple[float, bool]:
    """Returns the limit for output `number`, and whether the model overestimates its error too much to be trusted.

    For a float output, the limit is the tolerance, corrected by the ratio of real to predicted errors. If the metric
    gives no tolerance, the limit is a multiple of the largest prediction. An integer or bool output that must be exact
    gets the limit 0.
    """
    tolerance, relative = allowance.tolerance, [each.observation.relative[number] for each in evidence]
    predicted = [each.observation.errors[number] for each in evidence] if tolerance.is_absolute else relative
    if (dtype := evidence[0].graph.outputs[number].type.dtype).kind not in "fc":
        # The predicted error of a non-float is the square root of the share of its entries that change.
        has_changed = tolerance.others > 0 or any(each.relative[number] for each in evidence)
        return max(math.sqrt(tolerance.others), margin * max(predicted)) if has_changed else 0.0, False

    real = _rms([each.relative[number] for each in evidence])
    overestimates = _rms(relative) > _OVERESTIMATE * max(real, RESOLUTION)
    if tolerance.floats is None:
        usual = max(math.hypot(max(predicted), allowance.assumed.get(number, 0)), RESOLUTION)
        return usual * (_OVERESTIMATE if overestimates else margin), overestimates
    measured = _rms([each.measured[number] for each in evidence])
    # The ratio of real to predicted errors means something only if the real errors are finite and above rounding noise,
    # and some prediction is not 0.
    is_comparable = _OWN_ROUNDING * float(np.finfo(dtype).eps) < real and measured < math.inf and any(predicted)
    limit = tolerance.floats / (max(measured / _rms(predicted), _LEAST_SCALE) if is_comparable else 1)
    # An overestimate matters only if it would make the samples themselves reach, or nearly reach, the limit.
    if overestimates and limit < _LEAST_MARGIN * max(predicted):
        return _OVERESTIMATE * max(predicted), True
    return max(limit, _LEAST_MARGIN * max(predicted)), False


def _site_limits(evidence: Sequence[Evidence], margin: float) -> Iterator[SiteLimits]:
    """Yields the limits on each site's size, error and relative error: the largest on the samples, times a margin.

    Only sites whose precision the plan lowers are measured, and so get limits.
    """
    # By site key: a row of the three limits for each measured product, and that product's inner dimension K.
    readings, depths = defaultdict(list), defaultdict(list)
    found = {graph: sites(graph) for graph in {each.graph for each in evidence}}
    # The ops of each graph that are outside all loops and branches.
    outside = {graph: {*graph.ops} for graph in found}
    for each in evidence:
        for key, op in ((site.key, op) for site in found[each.graph] for op in site.executions):
            # The pair is the product's size and its relative error.
            pair = each.observation.products.get(vars(op.operator)["id"])
            if pair and op not in outside[each.graph]:
                # Only a loop's last iteration is recorded, and sizes change between iterations, so only the relative
                # error gets a limit.
                relative = max(pair[1], RESOLUTION) if pair[0] else math.inf
                readings[key].append(np.array([math.inf, math.inf, relative * _ITERATION_SPREAD * margin]))
                depths[key].append(1)
            elif pair:
                # The recorded value is a mean over the batch, but the limit applies to each matrix in it.
                spread = min(math.sqrt(math.prod(op.type.shape[:-2])), 4)
                size, relative = pair[0], max(pair[1], RESOLUTION)
                readings[key].append(np.array([2 * size, relative * size, relative]) * spread * margin)
                depths[key].append(max(op.operands[0].type.shape[-1], 1))
    for key, rows in readings.items():
        size, error, relative = (x if x > 0 else math.inf for x in np.max(rows, axis=0).tolist())
        # The fourth reading, `residual`, gets no limit.
        yield SiteLimits(key, Readings(size, error, relative, math.inf), (min(depths[key]), max(depths[key])))


def argument_ranges(calls: Iterable[tuple[Graph, Sequence[Array]]]) -> Iterator[ArgumentRange]:
    """Yields, for each float argument, the range of peak magnitudes in which float32 storage is taken to be safe."""
    peaks = defaultdict(list)
    for graph, arrays in calls:
        for op, array in zip(graph.inputs, arrays, strict=True):
            if op.type.dtype.kind == "f" and array.size:
                sampled = strided_sample(array.shape).evaluate(array)
                # The lower limit comes from the elements that the run-time check samples, and is 0 for a small array.
                # The upper limit comes from the whole array.
                peaks[vars(op.operator)["name"]].append((_peak(sampled) * (array.size >= MANY), _peak(array)))
    for name, pairs in peaks.items():
        if np.isfinite(pairs).all():
            yield ArgumentRange(name, min(pairs)[0] / _NARROW_RANGE, max(whole for _, whole in pairs) * _NARROW_RANGE)


def _peak(array: Array) -> float:
    return float(np.maximum(array.max(), -array.min()))


def _rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))
