"""Records the data-dependent branches that a trace took, and compares two traces' records.

A trace that follows a branch records a run-time check that later calls take the same path. When another sample call
fails such a check, `FunctionProgram` compares the records, to see whether the two calls ran an unrolled loop for
different numbers of iterations.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from motune.ir.graph import Location


@dataclass(frozen=True, slots=True)
class Branch:
    """One test of a traced condition, and its outcome on the call being traced."""

    #: Identifies the condition by its exact position and those of the calls that led to it. `location` would not do:
    #: one line can hold several conditions, and one helper can have many callers.
    place: Hashable
    location: Location | None
    outcome: bool


def uneven_loop(first: Sequence[Branch], second: Sequence[Branch]) -> tuple[Location | None, int, int] | None:
    """Detects that two traces left a loop at different times.

    It finds the first condition at which they diverge. If the traces test that condition a different number of times,
    it returns the condition's line and the two counts. Otherwise it returns None.
    """
    parting = next((ours for ours, theirs in zip(first, second, strict=False) if ours != theirs), None)
    if parting is None:
        return None
    ours, theirs = (sum(branch.place == parting.place for branch in trace) for trace in (first, second))
    return None if ours == theirs else (parting.location, ours, theirs)
