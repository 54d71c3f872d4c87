"""Gives each precision level (such as `fp32` or `int8`) its colour and its sort order, for reports and graphs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from motune.levels import LEVELS, LOW_BIT_LEVELS, STRASSEN_LEVELS, TENSOR_LEVELS, level_named


@dataclass(frozen=True)
class Colour:
    """A background colour, as `#rrggbb`, and the text colour that goes with it."""

    fill: str

    @property
    def ink(self) -> str:
        """Black or white, whichever has more contrast with the fill, by its luminance as WCAG 2 defines it."""
        red, green, blue = (((byte / 255 + 0.055) / 1.055) ** 2.4 for byte in bytes.fromhex(self.fill[1:]))
        return "#000000" if 0.2126 * red + 0.7152 * green + 0.0722 * blue > 0.179 else "#ffffff"


def colour(level: str) -> Colour:
    """Returns a level's colour. It is grey for a level that only a later release or a plug-in knows."""
    # The four tables are the general CPU levels, those that use Strassen's algorithm, the weight-only levels of 1 to 8
    # bits, and the GPU's levels.
    is_known = level in LEVELS | STRASSEN_LEVELS | LOW_BIT_LEVELS | TENSOR_LEVELS
    return Colour(level_named(level).colour if is_known else "#bbbbbb")


def rank(level: str) -> tuple[int, str]:
    """Returns a key that sorts levels from the most accurate. Weight-only levels, then unknown levels, come last."""
    general_levels = sorted(LEVELS | STRASSEN_LEVELS | TENSOR_LEVELS, key=lambda name: level_named(name).nominal_error)
    # Appending `level` makes `index` succeed for an unknown level too. All of those get the last position, and the
    # name breaks their tie.
    return [*general_levels, *LOW_BIT_LEVELS, level].index(level), level


def count_levels(levels: Iterable[str]) -> list[tuple[str, int]]:
    """Returns each distinct level and how often it occurs, from the most accurate."""
    return sorted(Counter(levels).items(), key=lambda pair: rank(pair[0]))
