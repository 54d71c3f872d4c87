"""The additive model with which the `refine` strategy predicts errors, and which each measurement corrects.

A *decision* is usually the precision of one site (matrix product). Its *ladder* lists the choices worth trying, or
*rungs*, from the most accurate to the fastest. To *lower* a decision is to move it to a faster rung, and to *raise* it
is to move it back. A *setting* has one choice per decision, and a *trial* is a setting that was measured.

A *load* is the error that one choice adds to one output, as (error / budget) ** power. The metric's `power`, usually 2,
is the exponent at which independent errors add up. So loads add up, and the budget is a load of 1. An output's *floor*
is its load at full precision, and its *room* is 1 minus the floor.
"""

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
#: Added to every weight, so that a choice with no measured error still gets a share of the load.
_LEAST_WEIGHT = 1e-30


class LoadModel:
    """Predicts a setting's errors as the sum of its choices' loads, and finds the fastest setting that fits.

    `local_errors` has, by decision and choice, the relative error of that product alone, given exact operands.
    """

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
        #: Two limits on each output's predicted load. `capacities` is the room, corrected for how far off the
        #: prediction was in the last trial. `ceilings` is just under the least predicted load of any trial that failed.
        self.capacities, self.ceilings = self.room.copy(), np.full_like(self.room, np.inf)

    def _scaled(self, errors: Errors) -> Array:
        """Converts errors, with their margin for new inputs, to loads."""
        with np.errstate(over="ignore"):
            return np.asarray((np.maximum(errors.bounds, 0) / (self.search.budget or 1)) ** self.power)

    def _added(self, errors: Errors) -> Array:
        """Returns the loads of these errors, less the floor."""
        return np.asarray(np.maximum(self._scaled(errors) - self.floor, 0))

    def learn(self, decision: int, rung: int, alone: Errors) -> None:
        """Sets one rung's loads from `alone`, the outputs' errors with only this decision lowered to that rung.

        The slower rungs get the same loads, scaled by the square of the ratio of the local errors.
        """
        errors = np.array(self.local_errors[decision])[list(self.ladders[decision][1 : rung + 1])]
        with np.errstate(all="ignore"):
            ratios = np.square(errors / errors[-1])
        ratios = np.where(np.isfinite(ratios) & (ratios > 0), ratios, 1)
        self.loads[decision][1 : rung + 1] = np.outer(ratios, self._added(alone))

    def share_out(self, setting: Setting, errors: Errors) -> float:
        """Divides a setting's measured loads among the decisions that it lowers, in proportion to their weights.

        A weight is a prior estimate of a load: see `_weights`. Returns the measured load per unit of weight, for the
        output where that is largest. If a measured load is infinite, it returns infinity and changes nothing.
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
        """Prior estimates of `loads`, up to a common factor: the square of the local error times the site's gain.

        The gain is the evaluator's estimate of how much of a site's error reaches the outputs.
        """
        evaluator, weights = self.search.evaluator, []
        usual = statistics.median([*filter(None, evaluator.gains)] or [1.0])
        feeders = [evaluator.feeding(output) for output in range(len(self.room))]
        for decision, (ladder, gain) in enumerate(zip(self.ladders, evaluator.gains, strict=True)):
            errors = np.nan_to_num([self.local_errors[decision][choice] for choice in ladder[1:]], nan=1, posinf=1)
            squares = np.square(errors * (gain or usual)) + _LEAST_WEIGHT
            weights.append(np.outer([0, *squares], [decision in members for members in feeders]))
        return weights

    def growth(self, errors: Errors) -> float:
        """The factor by which the rounding errors could grow before these output errors reach the budget."""
        with np.errstate(divide="ignore"):
            return float(self._scaled(errors).max(initial=0) ** -0.5)

    def filled(self, setting: Setting) -> float:
        """The setting's predicted load as a share of the capacity, for the output where that share is largest."""
        return self._fullest(self.total(setting))

    def _fullest(self, load: Array) -> float:
        with np.errstate(all="ignore"):
            return float(np.where(load > 0, load / self.capacities, 0).max(initial=0))

    def forgive(self, decision: int, rung: int) -> None:
        """Zeroes any infinite loads up to this rung. Call it when these rungs are known to be within the budget."""
        loads = self.loads[decision][: rung + 1]
        loads[np.isinf(loads)] = 0

    def is_confirmed(self, decision: int, rung: int) -> bool:
        """Whether a trial already confirms that this rung is far over the room, so that it needs no run of its own.

        The trial must include the rung, and agree with the model on every output where the rung's load is that high.
        """
        over = self.loads[decision][rung] > _AGREEMENT * self.room
        for trial in self.search.trials.values():
            if over.any() and trial.setting[decision] == self.ladders[decision][rung]:
                with np.errstate(all="ignore"):
                    ratios = self.total(trial.setting)[over] / self._added(trial.errors)[over]
                if ((ratios > 1 / _AGREEMENT) & (ratios < _AGREEMENT)).all():
                    return True
        return False

    def load(self, decision: int, choice: int) -> Array:
        """Returns the predicted load of one choice on each output."""
        return np.asarray(self.loads[decision][self.ladders[decision].index(choice)])

    def total(self, setting: Setting) -> Array:
        """Returns a setting's predicted load on each output."""
        return sum(itertools.starmap(self.load, enumerate(setting)), np.zeros_like(self.room))

    def calibrate(self, trial: Trial) -> None:
        """Rescales `capacities` by the trial's predicted over its measured load, and lowers `ceilings` if it failed."""
        predicted, added = self.total(trial.setting), self._added(trial.errors)
        known = (predicted > 0) & (added > 0) & np.isfinite(predicted) & np.isfinite(added)
        self.capacities[known] = self.room[known] * predicted[known] / added[known]
        for output in trial.failures:
            if known[output]:
                self.ceilings[output] = min(self.ceilings[output], predicted[output] * (1 - 1e-6))

    def fastest(self, optimism: float) -> Setting:
        """Returns the fastest setting whose loads fit both `optimism` times the capacities and the ceilings."""
        seconds = [
            np.array([costs[choice].seconds for choice in ladder])
            for costs, ladder in zip(self.search.evaluator.costs, self.ladders, strict=True)
        ]
        rungs = fastest_fit(seconds, self.loads, np.minimum(self.capacities * optimism, self.ceilings))
        return tuple(ladder[rung] for ladder, rung in zip(self.ladders, rungs, strict=True))

    def blame(self, decision: int, choice: int, outputs: list[int]) -> tuple[float, float]:
        """Returns a sort key for how likely a choice made these outputs fail: its load, then its local error."""
        return self.load(decision, choice)[outputs].max(initial=0), self.local_errors[decision][choice]

    def cheapest_raises(self, setting: Setting) -> list[tuple[int, int]]:
        """Returns a (decision, choice) pair that raises by one rung each decision with a load.

        The pairs that lose the least time per unit of the decision's load come first.
        """
        ranked = []
        for decision, (now, ladder) in enumerate(zip(setting, self.ladders, strict=True)):
            if load := float(self.load(decision, now).max(initial=0)):
                choice, costs = ladder[ladder.index(now) - 1], self.search.evaluator.costs[decision]
                ranked.append(((costs[choice].seconds - costs[now].seconds) / load, decision, choice))
        return [(decision, choice) for _, decision, choice in sorted(ranked)]

    def steps(self, setting: Setting) -> list[Setting]:
        """Returns the settings that are one rung faster in one decision, and are predicted to fit or nearly so.

        The settings that fit come first, with the largest saving of time in front. The near misses follow, nearest
        first.
        """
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
