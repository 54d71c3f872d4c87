"""Groups a text's numbers into the outputs that a metric compares, and finds how exactly they are printed.

One norm over all of a text would let a large count or energy hide the error of a small residual. So numbers share an
output only where the layout shows that they are of one kind. Where it does not, they are kept apart, which can only
make the budget stricter.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal

import numpy as np

from motune.commands.text import Line, Text
from motune.ir.types import Array

#: Up to this many numbers in a row may each mean something else. More are a vector, or a row of a matrix.
_FEW = 8
#: A column that is this many times as large as most of its matrix is taken to be something else, such as a time.
_DWARFS = 100.0
#: The digits of an output are judged from this many of its numbers.
_JUDGED = 256


@dataclass(frozen=True)
class Table:
    """Lines with the same words around their numbers. Lines with no words must also be neighbours."""

    lines: Sequence[Line]
    #: Whether the line above the first has a name for each column.
    has_header: bool

    @property
    def places(self) -> Array:
        """Of its numbers among the text's, with a row for each line."""
        return np.add.outer([line.places.start for line in self.lines], np.arange(len(self.lines[0].places)))

    def outputs(self, values: Array) -> Iterator[Array]:
        """The places of each output: a column, or many columns with no word between or above them."""
        pattern, places = self.lines[0].pattern, self.places
        if not any(pattern) and places.size <= _FEW:
            yield from places.reshape(-1, 1)
            return
        widths = [len([*run]) for word, run in itertools.groupby(pattern) if word is None]
        for run in np.split(places, np.cumsum(widths)[:-1], axis=1):
            is_apart = np.full(run.shape[1], self.has_header or run.shape[1] <= _FEW)
            if len(run) > 1:
                sizes = np.abs(np.nan_to_num(values[run], posinf=0, neginf=0)).max(axis=0)
                is_apart |= sizes / _DWARFS > (np.median(sizes[sizes > 0]) if sizes.any() else 0)
            yield from run.T[is_apart]
            if not is_apart.all():
                yield run[:, ~is_apart]


def tables(text: Text) -> list[Table]:
    groups: dict[object, list[Line]] = defaultdict(list)
    headed, block = set(), 0
    for above, line in itertools.pairwise([None, *text.lines]):
        assert line
        is_bare = bool(line.places) and not any(line.pattern)
        block += not is_bare
        if line.places:
            key = line.pattern, block if is_bare else None
            if key not in groups and above and sum(map(bool, above.pattern)) >= len(line.places) > len(above.places):
                headed.add(key)
            groups[key].append(line)
    return [Table(lines, key in headed) for key, lines in groups.items()]


def coarsened(text: Text, places: Array) -> tuple[Array, Array] | None:
    """Some of an output's numbers, and the same after the largest change that their printed digits could hide.

    It is None for integers, which are exact. `%g` drops trailing zeros, so a short number is taken to be as exact as
    the longest of the others.
    """
    chosen = [place for place in places.flat[:: -(-places.size // _JUDGED)] if np.isfinite(text.values[place])]
    if all(text.spellings[place].lstrip("+-").isdigit() for place in chosen):
        return None
    values = text.values[chosen]
    # Whatever is not 0 has an exponent that a float can hold.
    printed = [Decimal(text.spellings[place]).as_tuple() for place in chosen if text.values[place]]
    if not printed:
        return None
    last, digits = np.array([(number.exponent, len(number.digits)) for number in printed]).T
    values = values[values != 0]
    return values, values + 10.0 ** np.maximum(last + digits - digits.max(), last.min()) / 2
