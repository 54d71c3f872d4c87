"""What a finished search knows, and why it left each site where it is."""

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
    FINISHED = enum.auto()
    OUT_OF_TIME = enum.auto()
    INTERRUPTED = enum.auto()


@dataclass(frozen=True)
class Findings:
    #: In the order of the sites' ids, then the storage's if the program has that choice.
    decisions: Sequence[Decision]
    chosen: Trial
    #: For each decision, why the next faster choice lost.
    reasons: Sequence[str]
    #: These two are None if the search stopped before it measured them.
    profile: Profile | None
    local_errors: Sequence[Sequence[float]] | None
    trials: Sequence[Trial]
    #: By decision and choice, the errors that it causes alone, where those were measured.
    probes: Sequence[Mapping[int, Errors]]
    repairs: Sequence[Repair]
    runs: int
    ending: Ending
    #: Over the program at its own precision, both compiled.
    speedup: float
    holdout_error: float | None
    #: Whether the plan is within the budget on the held-out samples, and keeps its margin with their errors counted.
    holds: bool
    #: By decision, what was assumed where the samples said nothing; and by output, the relative error that this adds.
    assumptions: Mapping[int, str]
    assumed: Mapping[int, float]
    #: By decision and output, the strategy's estimate of what the chosen level adds to the error, if it made one.
    loads: Sequence[Array] | None = None
    #: Whether a first plan failed on the held-out samples, so that they joined the search.
    used_holdout: bool = False
    #: Why the search gave up its executor, if it did.
    executor_failure: str | None = None

    @property
    def error(self) -> float:
        """It is not 0 for want of evidence."""
        return self.chosen.errors.expected or max(self.assumed.values(), default=0.0)

    def room(self, budget: float) -> float:
        """The factor by which the chosen plan's rounding errors could grow within the budget."""
        error = max(self.error, self.holdout_error or 0)
        return float((budget / error) ** (self.chosen.errors.power / 2)) if error > 0 else math.inf


def why_not_faster(search: Search, chosen: Setting, decision: int, ending: Ending) -> str:
    """Why the next faster choice of one decision lost. The search's costs must be measured."""
    names, costs = search.evaluator.decisions[decision].choices, search.evaluator.costs[decision]
    now = chosen[decision]
    lower = range(now + 1, len(names))
    if not lower:
        return "it is the lowest level on offer"
    rival = next((choice for choice in lower if costs[choice].beats(costs[now])), None)
    if rival is None:
        if all(math.isinf(costs[choice].seconds) for choice in lower):
            return f"{names[lower[0]]} is over the budget by its own error"
        nearest = min(lower, key=lambda choice: costs[choice].seconds)
        return f"{names[nearest]} {_no_gain(costs[nearest].seconds, costs[now].seconds)}"
    return f"{names[rival]} {_objection(search, changed(chosen, decision, rival), decision, ending)}"


def _no_gain(seconds: float, chosen_seconds: float) -> str:
    """Why a choice that takes `seconds` does not count as faster."""
    change = seconds / chosen_seconds - 1 if chosen_seconds > 0 else 0
    if abs(change) < _SAME_TIME:
        return "is not measurably faster"
    if change >= 1:
        return f"takes {1 + change:.1f} times as long"
    return f"is {change:.0%} slower" if change > 0 else f"is {-change:.0%} faster, which is within the timing's noise"


def _objection(search: Search, step: Setting, decision: int, ending: Ending) -> str:
    trials = search.trials.values()
    # A failure counts against the step only if it was nowhere less accurate than the step.
    failed = [trial for trial in trials if not trial.is_valid and is_as_accurate(trial.setting, step)]
    errors = [trial.errors for trial in failed if trial.setting[decision] == step[decision]]
    if alone := search.probes[decision].get(step[decision]):
        errors += [alone] if alone.worst > search.budget else []
    if any(each.failed_check for each in errors):
        return "makes the program fail one of its checks"
    if errors:
        error, fallbacks = max(each.expected for each in errors), max(each.fallbacks for each in errors)
        if error <= search.budget and fallbacks > MOST_FALLBACKS:
            return f"would be too near a tie in {fallbacks:.1%} of calls"
        if math.isinf(error):
            return "gives an infinite error"
        if error > search.budget:
            return f"gives {error:.1e}, {'just ' * (error < 1.05 * search.budget)}over the budget"
        bound = max(max(each.bounds, default=error) for each in errors)
        return f"gives {error:.1e}, but {bound:.1e} with the margin for new inputs, which is over the budget"
    if any(trial.is_valid and is_as_accurate(step, trial.setting) for trial in trials):
        return "does not speed up the whole program"
    if (decision, step[decision]) in search.objections:
        return search.objections[decision, step[decision]]
    return "does not fit the budget left" if ending is Ending.FINISHED else "was not reached in time"
