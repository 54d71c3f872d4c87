"""Measures a saved program's error on new samples, for `motune verify`.

It also works out the metric and the error budget to use from a saved program's report, both for that command and for
audits, in which a loaded program compares some of its calls with full precision.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from motune.archive import Contents
from motune.audit import Audit
from motune.driver import options
from motune.driver.captures import Captures
from motune.errors import ArgumentError, SizeError
from motune.passes.manager import Context
from motune.report import Report
from motune.search.candidates import outputs_of
from motune.search.metrics import METRICS, Custom, Metric, Score
from motune.tuned import dispatcher_of


class Verifier:
    """Compares a saved program's compiled code with the IR interpreter's results, one sample at a time."""

    def __init__(self, contents: Contents, metric: Metric) -> None:
        self._metric = metric
        self._captures = Captures(contents.program, Context())
        self._dispatcher = dispatcher_of(contents)
        self._scores: dict[int, list[Score]] = defaultdict(list)

    def add(self, sample: Any, place: str) -> float:
        """Runs one sample, records its scores, and returns its error. `place` names the sample in error messages."""
        call, expected = self._captures.add(sample, place)
        variant = self._dispatcher.known.get(call.signature) or self._dispatcher.variant(call)
        graph = self._captures.program.capture(call).graph
        self._metric.check(graph)
        try:
            outputs = outputs_of(graph, call.arrays, variant.run)
        except SizeError:
            # The compiled code rejected these sizes before it ran, so retry with other code.
            self._dispatcher.replace(variant, call)
            return self.add(sample, place)
        scores = self._metric.scores(expected, outputs)
        for output, score in enumerate(scores):
            self._scores[output].append(score)
        return max((score.error for score in scores), default=0.0)

    @property
    def error(self) -> float:
        """The error over all the samples so far, combined in the same way as in `tune`: usually the worst."""
        return max(map(self._metric.pool, self._scores.values()), default=0.0)


def recognisable_metric(value: Any) -> Metric:
    """Validates a `metric` option, and renames a user's function that has the name of a built-in metric.

    A report stores only the metric's name, so a function called `rel` would otherwise pass for the built-in metric.
    """
    metric = options.metric(value)
    if isinstance(metric, Custom) and metric.name in METRICS:
        metric.name = f"custom {metric.name}"
    return metric


def audit_of(report: Report, every: int | None, metric: Any) -> Audit | None:
    """Returns the `Audit` for a loaded program, with the budget and metric in its report, or None if `every` is None.

    `metric` overrides the report's, and is required if the program was tuned with a custom function.
    """
    if every is None:
        return None
    if report.budget is None:
        raise ArgumentError(f"{report.program} was compiled with no budget to audit it against; use motune.tune")
    return Audit(every, _given_or_saved(metric, report, "pass that function as metric="), report.budget)


def criterion(report: Report, metric: Any, budget: float | None) -> tuple[Metric, float]:
    """Returns the metric and the budget to verify against. If either is None, the report's is used."""
    chosen = _given_or_saved(metric, report, "name it again, as in --metric file.py:function")
    if budget is None and (report.budget is None or chosen.name != report.metric):
        raise ArgumentError(f"{report.program} has no budget under the metric {chosen.name!r}; give one with --budget")
    budget = report.budget if budget is None else budget
    if budget is None or not 0 <= budget < float("inf"):
        raise ArgumentError(f"the budget is {budget}, and must be a finite number of at least 0")
    return chosen, budget


def _given_or_saved(metric: Any, report: Report, advice: str) -> Metric:
    """Returns `metric` or, if that is None, the report's. `advice` says how to give a function that was not saved."""
    if metric is None and report.metric not in (None, *METRICS):
        cause = f"was tuned under the metric {report.metric!r}, and a saved program holds no code"
        raise ArgumentError(f"{report.program} {cause}; {advice}")
    return recognisable_metric(metric or report.metric or "rel")
