"""Renders a tuning report as one self-contained HTML page, for `Report.to_html` and for notebooks.

This file gathers the values that the page shows, and `templates/report.html` lays them out.
"""

from __future__ import annotations

from collections import defaultdict

from motune.report import advice, glossary, templating, verdict, wording
from motune.report.charts import Histogram, LinearAxis, PlanChart
from motune.report.explorer import Explorer
from motune.report.palette import count_levels
from motune.report.plans import other_budgets, plans_of
from motune.report.records import Repair, ReportFields


def render_page(report: ReportFields) -> str:
    plans, comparison = plans_of(report), report.comparison
    values = [value for point in comparison.points for value in point] if comparison else []
    return templating.render(
        "report.html",
        report=report,
        verdict=verdict,
        advice=advice,
        glossary=glossary,
        explorer=Explorer(report) if report.sites else None,
        levels=count_levels(site.level for site in report.sites),
        plans=plans,
        plan_chart=PlanChart.of(plans, report.budget or 0),
        other_budgets=list(other_budgets(report, plans)),
        repairs=[(repair, _moves(repair)) for repair in report.repairs],
        value_axis=LinearAxis.around(values) if values else None,
        histogram=Histogram.of(comparison) if comparison else None,
    )


def render_frame(report: ReportFields) -> str:
    """Returns the page in a sandboxed iframe, so that no style, script or id passes between it and a notebook."""
    return templating.render("frame.html", report=report, page=render_page(report).splitlines())


def _moves(repair: Repair) -> list[tuple[str, str, str]]:
    """Groups a repair's changes of precision as (ids of the matrix products, precision before, precision after).

    A repair is a step in which the search gave some products more precision, because the error was too large.
    """
    moved = defaultdict(list)
    for change in repair.changes:
        moved[change.before, change.after].append(change.site)
    return [(wording.ranges(ids, 12), before, after) for (before, after), ids in moved.items()]
