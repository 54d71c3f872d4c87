"""The `levelized` search strategy: the algorithm of moTuner (Mo, Lin, Zhang and Lu, Computing Frontiers 2022).

It visits the sites (matrix products) in order, one per run, and gives each the fastest precision level at which its own
result is within the error budget. Each run is a *shadow run*, which executes the program op by op and compares each
product with its full-precision result. A site that is over the budget is *raised* to a more accurate level, with the
sites upstream of it, and is never lowered again. Such a step is a *repair*. A *setting* has one choice index per site,
and index 0 is the most accurate.

With one full-precision run before, and a round of repairs per lower level after, N sites with three levels take N+3
runs. The paper stops there. motune's budget applies to the program's outputs, so repairs then go on until the outputs
pass too.
"""

from __future__ import annotations

from collections.abc import Sequence

from motune.search.evaluator import Setting, Shadow
from motune.search.state import Search, changed


def levelized(search: Search) -> None:
    """Tunes each site in turn, repairs the sites that are over the budget, and then repairs until the outputs pass."""
    evaluator, setting = search.evaluator, search.most_accurate
    # The full-precision run, whose results the shadow runs are compared with.
    evaluator.survey(keep_results=True)

    for site in range(len(setting)):
        # Besides running the setting, this tries each choice of `site`, and puts their errors in `shadow.probed`.
        shadow = evaluator.shadow(setting, probe=site)
        blamed = _over_budget(search, shadow, tuned=site)
        if within := _within_budget(search, shadow, site):
            # The ladder orders the useful choices from the most accurate to the fastest.
            setting = changed(setting, site, search.ladder(site, shadow.probed, within)[-1])
        else:
            blamed.append(site)
        setting = _repair(search, setting, blamed)

    levels = max((len(decision.choices) for decision in evaluator.decisions), default=1)
    for _ in range(levels - 1):
        blamed = _over_budget(search, evaluator.shadow(setting), tuned=len(setting))
        setting = _repair(search, setting, blamed)

    # Runs the compiled program. The suspects are the sites, unless at index 0, that feed an output over the budget.
    while blamed := search.suspects(search.check(setting)):
        setting = _repair(search, setting, blamed)


def _over_budget(search: Search, shadow: Shadow, tuned: int) -> list[int]:
    """Returns the sites, among the first `tuned`, whose results are over the budget in a shadow run."""
    return [site for site in range(tuned) if not shadow.errors[site] <= search.budget]


def _within_budget(search: Search, shadow: Shadow, site: int) -> list[int]:
    """Returns the probed site's choices that are within the budget, and records for the report why the rest are not."""
    within = []
    for choice, error in enumerate(shadow.probed):
        if error <= search.budget:
            within.append(choice)
        else:
            search.objections[site, choice] = f"gives {error:.1e} at this site"
    return within


def _repair(search: Search, setting: Setting, blamed: Sequence[int]) -> Setting:
    """Returns the setting with the blamed sites, and all sites upstream of them, each raised by one level.

    If the next more accurate level is no faster than the most accurate level, the site goes straight to the latter.
    """
    raised = setting
    for site in search.with_related(blamed):
        if setting[site]:
            costs, above = search.evaluator.costs[site], setting[site] - 1
            raised = changed(raised, site, above if costs[above].beats(costs[0]) else 0)
            search.objections[site, setting[site]] = "was raised in a repair"
    return search.repaired(blamed, setting, raised)
