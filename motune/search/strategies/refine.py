"""The default strategy: spend the budget where it buys the most time.

Errors of separate sites add roughly in quadrature, so the fastest setting that fits is a knapsack, once it is known
how much of each site's error reaches each output. A few sites are each lowered alone to see that. Many go by their
ratings, which give a first plan at once, and are then measured in groups. That model only proposes: every setting is
verified on the compiled program, and what is measured corrects the model. It takes at most 2N+10 runs.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from motune.ir.plan import LEVEL
from motune.search.evaluator import Setting
from motune.search.state import Search, Trial, changed, is_as_accurate
from motune.search.strategies.groups import measure_groups
from motune.search.strategies.loads import OPTIMISM, LoadModel

#: The runs that the knapsack may take, and that measuring leaves for it.
_ROUNDS = 6
#: Lowering single decisions stops after this many failures in a row.
_MISSES = 3
#: A plan may be this many times slower than the fastest, if that halves its load.
_PRICE_OF_HEADROOM = 1.02
#: A plan whose errors can grow by this factor, beyond their margin, has headroom enough.
_AMPLE_GROWTH = 1.5
#: Up to this many decisions are each measured alone.
FEW_DECISIONS = 16
#: With more, a setting is worth a run only if it is this many times as fast as the best so far.
_LEAST_GAIN = 1.01
#: And its errors should be able to grow by this factor.
_EDGE = 1.03
#: The tries for a first plan fill these shares of the room, since the model has no margin in it yet.
_CAUTION = (0.7, 0.6, 0.25)


def refine(search: Search) -> None:
    if not search.check(search.most_accurate).is_valid:
        return
    local_errors = search.evaluator.survey(keep_results=False)
    search.evaluator.rule_out_hopeless()
    ladders = [search.ladder(decision, errors) for decision, errors in enumerate(local_errors)]
    fastest = search.check(tuple(ladder[-1] for ladder in ladders))
    if fastest.is_valid:
        return

    model = LoadModel(search, ladders, local_errors)
    search.predicted_load = model.load
    movable = [decision for decision, ladder in enumerate(ladders) if ladder[1:]]
    if len(movable) > FEW_DECISIONS:
        _measure_many(search, model, movable, fastest)
    else:
        _measure_alone(search, model, movable, _fastest_uniform(search, ladders))
    least_gain = _LEAST_GAIN if len(movable) > FEW_DECISIONS else 1
    if failed := _solve(search, model, least_gain):
        _repair(search, model, failed)
    _lower_again(search, model, least_gain)
    if len(movable) > FEW_DECISIONS:
        _step_back_from_edge(search, model)
    _leave_headroom(search, model)


def _spare_runs(search: Search) -> int:
    return search.max_runs - search.evaluator.runs


def _fastest_uniform(search: Search, ladders: Sequence[Sequence[int]]) -> Setting:
    """Raise all decisions together until they pass, so that even a short search has a good plan."""
    depths = itertools.count(1)
    settings = (tuple(ladder[-min(depth, len(ladder))] for ladder in ladders) for depth in depths)
    return next(setting for setting in settings if search.check(setting).is_valid)


def _measure_many(search: Search, model: LoadModel, decisions: Sequence[int], fastest: Trial) -> None:
    """Verifies a first plan that goes by the ratings alone, so that a search that is stopped has most of the gain."""
    first = fastest
    for share in _CAUTION:
        if not first.is_valid and math.isfinite(model.share_out(first.setting, first.errors)):
            first = search.check(model.fastest(share))
    valid = first.setting if first.is_valid else _fastest_uniform(search, model.ladders)
    if search.seconds(valid) > search.seconds(fastest.setting) * _LEAST_GAIN:
        sites = [decision for decision in decisions if search.evaluator.decisions[decision].kind == LEVEL]
        outliers = measure_groups(search, model, sites, search.max_runs - _ROUNDS)
        alone = [*sorted({*decisions} - {*sites}), *outliers]
        _measure_alone(search, model, alone[: max(_spare_runs(search) - _ROUNDS, 0)], valid)
    model.room /= _EDGE**4
    if first.is_valid:
        model.calibrate(first)


def _measure_alone(search: Search, model: LoadModel, decisions: Sequence[int], valid: Setting) -> None:
    """Lower each decision alone to its fastest choice. Those that share no output do so in one run.

    An error past the budget may be saturated or infinite, and then says little about the slower choices. So
    the next one is measured too, unless it is known to pass or a measured plan confirms the estimate.
    """
    pending = [(decision, len(model.ladders[decision]) - 1) for decision in decisions]
    first_round = len(pending)
    for count, (decision, rung) in enumerate(pending):
        ladder, probes = model.ladders[decision], search.probes[decision]
        if ladder[rung] not in probes:
            if count >= first_round and _spare_runs(search) <= _ROUNDS:
                return
            if count >= first_round and model.is_confirmed(decision, rung):
                pending += [(decision, rung - 1)] if ladder[rung - 1] > valid[decision] else []
                continue
            # A failed check hides which decision caused it.
            if _spare_runs(search) > max(first_round - count, 0) + _ROUNDS and not _has_failed_checks(search):
                search.check(_apart(search, [(other, model.ladders[other][r]) for other, r in pending[count:]]))
            if ladder[rung] not in probes:
                search.check(changed(search.most_accurate, decision, ladder[rung]))
        errors = probes[ladder[rung]]
        model.learn(decision, rung, errors)
        if max(errors.bounds, default=0) > search.budget and ladder[rung - 1] > valid[decision]:
            pending.append((decision, rung - 1))
        elif math.isinf(errors.worst):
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


def _solve(search: Search, model: LoadModel, least_gain: float) -> Trial | None:
    """Verify the knapsack's settings, correcting the model by each. Returns the last if it is to be repaired."""
    trial, passed = None, False
    for _ in range(min(_ROUNDS, _spare_runs(search))):
        proposals = (model.fastest(optimism) for optimism in (1.0, OPTIMISM))
        setting = next((setting for setting in proposals if _is_promising(search, setting, least_gain)), None)
        if setting is None:
            break
        trial = search.check(setting)
        model.calibrate(trial)
        passed |= trial.is_valid
    if trial is None:
        # The model sees nothing wrong with a setting that has already failed.
        trial = search.trials.get(model.fastest(1.0))
    return trial if trial and not trial.is_valid and not passed else None


def _is_promising(search: Search, setting: Setting, least_gain: float) -> bool:
    """Whether a setting would be the best so far, and no setting as accurate has failed."""
    failed = (trial.setting for trial in search.trials.values() if not trial.is_valid)
    is_faster = search.seconds(setting) * least_gain < search.seconds(search.best().setting)
    fails_alone = any(
        errors.worst > search.budget
        for choice, probes in zip(setting, search.probes, strict=True)
        for probed, errors in probes.items()
        if probed <= choice
    )
    return is_faster and not fails_alone and not any(is_as_accurate(other, setting) for other in failed)


def _repair(search: Search, model: LoadModel, trial: Trial) -> None:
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


def _lower_again(search: Search, model: LoadModel, least_gain: float) -> None:
    """Spend what slack is left, one decision at a time."""
    misses = 0
    while misses < _MISSES and _spare_runs(search) > 0:
        best = search.best()
        model.calibrate(best)
        step = next((step for step in model.steps(best.setting) if _is_promising(search, step, least_gain)), None)
        if step is None:
            return
        misses = 0 if search.check(step).is_valid else misses + 1


def _step_back_from_edge(search: Search, model: LoadModel) -> None:
    """Many sites can fill the budget so exactly that a held-out sample tips it over, and the search starts again."""
    slowest = search.seconds(search.best().setting) * _PRICE_OF_HEADROOM
    clear = (x for x in search.trials.values() if x.is_valid and model.growth(x.errors) >= _EDGE)
    if (trial := min(clear, key=lambda x: search.seconds(x.setting), default=None)) is not None:
        search.preferred = trial if search.seconds(trial.setting) <= slowest else None


def _leave_headroom(search: Search, model: LoadModel) -> None:
    """Takes back choices that spend much of the budget on a gain too small to notice.

    A plan at the edge of its budget falls back, or misses, as soon as calls differ a little from the samples.
    """
    setting = fastest = (best := search.best()).setting
    if model.growth(best.errors) >= _AMPLE_GROWTH:
        return
    for decision, choice in model.cheapest_raises(fastest):
        if search.seconds(step := changed(setting, decision, choice)) <= search.seconds(fastest) * _PRICE_OF_HEADROOM:
            setting = step
    is_worth_it = model.total(setting).max(initial=0) < model.total(fastest).max(initial=0) / 2
    if is_worth_it and _spare_runs(search) > 0 and search.check(setting).is_valid:
        search.preferred = search.check(setting)
