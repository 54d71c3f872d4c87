"""What a search decides, and the plan that records it."""

from __future__ import annotations

from dataclasses import dataclass

#: The kind of decision that sets a site's level.
LEVEL = "level"
#: The kind that sets the type in which a float64 program keeps its values. A program has one, with an empty key.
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
class Plan:
    """Where a program departs from its own precision.

    It goes by keys, since another input shape can renumber the sites. Whatever it does not name stays as the
    program has it.
    """

    choices: tuple[Choice, ...] = ()

    def of_kind(self, kind: str) -> dict[str, str]:
        """What was chosen, by key."""
        return {choice.key: choice.name for choice in self.choices if choice.kind == kind}
