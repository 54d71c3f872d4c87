"""The branches on data that a trace took, and what it means that two traces took different ones."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from motune.ir.graph import Location


@dataclass(frozen=True, slots=True)
class Branch:
    #: The call path of the condition. One line can hold several, and one helper can have many callers.
    place: Hashable
    location: Location | None
    outcome: bool


def uneven_loop(first: Sequence[Branch], second: Sequence[Branch]) -> tuple[Location | None, int, int] | None:
    """If the traces part at a condition that they test unequally often: its line, and how often each tests it."""
    parting = next((ours for ours, theirs in zip(first, second, strict=False) if ours != theirs), None)
    if parting is None:
        return None
    ours, theirs = (sum(branch.place == parting.place for branch in trace) for trace in (first, second))
    return None if ours == theirs else (parting.location, ours, theirs)
