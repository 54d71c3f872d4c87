"""The default strategy: spend the budget where it buys the most time.

It lowers each decision alone to see how much of its error reaches each output. Errors of separate sites add
roughly in quadrature, so the fastest setting that fits is a knapsack. That model only proposes: every setting
is verified on the compiled program, and what is measured corrects the model. It takes at most 2N+10 runs.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from motune.ir.types import Array
from motune.search.evaluator import Errors, Setting
from motune.search.state import MANY_DECISIONS, Search, Trial, changed, is_as_accurate
from motune.search.strategies.knapsack import fastest_fit

#: The runs that the knapsack may take, and that measuring leaves for it.
_ROUNDS = 6
#: The model is rough, so a setting is worth a run if it is predicted to fit this many times the room.
_OPTIMISM = 1.25
#: A predicted load agrees with a measured one within this factor.
_AGREEMENT = 1.5
#: Lowering single decisions stops after this many failures in a row.
_MISSES = 3
#: A plan may be this many times slower than the fastest, if that halves its load.
_PRICE_OF_HEADROOM = 1.02
#: Many decisions are measured in about this many groups.
_GROUPS = 40


def refine(search: Search) -> None:
    if not search.check(search.most_accurate).is_valid:
        return
    local_errors = search.evaluator.survey(keep_results=False)
    ladders = [search.ladder(decision, errors) for decision, errors in enumerate(local_errors)]
    uniform = _fastest_uniform(search, ladders)
    if uniform == tuple(ladder[-1] for ladder in ladders):
        return

    model = _Model(search, ladders, local_errors)
    is_large = sum(len(ladder) > 1 for ladder in ladders) > MANY_DECISIONS
    (_measure_groups if is_large else _measure_sensitivities)(search, model, uniform)
    if failed := _solve(search, model):
        _repair(search, model, failed)
    _lower_again(search, model)
    _leave_headroom(search, model)


def _spare_runs(search: Search) -> int:
    return search.max_runs - search.evaluator.runs


def _fastest_uniform(search: Search, ladders: Sequence[Sequence[int]]) -> Setting:
    """Raise all decisions together until they pass, so that even a short search has a good plan."""
    depths = itertools.count(1)
    settings = (tuple(ladder[-min(depth, len(ladder))] for ladder in ladders) for depth in depths)
    return next(setting for setting in settings if search.check(setting).is_valid)


def _measure_sensitivities(search: Search, model: _Model, uniform: Setting) -> None:
    """Lower each decision alone to its fastest choice. Those that share no output do so in one run.

    An error past the budget may be saturated or infinite, and then says little about the slower choices. So
    the next one is measured too, unless it is known to pass or a measured plan confirms the estimate.
    """
    pending = [(decision, len(ladder) - 1) for decision, ladder in enumerate(model.ladders) if ladder[1:]]
    first_round = len(pending)
    for count, (decision, rung) in enumerate(pending):
        ladder, probes = model.ladders[decision], search.probes[decision]
        if ladder[rung] not in probes:
            if count >= first_round and _spare_runs(search) <= _ROUNDS:
                return
            if count >= first_round and model.is_confirmed(decision, rung):
                pending += [(decision, rung - 1)] if ladder[rung - 1] > uniform[decision] else []
                continue
            # A failed check hides which decision caused it.
            if _spare_runs(search) > max(first_round - count, 0) + _ROUNDS and not _has_failed_checks(search):
                search.check(_apart(search, [(other, model.ladders[other][r]) for other, r in pending[count:]]))
            if ladder[rung] not in probes:
                search.check(changed(search.most_accurate, decision, ladder[rung]))
        errors = probes[ladder[rung]]
        model.learn(decision, rung, errors)
        if max(errors.bounds, default=0) > search.budget and ladder[rung - 1] > uniform[decision]:
            pending.append((decision, rung - 1))
        elif math.isinf(errors.worst):
            model.forgive(decision, rung - 1)


def _measure_groups(search: Search, model: _Model, uniform: Setting) -> None:
    """Lowers neighbouring decisions of equal costs together, as one product of a few layers in a row is.

    What a group adds to the outputs is shared out by its members' own errors.
    """
    alike = defaultdict(list)
    for decision, ladder in enumerate(model.ladders):
        if ladder[1:]:
            alike[tuple(ladder), tuple(search.evaluator.costs[decision])].append(decision)
    most = math.ceil(sum(map(len, alike.values())) / _GROUPS)
    for (ladder, _), members in alike.items():
        for group in (part.tolist() for part in np.array_split(members, math.ceil(len(members) / most))):
            for rung in reversed(range(1, len(ladder))):
                if _spare_runs(search) <= _ROUNDS:
                    return
                errors = search.check(tuple(ladder[rung] * (x in group) for x in range(len(uniform)))).errors
                own = np.nan_to_num([model.local_errors[x][ladder[rung]] for x in group], posinf=1) ** 2 + 1e-30
                for decision, share in zip(group, own / own.sum(), strict=True):
                    model.learn(decision, rung, errors, share)
                if max(errors.bounds, default=0) <= search.budget or ladder[rung - 1] <= uniform[group[0]]:
                    break
            for decision in group if math.isinf(errors.worst) else ():
                model.forgive(decision, rung - 1)


def _has_failed_checks(search: Search) -> bool:
    return any(trial.errors.failed_check for trial in search.trials.values())


def _apart(search: Search, wanted: Sequence[tuple[int, int]]) -> Setting:
    """A setting with the first of these choices, and each later one that is unmeasured and has outputs to itself."""
    outputs = range(len(search.check(search.most_accurate).errors.measured))
    feeders = [search.evaluator.feeding(output) for output in outputs]
    setting, taken = search.most_accurate, set[int]()
    for decision, choice in wanted:
        if choice not in search.probes[decision] and decision not in taken:
            setting = changed(setting, decision, choice)
            taken.update(*(members for members in feeders if decision in members))
    return setting


def _solve(search: Search, model: _Model) -> Trial | None:
    """Verify the knapsack's settings, correcting the model by each. Returns the last if it is to be repaired."""
    trial, passed = None, False
    for _ in range(min(_ROUNDS, _spare_runs(search))):
        proposals = (model.fastest(optimism) for optimism in (1.0, _OPTIMISM))
        setting = next((setting for setting in proposals if _is_promising(search, setting)), None)
        if setting is None:
            break
        trial = search.check(setting)
        model.calibrate(trial)
        passed |= trial.is_valid
    if trial is None:
        # The model sees nothing wrong with a setting that has already failed.
        trial = search.trials.get(model.fastest(1.0))
    return trial if trial and not trial.is_valid and not passed else None


def _is_promising(search: Search, setting: Setting) -> bool:
    """Whether a setting would be the best so far, and no setting as accurate has failed."""
    failed = (trial.setting for trial in search.trials.values() if not trial.is_valid)
    is_faster = search.seconds(setting) < search.seconds(search.best().setting)
    fails_alone = any(
        errors.worst > search.budget
        for choice, probes in zip(setting, search.probes, strict=True)
        for probed, errors in probes.items()
        if probed <= choice
    )
    return is_faster and not fails_alone and not any(is_as_accurate(other, setting) for other in failed)


def _repair(search: Search, model: _Model, trial: Trial) -> None:
    """Raise the likeliest cause of a failure. While that is not enough, twice as many, and what feeds them."""
    for attempt in range(_spare_runs(search)):
        before, failures = trial.setting, list(trial.failures)
        suspects = search.suspects(trial)
        suspects.sort(key=lambda suspect: model.blame(suspect, before[suspect], failures), reverse=True)
        blamed, after = suspects[: 2**attempt], before
        for decision in search.with_related(blamed) if attempt else blamed:
            ladder = model.ladders[decision]
            after = changed(after, decision, ladder[max(ladder.index(before[decision]) - 1, 0)])
        if search.seconds(after) >= search.seconds(search.best().setting):
            return
        trial = search.check(search.repaired(blamed, before, after))
        if trial.is_valid:
            return


def _lower_again(search: Search, model: _Model) -> None:
    """Spend what slack is left, one decision at a time."""
    misses = 0
    while misses < _MISSES and _spare_runs(search) > 0:
        best = search.best()
        model.calibrate(best)
        step = next((step for step in model.steps(best.setting) if _is_promising(search, step)), None)
        if step is None:
            return
        misses = 0 if search.check(step).is_valid else misses + 1


def _leave_headroom(search: Search, model: _Model) -> None:
    """Takes back choices that spend much of the budget on a gain too small to notice.

    A plan at the edge of its budget falls back, or misses, as soon as calls differ a little from the samples.
    """
    setting = fastest = search.best().setting
    for decision, choice in model.cheapest_raises(fastest):
        if search.seconds(step := changed(setting, decision, choice)) <= search.seconds(fastest) * _PRICE_OF_HEADROOM:
            setting = step
    is_worth_it = model.total(setting).max(initial=0) < model.total(fastest).max(initial=0) / 2
    if is_worth_it and _spare_runs(search) > 0 and search.check(setting).is_valid:
        search.preferred = search.check(setting)


class _Model:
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

    def learn(self, decision: int, rung: int, alone: Errors, share: float = 1) -> None:
        """Take one rung's loads from the errors that it causes alone, and scale them for the slower rungs."""
        errors = np.array(self.local_errors[decision])[list(self.ladders[decision][1 : rung + 1])]
        with np.errstate(all="ignore"):
            ratios = np.square(errors / errors[-1])
        ratios = np.where(np.isfinite(ratios) & (ratios > 0), ratios, 1)
        self.loads[decision][1 : rung + 1] = np.outer(ratios, self._added(alone) * share)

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

    def _load(self, decision: int, choice: int) -> Array:
        return np.asarray(self.loads[decision][self.ladders[decision].index(choice)])

    def total(self, setting: Setting) -> Array:
        return sum(itertools.starmap(self._load, enumerate(setting)), np.zeros_like(self.room))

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
        return self._load(decision, choice)[outputs].max(initial=0), self.local_errors[decision][choice]

    def cheapest_raises(self, setting: Setting) -> list[tuple[int, int]]:
        """Each lowered decision with its next more accurate choice, by rising time lost for the load that it has."""
        ranked = []
        for decision, (now, ladder) in enumerate(zip(setting, self.ladders, strict=True)):
            if load := float(self._load(decision, now).max(initial=0)):
                choice, costs = ladder[ladder.index(now) - 1], self.search.evaluator.costs[decision]
                ranked.append(((costs[choice].seconds - costs[now].seconds) / load, decision, choice))
        return [(decision, choice) for _, decision, choice in sorted(ranked)]

    def steps(self, setting: Setting) -> list[Setting]:
        """Settings one rung lower in one decision: those predicted to fit by their gain, then the near misses."""
        total, ranked = self.total(setting), []
        for decision, (now, ladder) in enumerate(zip(setting, self.ladders, strict=True)):
            for choice in ladder[ladder.index(now) + 1 :][:1]:
                with np.errstate(all="ignore"):
                    load = total - self._load(decision, now) + self._load(decision, choice)
                    share = np.where(load > 0, load / self.capacities, 0).max(initial=0)
                costs = self.search.evaluator.costs[decision]
                if share <= _OPTIMISM:
                    loss = costs[choice].seconds - costs[now].seconds
                    ranked.append((max(share, 1), loss, changed(setting, decision, choice)))
        return [step for _, _, step in sorted(ranked)]
