"""A colour for each level. They are Okabe and Ito's, which colour-blind readers can tell apart."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from motune.levels import LEVELS


@dataclass(frozen=True)
class Colour:
    fill: str
    #: For text on the fill, at a contrast of 4.5 or more.
    ink: str = "#000000"


# From cool to warm, as the levels run from accurate to coarse.
_COLOURS = (
    Colour("#0072b2", "#ffffff"),
    Colour("#56b4e9"),
    Colour("#009e73"),
    Colour("#f0e442"),
    Colour("#cc79a7"),
    Colour("#e69f00"),
    Colour("#d55e00"),
)
_BY_LEVEL = dict(zip(LEVELS, itertools.cycle(_COLOURS)))


def colour(level: str) -> Colour:
    """Grey for a level that only a later release knows."""
    return _BY_LEVEL.get(level, Colour("#bbbbbb"))


def rank(level: str) -> tuple[int, str]:
    """Sorts levels from the most accurate."""
    return [*LEVELS, level].index(level), level
