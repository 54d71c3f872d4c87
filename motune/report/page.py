"""The report as one HTML page. This sums the records up, and `templates/report.html` lays the sums out."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from motune.report import layout, templating, wording
from motune.report.charts import ErrorAxis, Histogram, LinearAxis
from motune.report.flow import Flow
from motune.report.palette import rank
from motune.report.records import Attempt, Repair, ReportFields, Site


@dataclass(frozen=True)
class _Line:
    """The sites of one source line. The layers of a network are many sites on a few lines."""

    sites: Sequence[Site]
    levels: Sequence[tuple[str, int]]
    seconds: float
    #: With each site at the most accurate level that it could have taken.
    full_seconds: float
    error_share: float | None
    own_error: float | None


@dataclass(frozen=True)
class _Plan:
    attempt: Attempt
    #: The level of the one site that it lowers, or else how many sites it has at each level.
    summary: str
    is_probe: bool
    is_chosen: bool
    #: Over the most accurate plan, going by the operators' times.
    speedup: float | None


def render_page(report: ReportFields) -> str:
    flow, plans, comparison = Flow.of_report(report), _plans(report), report.comparison
    speedups = [plan.speedup for plan in plans if plan.speedup is not None]
    values = [value for point in comparison.points for value in point] if comparison else []
    return templating.render(
        "report.html",
        report=report,
        flow=flow,
        drawing=layout.draw(flow),
        levels=_tally(site.level for site in report.sites),
        lines=_lines(report),
        plans=plans,
        error_axis=ErrorAxis.around([report.budget or 0, *(plan.attempt.error for plan in plans)]),
        speed_axis=LinearAxis.around([1, *speedups], 0.12) if speedups else None,
        repairs=[(repair, _moves(repair)) for repair in report.repairs],
        value_axis=LinearAxis.around(values) if values else None,
        histogram=Histogram.of(comparison) if comparison else None,
        part=_part,
    )


def render_frame(report: ReportFields) -> str:
    """The page in a sandboxed frame, so that no style, script or id passes between it and a notebook."""
    return templating.render("frame.html", report=report, page=render_page(report).splitlines())


def _tally(levels: Iterable[str]) -> list[tuple[str, int]]:
    return sorted(Counter(levels).items(), key=lambda pair: rank(pair[0]))


def _part(value: float | None, whole: float | None) -> float:
    """A bar's length, from 0 to 1."""
    if not value or not whole or value < 0 or whole < 0:
        return 0.0
    return 1.0 if value >= whole else value / whole


def _full_seconds(sites: Iterable[Site]) -> float:
    return sum(candidate.seconds or 0 for site in sites for candidate in site.candidates[:1])


def _lines(report: ReportFields) -> list[_Line]:
    groups = defaultdict(list)
    for site in report.sites:
        groups[site.source or site.id].append(site)

    def line(sites: Sequence[Site]) -> _Line:
        shares = [site.error_share for site in sites if site.error_share is not None]
        own_error = max((site.error for site in sites if site.error is not None), default=None)
        levels, seconds = _tally(site.level for site in sites), sum(site.seconds or 0 for site in sites)
        return _Line(sites, levels, seconds, _full_seconds(sites), sum(shares) if shares else None, own_error)

    return [line(sites) for sites in groups.values()]


def _plans(report: ReportFields) -> list[_Plan]:
    chosen = {site.id: site.level for site in report.sites}
    accurate = chosen | {site.id: site.candidates[0].level for site in report.sites if site.candidates}
    full_seconds = (report.other_seconds or 0) + _full_seconds(report.sites)

    def plan(attempt: Attempt, levels: Mapping[int, str]) -> _Plan:
        lowered = [id for id, level in levels.items() if level != accurate[id]]
        summary = ", ".join(f"{count} at {level}" for level, count in _tally(levels.values())) or "no sites"
        if is_probe := len(lowered) == 1 < len(levels):
            summary = f"site {lowered[0]} alone at {levels[lowered[0]]}"
        summary += f", stored in {attempt.storage}" if attempt.storage else ""
        is_chosen = levels == chosen and attempt.storage == report.storage
        speedup = full_seconds / attempt.seconds if attempt.seconds else math.inf
        return _Plan(attempt, summary, is_probe, is_chosen, speedup if 0 < speedup < math.inf else None)

    return list(map(plan, report.attempts, report.plans()))


def _moves(repair: Repair) -> list[tuple[str, str, str]]:
    """The sites that made each move, and its two levels."""
    moved = defaultdict(list)
    for change in repair.changes:
        moved[change.before, change.after].append(change.site)
    return [(wording.ranges(ids, 12), before, after) for (before, after), ids in moved.items()]
