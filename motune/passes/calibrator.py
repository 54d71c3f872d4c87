"""The Calibrator runs the settled plan on the samples, and sets the guard's limits by what it finds."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from motune.errors import CheckError
from motune.guard.calibration import Allowance, Evidence, argument_ranges, calibrated
from motune.guard.limits import Guard
from motune.guard.observation import Tolerance
from motune.guard.ties import within_reach
from motune.ir.graph import Graph
from motune.passes.context import Context
from motune.passes.finalizer import is_narrowed, lowered_products
from motune.passes.manager import Pass, register
from motune.search.candidates import Candidate
from motune.search.metrics import Sample, relative_error


@register
@dataclass(frozen=True)
class Calibrator(Pass):
    """Adds a guard to `context.plan`, from all the samples. The graph is unchanged."""

    name = "calibrate"
    #: The one that the Adjuster had. Without it, a call may have twice the samples' errors.
    budget: float = 0.0

    def run(self, graph: Graph, context: Context) -> Graph:
        plan, samples = context.plan, [(x.graph or graph, x) for x in (*context.samples, *context.holdout)]
        if plan.ranges is not None:
            # An integer-only program has its limits already: the ranges.
            context.plan = replace(plan, guard=Guard())
        elif is_narrowed(plan) or any(lowered_products(each, plan) for each in dict(samples)):
            allowance = self._allowance(context)
            ranges = argument_ranges((each, sample.arrays) for each, sample in samples) if is_narrowed(plan) else ()
            evidence = [*_evidence(samples, allowance.tolerance, context)]
            context.plan = replace(plan, guard=calibrated(evidence, allowance, ranges))
        return graph

    def _allowance(self, context: Context) -> Allowance:
        findings, metric = context.findings, context.metric
        if not (findings and self.budget):
            return Allowance(Tolerance(), 1.0, {})
        error = max(findings.error, findings.holdout_error or 0)
        room = (self.budget / error) ** (metric.power / 2) if error > 0 else math.inf
        return Allowance(metric.tolerance(self.budget), room, findings.assumed)


def _evidence(samples: Sequence[tuple[Graph, Sample]], tolerance: Tolerance, context: Context) -> Iterator[Evidence]:
    for graph in dict(samples):
        candidate, metric = Candidate(graph, context.plan, context, within_reach), context.metric
        for turn, sample in enumerate(sample for each, sample in samples if each is graph):
            # Levels that were given, and not searched for, can fail a check.
            with contextlib.suppress(CheckError):
                outputs, observation = candidate.run(sample.arrays, turn, tolerance)
                assert observation
                relative = [*map(relative_error, sample.reference, outputs)]
                scores = [] if tolerance.floats is None else metric.scores(sample, outputs)
                yield Evidence(graph, observation, relative, [metric.tolerance(x.error).floats or 0 for x in scores])
