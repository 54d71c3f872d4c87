"""The report as plain text."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    from motune.report.records import Report, Site

WIDTH = 100

_STOPS = {"time_limit": "stopped at the time limit", "interrupt": "interrupted"}


def render(report: Report) -> str:
    text = io.StringIO()
    # Names and paths are the user's own text, so nothing in them is read as markup.
    console = Console(file=text, width=WIDTH, color_system=None, markup=False, emoji=False, force_jupyter=False)
    threads = _count(report.threads, "thread")
    console.print(f"{_printable(report.program)} on {report.target}, {threads}")
    kernels = _grouped(report.sites, "kernel", lambda site: site.kernel)
    reasons = _grouped(report.sites, "why not faster", lambda site: site.reason)
    for table in (_summary(report), _sites(report.sites), kernels, reasons):
        if table.row_count:
            console.print("", table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _summary(report: Report) -> Table:
    table = Table(Column(), Column(overflow="fold"), box=None, show_header=False, pad_edge=False)
    for label, value in _figures(report):
        table.add_row(label, value)
    return table


def _figures(report: Report) -> Iterator[tuple[str, str]]:
    if report.budget is None:
        yield "search", "none, so errors and times were not measured"
        return
    yield "budget", f"{report.budget:g} ({_printable(report.metric or '')})"
    held_out = "no samples were held out"
    if report.holdout_error is not None:
        held_out = f"{_error(report.holdout_error)} on held-out samples"
    elif report.holdout_used:
        held_out = "a first plan failed on the held-out samples, so the search used them too"
    yield "error", f"{_error(report.error)}; {held_out}"
    original, own = _ratio(report.speedup), _ratio(report.precision_speedup)
    yield "speedup", f"{original} over the original; {own} over full precision, compiled"
    stop = f"; {_STOPS[report.stopped_by]}" if report.stopped_by else ""
    yield "search", f"{report.strategy}, {_count(report.runs, 'run')}{stop}"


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
        source, shape = _printable(PurePath(site.source).name) or "-", "×".join(map(str, site.shape))
        figures = _duration(site.seconds), _error(site.error)
        table.add_row(str(site.id), source, shape, str(site.executions), site.level, *figures)
    return table


def _grouped(sites: Sequence[Site], header: str, text_of: Callable[[Site], str | None]) -> Table:
    """A row for each distinct text, since these are long and many sites share one."""
    ids = defaultdict(list)
    for site in sites:
        if text := text_of(site):
            ids[text].append(str(site.id))
    table = Table(Column("sites", max_width=WIDTH // 2), header, box=None, pad_edge=False)
    for text, group in ids.items():
        table.add_row(", ".join(group), text)
    return table


def _printable(text: str) -> str:
    """The text with escapes for whatever a terminal would act on."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _error(error: float | None) -> str:
    return "-" if error is None else f"{error:.1e}" if error else "0"


def _ratio(ratio: float | None) -> str:
    return "not measured" if ratio is None else f"{ratio:.2f}×"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.1f} {unit}"
