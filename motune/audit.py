"""Audits a tuned program: compares every nth call's outputs with those at full precision, under the user's metric.

The usual run-time check, the guard, only estimates a call's error. An audit measures it, and so catches what the
estimate misses. `Tuned.__call__` runs the tuned and the full-precision code, and this module judges their outputs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from motune.fallbacks import warn
from motune.frontends.program import Call, Capture, Program
from motune.ir.types import Array
from motune.search.metrics import Metric, Outcome, Sample, Score

#: A share of changed predictions (`top1`) must exceed the budget by this many standard deviations to count as over it.
_STANDARD_DEVIATIONS = 3


@dataclass
class Audit:
    """The settings and state of one tuned program's audits. One call in `every` is audited."""

    every: int
    metric: Metric
    budget: float
    #: The combined score of all the audited calls, for a metric such as `top1` that is a share over many calls.
    _pooled: Score = field(default=Score(0.0, 0), repr=False)
    _has_warned: bool = field(default=False, repr=False)

    def is_due(self, call_index: int) -> bool:
        return (call_index + 1) % self.every == 0

    def objection(
        self, program: Program, capture: Capture, call: Call, exact: Sequence[Array], outputs: Sequence[Array]
    ) -> str | None:
        """Returns a message if `outputs` differ from `exact` by more than the budget allows, and otherwise None.

        `call` must hold the arguments as they were before the program wrote to them.
        """
        # `not call.args` is `by_keyword`. Only a custom metric ever calls `outcome`.
        outcome = functools.partial(outcome_of, program, capture, lambda: call, not call.args)
        scores = self.metric.scores(Sample(call.arrays, exact, outcome), outputs)
        error, allowed = max((score.error for score in scores), default=0.0), self.budget
        # One call has too few rows to judge a share such as `top1`. So the share is taken over all audits so far, and
        # the budget is widened by its sampling error and by one row.
        if not self.metric.pools_worst and error < math.inf:
            self._pooled = Score(self.metric.pool([self._pooled, scores[0]]), self._pooled.count + scores[0].count)
            error, rows = self._pooled.error, max(self._pooled.count, 1)
            allowed += _STANDARD_DEVIATIONS * math.sqrt(self.budget / rows) + 1 / rows
        if error <= allowed:
            return None
        found = f"an error of {error:.2g} under {self.metric.name}"
        return f"{program.name}: an audit found {found}, over the budget of {self.budget:g}"

    def warn_once(self, objection: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(f"{objection}. This call gets the right result, but others may not. Tune on calls like it", depth=2)


def outcome_of(
    program: Program, capture: Capture, fetch: Callable[[], Call], by_keyword: bool, outputs: Sequence[Array]
) -> Outcome:
    """Rebuilds what the caller would see if the graph's outputs had these values, as a custom metric's `Outcome`.

    `outputs` has the results, and then the new values of the mutated arguments. With `by_keyword`, the outcome gives
    the arguments as a dict instead of a tuple. `fetch` returns the call, which it may have to read from a file.
    """
    call = fetch()
    graph, before, after = capture.graph, program.copy(call), program.copy(call)
    results, written = outputs[: len(graph.results)], outputs[len(graph.results) :]
    for (target, _), value in zip(graph.writes, written, strict=True):
        after.arrays[graph.inputs.index(target)][...] = value
    value = capture.returned([np.array(result) for result in results], after)
    if by_keyword:
        return Outcome(value, dict(before.kwargs), dict(after.kwargs))
    return Outcome(value, before.args, after.args)
