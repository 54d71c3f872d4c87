"""The report as plain text."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from rich.console import Console
from rich.table import Column, Table

from motune.report import wording
from motune.report.records import ReportFields, Site

WIDTH = 100


def render(report: ReportFields) -> str:
    text = io.StringIO()
    # Names and paths are the user's own text, so nothing in them is read as markup.
    console = Console(file=text, width=WIDTH, color_system=None, markup=False, emoji=False, force_jupyter=False)
    threads = wording.count(report.threads, "thread")
    console.print(f"{wording.printable(report.program)} on {wording.printable(report.target)}, {threads}")
    for warning in report.warnings:
        console.print(f"warning: {wording.printable(warning)}")
    kernels = _grouped(report.sites, "kernel", lambda site: site.kernel)
    reasons = _grouped(report.sites, "why not faster", lambda site: site.reason)
    assumptions = _grouped(report.sites, "assumed", lambda site: site.assumption)
    corrections = _grouped(report.sites, "corrected", lambda site: site.correction)
    for table in (_summary(report), _sites(report.sites), corrections, kernels, reasons, assumptions):
        if table.row_count:
            console.print("", table)
    for note in report.notes:
        console.print(f"\nnote: {wording.place(note.source)}: {wording.printable(note.text)}")
        console.print(f"    {wording.printable(note.code)}")
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _summary(report: ReportFields) -> Table:
    table = Table(Column(), Column(overflow="fold"), box=None, show_header=False, pad_edge=False)
    for label, value in _figures(report):
        table.add_row(label, wording.printable(value))
    return table


def _figures(report: ReportFields) -> Iterator[tuple[str, str]]:
    if report.budget is None:
        yield "search", "none, so errors and times were not measured"
        return
    yield "budget", f"{report.budget:g} ({report.metric})"
    if report.sizes:
        yield "measured", "; ".join(map(str, report.sizes))
    held_out = "no samples were held out"
    if report.holdout_error is not None:
        held_out = f"{wording.error(report.holdout_error)} on held-out samples"
    elif report.holdout_used:
        held_out = "a first plan failed on the held-out samples, so the search used them too"
    yield "error", f"{wording.error(report.error)}; {held_out}"
    if report.reference in wording.REFERENCES:
        yield "reference", wording.REFERENCES[report.reference]
    own, rival = (
        f"{wording.ratio(report.precision_speedup)} over full precision, compiled",
        wording.RIVALS.get(report.speedup_over),
    )
    if report.is_command:
        yield "speedup", f"{wording.ratio(report.speedup)} over the original, in whole runs"
    else:
        yield "speedup", f"{wording.ratio(report.speedup)} over {rival}; {own}" if rival else own
    if report.integer_only:
        yield "integers", wording.INTEGERS
    if report.storage:
        yield "storage", wording.storage(report.storage, report.storage_reason)
    if report.guard:
        yield "guard", wording.COMMAND_GUARD if report.is_command else wording.GUARD
    stop = f"; {wording.STOPS[report.stopped_by]}" if report.stopped_by else ""
    yield "search", f"{report.strategy}, {wording.count(report.runs, 'run')}{stop}"


def _sites(sites: Sequence[Site]) -> Table:
    table = Table(
        Column("site", justify="right", no_wrap=True),
        Column("source", overflow="fold"),
        Column("M×K×N", no_wrap=True),
        Column("count", justify="right", no_wrap=True),
        Column("level", no_wrap=True),
        Column("time", justify="right", no_wrap=True),
        Column("error", justify="right", no_wrap=True),
        box=None,
        pad_edge=False,
    )
    for site in sites:
        source, shape = wording.place(site.source), wording.shape(site.shape)
        figures = wording.duration(site.seconds), wording.error(site.error)
        level = f"{site.level}{{{site.options}}}" if site.options else site.level
        table.add_row(str(site.id), source, shape, str(site.executions), wording.printable(level), *figures)
    return table


def _grouped(sites: Sequence[Site], header: str, text_of: Callable[[Site], str | None]) -> Table:
    """A row for each distinct text, since these are long and many sites share one."""
    ids = defaultdict(list)
    for site in sites:
        if text := text_of(site):
            ids[text].append(str(site.id))
    table = Table(Column("sites", max_width=WIDTH // 2), header, box=None, pad_edge=False)
    for text, group in ids.items():
        table.add_row(", ".join(group), wording.printable(text))
    return table
