"""Limits on the sites whose results a metric does not read, which would otherwise get the lowest level on offer."""

from __future__ import annotations

from motune.search.evaluator import ProgramEvaluator, Setting
from motune.search.metrics import Custom, Top1
from motune.search.state import Search, Trial, changed

#: Under `top1`, another output's relative error is at most this many times the first one's.
_OVER_THE_FIRST = 2.0
#: A run takes longer the more sites there are. Past this many, one run for each takes too long.
_MANY_DECISIONS = 128


def hold_unread(
    search: Search, evaluator: ProgramEvaluator, chosen: Trial, may_probe: bool, is_opaque: bool = False
) -> tuple[Trial, dict[int, str]]:
    """The trial to keep, and what was assumed of each site that is held.

    Where the program `is_opaque`, as where the metric is a function, only a run shows whether a site has an effect.
    """
    if is_opaque or isinstance(evaluator.metric, Custom):
        setting, assumptions = _by_probing(search, evaluator, chosen.setting, may_probe)
    elif isinstance(evaluator.metric, Top1):
        setting, assumptions = _under_top1(search, evaluator, chosen)
    else:
        return chosen, {}
    held = search.check(search.repaired(assumptions, chosen.setting, setting))
    return held if held.is_valid else search.check(search.most_accurate), assumptions


def _by_probing(
    search: Search, evaluator: ProgramEvaluator, setting: Setting, may_probe: bool
) -> tuple[Setting, dict[int, str]]:
    decisions = range(evaluator.site_count)
    if not any(setting[decision] for decision in decisions):
        return setting, {}
    floor = search.check(search.most_accurate).errors.measured

    def is_read(decision: int) -> bool:
        return any(errors.measured != floor for errors in search.probes[decision].values())

    # Where the budget is a relative error, a site within it needs no run: all of its error could reach the outputs.
    tolerance = evaluator.metric.tolerance(search.budget)
    harmless = 0.0 if tolerance.is_absolute else tolerance.floats or 0.0
    lowered = [x for x in decisions if setting[x] and not evaluator.own_error(x, setting[x]) < harmless]
    lowered.sort(key=lambda x: -evaluator.own_error(x, setting[x]))
    for count, decision in enumerate(lowered):
        if may_probe and not is_read(decision):
            search.check(changed(search.most_accurate, decision, setting[decision]))
        if len(lowered) > _MANY_DECISIONS and is_read(decision):
            # The rest have less error than this one, so it does not matter whether they are read.
            del lowered[count:]
    cap = max((evaluator.own_error(x, setting[x]) for x in filter(is_read, decisions)), default=search.budget)
    cap, assumptions = max(cap, harmless), {}
    for decision in (x for x in sorted(lowered) if not is_read(x)):
        assumptions[decision] = f"the metric shows no effect of it, so its own error is held to {cap:.1e}"
        while setting[decision] and evaluator.own_error(decision, setting[decision]) > cap:
            setting = _raised(search, evaluator, setting, decision)
    return setting, assumptions


def _under_top1(search: Search, evaluator: ProgramEvaluator, trial: Trial) -> tuple[Setting, dict[int, str]]:
    assumptions: dict[int, str] = {}
    while relative := trial.errors.relative:
        over = [number for number, error in enumerate(relative) if error > _OVER_THE_FIRST * relative[0]]
        setting = trial.setting
        if not (unread := set(search.lowered(setting, over)) - evaluator.feeding(0)):
            break
        decision = max(sorted(unread), key=lambda each: evaluator.own_error(each, setting[each]))
        assumptions[decision] = "top1 does not read it, so its outputs are held to twice the first one's relative error"
        trial = search.check(_raised(search, evaluator, setting, decision))
    return trial.setting, assumptions


def _raised(search: Search, evaluator: ProgramEvaluator, setting: Setting, decision: int) -> Setting:
    errors = [evaluator.own_error(decision, choice) for choice in range(len(evaluator.decisions[decision].choices))]
    rungs = (choice for choice in search.ladder(decision, errors) if choice < setting[decision])
    return changed(setting, decision, max(rungs, default=0))
