"""Writes the report's advice: what limits the speed, where more samples would help, and which site to pin.

A *site* is one matrix product, and a *level* is a precision at which it can run. To *pin* a site is to fix its level
for the next tuning. The *budget* is the largest error allowed. Both the text report and the HTML page show this advice.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from motune.report import wording
from motune.report.plans import NOTICEABLE, Plan
from motune.report.records import Candidate, ReportFields, Site

#: If the fastest levels would save this share of the time, the advice names the budget as the limit on speed, even if
#: another limit costs more. The budget is the easiest limit for the user to change.
_COSTLY_BUDGET = 0.15


@dataclass(frozen=True)
class TimeSplit:
    """A call's time, split into three shares that add up to 1."""

    #: The share that the sites would save at their fastest levels, which is the price of the budget.
    budget: float
    #: The share that the sites would still take at their fastest levels.
    products: float
    #: The share of all operators other than products.
    other: float

    @classmethod
    def of(cls, report: ReportFields) -> TimeSplit | None:
        """Returns a report's split, or None if the times are unknown.

        The times count as unknown if a site has a `correction`: it is in a loop or a solve that starts at a low
        precision and refines the result. The sites' times do not include the gain from that.
        """
        if any(site.correction for site in report.sites):
            return None
        now = sum(site.seconds or 0 for site in report.sites)
        if report.other_seconds is None or not 0 < (total := now + report.other_seconds) < math.inf:
            return None
        least = min(now, sum(site.least_seconds for site in report.sites))
        return cls((now - least) / total, least / total, report.other_seconds / total)


@dataclass(frozen=True)
class Pin:
    """The advice to pin a site at a level. `why` continues a sentence that starts with the site's name."""

    site: Site
    level: str
    why: str


def limit(report: ReportFields) -> str | None:
    """Returns advice on what limits the speed: the budget, the processor, or operators other than products."""
    if report.stopped_by:
        return "The search was cut short, so a longer one may find a faster plan."
    if corrected := [site.id for site in report.sites if site.correction]:
        return (
            f"The program corrects the error of {wording.sites(corrected)}, so it starts at lower levels and ends at "
            "its own precision. The times of sites and plans leave that gain out."
        )
    if not (split := TimeSplit.of(report)):
        return None
    if split.budget >= _COSTLY_BUDGET:
        return (
            f"The budget holds the speed back. With every site at its fastest level, a call would take "
            f"{wording.percent(split.budget)} less time."
        )
    if split.other > split.products:
        return (
            f"Work that is no product holds the speed back. It takes {wording.percent(split.other)} of the time, "
            "and no level changes it."
        )
    # The search does not time a level whose error is far over the budget, so `split` misses what it would save.
    # The budget is still the limit if the sites whose lowest level went untimed take most of the products' time.
    untimed = [site for site in report.sites if site.candidates and site.candidates[-1].seconds is None]
    if 2 * sum(site.seconds or 0 for site in untimed) > sum(site.seconds or 0 for site in report.sites):
        return "The budget holds the speed back. The lowest levels are so far over it that they were not timed."
    return (
        f"The {'GPU' if report.target.startswith('cuda') else 'CPU'} holds the speed back. The fastest levels on offer "
        f"would save only {wording.percent(split.budget)} of the time, so a looser budget gains little."
    )


def samples(report: ReportFields, plans: Sequence[Plan]) -> Iterator[str]:
    """Yields sentences on where more samples would help. `plans` are as `plans_of` gives them, the chosen one first."""
    if report.budget is None:
        return
    # A site has an `assumption` if lowering it had no visible effect on any sample's result.
    if silent := [site.id for site in report.sites if site.assumption]:
        yield f"The samples were silent on {wording.sites(silent)}. Add one whose result depends on that."
    speed = plans[0].speedup if plans and plans[0].is_chosen else None
    # These plans' measured errors fit the budget, but not with the statistical margin added for unseen inputs.
    near = (plan for plan in plans if not plan.attempt.passed and plan.attempt.error <= report.budget)
    if speed and (plan := next(near, None)) and (gain := (plan.speedup or 0) / speed) >= NOTICEABLE:
        yield f"Plan {plan.number} is {gain - 1:.0%} faster, and failed only by its margin. More samples narrow that."
    if report.holdout_used:
        yield "The samples differ enough that a first plan failed on the held-out ones. Add more of that kind."
    elif report.holdout_error is None:
        yield "No sample was held out to check the plan. Give at least four."
    if report.sizes:
        yield "Sizes outside those of the samples were not measured. Add the smallest and the largest that you expect."


def pin(report: ReportFields) -> Pin | None:
    """Advises a more accurate level for the site with the largest share of the output error, where possible."""
    site = max(report.sites, key=lambda site: site.error_share or 0, default=None)
    if not (site and site.error_share and (safer := _safer(site))):
        return None
    cost = (safer.seconds or 0) - (site.seconds or 0)
    price = f", for {wording.duration(cost)} more" if cost > 0 else ""
    share = wording.percent(site.error_share)
    return Pin(site, safer.level, f"causes {share} of the error. To run it at {safer.level}{price}, tune again with:")


def pin_texts(site: int | str, level: str) -> tuple[str, str]:
    """Returns a pin as it is written in Python, and on the command line."""
    return f'pin={{{site}: "{level}"}}', f"--pin {site}={level}"


def _safer(site: Site) -> Candidate | None:
    """Returns the site's fastest level that has under half of the chosen level's error, if there is one."""
    safer = (each for each in site.candidates if each.error is not None and 2 * each.error < (site.error or 0))
    return min(safer, key=lambda each: each.seconds or math.inf, default=None)
