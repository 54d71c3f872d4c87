"""The `adjust` pass, or Adjuster, finds the fastest plan within the budget.

A strategy proposes and verifies settings. Whichever it is, and however it ends, the Adjuster returns only a
plan that was measured within the budget, holds on the held-out samples, and is faster than doing nothing.
"""

from __future__ import annotations

import contextlib
import functools
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from motune.errors import ArgumentError, BudgetError, unknown_name
from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.levels import level_named
from motune.passes.integerize import calibrate
from motune.passes.manager import Context, Pass, register
from motune.search.corrections import Corrections
from motune.search.decisions import level_decisions, storage_decision
from motune.search.findings import Ending, Findings, why_not_faster
from motune.search.integers import IntegerEvaluator
from motune.search.measured import MeasuredEvaluator
from motune.search.metrics import Sample
from motune.search.parallel import ParallelVerifier
from motune.search.state import Search, Trial
from motune.search.strategies import STRATEGIES
from motune.search.unread import hold_unread

#: A whole call must be this much faster than at full precision, for the plan to be worth its error.
_LEAST_SPEEDUP = 1.02
_SILENT = "it has no effect on any sample, so its whole relative error is taken to reach the outputs"


@register
@dataclass(frozen=True)
class Adjuster(Pass):
    """Searches on `context.samples`, and gives the graph the best plan. It sets `context.findings` too."""

    name = "adjust"
    requires = ("mark",)
    uses_samples = "measures errors"
    budget: float
    strategy: str = "refine"
    #: The candidates besides each site's own level; None is all of them.
    levels: tuple[str, ...] | None = None
    #: Pairs of a site's id and the level that it must take.
    pin: tuple[tuple[int, str], ...] = ()
    #: Whether the whole program is to run on integers, with each site at int16 or int8.
    integer_only: bool = False

    def __post_init__(self) -> None:
        if self.budget == math.inf:
            raise ArgumentError("the budget must be finite; to choose levels with no check, use motune.compile")
        if not isinstance(self.strategy, str) or self.strategy not in STRATEGIES:
            raise unknown_name("strategy", self.strategy, STRATEGIES)
        for _, name in self.pin:
            level_named(name)
        names = [level.name for level in {*map(level_named, self.levels or ())}]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ArgumentError(f"levels has {twice} with two sets of options; keep one")

    def run(self, graph: Graph, context: Context) -> Graph:
        graphs = [sample.graph or graph for sample in (*context.samples, *context.holdout)]
        for each in graphs:
            context.metric.check(each)

        for name in (*(self.levels or ()), *(name for _, name in self.pin)):
            context.target.require_level(name)

        if context.executor is None:
            plan, context.findings = self._search(graph, context, None)
            return replace(graph, plan=plan)
        with contextlib.closing(ParallelVerifier(context.executor, graphs, context)) as parallel:
            plan, findings = self._search(graph, context, parallel)
        context.findings = replace(findings, executor_failure=parallel.failure)
        return replace(graph, plan=plan)

    def _search(self, graph: Graph, context: Context, parallel: ParallelVerifier | None) -> tuple[Plan, Findings]:
        plan, findings = _Attempt(self, graph, context, parallel, context.samples, context.holdout).run()
        if not findings.holds:
            everything = [*context.samples, *context.holdout]
            plan, again = _Attempt(self, graph, context, parallel, everything, (), findings.ending).run()
            findings = replace(again, runs=findings.runs + again.runs, used_holdout=True)
        return plan, findings


class _OutOfTime(Exception):
    pass


class _Attempt:
    """One search on some samples, and the checks of its result."""

    def __init__(
        self,
        options: Adjuster,
        graph: Graph,
        context: Context,
        parallel: ParallelVerifier | None,
        samples: Sequence[Sample],
        holdout: Sequence[Sample],
        ending: Ending = Ending.FINISHED,
    ) -> None:
        self.options, self.context, self.holdout, self.ending = options, context, holdout, ending
        self.graph, self.samples, self.name = graph, samples, graph.name
        self.is_searching = False
        levels, pins, budget = options.levels, dict(options.pin), options.budget
        if options.integer_only:
            self.evaluator: MeasuredEvaluator = IntegerEvaluator(
                graph, samples, levels, pins, context, self.checkpoint, budget, parallel, calibrate
            )
        else:
            offered = context.target.default_levels if levels is None else levels
            decide = functools.partial(level_decisions, levels=offered, pins=pins)
            self.evaluator = MeasuredEvaluator(
                graph, samples, decide, context, self.checkpoint, storage_decision(levels), budget, parallel
            )
        self.search = Search(self.evaluator, options.budget, max_runs=2 * len(self.evaluator.sites) + 10)

    def checkpoint(self, activity: str) -> None:
        self.context.progress(activity, self.evaluator.runs, self.search.max_runs)
        if self.is_searching and time.monotonic() > self.context.deadline:
            raise _OutOfTime

    def run(self) -> tuple[Plan, Findings]:
        with contextlib.closing(self.evaluator):
            try:
                if self.options.budget >= 0 and self.ending is Ending.FINISHED:
                    self.is_searching = True
                    STRATEGIES[self.options.strategy](self.search)
                return self.conclude()
            except _OutOfTime:
                self.ending = Ending.OUT_OF_TIME
            except KeyboardInterrupt:
                self.ending, self.context.deadline = Ending.INTERRUPTED, time.monotonic()
            # A second Ctrl-C gets out.
            return self.conclude()

    def conclude(self) -> tuple[Plan, Findings]:
        self.is_searching = False
        evaluator, search = self.evaluator, self.search
        evaluator.corrections = ()
        chosen = search.best()
        if not (chosen.is_valid and search.budget >= 0):
            raise self.unreachable(chosen)
        chosen, assumptions = hold_unread(search, evaluator, chosen, may_probe=self.ending is Ending.FINISHED)
        if self.ending is Ending.FINISHED and self.context.target.takes_control and not self.options.integer_only:
            corrections = Corrections(search, evaluator, self.context, dict(self.options.pin))
            chosen = corrections.improve(chosen, self.graph, self.samples)
        chosen, speedup = self.race(chosen)
        held_out = evaluator.errors_on(self.holdout, chosen.setting).expected if self.holdout else None
        return evaluator.plan(chosen.setting), Findings(
            decisions=evaluator.decisions,
            chosen=chosen,
            reasons=[self.reason(chosen, decision) for decision in range(len(evaluator.decisions))],
            profile=evaluator.profile,
            local_errors=evaluator.local_errors,
            trials=list(search.trials.values()),
            probes=search.probes,
            repairs=search.repairs,
            runs=evaluator.runs,
            ending=self.ending,
            speedup=speedup,
            holdout_error=held_out,
            holds=held_out is None or (held_out <= search.budget and self.keeps_margin(chosen)),
            assumptions=assumptions | dict.fromkeys(evaluator.silent, _SILENT),
            assumed=evaluator.assumed(chosen.setting),
        )

    def keeps_margin(self, chosen: Trial) -> bool:
        """A few samples can understate how much errors vary. A search that was stopped has no time to act on that."""
        bounds = enumerate(self.evaluator.pooled_bounds(chosen.setting))
        over = [output for output, bound in bounds if bound > self.search.budget]
        return self.ending is not Ending.FINISHED or not self.search.lowered(chosen.setting, over)

    def race(self, best: Trial) -> tuple[Trial, float]:
        """The trial to keep, and its speedup over full precision, both going by whole calls."""
        fast, safe = self.evaluator.plan(best.setting), self.evaluator.plan(self.search.most_accurate)
        # Narrower integers are worth having for their size alone.
        safe = fast if self.options.integer_only else safe
        seconds = dict.fromkeys((fast, safe, Plan()), math.inf)
        if len(seconds) == 1:
            return best, 1.0
        # One slow spell must not cost the user a real gain, so a loser gets a second race.
        for _ in range(2):
            times = zip(seconds.items(), self.evaluator.race(list(seconds)), strict=True)
            seconds = {plan: min(before, float(now)) for (plan, before), now in times}
            if fast == safe or seconds[safe] > seconds[fast] * _LEAST_SPEEDUP:
                return best, seconds[Plan()] / seconds[fast]
        fallback = self.search.check(self.search.most_accurate)
        kept, plan = (fallback, safe) if fallback.is_valid else (best, fast)
        return kept, seconds[Plan()] / seconds[plan]

    def reason(self, chosen: Trial, decision: int) -> str:
        if any(site.id in dict(self.options.pin) for site in self.evaluator.sites[decision : decision + 1]):
            return "the site is pinned"
        if self.evaluator.profile is None:
            return "no other level was timed"
        return why_not_faster(self.search, chosen.setting, decision, self.ending)

    def unreachable(self, floor: Trial) -> BudgetError:
        budget, metric = self.search.budget, self.context.metric.name
        error = max(floor.errors.worst, self.evaluator.errors_on(self.holdout, floor.setting).worst)
        state = "with the pinned levels" if self.options.pin else "at full precision"
        state = "with the widest integers on offer" if self.options.integer_only else state
        problem = f"no plan for {self.name} meets a budget of {budget:g}"
        if not budget >= 0:
            problem = f"the budget is {budget:g}, and must be a number of at least 0"
        if floor.errors.failed_check and self.options.integer_only:
            return BudgetError(
                f"{problem}. Even {state}, rounding takes a tensor out of its range on a sample, so the guard would "
                "always fire. Allow int16, or turn the guard off"
            )
        if floor.errors.failed_check:
            return BudgetError(
                f"{problem}. Even {state}, the compiled program fails one of its own checks on a sample: a matrix "
                "is all but singular, or a branch all but tied. Use samples that are further from that edge"
            )
        if math.isinf(error):
            return BudgetError(
                f"{problem}. No budget is attainable: even {state}, the error under {metric} is infinite. An "
                "integer or non-finite output differs from the original's, an output that was all zeros is not, "
                "or the metric fails; use a metric that allows for it"
            )
        return BudgetError(
            f"{problem}. Even {state}, rounding leaves an error of {error:.3g} under {metric}; "
            f"the smallest attainable budget is {_round_up(error)}"
        )


def _round_up(error: float) -> str:
    """Three digits of a number no smaller than `error`, so that the advice works."""
    return f"{error * 1.006:.3g}"
