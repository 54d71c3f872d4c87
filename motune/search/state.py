"""Records the state of one search for precision levels: what was tried, and which of that is best.

A strategy drives the search through a `Search`. The state outlives the strategy, so an interrupted search still has its
best result. A *decision* is one thing to choose, usually the level of one *site* (matrix product). A *setting* has one
choice index per decision. Index 0 is the most accurate, and a decision at any other is *lowered*.

An *output* here is an entry of `Errors`, usually one output of the program. To pass, an output must be within the error
budget both as measured and as its *bound*, which adds a margin for inputs not yet seen.
"""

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
    """A setting that ran as the compiled program, with the errors that it gave."""

    setting: Setting
    errors: Errors
    #: The indices of the entries of `errors` that are over the budget, as measured or with the margin for new inputs.
    failures: tuple[int, ...]

    @property
    def is_valid(self) -> bool:
        return not (self.failures or self.errors.failed_check)


@dataclass(frozen=True)
class Repair:
    """A step that made some decisions more accurate, because the `blamed` decisions had too much error."""

    blamed: tuple[int, ...]
    before: Setting
    after: Setting


class Search:
    """What a strategy works with: it measures through `evaluator`, and verifies settings with `check`."""

    def __init__(self, evaluator: Evaluator, budget: float, max_runs: int | None = None) -> None:
        self.evaluator = evaluator
        self.budget = budget
        #: The most runs that a strategy should take. Keeping to this limit is up to the strategy.
        self.max_runs = max_runs or 2 * len(evaluator.decisions) + 10
        self.most_accurate: Setting = (0,) * len(evaluator.decisions)
        #: Every verified setting's trial, in the order in which they ran.
        self.trials: dict[Setting, Trial] = {}
        #: A *probe* is the outputs' errors with only one decision lowered. These are the probes that trials have given
        #: so far, indexed by decision and keyed by choice.
        self.probes: list[dict[int, Errors]] = [{} for _ in evaluator.decisions]
        self.repairs: list[Repair] = []
        #: A strategy's reasons for rejecting choices, by decision and choice, as phrases for the report.
        self.objections: dict[tuple[int, int], str] = {}
        #: If a strategy sets this, it maps (decision, choice) to an estimate of what that choice adds to each output's
        #: error, in any unit that adds up. The report uses it for each site's share of the error.
        self.predicted_load: Callable[[int, int], Array] | None = None
        #: A valid trial that the strategy wants in place of the fastest.
        self.preferred: Trial | None = None

    def check(self, setting: Setting) -> Trial:
        """Verifies a setting at the outputs, and returns its trial. A setting runs only once."""
        if setting not in self.trials:
            errors = self.evaluator.errors(setting)
            outputs = range(len(errors.measured))
            failures = tuple(output for output in outputs if not self._passes(setting, errors, output))
            self.trials[setting] = Trial(setting, errors, failures)
            for decision, alone in self._isolated(self.trials[setting]).items():
                self.probes[decision][setting[decision]] = alone
        return self.trials[setting]

    def _passes(self, setting: Setting, errors: Errors, output: int) -> bool:
        """Whether one output's error is within the budget, both as measured and with the margin for new inputs."""
        if not errors.measured[output] <= self.budget:
            return False
        # An output that no lowered decision feeds needs no margin, since it cannot be made more accurate.
        return errors.bounds[output] <= self.budget or not self.lowered(setting, [output])

    def best(self) -> Trial:
        """Returns `preferred` if it is set, or else the fastest valid trial.

        If no trial is valid, it returns the trial of the most accurate setting, which may be invalid too.
        """
        valid = [self.preferred] if self.preferred else [trial for trial in self.trials.values() if trial.is_valid]
        if len(valid) > 1:
            return min(valid, key=self._seconds_with_fallbacks)
        return valid[0] if valid else self.check(self.most_accurate)

    def seconds(self, setting: Setting) -> float:
        """Returns the sum of the costs of a setting's choices: the part of a call's time that the decisions change."""
        return sum(costs[choice].seconds for costs, choice in zip(self.evaluator.costs, setting, strict=True))

    def _seconds_with_fallbacks(self, trial: Trial) -> float:
        """Returns a trial's time, plus the expected time of the calls that are rerun at full precision."""
        return self.seconds(trial.setting) + trial.errors.fallbacks * self.seconds(self.most_accurate)

    def ladder(self, decision: int, errors: Sequence[float], choices: Iterable[int] | None = None) -> list[int]:
        """Returns the choices of a decision that are worth trying, its *rungs*, from the most accurate to the fastest.

        Each rung is faster than the previous rung by more than the timing's noise. `errors` has each choice's error at
        the site, and `choices` limits the candidates. A choice replaces the previous rung (never choice 0) if, within
        small tolerances, it is no slower and no less accurate on this data.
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
        """Returns the decisions that feed these outputs and are not at their most accurate choice."""
        feeding = {decision for output in outputs for decision in self.evaluator.feeding(output)}
        return [decision for decision in sorted(feeding) if setting[decision]]

    def suspects(self, trial: Trial) -> list[int]:
        """Returns the lowered decisions that may have made a trial fail.

        If the program failed a run-time check, every lowered decision is a suspect, since a check can depend on a site
        that feeds no output.
        """
        if trial.errors.failed_check:
            return [decision for decision, choice in enumerate(trial.setting) if choice]
        return self.lowered(trial.setting, trial.failures)

    def _isolated(self, trial: Trial) -> dict[int, Errors]:
        """Returns the probes that a trial gives, keyed by decision.

        A lowered decision gives a probe if no other lowered decision feeds any of its outputs. The probe takes those
        outputs' errors from the trial, and the other outputs' from the most accurate setting.
        """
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
        """Returns these decisions, and all the decisions whose results flow into them."""
        return {member for index in decisions for member in (index, *self.evaluator.related(index))}

    def repaired(self, blamed: Iterable[int], before: Setting, after: Setting) -> Setting:
        """Records a repair for the report, unless it changed nothing, and returns `after`."""
        if after != before:
            self.repairs.append(Repair(tuple(blamed), before, after))
        return after


def changed(setting: Setting, decision: int, choice: int) -> Setting:
    """Returns the setting with one decision's choice replaced."""
    return (*setting[:decision], choice, *setting[decision + 1 :])


def is_as_accurate(setting: Setting, other: Setting) -> bool:
    """Whether `setting` is at least as accurate as `other` in every decision."""
    return all(mine <= theirs for mine, theirs in zip(setting, other, strict=True))
