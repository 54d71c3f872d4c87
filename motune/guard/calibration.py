"""Sets a guard's limits, by how the model's predictions compare with the errors that the samples really have."""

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

#: A prediction may always be this many times the largest on the samples.
_HEADROOM = 1.5
#: Without a budget in the model's terms it may be this many: the first, or up to the second if the plan has room.
_MARGINS = (2.0, 8.0)
#: Real errors count as at least this share of the predicted ones. What cancels on the samples need not on other calls.
_LEAST_SCALE = 0.3
#: A model that predicts this many times the real errors is blind to something, so the products are watched too.
_BLIND = 30.0
#: The least relative error that a sketch in float32 can show.
RESOLUTION = 2.0**-23
#: Real errors of fewer units in the last place are the program's own, and say nothing of the model.
_OWN_ROUNDING = 16
#: The relative error of a product in a loop may differ by this factor between turns.
_TURNS_SPREAD = 4.0
#: Under float32 storage with no model, each argument stays within this factor of the samples'.
_NARROW_RANGE = 2.0**12


@dataclass(frozen=True)
class Evidence:
    """One sample under the settled plan."""

    graph: Graph
    observation: Observation
    #: By output, the real relative error, and the least tolerance for floats that the metric would accept.
    relative: Sequence[float]
    measured: Sequence[float]


@dataclass(frozen=True)
class Allowance:
    tolerance: Tolerance
    #: The factor by which the plan's errors could grow within the budget.
    room: float
    #: By output, the relative error that silent sites are assumed to add.
    assumed: Mapping[int, float]


def margin_for(room: float) -> float:
    """How many times the samples' readings a call may have, if the plan's errors could grow by this factor."""
    return float(np.clip(room, *_MARGINS))


def calibrated(evidence: Sequence[Evidence], allowance: Allowance, ranges: Iterable[ArgumentRange] = ()) -> Guard:
    """`ranges` are used only if the model fails on a sample."""
    margin = margin_for(allowance.room)
    count = max((len(each.relative) for each in evidence), default=0)
    if not all(each.observation.is_finite for each in evidence):
        return Guard(tuple(_site_limits(evidence, margin)), tuple(ranges), (math.inf,) * count)
    fits = [
        _fit(number, [x for x in evidence if number < len(x.relative)], allowance, margin) for number in range(count)
    ]
    limits, is_blind = tuple(limit for limit, _ in fits), any(is_blind for _, is_blind in fits)
    return Guard(tuple(_site_limits(evidence, margin)), (), limits, allowance.tolerance.is_absolute, is_blind)


def _fit(number: int, evidence: Sequence[Evidence], allowance: Allowance, margin: float) -> tuple[float, bool]:
    """An output's limit, and whether the model is blind to how its error arises."""
    tolerance, relative = allowance.tolerance, [each.observation.relative[number] for each in evidence]
    predicted = [each.observation.errors[number] for each in evidence] if tolerance.is_absolute else relative
    if (dtype := evidence[0].graph.outputs[number].type.dtype).kind not in "fc":
        has_changed = tolerance.others > 0 or any(each.relative[number] for each in evidence)
        return max(math.sqrt(tolerance.others), margin * max(predicted)) if has_changed else 0.0, False

    real = _rms([each.relative[number] for each in evidence])
    is_blind = _rms(relative) > _BLIND * max(real, RESOLUTION)
    if tolerance.floats is None:
        usual = max(math.hypot(max(predicted), allowance.assumed.get(number, 0)), RESOLUTION)
        return usual * (_BLIND if is_blind else margin), is_blind
    measured = _rms([each.measured[number] for each in evidence])
    is_clear = _OWN_ROUNDING * float(np.finfo(dtype).eps) < real and measured < math.inf and any(predicted)
    limit = tolerance.floats / (max(measured / _rms(predicted), _LEAST_SCALE) if is_clear else 1)
    if is_blind and limit < _HEADROOM * max(predicted):
        return _BLIND * max(predicted), True
    return max(limit, _HEADROOM * max(predicted)), False


def _site_limits(evidence: Sequence[Evidence], margin: float) -> Iterator[SiteLimits]:
    readings, depths = defaultdict(list), defaultdict(list)
    found = {graph: sites(graph) for graph in {each.graph for each in evidence}}
    outside = {graph: {*graph.ops} for graph in found}
    for each in evidence:
        for key, op in ((site.key, op) for site in found[each.graph] for op in site.executions):
            pair = each.observation.products.get(vars(op.operator)["id"])
            if pair and op not in outside[each.graph]:
                # The ledger has only the last turn of a loop, and sizes change from turn to turn.
                relative = max(pair[1], RESOLUTION) if pair[0] else math.inf
                readings[key].append(np.array([math.inf, math.inf, relative * _TURNS_SPREAD * margin]))
                depths[key].append(1)
            elif pair:
                # The ledger has the mean over a batch, and a limit is on each of its matrices.
                spread = min(math.sqrt(math.prod(op.type.shape[:-2])), 4)
                size, relative = pair[0], max(pair[1], RESOLUTION)
                readings[key].append(np.array([2 * size, relative * size, relative]) * spread * margin)
                depths[key].append(max(op.operands[0].type.shape[-1], 1))
    for key, rows in readings.items():
        size, error, relative = (x if x > 0 else math.inf for x in np.max(rows, axis=0).tolist())
        yield SiteLimits(key, Readings(size, error, relative, math.inf), (min(depths[key]), max(depths[key])))


def argument_ranges(calls: Iterable[tuple[Graph, Sequence[Array]]]) -> Iterator[ArgumentRange]:
    """Magnitudes within which float32 storage is taken to be safe."""
    peaks = defaultdict(list)
    for graph, arrays in calls:
        for op, array in zip(graph.inputs, arrays, strict=True):
            if op.type.dtype.kind == "f" and array.size:
                sampled = strided_sample(array.shape).evaluate(array)
                peaks[vars(op.operator)["name"]].append((_peak(sampled) * (array.size >= MANY), _peak(array)))
    for name, pairs in peaks.items():
        if np.isfinite(pairs).all():
            yield ArgumentRange(name, min(pairs)[0] / _NARROW_RANGE, max(whole for _, whole in pairs) * _NARROW_RANGE)


def _peak(array: Array) -> float:
    return float(np.maximum(array.max(), -array.min()))


def _rms(values: Sequence[float]) -> float:
    return math.hypot(*values) / math.sqrt(len(values))
