"""Records the data-dependent branches that a trace took, and compares two traces' records.

`FunctionProgram` uses that to explain a failed branch check: two samples ran an unrolled loop for different numbers of
iterations.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from motune.ir.graph import Location


@dataclass(frozen=True, slots=True)
class Branch:
    """One test of a traced condition, and its outcome on the call being traced."""

    #: The call path of the condition. One line can hold several, and one helper can have many callers.
    place: Hashable
    location: Location | None
    outcome: bool


def uneven_loop(first: Sequence[Branch], second: Sequence[Branch]) -> tuple[Location | None, int, int] | None:
    """Detects that two traces left a loop at different times.

    It finds the first condition at which they diverge. If they test that one a different number of times, it returns
    its line and the two counts, and otherwise None.
    """
    parting = next((ours for ours, theirs in zip(first, second, strict=False) if ours != theirs), None)
    if parting is None:
        return None
    ours, theirs = (sum(branch.place == parting.place for branch in trace) for trace in (first, second))
    return None if ours == theirs else (parting.location, ours, theirs)
