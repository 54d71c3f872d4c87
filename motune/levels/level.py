"""What all levels have in common."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


@dataclass(frozen=True)
class Level:
    name: str
    #: Relative error of one product of normal data. It orders the levels; a real error is always measured.
    nominal_error: float
    #: Those that are not at their defaults, as `indexes=4,seed=1`.
    options: str = field(default="", kw_only=True)

    def __str__(self) -> str:
        """The spelling that `level_named` reads."""
        return f"{self.name}{{{self.options}}}" if self.options else self.name
