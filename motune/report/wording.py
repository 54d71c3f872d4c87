"""How figures and the user's text are written, so that every view says the same."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Sequence
from pathlib import PurePath


def printable(text: str) -> str:
    """The text with escapes for whatever a terminal would act on, or XML and UTF-8 cannot hold."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def place(source: str) -> str:
    return printable(PurePath(source).name) or "-"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def error(error: float | None) -> str:
    return "-" if error is None else "∞" if error == math.inf else f"{error:.1e}" if error else "0"


def budget(budget: float) -> str:
    """As errors are written, with more digits only if it has them."""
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
    """M×K×N, after the number of such products if there is a batch."""
    batch = math.prod(extents[:-3])
    return f"{batch} of {shape(extents[-3:])}" if batch != 1 else shape(extents[-3:])


def total(figures: Iterable[float | None]) -> float | None:
    """The sum of the figures that were measured, if any was."""
    measured = [figure for figure in figures if figure is not None]
    return sum(measured) if measured else None


def sites(ids: Sequence[int]) -> str:
    return f"site{'s' * (len(ids) > 1)} {ranges(ids, 6)}"


def ranges(ids: Iterable[int], limit: int | None = None) -> str:
    """Ids as in `1-4, 7`, with at most `limit` terms."""
    groups = itertools.groupby(enumerate(sorted(ids)), key=lambda pair: pair[1] - pair[0])
    runs = [[id for _, id in group] for _, group in groups]
    terms = [f"{run[0]}-{run[-1]}" if run[2:] else ", ".join(map(str, run)) for run in runs]
    rest = sum(map(len, runs[limit:])) if limit else 0
    return ", ".join(terms[:limit]) + (f" and {rest} more" if rest else "")
