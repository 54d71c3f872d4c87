"""Holds the results of a finished search, and words the report's reason why each site did not get a faster level.

A *site* is one matrix product, and a *level* is a precision at which it can run. A *decision* is the choice of one
site's level or of the storage type. A *setting* has one choice index per decision, 0 being the most accurate, and a
*trial* is a setting with its measured errors. A *probe* measures the outputs' errors with just one decision away from
choice 0. The *margin* is an allowance on top of a measured error, for inputs not yet seen.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from motune.ir.types import Array
from motune.search.evaluator import MOST_FALLBACKS, Decision, Errors, Profile, Setting
from motune.search.state import Repair, Search, Trial, changed, is_as_accurate

#: Times that differ by less than this share are called the same.
_SAME_TIME = 0.05


class Ending(enum.Enum):
    """Whether a search ran to its end, or what stopped it."""

    FINISHED = enum.auto()
    OUT_OF_TIME = enum.auto()
    INTERRUPTED = enum.auto()


@dataclass(frozen=True)
class Findings:
    """Everything that a search chose and measured. It feeds the report and the run-time error check's limits."""

    #: The sites' decisions in the order of their ids, then the storage decision if the program has one.
    decisions: Sequence[Decision]
    chosen: Trial
    #: For each decision, why the next faster choice lost.
    reasons: Sequence[str]
    #: The time of each choice of each decision, or None if nothing was timed.
    profile: Profile | None
    # By decision and choice, the error of that product alone, given exact operands. None if it was never measured.
    local_errors: Sequence[Sequence[float]] | None
    trials: Sequence[Trial]
    #: For each decision, its probes' errors, keyed by choice.
    probes: Sequence[Mapping[int, Errors]]
    #: The steps in which the search made decisions more accurate, after finding too much error.
    repairs: Sequence[Repair]
    #: How many runs measured errors.
    runs: int
    ending: Ending
    #: The chosen plan's speedup over the program compiled at its own precision.
    speedup: float
    #: The error on the held-out samples, which only check the result. None if there are none.
    holdout_error: float | None
    #: Whether the plan is within the budget on the held-out samples, and still is with a margin that counts them too.
    holds: bool
    #: The report's notes, keyed by decision index, on what was assumed where the samples showed no effect of a site.
    assumptions: Mapping[int, str]
    #: The relative error that is assumed for sites with no effect on any sample, keyed by output index.
    assumed: Mapping[int, float]
    #: By decision and output, the strategy's estimate of what the chosen level adds to the error, if it made one.
    loads: Sequence[Array] | None = None
    #: Whether a first plan failed on the held-out samples, so that they joined the search.
    used_holdout: bool = False
    #: Why the search gave up its executor, if it did.
    executor_failure: str | None = None

    @property
    def error(self) -> float:
        """The chosen plan's error. If that was measured as 0, the largest of `assumed` is given instead."""
        return self.chosen.errors.expected or max(self.assumed.values(), default=0.0)

    def headroom(self, budget: float) -> float:
        """The factor by which the chosen plan's rounding errors could grow within the budget."""
        error = max(self.error, self.holdout_error or 0)
        # `power` is 2 if the metric grows in proportion to the rounding errors, and 1 if it grows as their square.
        return float((budget / error) ** (self.chosen.errors.power / 2)) if error > 0 else math.inf


def why_not_faster(search: Search, chosen: Setting, decision: int, ending: Ending) -> str:
    """Returns a phrase on why the next faster choice of one decision lost. The search's costs must be measured."""
    names, costs = search.evaluator.decisions[decision].choices, search.evaluator.costs[decision]
    now = chosen[decision]
    lower = range(now + 1, len(names))
    if not lower:
        return "it is the lowest level on offer"
    # The first less accurate choice that is measurably faster than the chosen one.
    rival = next((choice for choice in lower if costs[choice].beats(costs[now])), None)
    if rival is None:
        # A choice has an infinite cost if it was so far over the budget that it was not timed.
        if all(math.isinf(costs[choice].seconds) for choice in lower):
            return f"{names[lower[0]]} is over the budget by its own error"
        nearest = min(lower, key=lambda choice: costs[choice].seconds)
        return f"{names[nearest]} {_no_gain(costs[nearest].seconds, costs[now].seconds)}"
    return f"{names[rival]} {_objection(search, changed(chosen, decision, rival), decision, ending)}"


def _no_gain(seconds: float, chosen_seconds: float) -> str:
    """Returns a phrase on why a choice that takes `seconds` does not count as faster than the chosen one."""
    change = seconds / chosen_seconds - 1 if chosen_seconds > 0 else 0
    if abs(change) < _SAME_TIME:
        return "is not measurably faster"
    if change >= 1:
        return f"takes {1 + change:.1f} times as long"
    return f"is {change:.0%} slower" if change > 0 else f"is {-change:.0%} faster, which is within the timing's noise"


def _objection(search: Search, step: Setting, decision: int, ending: Ending) -> str:
    """Returns a phrase on why `step`, the chosen setting with one decision at a faster choice, was not taken."""
    trials = search.trials.values()
    # A failed trial is evidence against `step` only if it was at least as accurate in every decision.
    failed = [trial for trial in trials if not trial.is_valid and is_as_accurate(trial.setting, step)]
    errors = [trial.errors for trial in failed if trial.setting[decision] == step[decision]]
    if alone := search.probes[decision].get(step[decision]):
        errors += [alone] if alone.worst > search.budget else []
    if any(each.failed_check for each in errors):
        return "makes the program fail one of its checks"
    if errors:
        error, fallbacks = max(each.expected for each in errors), max(each.fallbacks for each in errors)
        # A call in which rounding could change a comparison or an argmax is rerun at full precision.
        if error <= search.budget and fallbacks > MOST_FALLBACKS:
            return f"would be too near a tie in {fallbacks:.1%} of calls"
        if math.isinf(error):
            return "gives an infinite error"
        if error > search.budget:
            return f"gives {error:.1e}, {'just ' if error < 1.05 * search.budget else ''}over the budget"
        bound = max(max(each.bounds, default=error) for each in errors)
        return f"gives {error:.1e}, but {bound:.1e} with the margin for new inputs, which is over the budget"
    # A setting at least as aggressive as `step` passed, so accuracy was not the obstacle.
    if any(trial.is_valid and is_as_accurate(step, trial.setting) for trial in trials):
        return "does not speed up the whole program"
    if (decision, step[decision]) in search.objections:
        return search.objections[decision, step[decision]]
    return "does not fit the budget left" if ending is Ending.FINISHED else "was not reached in time"
