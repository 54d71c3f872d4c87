"""Writes the opening of a tuning report: a headline on the speedup and the error, and the facts behind it.

The text report and the HTML page both show these. The *budget* is the largest error that the user allows, and
*held-out* samples are those that only check the search's result.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from motune.report import glossary, wording
from motune.report.records import ReportFields

_FULL_PRECISION = "the same program compiled at full precision"
#: The baselines over which a speedup is shown. Any other, such as motune's interpreter, says nothing to a user.
_BASELINES = {"original": "the original", "onnxruntime": "ONNX Runtime"}
_STOPS = {"time_limit": "stopped at the time limit", "interrupt": "interrupted"}
#: What the imported graph was checked against. A function or module is checked against the original, which
#: needs no remark.
_REFERENCES = {
    "onnxruntime": "the import agrees with ONNX Runtime on each sample that it runs",
    "onnx.reference": "the import agrees with onnx.reference on the first sample",
    "interpreter": "only motune's own interpreter, since no other runtime ran this program",
}
_INTEGERS = "everything between the inputs and the outputs is an integer, at scales fixed by the samples"
_GUARD = "each call predicts its error, and goes back to full precision if that passes the budget"
_COMMAND_GUARD = "each lowered call measures its error, and goes back to full precision if it is unlike the samples"


def headline(report: ReportFields) -> str:
    """Returns one sentence on how fast the tuned program is, over which baseline, and whether it keeps its budget."""
    if report.budget is None:
        return "Compiled with no search, so errors and times were not measured."
    # The speedup over what the user ran before is preferred. The fallback is the gain from lower precision alone.
    has_baseline = report.speedup is not None and report.speedup_over in _BASELINES
    speedup = report.speedup if has_baseline else report.precision_speedup
    baseline = _BASELINES[report.speedup_over] if has_baseline else _FULL_PRECISION
    runs = " in whole runs" if report.is_command else ""
    if speedup is None:
        speed = "Not timed"
    elif speedup < 0.98:
        speed = f"Slower than {baseline}{runs}, at {wording.ratio(speedup)} its speed"
    else:
        speed = f"{wording.ratio(speedup) if speedup > 1.02 else 'About'} as fast as {baseline}{runs}"
    if (error := _worst_error(report)) is None:
        return f"{speed}."
    return f"{speed}, and {'within' if error <= report.budget else 'over'} the budget."


def used_budget(report: ReportFields) -> float | None:
    """Returns the worst error as a share of the budget, or None if that is unknown or not finite."""
    error = _worst_error(report)
    share = error / report.budget if error is not None and report.budget else math.inf
    return max(share, 0) if math.isfinite(share) else None


def facts(report: ReportFields) -> Iterator[tuple[str, str]]:
    """Yields the label and the text of each fact that is listed under the headline."""
    if report.budget is None:
        return
    yield "error", _errors(report)
    yield "budget", f"{wording.budget(report.budget)} in {report.metric}: {glossary.metric(report.metric)}"
    if (
        report.speedup_over in _BASELINES
        and None not in (report.speedup, report.precision_speedup)
        and not report.is_command
    ):
        yield "precision", f"alone gives {wording.ratio(report.precision_speedup)}, over {_FULL_PRECISION}"
    if report.sizes:
        yield "sizes", f"the samples have {'; '.join(map(str, report.sizes))}"
    if report.reference in _REFERENCES:
        yield "reference", _REFERENCES[report.reference]
    if report.integer_only:
        yield "integers", _INTEGERS
    if report.storage:
        yield "storage", "; ".join(filter(None, [f"intermediates in {report.storage}", report.storage_reason]))
    if report.guard:
        yield "guard", _COMMAND_GUARD if report.is_command else _GUARD
    runs = wording.count(report.runs, "run") + (f", {_STOPS[report.stopped_by]}" if report.stopped_by else "")
    yield "search", f"{runs} of {report.strategy}, which {glossary.strategy(report.strategy)}"


def _worst_error(report: ReportFields) -> float | None:
    return max((error for error in (report.error, report.holdout_error) if error is not None), default=None)


def _errors(report: ReportFields) -> str:
    """Returns a phrase on the errors on the samples and on the held-out ones, and how much of the budget they use."""
    text = f"{wording.error(report.error)} on the samples"
    if report.holdout_error is not None:
        text += f" and {wording.error(report.holdout_error)} on held-out ones"
    if (used := used_budget(report)) is not None:
        text += f", which uses {wording.percent(used)} of the budget"
    if report.holdout_error is not None:
        return text
    if report.holdout_used:
        return f"{text}; a first plan failed on the held-out samples, so the search used them too"
    return f"{text}; no samples were held out"
