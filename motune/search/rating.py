"""Rates all sites in one run: the guard's error model says how much of each one's error reaches the outputs."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from motune.guard.observation import Observation, Tolerance
from motune.ir.analysis.sites import sites
from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.ir.types import Array
from motune.search.candidates import Candidate
from motune.search.environment import Environment
from motune.search.metrics import Sample, relative_error
from motune.search.silence import never_picked


@dataclass(frozen=True)
class Ratings:
    """Both go by the sites' keys."""

    #: The outputs' relative error over the site's own. A site that the model cannot follow, as in a loop, has none.
    gains: Mapping[str, float]
    #: The sites whose values have no effect on any sample.
    silent: frozenset[str]


def rate_sites(
    groups: Mapping[Graph, Sequence[Sample]], plan: Plan, context: Environment, checkpoint: Callable[[], None]
) -> Ratings:
    """Rates the sites that a plan lowers. Samples after a signature's first run only while some site is silent."""
    gains, watched, heard = dict[str, float](), set[str](), set[str]()
    for graph, samples in groups.items():
        keys = {vars(op.operator)["id"]: site.key for site in context.analysis(sites, graph) for op in site.executions}
        here, candidate = set[str](), Candidate(graph, plan, context, lenient=True)
        for sample in samples:
            checkpoint()
            outputs, observation = candidate.run(sample.arrays, 0, Tolerance())
            assert observation
            for key, gain in _gains(observation, keys, sample, outputs).items():
                gains[key] = max(gain, gains.get(key, 0))
            del outputs
            watched.update(keys[id] for id in observation.products)
            here.update(keys[id] for id in observation.heard)
            if watched <= heard | here:
                break
        heard |= here - never_picked(graph, samples, plan, here - heard, context, checkpoint)
    silent = frozenset(watched - heard)
    return Ratings({key: gain for key, gain in gains.items() if key not in silent}, silent)


def _gains(
    observation: Observation, keys: Mapping[str, str], sample: Sample, outputs: Sequence[Array]
) -> dict[str, float]:
    """The model is blind to errors that cancel, so its gains are scaled down if the run had less than it predicts."""
    predicted = math.hypot(*observation.relative)
    measured = math.hypot(*map(relative_error, sample.reference, outputs))
    if not (0 < predicted < math.inf and measured < math.inf):
        return {}
    scale = min(measured / predicted, 1) / math.sqrt(len(outputs))
    executions = defaultdict(list)
    for id in observation.products:
        executions[keys[id]].append(observation.gains.get(id, math.nan))
    return {key: gain for key, each in executions.items() if math.isfinite(gain := scale * math.hypot(*each))}
