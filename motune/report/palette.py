"""A colour for each level. The first seven are Okabe and Ito's, which colour-blind readers can tell apart."""

from __future__ import annotations

from dataclasses import dataclass

from motune.levels import LEVELS, LOW_BIT_LEVELS, TENSOR_LEVELS, level_named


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
# Low-bit levels go by their bits, in purples for nearest rounding and browns for stochastic, from light to dark.
_PURPLES = Colour("#dadaeb"), Colour("#9e9ac8"), Colour("#6a51a3", "#ffffff"), Colour("#3f007d", "#ffffff")
_BROWNS = Colour("#f6e8c3"), Colour("#d8b365"), Colour("#8c510a", "#ffffff"), Colour("#543005", "#ffffff")
_BY_LEVEL = dict(
    zip([*LEVELS, "w4", "w3", "w2", "w1", "sr8", "sr4", "sr2", "sr1"], _COLOURS + _PURPLES + _BROWNS, strict=True)
)
_BY_LEVEL |= {"fp16x3": Colour("#c7eae5"), "fp16x2": Colour("#80cdc1"), "tf32": Colour("#01665e", "#ffffff")}


def colour(level: str) -> Colour:
    """Grey for a level that only a later release knows."""
    return _BY_LEVEL.get(level, Colour("#bbbbbb"))


def rank(level: str) -> tuple[int, str]:
    """Sorts levels from the most accurate."""
    blocked = sorted(LEVELS | TENSOR_LEVELS, key=lambda name: level_named(name).nominal_error)
    return [*blocked, *LOW_BIT_LEVELS, level].index(level), level
