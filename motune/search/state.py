"""The state of one search. It outlives its strategy, so an interrupted search still has its best plan."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from motune.ir.types import Array
from motune.search.evaluator import Errors, Evaluator, Setting

#: Errors within this factor of each other count as equal.
_SAME_ERROR = 1.1


@dataclass(frozen=True)
class Trial:
    """A setting that ran as the compiled program."""

    setting: Setting
    errors: Errors
    #: The figures of `errors` that are over the budget, or too near it.
    failures: tuple[int, ...]

    @property
    def is_valid(self) -> bool:
        return not (self.failures or self.errors.failed_check)


@dataclass(frozen=True)
class Repair:
    """Decisions that were made more accurate, because the `blamed` ones caused or showed too much error."""

    blamed: tuple[int, ...]
    before: Setting
    after: Setting


class Search:
    def __init__(self, evaluator: Evaluator, budget: float, max_runs: int | None = None) -> None:
        self.evaluator = evaluator
        self.budget = budget
        #: What a strategy that rations its runs may take.
        self.max_runs = max_runs or 2 * len(evaluator.decisions) + 10
        self.most_accurate: Setting = (0,) * len(evaluator.decisions)
        #: In the order in which they ran.
        self.trials: dict[Setting, Trial] = {}
        #: By decision and choice, the errors that it causes alone, where a trial has shown them.
        self.probes: list[dict[int, Errors]] = [{} for _ in evaluator.decisions]
        self.repairs: list[Repair] = []
        #: A strategy's own reasons against choices, by decision and choice.
        self.objections: dict[tuple[int, int], str] = {}
        #: A strategy's estimate of what one choice of a decision adds to each output's error, in any unit that adds up.
        self.predicted_load: Callable[[int, int], Array] | None = None
        #: A valid trial that the strategy wants in place of the fastest.
        self.preferred: Trial | None = None

    def check(self, setting: Setting) -> Trial:
        """Verify a setting at the outputs. A setting runs only once."""
        if setting not in self.trials:
            errors = self.evaluator.errors(setting)
            outputs = range(len(errors.measured))
            failures = tuple(output for output in outputs if not self._passes(setting, errors, output))
            self.trials[setting] = Trial(setting, errors, failures)
            for decision, alone in self._isolated(self.trials[setting]).items():
                self.probes[decision][setting[decision]] = alone
        return self.trials[setting]

    def _passes(self, setting: Setting, errors: Errors, output: int) -> bool:
        if not errors.measured[output] <= self.budget:
            return False
        # No margin is asked of an output that is already as accurate as it can be.
        return errors.bounds[output] <= self.budget or not self.lowered(setting, [output])

    def best(self) -> Trial:
        """The preferred or else the fastest valid trial. Without one, the most accurate setting's, valid or not."""
        valid = [self.preferred] if self.preferred else [trial for trial in self.trials.values() if trial.is_valid]
        if len(valid) > 1:
            return min(valid, key=self._seconds_with_fallbacks)
        return valid[0] if valid else self.check(self.most_accurate)

    def seconds(self, setting: Setting) -> float:
        """The time in one call that depends on the decisions."""
        return sum(costs[choice].seconds for costs, choice in zip(self.evaluator.costs, setting, strict=True))

    def _seconds_with_fallbacks(self, trial: Trial) -> float:
        return self.seconds(trial.setting) + trial.errors.fallbacks * self.seconds(self.most_accurate)

    def ladder(self, decision: int, errors: Sequence[float], choices: Iterable[int] | None = None) -> list[int]:
        """The choices worth their error: each beats the more accurate ones by more than the noise.

        `errors` are measured at the site. A lowered choice gives way to the next if that is neither slower nor, on
        this data, less accurate.
        """
        costs = self.evaluator.costs[decision]
        rungs: list[int] = []
        for choice in range(len(costs)) if choices is None else choices:
            is_as_good = bool(rungs and rungs[-1]) and 0 < errors[choice] <= _SAME_ERROR * errors[rungs[-1]] < math.inf
            if is_as_good and costs[choice].seconds <= costs[rungs[-1]].seconds + costs[choice].noise / 2:
                rungs[-1] = choice
            elif not rungs or costs[choice].beats(costs[rungs[-1]]):
                rungs.append(choice)
        return rungs

    def lowered(self, setting: Setting, outputs: Iterable[int]) -> list[int]:
        """The decisions that feed these outputs and could be more accurate."""
        feeding = {decision for output in outputs for decision in self.evaluator.feeding(output)}
        return [decision for decision in sorted(feeding) if setting[decision]]

    def suspects(self, trial: Trial) -> list[int]:
        """The decisions that may have made a trial fail. A check can depend on those that feed no output."""
        if trial.errors.failed_check:
            return [decision for decision, choice in enumerate(trial.setting) if choice]
        return self.lowered(trial.setting, trial.failures)

    def _isolated(self, trial: Trial) -> dict[int, Errors]:
        """For each lowered decision that shares no output with another, the errors that it would cause alone."""
        errors, lowered = trial.errors, {decision for decision, choice in enumerate(trial.setting) if choice}
        if len(lowered) == 1:
            return {lowered.pop(): errors}
        if errors.failed_check or self.most_accurate not in self.trials:
            return {}
        feeders = [lowered & self.evaluator.feeding(output) for output in range(len(errors.measured))]
        floor = self.trials[self.most_accurate].errors

        def alone(decision: int) -> Errors:
            sources = list(enumerate(errors if decision in members else floor for members in feeders))
            measured = tuple(source.measured[output] for output, source in sources)
            return Errors(measured, tuple(source.bounds[output] for output, source in sources), errors.power)

        shared = {decision for members in feeders if len(members) > 1 for decision in members}
        return {decision: alone(decision) for decision in lowered - shared}

    def with_related(self, decisions: Iterable[int]) -> set[int]:
        return {member for index in decisions for member in (index, *self.evaluator.related(index))}

    def repaired(self, blamed: Iterable[int], before: Setting, after: Setting) -> Setting:
        """Record a repair, and return its setting."""
        if after != before:
            self.repairs.append(Repair(tuple(blamed), before, after))
        return after


def changed(setting: Setting, decision: int, choice: int) -> Setting:
    return (*setting[:decision], choice, *setting[decision + 1 :])


def is_as_accurate(setting: Setting, other: Setting) -> bool:
    """Whether `setting` is at least as accurate as `other` in every decision."""
    return all(mine <= theirs for mine, theirs in zip(setting, other, strict=True))
