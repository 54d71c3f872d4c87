"""The `calibrate` pass runs the samples under a graph's plan, and sets the guard's limits from what it measures.

The *plan* holds the precision chosen for each matrix product. The *guard* is the run-time check that predicts a call's
errors, and falls back to full precision if they exceed those limits. The pass runs after `adjust`, before the plan is
applied to the ops. `guard/calibration.py` has the formulas.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from motune.errors import ArgumentError, CheckError
from motune.guard.calibration import Allowance, Evidence, argument_ranges, calibrated
from motune.guard.observation import Tolerance
from motune.ir.analysis.sites import level_of, planned_levels
from motune.ir.graph import Graph
from motune.ir.plan import APPLIED, SCHEDULE, Guard, Plan
from motune.passes.manager import Context, Pass, register
from motune.search.candidates import Candidate
from motune.search.metrics import Sample, relative_error


@register
@dataclass(frozen=True)
class Calibrator(Pass):
    """Adds a guard to the graph's plan, if the plan lowers any precision. It uses the held-out samples too."""

    name = "calibrate"
    requires = ("mark",)
    #: The error budget that `adjust` searched under. With 0, the limits allow twice the largest errors on the samples.
    budget: float = 0.0

    def run(self, graph: Graph, context: Context) -> Graph:
        # Each sample is paired with its graph, which differs from `graph` if, say, the sample's shapes do. So
        # `dict(samples)` iterates over the distinct graphs.
        plan, samples = graph.plan, [(x.graph or graph, x) for x in (*context.samples, *context.holdout)]
        if plan.of_kind(APPLIED):
            raise ArgumentError(
                "calibrate needs a plan that is yet to be applied; run it before apply-levels and narrow"
            )
        levels = (pair for each in dict(samples) for pair in planned_levels(each, plan).items())
        if plan.ranges is not None:
            # An integer-only program already has its limits: the calibrated ranges of its tensors.
            plan = replace(plan, guard=Guard())
        # Precision is lowered by storing float64 values in float32, by running a loop's first iterations at a lower
        # precision (a schedule), or by changing a product's precision level.
        elif plan.is_narrowed or plan.of_kind(SCHEDULE) or any(level != level_of(op) for op, level in levels):
            allowance = self._allowance(context)
            ranges = argument_ranges((each, sample.arrays) for each, sample in samples) if plan.is_narrowed else ()
            evidence = [*_evidence(samples, plan, allowance.tolerance, context)]
            plan = replace(plan, guard=calibrated(evidence, allowance, ranges))
        return replace(graph, plan=plan)

    def _allowance(self, context: Context) -> Allowance:
        """Returns the error tolerance and the plan's headroom, or defaults if there was no search under a budget.

        The headroom is the factor by which the plan's errors could grow within the budget. Its default is 1.
        """
        findings, metric = context.findings, context.metric
        if not (findings and self.budget):
            return Allowance(Tolerance(), 1.0, {})
        return Allowance(metric.tolerance(self.budget), findings.headroom(self.budget), findings.assumed)


def _evidence(
    samples: Sequence[tuple[Graph, Sample]], plan: Plan, tolerance: Tolerance, context: Context
) -> Iterator[Evidence]:
    """Runs each sample under the plan, and yields its predicted and real errors.

    A sample on which the program fails a run-time check is skipped.
    """
    for graph in dict(samples):
        candidate, metric = Candidate(graph, plan, context, as_guard=True), context.metric
        for call_index, sample in enumerate(sample for each, sample in samples if each is graph):
            # Levels that the user gave, and that no search has verified, can make the program fail a check.
            with contextlib.suppress(CheckError):
                outputs, observation = candidate.run(sample.arrays, call_index, tolerance)
                assert observation
                relative = [*map(relative_error, sample.reference, outputs)]
                scores = [] if tolerance.floats is None else metric.scores(sample, outputs)
                yield Evidence(graph, observation, relative, [metric.tolerance(x.error).floats or 0 for x in scores])
