"""Limits the error of sites (matrix products) whose results the metric ignores.

The metric sees no error from such an *unread* site, so a search would give it the lowest precision on offer. That
happens under a custom metric, under `top1` (which reads only the first output), and in an external command. This runs
after the strategy, and raises those sites to more accurate levels. A *setting* has one choice index per site, 0 being
the most accurate, and a *trial* is a verified setting. A site's *own error* is that on exact operands.
"""

from __future__ import annotations

from motune.search.evaluator import ProgramEvaluator, Setting
from motune.search.metrics import Custom, Top1
from motune.search.state import Search, Trial, changed

#: Under `top1`, another output's relative error may be at most this many times the first one's.
_OVER_THE_FIRST = 2.0
#: With more lowered sites than this, a run for each takes too long, so probing stops at the first site that is read.
_MANY_DECISIONS = 128


def limit_unread_sites(
    search: Search, evaluator: ProgramEvaluator, chosen: Trial, may_probe: bool, is_opaque: bool = False
) -> tuple[Trial, dict[int, str]]:
    """Raises the unread sites of `chosen`. Returns the trial to keep, and by site a sentence on how it was limited.

    Where the program `is_opaque` (it has no graph), or the metric is a function, only a run shows whether a site is
    read. `may_probe` allows such runs. If the raised setting fails, the most accurate one is kept.
    """
    if is_opaque or isinstance(evaluator.metric, Custom):
        setting, assumptions = _limit_by_probing(search, evaluator, chosen.setting, may_probe)
    elif isinstance(evaluator.metric, Top1):
        setting, assumptions = _limit_under_top1(search, evaluator, chosen)
    else:
        return chosen, {}
    held = search.check(search.repaired(assumptions, chosen.setting, setting))
    return held if held.is_valid else search.check(search.most_accurate), assumptions


def _limit_by_probing(
    search: Search, evaluator: ProgramEvaluator, setting: Setting, may_probe: bool
) -> tuple[Setting, dict[int, str]]:
    """Finds the unread sites by lowering each alone, and limits their own error to that of the worst read site."""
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


def _limit_under_top1(search: Search, evaluator: ProgramEvaluator, trial: Trial) -> tuple[Setting, dict[int, str]]:
    """Raises sites that do not feed the first output, worst first, until the other outputs are within their limit."""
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
    """Returns the setting with one decision at the next more accurate choice that is worth its time."""
    errors = [evaluator.own_error(decision, choice) for choice in range(len(evaluator.decisions[decision].choices))]
    rungs = (choice for choice in search.ladder(decision, errors) if choice < setting[decision])
    return changed(setting, decision, max(rungs, default=0))
