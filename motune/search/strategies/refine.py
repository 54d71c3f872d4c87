"""The default search strategy, `refine`: it spends the error budget where that saves the most time.

A *decision* is usually the precision of one *site* (matrix product). Its *ladder* lists the choices worth trying, or
*rungs*, from the most accurate to the fastest; to *lower* a decision is to move it to a faster rung, and to *raise* it
is to give it more precision. A *setting* has one choice per decision, and a *trial* is a measured setting. A *probe* is
a measurement with one decision lowered alone. A *load* is the part of an output's error budget that one choice uses up.
*Headroom* is budget that a plan leaves unused.

Errors of separate sites add roughly in quadrature, so once the loads are known, finding the fastest setting that fits
is a knapsack problem: pick one rung per decision, for the least time, with the loads within the budget. With few sites,
probes measure the loads. With many, estimates of each site's sensitivity give a first plan at once, and the sites are
then measured in groups. The model of loads only proposes: every setting is verified on the compiled program, and the
result corrects the model. The strategy takes at most 2N+10 runs for N sites.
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

#: The most runs that verify the knapsack's solutions. Measuring the loads stops in time to leave this many runs.
_KNAPSACK_RUNS = 6
#: Lowering single decisions stops after this many failures in a row.
_MISSES = 3
#: A plan may take this many times as long as the fastest plan, in exchange for headroom.
_PRICE_OF_HEADROOM = 1.02
#: A plan has enough headroom if its errors, with their margin for new inputs, can grow by this factor and still pass.
_AMPLE_GROWTH = 1.5
#: Up to this many decisions are each measured alone.
FEW_DECISIONS = 16
#: With more than `FEW_DECISIONS`, a setting is worth a run only if it is this many times as fast as the best so far.
_LEAST_GAIN = 1.01
#: With more than `FEW_DECISIONS`, a plan is preferred if its errors can grow by this factor within the budget.
_LEAST_GROWTH = 1.03
#: Successive tries for a first plan aim to fill only these shares of the budget, since the loads are still guesses.
_FIRST_PLAN_SHARES = (0.7, 0.6, 0.25)


def refine(search: Search) -> None:
    """Tries the fastest setting. If that fails, measures the loads, solves the knapsack, and polishes the result."""
    if not search.check(search.most_accurate).is_valid:
        return
    # The error of each site's product alone, at each of its choices.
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
    """Raises all decisions together from their fastest rungs, and returns the first setting that passes.

    This gives even a search that is stopped early a good plan.
    """
    depths = itertools.count(1)
    settings = (tuple(ladder[-min(depth, len(ladder))] for ladder in ladders) for depth in depths)
    return next(setting for setting in settings if search.check(setting).is_valid)


def _measure_many(search: Search, model: LoadModel, decisions: Sequence[int], fastest: Trial) -> None:
    """Estimates the loads of many decisions: by groups, and then alone for outliers and for the storage decision.

    It first verifies a plan that is based on the sensitivity estimates alone, so that a search that is stopped early
    has most of the gain. `fastest` is the failed trial with every decision at its fastest rung.
    """
    first = fastest
    for share in _FIRST_PLAN_SHARES:
        # `share_out` scales the estimated loads so that they add up to the errors of the failed trial.
        if not first.is_valid and math.isfinite(model.share_out(first.setting, first.errors)):
            first = search.check(model.fastest(share))
    valid = first.setting if first.is_valid else _fastest_uniform(search, model.ladders)
    # Measuring the loads pays only if the valid setting is noticeably slower than the fastest setting.
    if search.seconds(valid) > search.seconds(fastest.setting) * _LEAST_GAIN:
        sites = [decision for decision in decisions if search.evaluator.decisions[decision].kind == LEVEL]
        outliers = measure_groups(search, model, sites, search.max_runs - _KNAPSACK_RUNS)
        alone = [*sorted({*decisions} - {*sites}), *outliers]
        _measure_alone(search, model, alone[: max(_spare_runs(search) - _KNAPSACK_RUNS, 0)], valid)
    # Keeps a reserve, so that errors can grow by `_LEAST_GROWTH` squared. A load is proportional to an error squared.
    model.room /= _LEAST_GROWTH**4
    if first.is_valid:
        model.calibrate(first)


def _measure_alone(search: Search, model: LoadModel, decisions: Sequence[int], valid: Setting) -> None:
    """Measures each decision's loads by probing its fastest rung. Decisions that share no output share a run.

    An error past the budget may be saturated or infinite, and then says little about the slower rungs. So the next
    slower rung is probed too, unless an earlier trial confirms its estimate. `valid` is a setting that has passed, so
    its rungs and all slower rungs need no such further probe.
    """
    # A queue of (decision, rung) pairs. The first round has the fastest rungs, and slower ones join during the loop.
    pending = [(decision, len(model.ladders[decision]) - 1) for decision in decisions]
    first_round = len(pending)
    for count, (decision, rung) in enumerate(pending):
        ladder, probes = model.ladders[decision], search.probes[decision]
        if ladder[rung] not in probes:
            if count >= first_round and _spare_runs(search) <= _KNAPSACK_RUNS:
                return
            if count >= first_round and model.is_confirmed(decision, rung):
                pending += [(decision, rung - 1)] if ladder[rung - 1] > valid[decision] else []
                continue
            # Probes share a run only if no run-time check has failed, since a failure would not show its cause.
            if _spare_runs(search) > max(first_round - count, 0) + _KNAPSACK_RUNS and not _has_failed_checks(search):
                search.check(
                    _independent_probes(search, [(other, model.ladders[other][r]) for other, r in pending[count:]])
                )
            if ladder[rung] not in probes:
                search.check(changed(search.most_accurate, decision, ladder[rung]))
        errors = probes[ladder[rung]]
        model.learn(decision, rung, errors)
        if max(errors.bounds, default=0) > search.budget and ladder[rung - 1] > valid[decision]:
            pending.append((decision, rung - 1))
        elif math.isinf(errors.worst):
            # The slower rungs are known to pass, so they must not inherit this rung's infinite load.
            model.forgive(decision, rung - 1)


def _has_failed_checks(search: Search) -> bool:
    return any(trial.errors.failed_check for trial in search.trials.values())


def _independent_probes(search: Search, wanted: Sequence[tuple[int, int]]) -> Setting:
    """Returns a setting that measures several of the `wanted` (decision, choice) pairs in one run.

    It takes, in order, each pair that is not yet measured and shares no output with a pair already taken.
    """
    outputs = range(len(search.check(search.most_accurate).errors.measured))
    feeders = [search.evaluator.feeding(output) for output in outputs]
    setting, taken = search.most_accurate, set[int]()
    for decision, choice in wanted:
        if choice not in search.probes[decision] and decision not in taken:
            setting = changed(setting, decision, choice)
            taken.update(*(members for members in feeders if decision in members))
    return setting


def _solve(search: Search, model: LoadModel, least_gain: float) -> Trial | None:
    """Verifies successive solutions of the knapsack, and corrects the model with each result.

    If no solution passes, returns the last failed trial, for `_repair`. Otherwise returns None.
    """
    trial, passed = None, False
    for _ in range(min(_KNAPSACK_RUNS, _spare_runs(search))):
        proposals = (model.fastest(optimism) for optimism in (1.0, OPTIMISM))
        setting = next((setting for setting in proposals if _is_promising(search, setting, least_gain)), None)
        if setting is None:
            break
        trial = search.check(setting)
        model.calibrate(trial)
        passed |= trial.is_valid
    if trial is None:
        # Nothing was worth a run. The model's best setting may have failed in an earlier trial, which needs a repair.
        trial = search.trials.get(model.fastest(1.0))
    return trial if trial and not trial.is_valid and not passed else None


def _is_promising(search: Search, setting: Setting, least_gain: float) -> bool:
    """Whether a setting is worth a run: new, faster than the best so far, and not ruled out by an earlier failure.

    A setting is ruled out if another that is at least as accurate has failed. It is also ruled out if some decision's
    probe failed at the same choice, or at a more accurate choice.
    """
    # A setting that has run can look faster than the best, since `seconds` leaves out reruns at full precision.
    if setting in search.trials:
        return False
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
    """Makes a failed trial more accurate until it passes.

    The first attempt raises, by one rung, the decision most likely to have caused the failure. Each further attempt
    raises twice as many decisions, and also the sites upstream of them. It gives up once the setting is no faster than
    the best so far.
    """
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
    """Spends the budget that the best setting leaves, by lowering one decision by one rung at a time."""
    misses = 0
    while misses < _MISSES and _spare_runs(search) > 0:
        best = search.best()
        model.calibrate(best)
        step = next((step for step in model.steps(best.setting) if _is_promising(search, step, least_gain)), None)
        if step is None:
            return
        misses = 0 if search.check(step).is_valid else misses + 1


def _step_back_from_edge(search: Search, model: LoadModel) -> None:
    """Prefers the fastest valid trial whose errors can grow by `_LEAST_GROWTH`, if it is nearly as fast as the best.

    Many sites can fill the budget so exactly that a held-out sample, which checks the final plan, exceeds the budget.
    The whole search would then start again.
    """
    slowest = search.seconds(search.best().setting) * _PRICE_OF_HEADROOM
    clear = (x for x in search.trials.values() if x.is_valid and model.growth(x.errors) >= _LEAST_GROWTH)
    if (trial := min(clear, key=lambda x: search.seconds(x.setting), default=None)) is not None:
        search.preferred = trial if search.seconds(trial.setting) <= slowest else None


def _leave_headroom(search: Search, model: LoadModel) -> None:
    """Raises decisions that spend much of the budget on a tiny speedup. Prefers the result if it halves the load.

    A plan at the edge of its budget falls back to full precision at run time, or misses the budget, as soon as calls
    differ a little from the samples.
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
