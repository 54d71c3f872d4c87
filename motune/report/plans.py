"""Prepares the plans that the search verified for display: their speedups, their verdicts, and advice on budgets.

A *plan* gives each *site* (matrix product) a precision *level*. It *lowers* a site if that is not the site's most
accurate level. A plan passes if its *bound*, which is its error plus a margin for inputs not yet seen, is within the
budget. The report stores each plan as an `Attempt`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from motune.report import wording
from motune.report.palette import count_levels
from motune.report.records import Attempt, ReportFields

#: Two plans' speeds count as different if their ratio is at least this.
NOTICEABLE = 1.03


@dataclass(frozen=True)
class Plan:
    """One verified plan, as a row of the report's table of plans."""

    #: The plan's position in the order tried, from 1.
    number: int
    attempt: Attempt
    #: A description: the level of the one site that it lowers, or else how many sites it has at each level.
    summary: str
    #: Whether the plan is a probe, which lowers one site alone to measure that site's effect on the outputs.
    is_probe: bool
    is_chosen: bool
    #: The speedup over the most accurate plan, from the sums of the operators' times. None if it was not timed.
    speedup: float | None
    verdict: str

    @property
    def needs(self) -> float:
        """The least budget that the plan would pass: its error with the margin."""
        return max(self.attempt.error, self.attempt.bound or 0)


def plans_of(report: ReportFields) -> list[Plan]:
    """Returns the report's plans: the chosen one first, and then the others from the fastest."""
    chosen = {site.id: site.level for site in report.sites}
    accurate = chosen | {site.id: site.candidates[0].level for site in report.sites if site.candidates}
    full_seconds = (report.other_seconds or 0) + sum(site.full_seconds for site in report.sites)

    def plan(number: int, attempt: Attempt, levels: Mapping[int, str]) -> Plan:
        lowered = [id for id, level in levels.items() if level != accurate[id]]
        # Two plans with the same levels can differ in `storage`, the dtype in which intermediate values are kept.
        is_chosen = levels == chosen and attempt.storage == report.storage
        summary = ", ".join(f"{count} at {level}" for level, count in count_levels(levels.values())) or "no sites"
        # The only lowered site of several. The chosen plan never counts as a probe.
        if is_probe := len(lowered) == 1 < len(levels) and not is_chosen:
            summary = f"site {lowered[0]} alone at {levels[lowered[0]]}"
        summary += f", stored in {attempt.storage}" if attempt.storage else ""
        summary += ", with corrections" if is_chosen and any(site.correction for site in report.sites) else ""
        speedup = full_seconds / attempt.seconds if attempt.seconds else math.inf
        verdict = "chosen" if is_chosen else _verdict(attempt, report.budget or 0)
        return Plan(number, attempt, summary, is_probe, is_chosen, speedup if 0 < speedup < math.inf else None, verdict)

    plans = map(plan, range(1, len(report.attempts) + 1), report.attempts, report.plans())
    return sorted(plans, key=lambda plan: (not plan.is_chosen, -(plan.speedup or 0)))


def _verdict(attempt: Attempt, budget: float) -> str:
    if attempt.passed:
        return "within the budget"
    if attempt.error > budget:
        return "over the budget"
    return "over it with the margin" if attempt.bound is None or attempt.bound > budget else "failed another check"


def other_budgets(report: ReportFields, plans: Sequence[Plan]) -> Iterator[str]:
    """Yields sentences on what a looser and a tighter budget would give, going by the plans that were measured."""
    if not (plans and plans[0].is_chosen and (speed := plans[0].speedup) and report.budget):
        return
    timed = [(plan, plan.speedup / speed) for plan in plans if plan.speedup and plan.needs < math.inf]
    # `gain` is a plan's speed over the chosen plan's. The plans are sorted, so `[:1]` takes the fastest.
    faster = [(plan, gain) for plan, gain in timed if gain >= NOTICEABLE and plan.needs > report.budget]
    for plan, gain in faster[:1]:
        yield (
            f"A budget of about {wording.error(plan.needs)} would allow plan {plan.number}, "
            f"which is {gain - 1:.0%} faster than the chosen one."
        )
    if not faster:
        yield "No faster plan was refused for its error."
    # A tighter budget is worth mentioning only if it is under half of what the chosen plan needs.
    tighter = [(plan, gain) for plan, gain in timed if 0 < plan.needs < min(plans[0].needs, report.budget) / 2]
    for plan, gain in tighter[:1]:
        cost = f"is {1 - gain:.0%} slower" if gain * NOTICEABLE < 1 else "is about as fast"
        yield f"A budget of about {wording.error(plan.needs)} would still allow plan {plan.number}, which {cost}."
