"""Estimates, in one run, how sensitive a program's outputs are to the error of each site (matrix product).

The program runs with its sites at a lower precision, and with the error model of the guard (the run-time error check)
compiled in. That model propagates each product's error to the outputs, which gives the site's *gain*: the outputs'
relative error divided by the site's. The search uses gains to skip precisions that are far over the budget, and to
avoid measuring many sites one by one. A *silent* site has no effect on any sample's outputs.
"""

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
    """The sensitivity of each site. Both fields identify a site by `Site.key`, which is the same in every graph."""

    #: Each site's gain. A site that the model cannot follow, such as one inside a loop, is absent.
    gains: Mapping[str, float]
    #: The sites whose values have no effect on any sample.
    silent: frozenset[str]


def rate_sites(
    groups: Mapping[Graph, Sequence[Sample]], plan: Plan, context: Environment, checkpoint: Callable[[], None]
) -> Ratings:
    """Returns the gains of the sites that `plan` runs at a lower precision, and which of these sites are silent.

    `groups` has the samples of each graph. A graph's later samples run only while some site has shown no effect.
    """
    # `lowered` collects the sites that ran at a lower precision, and `active` the sites that affect some output.
    gains, lowered, active = dict[str, float](), set[str](), set[str]()
    for graph, samples in groups.items():
        keys = {vars(op.operator)["id"]: site.key for site in context.analysis(sites, graph) for op in site.executions}
        active_here, candidate = set[str](), Candidate(graph, plan, context, lenient=True)
        for sample in samples:
            checkpoint()
            outputs, observation = candidate.run(sample.arrays, 0, Tolerance())
            assert observation
            for key, gain in _gains(observation, keys, sample, outputs).items():
                gains[key] = max(gain, gains.get(key, 0))
            del outputs
            lowered.update(keys[id] for id in observation.products)
            active_here.update(keys[id] for id in observation.effective_products)
            if lowered <= active | active_here:
                break
        # The model counts a site as active even if an index or a maximum never picks its result, so test for that.
        active |= active_here - never_picked(graph, samples, plan, active_here - active, context, checkpoint)
    silent = frozenset(lowered - active)
    return Ratings({key: gain for key, gain in gains.items() if key not in silent}, silent)


def _gains(
    observation: Observation, keys: Mapping[str, str], sample: Sample, outputs: Sequence[Array]
) -> dict[str, float]:
    """Returns each site's gain in one run. `keys` maps a product's id to its site's key.

    The model does not see errors that cancel, so its gains are scaled down if the run had less error than predicted.
    """
    predicted = math.hypot(*observation.relative)
    measured = math.hypot(*map(relative_error, sample.reference, outputs))
    if not (0 < predicted < math.inf and measured < math.inf):
        return {}
    # The square root turns a root sum of squares over the outputs into their root mean square.
    scale = min(measured / predicted, 1) / math.sqrt(len(outputs))
    executions = defaultdict(list)
    for id in observation.products:
        executions[keys[id]].append(observation.gains.get(id, math.nan))
    return {key: gain for key, each in executions.items() if math.isfinite(gain := scale * math.hypot(*each))}
