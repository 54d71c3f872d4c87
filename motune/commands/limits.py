"""Sets the guard's limits for a command, from what its lowered calls read on the samples.

The library sees no more of the program than its BLAS calls, so no model can carry an error to the results. Each call is
held to the samples' readings instead, with a margin, so that calls like theirs do not fire.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from motune.export.preload import Choice, Plan, Readings, Trace
from motune.guard.calibration import RESOLUTION, margin_for
from motune.levels import BlockedLevel


def guarded(plan: Plan, traces: Iterable[Trace], room: float) -> Plan:
    """`traces` are of runs under the plan. `room` is the factor by which its errors could grow within the budget."""
    seen = defaultdict(list)
    for site in (site for trace in traces for site in trace.sites if site.taken_calls):
        seen[site.key].append(site.readings)
    choices = {
        key: Choice(choice.level, _limits(seen[key], choice.level, margin_for(room))) if choice.level else choice
        for key, choice in plan.choices.items()
    }
    return replace(plan, choices=choices)


def _limits(seen: Sequence[Readings], level: BlockedLevel, margin: float) -> Readings:
    """A reading that was 0 or not finite gives no limit, except that the relative error always has one."""
    size, error, relative, residual, condition = map(max, zip(Readings(0, 0, 0, 0, 0), *seen, strict=True))
    if not error:
        relative = residual = level.nominal_error
    relative = max(relative, RESOLUTION)
    usual = 2 * size, max(error, RESOLUTION * size) if error else relative * size, relative, max(residual, relative)
    return Readings(*(margin * each if each > 0 else math.inf for each in (*usual, condition)))
