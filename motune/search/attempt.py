"""Runs a strategy, and checks its result. A traced program and a command are both tuned through this.

A strategy proposes and verifies settings. Whichever it is, and however it ends, an attempt keeps only a setting that
was measured within the budget, holds on the held-out samples, and is faster than doing nothing.
"""

from __future__ import annotations

import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, Protocol, TypeVar

from motune.errors import ArgumentError, BudgetError, unknown_name
from motune.levels import level_named
from motune.search.environment import Progress
from motune.search.evaluator import Errors, ProgramEvaluator, Setting
from motune.search.findings import Ending, Findings, why_not_faster
from motune.search.state import Search, Trial
from motune.search.strategies import STRATEGIES

#: A sample, and an evaluator that runs on such samples.
S = TypeVar("S")
E = TypeVar("E", bound=ProgramEvaluator)

#: A whole call must be this much faster than at full precision, for the plan to be worth its error.
_LEAST_SPEEDUP = 1.02


@dataclass(frozen=True)
class Goal:
    """What the user asks of a search."""

    budget: float
    strategy: str = "refine"
    #: The candidates besides each site's own level; None is all of them.
    levels: tuple[str, ...] | None = None
    #: Pairs of a site's id and the level that it must take.
    pin: tuple[tuple[int, str], ...] = ()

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


class Supervision(Protocol):
    """When a search must stop, by `time.monotonic`, and who hears of its progress."""

    deadline: float

    @property
    def progress(self) -> Progress: ...


class _OutOfTime(Exception):
    pass


class Attempt(ABC, Generic[S, E]):
    """One search on some samples, and the checks of its result.

    A subclass sets `evaluator` and `search`, and has the evaluator call `checkpoint` before each step.
    """

    evaluator: E
    search: Search

    def __init__(self, name: str, goal: Goal, supervision: Supervision, holdout: Sequence[S], ending: Ending) -> None:
        self.name, self.goal, self.supervision, self.holdout, self.ending = name, goal, supervision, holdout, ending
        self.is_searching = False

    @abstractmethod
    def adjusted(self, best: Trial) -> tuple[Trial, dict[int, str]]:
        """The strategy's best trial after the last changes, and by decision what was assumed of it."""

    @abstractmethod
    def held_out_errors(self, setting: Setting) -> Errors:
        """Runs a setting on the held-out samples."""

    @abstractmethod
    def race(self, fast: Setting, safe: Setting) -> Callable[[], tuple[float, float, float]] | None:
        """A function that times whole calls: under the two settings, and with no plan. None if all three are one."""

    def is_exempt(self, trial: Trial) -> bool:
        """Whether a trial is kept even if it is no faster than the most accurate setting."""
        return not any(trial.setting)

    def assumed(self, setting: Setting) -> dict[int, float]:
        """By output, the relative error that is assumed beside the measured one."""
        return {}

    @property
    def safest(self) -> str:
        """The most accurate setting, in words."""
        return "with the pinned levels" if self.goal.pin else "at full precision"

    @property
    def closing_seconds(self) -> float:
        """How long before its deadline the search must stop, to leave time for what follows it."""
        return 0.0

    @abstractmethod
    def failure(self) -> str:
        """How the most accurate setting failed a check, and the way out."""

    def checkpoint(self, activity: str) -> None:
        self.supervision.progress(activity, self.evaluator.runs, self.search.max_runs)
        if self.is_searching and time.monotonic() + self.closing_seconds > self.supervision.deadline:
            raise _OutOfTime

    def run(self) -> Findings:
        try:
            if self.goal.budget >= 0 and self.ending is Ending.FINISHED:
                self.is_searching = True
                STRATEGIES[self.goal.strategy](self.search)
            return self._conclude()
        except _OutOfTime:
            self.ending = Ending.OUT_OF_TIME
        except KeyboardInterrupt:
            self.ending, self.supervision.deadline = Ending.INTERRUPTED, time.monotonic()
        # A second Ctrl-C gets out.
        return self._conclude()

    def best(self) -> Trial:
        return self.search.best()

    def _conclude(self) -> Findings:
        self.is_searching = False
        evaluator, search, chosen = self.evaluator, self.search, self.best()
        if not (chosen.is_valid and search.budget >= 0):
            raise self._unreachable(chosen)
        chosen, assumptions = self.adjusted(chosen)
        chosen, speedup = self._faster(chosen)
        held_out = self.held_out_errors(chosen.setting).expected if self.holdout else None
        return Findings(
            decisions=evaluator.decisions,
            chosen=chosen,
            reasons=[self._reason(chosen, decision) for decision in range(len(evaluator.decisions))],
            profile=evaluator.profile,
            local_errors=evaluator.local_errors,
            trials=list(search.trials.values()),
            probes=search.probes,
            repairs=search.repairs,
            runs=evaluator.runs,
            ending=self.ending,
            speedup=speedup,
            holdout_error=held_out,
            holds=held_out is None or (held_out <= search.budget and self._keeps_margin(chosen)),
            assumptions=assumptions,
            assumed=self.assumed(chosen.setting),
            loads=[*map(search.predicted_load, itertools.count(), chosen.setting)] if search.predicted_load else None,
        )

    def _keeps_margin(self, chosen: Trial) -> bool:
        """A few samples can understate how much errors vary. A search that was stopped has no time to act on that."""
        bounds = enumerate(self.evaluator.pooled_bounds(chosen.setting))
        over = [output for output, bound in bounds if bound > self.search.budget]
        return self.ending is not Ending.FINISHED or not self.search.lowered(chosen.setting, over)

    def _faster(self, best: Trial) -> tuple[Trial, float]:
        """The trial to keep, and its speedup over full precision, both going by whole calls."""
        if not (race := self.race(best.setting, self.search.most_accurate)):
            return best, 1.0
        fast = safe = plain = math.inf
        # One slow spell must not cost the user a real gain, so a loser gets a second race.
        for _ in range(2):
            fast, safe, plain = map(min, (fast, safe, plain), race())
            if self.is_exempt(best) or safe > fast * _LEAST_SPEEDUP:
                return best, plain / fast
        fallback = self.search.check(self.search.most_accurate)
        return (fallback, plain / safe) if fallback.is_valid else (best, plain / fast)

    def _reason(self, chosen: Trial, decision: int) -> str:
        if decision < self.evaluator.site_count and decision + 1 in dict(self.goal.pin):
            return "the site is pinned"
        if self.evaluator.profile is None:
            return "no other level was timed"
        return why_not_faster(self.search, chosen.setting, decision, self.ending)

    def _unreachable(self, floor: Trial) -> BudgetError:
        budget, metric, state = self.search.budget, self.evaluator.metric.name, self.safest
        error = max(floor.errors.worst, self.held_out_errors(floor.setting).worst)
        problem = f"no plan for {self.name} meets a budget of {budget:g}"
        if not budget >= 0:
            problem = f"the budget is {budget:g}, and must be a number of at least 0"
        if floor.errors.failed_check:
            return BudgetError(f"{problem}. Even {state}, {self.failure()}")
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


def search_with_holdout(
    attempt: Callable[[Sequence[S], Sequence[S], Ending], Attempt[S, E]], samples: Sequence[S], holdout: Sequence[S]
) -> tuple[E, Findings]:
    """Searches on the samples, and once more with the held-out ones among them if the plan fails on those."""
    last = attempt(samples, holdout, Ending.FINISHED)
    findings = last.run()
    if not findings.holds:
        last = attempt([*samples, *holdout], (), findings.ending)
        again = last.run()
        findings = replace(again, runs=findings.runs + again.runs, used_holdout=True)
    return last.evaluator, findings


def _round_up(error: float) -> str:
    """Three digits of a number no smaller than `error`, so that the advice works."""
    return f"{error * 1.006:.3g}"
