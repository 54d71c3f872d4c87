"""The report. Its fields are public, and are also the keys of its JSON. A figure that was not measured is None.

Times are seconds in one call, as a mean over the samples that the search saw.
"""

from __future__ import annotations

import dataclasses
import json
import math
from dataclasses import dataclass
from typing import Any, Literal

from motune.report.text import render

#: It rises when a key goes or changes its meaning, and not when one is added.
JSON_VERSION = 1


@dataclass(frozen=True)
class Candidate:
    """A level that a site could have taken."""

    level: str
    seconds: float | None
    #: The relative error of the site's own result, on exact operands.
    error: float | None


@dataclass(frozen=True)
class Site:
    id: int
    #: `file:line`, and the text of that line. Both are empty where the program has no source.
    source: str
    code: str
    #: The batch extents, then M, K and N, of the largest execution; and that execution's kernel.
    shape: tuple[int, ...]
    kernel: str
    executions: int
    level: str
    #: As in the chosen level's `Candidate`. The time is that of all executions.
    seconds: float | None = None
    error: float | None = None
    #: Why the next faster level lost.
    reason: str | None = None
    candidates: tuple[Candidate, ...] = ()


@dataclass(frozen=True)
class Attempt:
    """A plan that the search verified."""

    #: In the order of the sites.
    levels: tuple[str, ...]
    #: The sum of its operators' measured times.
    seconds: float | None
    error: float
    #: Whether it was within the budget, with the margin for inputs not yet seen.
    passed: bool


@dataclass(frozen=True)
class Repair:
    """A step on which the search made sites more accurate."""

    #: The ids of the sites that caused or showed too much error.
    blamed: tuple[int, ...]
    #: Each site's level before and after.
    before: tuple[str, ...]
    after: tuple[str, ...]


@dataclass(frozen=True, repr=False)
class Report:
    """What a program was compiled to, and what was measured on the way. `str` gives it as a table."""

    program: str
    target: str
    threads: int
    sites: tuple[Site, ...]
    budget: float | None = None
    metric: str | None = None
    strategy: str | None = None
    #: The metric's worst value on the samples that the search saw.
    error: float | None = None
    #: The same on samples that had no influence on the plan, if there are any.
    holdout_error: float | None = None
    #: Whether a first plan failed on the held-out samples, so that the search went on to use them.
    holdout_used: bool = False
    #: Over the user's program, and over the program compiled at its own precision.
    speedup: float | None = None
    precision_speedup: float | None = None
    #: How often the search ran the program on a sample, timing aside.
    runs: int = 0
    #: What stopped the search early, if anything did.
    stopped_by: Literal["time_limit", "interrupt"] | None = None
    attempts: tuple[Attempt, ...] = ()
    repairs: tuple[Repair, ...] = ()

    def to_json(self) -> str:
        """Strict JSON, which has no infinity: an infinite error is written as null."""
        fields = dataclasses.asdict(self, dict_factory=_finite_fields)
        return json.dumps({"version": JSON_VERSION, **fields}, indent=2, allow_nan=False)

    def __repr__(self) -> str:
        return render(self)


def _finite_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: None if isinstance(x, float) and not math.isfinite(x) else x for name, x in fields}
