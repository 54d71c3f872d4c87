"""Sets the limits of a tuned command's guard, the run-time check that redoes a BLAS call at full precision.

Each call that runs at a lowered precision measures *readings*: the size of its result, its error and, for a solve or a
factorisation, a condition estimate. The preloaded library sees only the BLAS calls, so it cannot predict how an error
affects the program's results. Instead, each site (call site of a BLAS routine) is limited to the largest readings seen
on the samples, times a margin, so that calls like the samples' pass.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from motune.export.preload import Choice, Plan, Readings, Trace
from motune.guard.calibration import RESOLUTION, margin_for
from motune.levels import BlockedLevel


def guarded(plan: Plan, traces: Iterable[Trace], headroom: float) -> Plan:
    """Returns the plan with guard limits set for each lowered site.

    `traces` come from running the samples under that plan. `headroom` is the factor by which the plan's errors could
    grow and stay within the budget.
    """
    seen = defaultdict(list)
    for site in (site for trace in traces for site in trace.sites if site.taken_calls):
        seen[site.key].append(site.readings)
    choices = {
        key: Choice(choice.level, _limits(seen[key], choice.level, margin_for(headroom))) if choice.level else choice
        for key, choice in plan.choices.items()
    }
    return replace(plan, choices=choices)


def _limits(seen: Sequence[Readings], level: BlockedLevel, margin: float) -> Readings:
    """Returns one site's limits: the largest of each reading in `seen`, times `margin`, or twice `margin` for the size.

    `error` is absolute, `relative` is `error / size`, and `residual` is the relative error without the result's two
    dominant components. If the samples showed no error, the level's nominal (typical) error is assumed.
    """
    size, error, relative, residual, condition = map(max, zip(Readings(0, 0, 0, 0, 0), *seen, strict=True))
    if not error:
        relative = residual = level.nominal_error
    # No error limit may be finer than `RESOLUTION`, the least relative error that the guard can measure.
    relative = max(relative, RESOLUTION)
    unscaled = 2 * size, max(error, RESOLUTION * size) if error else relative * size, relative, max(residual, relative)
    # A reading that is still 0, such as the condition of a plain product, was not measured and gets no limit.
    return Readings(*(margin * each if each > 0 else math.inf for each in (*unscaled, condition)))
