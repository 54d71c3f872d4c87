"""How figures and the user's text are written, so that every view says the same."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable
from pathlib import PurePath

STOPS = {"time_limit": "stopped at the time limit", "interrupt": "interrupted"}
#: A speedup over anything else says nothing to a user.
RIVALS = {"original": "the original", "onnxruntime": "ONNX Runtime"}
#: A function's and a module's go without saying.
REFERENCES = {
    "onnxruntime": "the import agrees with ONNX Runtime on each sample that it runs",
    "onnx.reference": "the import agrees with onnx.reference on the first sample",
    "interpreter": "only motune's own interpreter, since no other runtime ran this program",
}
INTEGERS = "everything between the inputs and the outputs is an integer, at scales fixed by the samples"
GUARD = "each call predicts its error, and goes back to full precision if that passes the budget"
COMMAND_GUARD = "each lowered call measures its error, and goes back to full precision if it is unlike the samples"


def printable(text: str) -> str:
    """The text with escapes for whatever a terminal would act on, or XML and UTF-8 cannot hold."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def place(source: str) -> str:
    return printable(PurePath(source).name) or "-"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def error(error: float | None) -> str:
    return "-" if error is None else "∞" if error == math.inf else f"{error:.1e}" if error else "0"


def storage(name: str, reason: str | None) -> str:
    return printable(f"intermediates in {name}" + (f"; {reason}" if reason else ""))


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


def ranges(ids: Iterable[int], limit: int | None = None) -> str:
    """Ids as in `1-4, 7`, with at most `limit` terms."""
    groups = itertools.groupby(enumerate(sorted(ids)), key=lambda pair: pair[1] - pair[0])
    runs = [[id for _, id in group] for _, group in groups]
    terms = [f"{run[0]}-{run[-1]}" if run[2:] else ", ".join(map(str, run)) for run in runs]
    rest = sum(map(len, runs[limit:])) if limit else 0
    return ", ".join(terms[:limit]) + (f" and {rest} more" if rest else "")
