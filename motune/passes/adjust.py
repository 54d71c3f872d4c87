"""The `adjust` pass, or Adjuster, searches for the fastest plan whose error on the samples is within the budget.

A *plan* gives a precision *level*, such as int8, to each *site* (the matrix products from one place in the source). The
pass changes no op, and only attaches the plan to the graph. The search and the checks of its result are in
`search/attempt.py`, and this file supplies the parts that are specific to a graph.

A *decision* is one thing for the search to choose: a site's level, or whether a float64 program stores its values in
float32. A *setting* is a tuple with the index of one choice for each decision, where index 0 is the most accurate. A
*trial* is a setting with its measured errors. The *holdout* samples only check the result.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.passes.integerize import calibrate
from motune.passes.manager import Context, Pass, register
from motune.search.attempt import Attempt, Goal, search_with_holdout
from motune.search.corrections import Corrections
from motune.search.decisions import level_decisions, storage_decision
from motune.search.evaluator import Errors, Setting
from motune.search.findings import Ending, Findings
from motune.search.integers import IntegerEvaluator
from motune.search.measured import MeasuredEvaluator
from motune.search.metrics import Sample
from motune.search.parallel import ParallelVerifier
from motune.search.state import Search, Trial
from motune.search.unread import limit_unread_sites

#: Timing the chosen plan, calibrating its guard and compiling it take about as long as verifying it this many times.
_CLOSING_RUNS = 4
#: What the report says of a site whose error the samples cannot show.
_NO_EFFECT_NOTE = "it has no effect on any sample, so its whole relative error is taken to reach the outputs"


@register
@dataclass(frozen=True)
class Adjuster(Goal, Pass):
    """Searches on `context.samples`, and attaches the best plan to the graph. It also sets `context.findings`.

    `Goal` supplies the options `budget`, `strategy`, `levels` (the levels to try) and `pin` (levels that the user fixes
    for single sites). The findings are the record of the search, from which the report is made.
    """

    name = "adjust"
    requires = ("mark",)
    uses_samples = "measures errors"
    #: Whether the whole program is to run on integers, with each site at int16 or int8.
    integer_only: bool = False

    def run(self, graph: Graph, context: Context) -> Graph:
        # A sample has a separate graph if it does not fit `graph`, as when its shapes differ.
        graphs = [sample.graph or graph for sample in (*context.samples, *context.holdout)]
        for each in graphs:
            context.metric.check(each)

        for name in (*(self.levels or ()), *(name for _, name in self.pin)):
            context.target.require_level(name)

        parallel = None if context.executor is None else ParallelVerifier(context.executor, graphs, context)
        with contextlib.closing(parallel) if parallel else contextlib.nullcontext():
            attempt = functools.partial(_GraphAttempt, self, graph, context, parallel)
            evaluator, findings = search_with_holdout(attempt, context.samples, context.holdout)
            plan = evaluator.plan(findings.chosen.setting)
        context.findings = replace(findings, executor_failure=parallel.failure) if parallel else findings
        return replace(graph, plan=plan)


class _GraphAttempt(Attempt[Sample, MeasuredEvaluator]):
    """One search on a graph. It builds the evaluator, which compiles and measures settings, for `Attempt`."""

    def __init__(
        self,
        options: Adjuster,
        graph: Graph,
        context: Context,
        parallel: ParallelVerifier | None,
        samples: Sequence[Sample],
        holdout: Sequence[Sample],
        ending: Ending,
    ) -> None:
        super().__init__(graph.name, options, context, holdout, ending)
        self.graph, self.context, self.samples, self.integer_only = graph, context, samples, options.integer_only
        levels, pins, budget = options.levels, dict(options.pin), options.budget
        if options.integer_only:
            self.evaluator = IntegerEvaluator(
                graph, samples, levels, pins, context, self.checkpoint, budget, parallel, calibrate
            )
        else:
            offered = context.target.default_levels if levels is None else levels
            decide = functools.partial(level_decisions, levels=offered, pins=pins, target=context.target)
            self.evaluator = MeasuredEvaluator(
                graph, samples, decide, context, self.checkpoint, storage_decision(levels), budget, parallel
            )
        self.search = Search(self.evaluator, budget, max_runs=2 * len(self.evaluator.sites) + 10)

    def run(self) -> Findings:
        with contextlib.closing(self.evaluator):
            return super().run()

    @property
    def closing_seconds(self) -> float:
        """How long before its deadline the search must stop, to leave time to finish the plan that it has found."""
        # No time is reserved until some trial is within the budget and lowers a precision.
        has_plan = any(trial.is_valid and any(trial.setting) for trial in self.search.trials.values())
        return _CLOSING_RUNS * self.evaluator.verifying_seconds * has_plan

    def best(self) -> Trial:
        # An interrupted `adjusted` may have left loop schedules or solve refinements in the evaluator, and the trials
        # were measured without them.
        self.evaluator.corrections = ()
        return super().best()

    def adjusted(self, best: Trial) -> tuple[Trial, dict[int, str]]:
        """Returns the best trial after two final changes, and notes for the report, keyed by the decision's index.

        First, the search would give the lowest precision to a site whose result the metric ignores, so
        `limit_unread_sites` moves such sites to more accurate levels. Then, if the search was not stopped early,
        `Corrections` tries to run a loop's first iterations at lower precision, and to add iterative refinement to
        solves. Each note says what had to be assumed about a site's error.
        """
        is_finished = self.ending is Ending.FINISHED
        chosen, assumptions = limit_unread_sites(self.search, self.evaluator, best, may_probe=is_finished)
        if is_finished and self.context.target.takes_control and not self.integer_only:
            corrections = Corrections(self.search, self.evaluator, self.context, dict(self.goal.pin))
            chosen = corrections.improve(chosen, self.graph, self.samples)
        # `silent` has the sites that had no effect on any sample.
        return chosen, assumptions | dict.fromkeys(self.evaluator.silent, _NO_EFFECT_NOTE)

    def assumed(self, setting: Setting) -> dict[int, float]:
        return self.evaluator.assumed(setting)

    def held_out_errors(self, setting: Setting) -> Errors:
        return self.evaluator.errors_on(self.holdout, setting)

    def race(self, fast: Setting, safe: Setting) -> Callable[[], tuple[float, float, float]] | None:
        """Returns a function that times whole calls under `fast`, `safe` and no plan, or None if all are the same.

        `fast` is the best setting, and `safe` the most accurate. An integer-only search keeps `fast` whatever its
        speed, so it does not time `safe`.
        """
        first, second = self.evaluator.plan(fast), self.evaluator.plan(fast if self.integer_only else safe)
        plans = list(dict.fromkeys((first, second, Plan())))

        def times() -> tuple[float, float, float]:
            seconds = dict(zip(plans, map(float, self.evaluator.race(plans)), strict=True))
            return seconds[first], seconds[second], seconds[Plan()]

        return times if plans[1:] else None

    def is_exempt(self, trial: Trial) -> bool:
        """Returns whether a trial is kept even if it is no faster than the most accurate setting."""
        # Narrower integers are worth having for their size alone.
        return self.integer_only or super().is_exempt(trial)

    @property
    def most_accurate_phrase(self) -> str:
        """The most accurate setting, described for an error message."""
        return "with the widest integers on offer" if self.integer_only else super().most_accurate_phrase

    def failure(self) -> str:
        """Returns the message for when even the most accurate setting fails one of the program's checks."""
        if self.integer_only:
            return (
                "rounding takes a tensor out of its range on a sample, so the guard would always fire. "
                "Allow int16, or turn the guard off"
            )
        return (
            "the compiled program fails one of its own checks on a sample: a matrix is all but singular, or a branch "
            "all but tied. Use samples that are further from that edge"
        )
