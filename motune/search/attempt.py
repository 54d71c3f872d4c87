"""Runs a search strategy and checks its result. Both traced programs and external commands are tuned through this.

A *site* is one matrix product of the program, and a *level* is a precision at which it can run. A *decision* is one
thing to choose, usually a site's level. A *setting* has the index of one choice per decision, 0 being the most
accurate, and a *trial* is a setting with its measured errors.

A *strategy* is the search algorithm: it proposes settings and has them measured. Whatever the strategy does, a setting
is kept only if its error is within the user's budget, also on the *held-out* samples (which the strategy never sees),
and if it is faster than full precision. The budget must also cover a *margin*, an allowance for inputs not yet seen.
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

#: The types of a sample, and of an evaluator that runs on such samples.
S = TypeVar("S")
E = TypeVar("E", bound=ProgramEvaluator)

#: A whole call must be this many times as fast as at full precision, for the plan to be worth its error.
_LEAST_SPEEDUP = 1.02


@dataclass(frozen=True)
class Goal:
    """The user's options for a search: the error budget, the strategy, and the levels that it may choose."""

    budget: float
    strategy: str = "refine"
    #: The levels to try besides the precision of each site's dtype. None stands for the default set.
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
        # A level can have options, as in `int8{on=gpu}`. Two such forms of one level are refused.
        names = [level.name for level in {*map(level_named, self.levels or ())}]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ArgumentError(f"levels has {twice} with two sets of options; keep one")


class Supervision(Protocol):
    """The caller's control of a search: a deadline on the `time.monotonic` clock, and a progress callback."""

    deadline: float

    @property
    def progress(self) -> Progress: ...


class _OutOfTime(Exception):
    """Raised by `Attempt.checkpoint` to unwind the strategy at the deadline."""


class Attempt(ABC, Generic[S, E]):
    """One run of a strategy on some samples, followed by the checks of its result.

    A subclass sets `evaluator` and `search`, and has the evaluator call `checkpoint` before each measurement. `ending`
    says how the previous attempt ended. If the deadline or Ctrl-C stopped it, the strategy is skipped.
    """

    evaluator: E
    search: Search

    def __init__(self, name: str, goal: Goal, supervision: Supervision, holdout: Sequence[S], ending: Ending) -> None:
        self.name, self.goal, self.supervision, self.holdout, self.ending = name, goal, supervision, holdout, ending
        self.is_searching = False

    @abstractmethod
    def adjusted(self, best: Trial) -> tuple[Trial, dict[int, str]]:
        """Makes the final changes to the best trial, such as more precision for sites that the metric ignores.

        Returns the trial to keep, and the report's notes, keyed by decision index. A note says what was assumed about a
        decision whose error the samples could not show.
        """

    @abstractmethod
    def held_out_errors(self, setting: Setting) -> Errors:
        """Runs a setting on the held-out samples."""

    @abstractmethod
    def race(self, fast: Setting, safe: Setting) -> Callable[[], tuple[float, float, float]] | None:
        """Returns a function that times whole calls under `fast`, under `safe`, and with no plan, in that order.

        `fast` is the best setting found, and `safe` the most accurate setting, which still has the user's pinned
        levels. "No plan" is the program at its original precision. Returns None if all three are the same program.
        """

    def is_exempt(self, trial: Trial) -> bool:
        """Whether a trial is kept even if it is not measurably faster. By default only the most accurate one is."""
        return not any(trial.setting)

    def assumed(self, setting: Setting) -> dict[int, float]:
        """Returns the relative error assumed for sites that had no effect on any sample, keyed by output index."""
        return {}

    @property
    def most_accurate_phrase(self) -> str:
        """A phrase for the most accurate setting, for use in error messages."""
        return "with the pinned levels" if self.goal.pin else "at full precision"

    @property
    def closing_seconds(self) -> float:
        """How long before the deadline the strategy must stop, to leave time for the work that follows it."""
        return 0.0

    @abstractmethod
    def failure(self) -> str:
        """Returns the end of the error message for when even the most accurate setting fails a run-time check."""

    def checkpoint(self, activity: str) -> None:
        """Reports progress, and stops the strategy with `_OutOfTime` if the deadline is too near."""
        self.supervision.progress(activity, self.evaluator.runs, self.search.max_runs)
        if self.is_searching and time.monotonic() + self.closing_seconds > self.supervision.deadline:
            raise _OutOfTime

    def run(self) -> Findings:
        """Runs the strategy and checks its best trial. The deadline or Ctrl-C stops the strategy early."""
        try:
            if self.goal.budget >= 0 and self.ending is Ending.FINISHED:
                self.is_searching = True
                STRATEGIES[self.goal.strategy](self.search)
            return self._conclude()
        except _OutOfTime:
            self.ending = Ending.OUT_OF_TIME
        except KeyboardInterrupt:
            self.ending, self.supervision.deadline = Ending.INTERRUPTED, time.monotonic()
        # This call is outside the `try`, so a second Ctrl-C aborts tuning.
        return self._conclude()

    def best(self) -> Trial:
        return self.search.best()

    def _conclude(self) -> Findings:
        """Adjusts the best trial, times it, runs it on the held-out samples, and collects the findings."""
        self.is_searching = False
        evaluator, search, chosen = self.evaluator, self.search, self.best()
        if not (chosen.is_valid and search.budget >= 0):
            raise self._budget_error(chosen)
        chosen, assumptions = self.adjusted(chosen)
        chosen, speedup = self._confirm_speedup(chosen)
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
            # The strategy's estimate of what each decision's chosen level adds to the outputs' errors.
            loads=[*map(search.predicted_load, itertools.count(), chosen.setting)] if search.predicted_load else None,
        )

    def _keeps_margin(self, chosen: Trial) -> bool:
        """Whether error plus margin still fits the budget, once the held-out samples count towards the margin.

        The search's few samples can understate how much errors vary. An output whose sites are all at their most
        accurate choices needs no margin. A search that was stopped always passes, since it has no time to act on a
        failure.
        """
        bounds = enumerate(self.evaluator.pooled_bounds(chosen.setting))
        over = [output for output, bound in bounds if bound > self.search.budget]
        return self.ending is not Ending.FINISHED or not self.search.lowered(chosen.setting, over)

    def _confirm_speedup(self, best: Trial) -> tuple[Trial, float]:
        """Times whole calls, and returns the trial to keep and its speedup over full precision.

        The most accurate setting replaces `best` if it is within the budget, and `best` is not clearly faster.
        """
        if not (race := self.race(best.setting, self.search.most_accurate)):
            return best, 1.0
        fast = safe = plain = math.inf
        # A burst of load on the machine must not hide a real gain, so a trial that loses is timed a second time.
        for _ in range(2):
            fast, safe, plain = map(min, (fast, safe, plain), race())
            if self.is_exempt(best) or safe > fast * _LEAST_SPEEDUP:
                return best, plain / fast
        fallback = self.search.check(self.search.most_accurate)
        return (fallback, plain / safe) if fallback.is_valid else (best, plain / fast)

    def _reason(self, chosen: Trial, decision: int) -> str:
        """Returns the report's explanation of why a decision did not get a faster choice."""
        # Decisions count from 0, and site ids from 1.
        if decision < self.evaluator.site_count and decision + 1 in dict(self.goal.pin):
            return "the site is pinned"
        if self.evaluator.profile is None:
            return "no other level was timed"
        return why_not_faster(self.search, chosen.setting, decision, self.ending)

    def _budget_error(self, floor: Trial) -> BudgetError:
        """Builds the error for a budget that is invalid, or that even the most accurate trial, `floor`, misses."""
        budget, metric, state = self.search.budget, self.evaluator.metric.name, self.most_accurate_phrase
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
    """Searches on `samples`. If the result fails on `holdout`, searches again on both sets together.

    `attempt` builds an `Attempt` from its samples, its held-out samples and the previous attempt's ending. Returns the
    last attempt's evaluator and findings.
    """
    last = attempt(samples, holdout, Ending.FINISHED)
    findings = last.run()
    if not findings.holds:
        last = attempt([*samples, *holdout], (), findings.ending)
        again = last.run()
        findings = replace(again, runs=findings.runs + again.runs, used_holdout=True)
    return last.evaluator, findings


def _round_up(error: float) -> str:
    """Formats `error` to three digits, rounded up, so that a budget copied from the message is attainable."""
    # Rounding to three digits can take away up to 0.5%.
    return f"{error * 1.006:.3g}"
