"""The model by which `refine` predicts a setting's errors, and which each measurement corrects."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from motune.ir.types import Array
from motune.search.evaluator import Errors, Setting
from motune.search.state import Search, Trial, changed
from motune.search.strategies.knapsack import fastest_fit

#: The model is rough, so a setting is worth a run if it is predicted to fit this many times the room.
OPTIMISM = 1.25
#: A predicted load agrees with a measured one within this factor.
_AGREEMENT = 1.5
#: It keeps a choice that shows no error from getting none of the blame.
_LEAST_WEIGHT = 1e-30


class LoadModel:
    """Predicts errors as sums of loads. A load is what one choice adds to one output, and the budget is 1."""

    def __init__(
        self, search: Search, ladders: Sequence[Sequence[int]], local_errors: Sequence[Sequence[float]]
    ) -> None:
        self.search, self.ladders, self.local_errors = search, ladders, local_errors
        floor = search.check(search.most_accurate)
        self.power = floor.errors.power
        self.floor = self._scaled(floor.errors)
        self.room = np.maximum((1.0 if search.budget else 0.0) - self.floor, 0)
        #: For each decision, a row per rung of its ladder and a column per output.
        self.loads = [np.zeros((len(ladder), len(self.room))) for ladder in ladders]
        #: The load that fills the room, going by the last trial; and the least load that has failed.
        self.capacities, self.ceilings = self.room.copy(), np.full_like(self.room, np.inf)

    def _scaled(self, errors: Errors) -> Array:
        with np.errstate(over="ignore"):
            return np.asarray((np.maximum(errors.bounds, 0) / (self.search.budget or 1)) ** self.power)

    def _added(self, errors: Errors) -> Array:
        return np.asarray(np.maximum(self._scaled(errors) - self.floor, 0))

    def learn(self, decision: int, rung: int, alone: Errors) -> None:
        """Take one rung's loads from the errors that it causes alone, and scale them for the slower rungs."""
        errors = np.array(self.local_errors[decision])[list(self.ladders[decision][1 : rung + 1])]
        with np.errstate(all="ignore"):
            ratios = np.square(errors / errors[-1])
        ratios = np.where(np.isfinite(ratios) & (ratios > 0), ratios, 1)
        self.loads[decision][1 : rung + 1] = np.outer(ratios, self._added(alone))

    def share_out(self, setting: Setting, errors: Errors) -> float:
        """Takes the loads of all that a setting lowers from its errors, in proportion to the decisions' weights.

        Returns the most load that an output got for one unit of weight. If that is infinite, no load changes.
        """
        added, lowered = self._added(errors), [x for x, choice in enumerate(setting) if choice]
        if not np.isfinite(added).all():
            return np.inf
        weight = sum(self._weights[x][self.ladders[x].index(setting[x])] for x in lowered)
        factors = np.divide(added, weight, out=np.zeros_like(added), where=weight > 0)
        for decision in lowered:
            self.loads[decision] = self._weights[decision] * factors
        return float(factors.max(initial=0))

    @cached_property
    def _weights(self) -> list[Array]:
        """The loads but for a common factor: each choice's own error, times the gain that its site is rated at."""
        evaluator, weights = self.search.evaluator, []
        usual = statistics.median([*filter(None, evaluator.gains)] or [1.0])
        feeders = [evaluator.feeding(output) for output in range(len(self.room))]
        for decision, (ladder, gain) in enumerate(zip(self.ladders, evaluator.gains, strict=True)):
            errors = np.nan_to_num([self.local_errors[decision][choice] for choice in ladder[1:]], nan=1, posinf=1)
            squares = np.square(errors * (gain or usual)) + _LEAST_WEIGHT
            weights.append(np.outer([0, *squares], [decision in members for members in feeders]))
        return weights

    def growth(self, errors: Errors) -> float:
        """The factor by which the roundings behind these errors could grow within the budget."""
        with np.errstate(divide="ignore"):
            return float(self._scaled(errors).max(initial=0) ** -0.5)

    def filled(self, setting: Setting) -> float:
        """The share of its room that the fullest output is predicted to take."""
        return self._fullest(self.total(setting))

    def _fullest(self, load: Array) -> float:
        with np.errstate(all="ignore"):
            return float(np.where(load > 0, load / self.capacities, 0).max(initial=0))

    def forgive(self, decision: int, rung: int) -> None:
        """Rungs up to this one are known to pass, so an infinite load scaled from a faster one is wrong."""
        loads = self.loads[decision][: rung + 1]
        loads[np.isinf(loads)] = 0

    def is_confirmed(self, decision: int, rung: int) -> bool:
        """Whether this rung is far over the budget, and a trial that has it came out as predicted where it is."""
        over = self.loads[decision][rung] > _AGREEMENT * self.room
        for trial in self.search.trials.values():
            if over.any() and trial.setting[decision] == self.ladders[decision][rung]:
                with np.errstate(all="ignore"):
                    ratios = self.total(trial.setting)[over] / self._added(trial.errors)[over]
                if ((ratios > 1 / _AGREEMENT) & (ratios < _AGREEMENT)).all():
                    return True
        return False

    def load(self, decision: int, choice: int) -> Array:
        return np.asarray(self.loads[decision][self.ladders[decision].index(choice)])

    def total(self, setting: Setting) -> Array:
        return sum(itertools.starmap(self.load, enumerate(setting)), np.zeros_like(self.room))

    def calibrate(self, trial: Trial) -> None:
        predicted, added = self.total(trial.setting), self._added(trial.errors)
        known = (predicted > 0) & (added > 0) & np.isfinite(predicted) & np.isfinite(added)
        self.capacities[known] = self.room[known] * predicted[known] / added[known]
        for output in trial.failures:
            if known[output]:
                self.ceilings[output] = min(self.ceilings[output], predicted[output] * (1 - 1e-6))

    def fastest(self, optimism: float) -> Setting:
        seconds = [
            np.array([costs[choice].seconds for choice in ladder])
            for costs, ladder in zip(self.search.evaluator.costs, self.ladders, strict=True)
        ]
        rungs = fastest_fit(seconds, self.loads, np.minimum(self.capacities * optimism, self.ceilings))
        return tuple(ladder[rung] for ladder, rung in zip(self.ladders, rungs, strict=True))

    def blame(self, decision: int, choice: int, outputs: list[int]) -> tuple[float, float]:
        return self.load(decision, choice)[outputs].max(initial=0), self.local_errors[decision][choice]

    def cheapest_raises(self, setting: Setting) -> list[tuple[int, int]]:
        """Each lowered decision with its next more accurate choice, by rising time lost for the load that it has."""
        ranked = []
        for decision, (now, ladder) in enumerate(zip(setting, self.ladders, strict=True)):
            if load := float(self.load(decision, now).max(initial=0)):
                choice, costs = ladder[ladder.index(now) - 1], self.search.evaluator.costs[decision]
                ranked.append(((costs[choice].seconds - costs[now].seconds) / load, decision, choice))
        return [(decision, choice) for _, decision, choice in sorted(ranked)]

    def steps(self, setting: Setting) -> list[Setting]:
        """Settings one rung lower in one decision: those predicted to fit by their gain, then the near misses."""
        total, ranked = self.total(setting), []
        for decision, (now, ladder) in enumerate(zip(setting, self.ladders, strict=True)):
            for choice in ladder[ladder.index(now) + 1 :][:1]:
                with np.errstate(all="ignore"):
                    share = self._fullest(total - self.load(decision, now) + self.load(decision, choice))
                costs = self.search.evaluator.costs[decision]
                if share <= OPTIMISM:
                    loss = costs[choice].seconds - costs[now].seconds
                    ranked.append((max(share, 1), loss, changed(setting, decision, choice)))
        return [step for _, _, step in sorted(ranked)]
