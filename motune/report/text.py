"""Renders a tuning report as plain text, which is what `print(report)` and the command line show.

The text has the HTML page's headline and advice, and a table of the *sites* (matrix products) with their precision
levels. As on the page, a *repeat*, which is a run of identical blocks such as a network's layers, is shown once.
"""

from __future__ import annotations

import io
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Column, Table

from motune.report import advice, glossary, names, verdict, wording
from motune.report.blocks import Block, outline
from motune.report.palette import count_levels
from motune.report.plans import other_budgets, plans_of
from motune.report.records import ReportFields, Site

WIDTH = 100
#: The most rows in a table of remarks. The remarks whose sites take the most time are kept.
_MOST_REMARKS = 8


def render(report: ReportFields) -> str:
    text = io.StringIO()
    # Names and paths are the user's own text, so nothing in them is read as markup.
    console = Console(file=text, width=WIDTH, color_system=None, markup=False, emoji=False, force_jupyter=False)
    threads = wording.count(report.threads, "thread")
    console.print(f"{wording.printable(report.program)} on {wording.printable(report.target)}, {threads}")
    console.print(verdict.headline(report))
    for warning in report.warnings:
        console.print(f"warning: {wording.printable(warning)}")
    tables = (
        _labelled(verdict.facts(report)),
        _sites(report),
        _labelled((level, glossary.level(level)) for level, _ in count_levels(site.level for site in report.sites)),
        _remarks(report.sites, "corrected", lambda site: site.correction),
        _remarks(report.sites, "kernel", lambda site: site.kernel),
        _remarks(report.sites, "why not faster", lambda site: site.reason),
        _remarks(report.sites, "assumed", lambda site: site.assumption),
        _labelled(_advice(report)),
    )
    for table in tables:
        if table.row_count:
            console.print("", table)
    for note in report.notes:
        console.print(f"\nnote: {wording.place(note.source)}: {wording.printable(note.text)}")
        console.print(f"    {wording.printable(note.code)}")
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def _labelled(rows: Iterable[tuple[str, str]]) -> Table:
    """Returns a table of labels and their texts, with no header."""
    table = Table(Column(overflow="fold"), Column(overflow="fold"), box=None, show_header=False, pad_edge=False)
    for row in rows:
        table.add_row(*map(wording.printable, row))
    return table


def _advice(report: ReportFields) -> Iterator[tuple[str, str]]:
    """Yields the label and the text of each paragraph of advice that is not empty."""
    plans, pin = plans_of(report), advice.pin(report)
    paragraphs = {
        "speed": advice.limit(report),
        "budgets": " ".join(other_budgets(report, plans)),
        "samples": " ".join(advice.samples(report, plans)),
        "pin": pin and f"Site {pin.site.id} {pin.why} {' or '.join(advice.pin_texts(pin.site.id, pin.level))}",
    }
    yield from ((label, text) for label, text in paragraphs.items() if text)


def _sites(report: ReportFields) -> Table:
    """Returns the table with a row for each site.

    Sites with the same place in each copy of a repeat share one row, with their total time and their worst error.
    """
    table = Table(
        Column("site", justify="right", no_wrap=True),
        Column("source", overflow="fold"),
        Column("M×K×N"),
        Column("count", justify="right", no_wrap=True),
        Column("level"),
        Column("time", justify="right", no_wrap=True),
        Column("error", justify="right", no_wrap=True),
        box=None,
        pad_edge=False,
    )
    by_id, named = {site.id: site for site in report.sites}, names.distinct_names(report.sites)

    def add(block: Block, repeats: Sequence[str]) -> None:
        """Adds a block's rows. `repeats` names the repeats around the block, each of which indents its rows."""
        indent = "  " * len(repeats)
        if block.folded:
            table.add_row("", f"{indent}{wording.printable(block.name)} ×{block.times}")
            add(block.folded, [*repeats, block.name])
        elif block.parts:
            for part in block.parts:
                add(part, repeats)
        else:
            name = names.shared_name([named[id] for id in block.ids])
            # The repeat's row already shows the shared prefix, so `layer.*.query` is cut to `query`.
            add_sites(block.ids, indent + (name.split(f"{repeats[-1]}.")[-1] if repeats else name))

    def add_sites(ids: Sequence[int], name: str) -> None:
        sites = [by_id[id] for id in ids]
        levels = Counter(wording.printable(site.spelling) for site in sites)
        table.add_row(
            f"{ids[0]}, {ids[1]}…{ids[-1]}" if ids[3:] else ", ".join(map(str, ids)),
            name,
            wording.product(sites[0].shape),
            str(sum(site.executions for site in sites)),
            "\n".join(f"{level} ×{count}" if ids[1:] else level for level, count in levels.most_common()),
            wording.duration(wording.total(site.seconds for site in sites)),
            wording.error(max((site.error for site in sites if site.error is not None), default=None)),
        )

    if report.sites:
        add(outline(report), [])
    return table


def _remarks(sites: Sequence[Site], header: str, text_of: Callable[[Site], str | None]) -> Table:
    """Returns a table of one kind of remark on sites, with a row per distinct text, since many sites share one."""
    groups = defaultdict(list)
    for site in sites:
        if text := text_of(site):
            groups[text].append(site)
    texts = sorted(groups, key=lambda text: -sum(site.seconds or 0 for site in groups[text]))
    table = Table(Column("sites", max_width=WIDTH // 3), header, box=None, pad_edge=False)
    for text in texts[:_MOST_REMARKS]:
        table.add_row(wording.ranges((site.id for site in groups[text]), 12), wording.printable(text))
    if rest := sum(len(groups[text]) for text in texts[_MOST_REMARKS:]):
        table.add_row(f"{rest} more", "see the page or the JSON")
    return table
