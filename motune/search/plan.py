"""What a search decides, and the plan that records it."""

from __future__ import annotations

from dataclasses import dataclass

from motune.guard.limits import Guard

#: The kind of decision that sets a site's level.
LEVEL = "level"
#: The kind that sets the type in which a float64 program keeps its values, or an integer-only one with no site.
#: A program has one, with an empty key.
STORAGE = "storage"


@dataclass(frozen=True)
class Decision:
    """One thing for a search to settle."""

    kind: str
    key: str
    #: By rising nominal error.
    choices: tuple[str, ...]


@dataclass(frozen=True)
class Choice:
    """A settled decision."""

    kind: str
    key: str
    name: str


@dataclass(frozen=True)
class TensorRange:
    #: What its integers must cover, headroom included.
    low: float
    high: float
    #: The largest magnitude in the sample where that was least.
    least_peak: float


@dataclass(frozen=True)
class Ranges:
    """For the graphs of one structure, those of their tensors in order."""

    structure: str
    tensors: tuple[TensorRange, ...]


@dataclass(frozen=True)
class Plan:
    """Where a program departs from its own precision.

    It goes by keys, since another input shape can renumber the sites. Whatever it does not name stays as the
    program has it.
    """

    choices: tuple[Choice, ...] = ()
    guard: Guard | None = None
    #: With these, the program is integer-only.
    ranges: tuple[Ranges, ...] | None = None

    def of_kind(self, kind: str) -> dict[str, str]:
        """What was chosen, by key."""
        return {choice.key: choice.name for choice in self.choices if choice.kind == kind}
