"""Formats numbers, ids and the user's own text for display, so that every view of a report writes them alike.

A number that was not measured is None, and is usually shown as `-`. The HTML templates call this module `say`.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath


def printable(text: str) -> str:
    """Returns the text with escapes for whatever a terminal would act on, or XML and UTF-8 cannot hold."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def place(source: str) -> str:
    """Shortens `folder/file.py:line` to `file.py:line`."""
    return printable(PurePath(source).name) or "-"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def error(error: float | None) -> str:
    return "-" if error is None else "∞" if error == math.inf else f"{error:.1e}" if error else "0"


def budget(budget: float) -> str:
    """Formats an error budget like an error, but with more digits if two would round it."""
    return error(budget) if float(f"{budget:.1e}") == budget else re.sub("0+e", "e", f"{budget:.5e}")


def ratio(ratio: float | None) -> str:
    return "not measured" if ratio is None else f"{ratio:.2f}×"


def percent(share: float | None) -> str:
    return "-" if share is None else "<1%" if 0 < share < 0.005 else f"{share:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * scale:.1f} {unit}"


def shape(extents: Iterable[int]) -> str:
    return "×".join(map(str, extents))


def product(extents: Sequence[int]) -> str:
    """Formats a matrix product's extents as M×K×N, preceded by the number of such products if there is a batch."""
    batch = math.prod(extents[:-3])
    return f"{batch} of {shape(extents[-3:])}" if batch != 1 else shape(extents[-3:])


def total(figures: Iterable[float | None]) -> float | None:
    """Returns the sum of the numbers that were measured, or None if none was."""
    measured = [figure for figure in figures if figure is not None]
    return sum(measured) if measured else None


def sites(ids: Sequence[int]) -> str:
    """Formats the ids of matrix products as `site 3` or `sites 1-4, 7`."""
    return f"{'sites' if len(ids) > 1 else 'site'} {ranges(ids, 6)}"


def ranges(ids: Iterable[int], limit: int) -> str:
    """Formats ids as `1-4, 7`. After `limit` runs of consecutive ids, it only counts the rest."""
    groups = itertools.groupby(enumerate(sorted(ids)), key=lambda pair: pair[1] - pair[0])
    runs = [[id for _, id in group] for _, group in groups]
    terms = [f"{run[0]}-{run[-1]}" if run[2:] else ", ".join(map(str, run)) for run in runs]
    rest = sum(map(len, runs[limit:]))
    return ", ".join(terms[:limit]) + (f" and {rest} more" if rest else "")
