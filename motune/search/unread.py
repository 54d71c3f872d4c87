"""Limits the error of sites (matrix products) whose results the error metric ignores.

The metric sees no error from such an *unread* site, so a search would give it the lowest precision on offer. That can
happen under a custom metric, under `top1` (which reads only the first output), and in an external command. This module
runs after the search, and *raises* unread sites: it gives them more precision.

A *setting* has one choice index per site, or *decision*. Index 0 is the most accurate, and a site at any other is
*lowered*. A *trial* is a setting with its measured errors, and a *probe* is a trial with only one site lowered. A
site's *own error* is the relative error of that product alone, given exact operands.
"""

from __future__ import annotations

from motune.search.evaluator import ProgramEvaluator, Setting
from motune.search.metrics import Custom, Top1
from motune.search.state import Search, Trial, changed

#: Under `top1`, another output's relative error may be at most this many times the first output's.
_OVER_THE_FIRST = 2.0
#: With more lowered sites than this, a probe for each takes too long, so probing stops at the first site that is read.
_MANY_DECISIONS = 128


def limit_unread_sites(
    search: Search, evaluator: ProgramEvaluator, chosen: Trial, may_probe: bool, is_opaque: bool = False
) -> tuple[Trial, dict[int, str]]:
    """Raises the unread sites of `chosen`. Returns the trial to keep, and the report's notes on the limits.

    The notes are keyed by decision index. If the program `is_opaque` (it has no graph), or the metric is a user's
    function, only a probe shows whether a site is read. `may_probe` allows running new probes. If the raised setting is
    over the budget, the most accurate setting is kept instead.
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
    """Finds the unread sites by probing, and raises each until its own error is at most the worst read site's."""
    decisions = range(evaluator.site_count)
    if not any(setting[decision] for decision in decisions):
        return setting, {}
    floor = search.check(search.most_accurate).errors.measured

    def is_read(decision: int) -> bool:
        # A site is read if lowering it alone changes the metric from `floor`, its value at full precision.
        return any(errors.measured != floor for errors in search.probes[decision].values())

    # If the budget is a relative error, a site whose own error is below it needs no probe. The budget would hold even
    # if all of that error reached the outputs.
    tolerance = evaluator.metric.tolerance(search.budget)
    harmless = 0.0 if tolerance.is_absolute else tolerance.floats or 0.0
    lowered = [x for x in decisions if setting[x] and not evaluator.local_error(x, setting[x]) < harmless]
    lowered.sort(key=lambda x: -evaluator.local_error(x, setting[x]))
    for count, decision in enumerate(lowered):
        if may_probe and not is_read(decision):
            search.check(changed(search.most_accurate, decision, setting[decision]))
        if len(lowered) > _MANY_DECISIONS and is_read(decision):
            # The remaining sites have less own error than this read site, so they are within the cap anyway.
            del lowered[count:]
    cap = max((evaluator.local_error(x, setting[x]) for x in filter(is_read, decisions)), default=search.budget)
    cap, assumptions = max(cap, harmless), {}
    for decision in (x for x in sorted(lowered) if not is_read(x)):
        assumptions[decision] = f"the metric shows no effect of it, so its own error is held to {cap:.1e}"
        while setting[decision] and evaluator.local_error(decision, setting[decision]) > cap:
            setting = _raised(search, evaluator, setting, decision)
    return setting, assumptions


def _limit_under_top1(search: Search, evaluator: ProgramEvaluator, trial: Trial) -> tuple[Setting, dict[int, str]]:
    """Raises sites that do not feed the first output, worst first, until the other outputs are within their limit."""
    assumptions: dict[int, str] = {}
    # `relative` has each output's relative error. It is empty once no site is lowered.
    while relative := trial.errors.relative:
        over = [number for number, error in enumerate(relative) if error > _OVER_THE_FIRST * relative[0]]
        setting = trial.setting
        if not (unread := set(search.lowered(setting, over)) - evaluator.feeding(0)):
            break
        decision = max(sorted(unread), key=lambda each: evaluator.local_error(each, setting[each]))
        assumptions[decision] = "top1 does not read it, so its outputs are held to twice the first one's relative error"
        trial = search.check(_raised(search, evaluator, setting, decision))
    return trial.setting, assumptions


def _raised(search: Search, evaluator: ProgramEvaluator, setting: Setting, decision: int) -> Setting:
    """Returns the setting with one decision raised to its next more accurate choice that is worth trying."""
    errors = [evaluator.local_error(decision, choice) for choice in range(len(evaluator.decisions[decision].choices))]
    # The ladder leaves out each choice that is no faster than a more accurate choice.
    rungs = (choice for choice in search.ladder(decision, errors) if choice < setting[decision])
    return changed(setting, decision, max(rungs, default=0))
