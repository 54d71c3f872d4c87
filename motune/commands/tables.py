"""Groups the numbers in a program's printed output for comparison, and finds how precisely they are printed.

When a command is tuned, each group is an *output*, whose error is measured separately. One norm over a whole text would
let a large count or energy hide the error of a small residual. So numbers share an output only where the layout shows
that they are of one kind. Otherwise they are kept apart, which can only make the error budget stricter.

A *place* is the index of a number among all the numbers of the text. A line's *pattern* is its tokens, with None for
each number: `step 3 loss 0.25` has the pattern `("step", None, "loss", None)`.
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

#: Up to this many adjacent numbers may each mean something different. More are taken as a vector or a matrix row.
_MAX_SEPARATE = 8
#: A column this many times as large as its matrix's median column is taken as a different quantity, such as a time.
_OUTLIER_FACTOR = 100.0
#: An output's printed precision is judged from at most this many of its numbers.
_MAX_SAMPLED = 256


@dataclass(frozen=True)
class Table:
    """Lines with the same pattern. They may be scattered through the text, unless they hold nothing but numbers."""

    lines: Sequence[Line]
    #: Whether the line above the first has a name for each column.
    has_header: bool

    @property
    def places(self) -> Array:
        """The places of the table's numbers, as a matrix with a row for each line."""
        return np.add.outer([line.places.start for line in self.lines], np.arange(len(self.lines[0].places)))

    def outputs(self, values: Array) -> Iterator[Array]:
        """Yields the places of each of the table's outputs. `values` holds all the text's numbers.

        Each column is normally one output. More than `_MAX_SEPARATE` adjacent columns with no header are a matrix, and
        form one output, though a column with far larger values than the rest is split off. In a small table with no
        words, each number is an output.
        """
        pattern, places = self.lines[0].pattern, self.places
        if not any(pattern) and places.size <= _MAX_SEPARATE:
            yield from places.reshape(-1, 1)
            return
        # A run is a group of adjacent columns of numbers, with no word between them.
        widths = [len([*run]) for word, run in itertools.groupby(pattern) if word is None]
        for run in np.split(places, np.cumsum(widths)[:-1], axis=1):
            is_separate = np.full(run.shape[1], self.has_header or run.shape[1] <= _MAX_SEPARATE)
            if len(run) > 1:
                sizes = np.abs(np.nan_to_num(values[run], posinf=0, neginf=0)).max(axis=0)
                is_separate |= sizes / _OUTLIER_FACTOR > (np.median(sizes[sizes > 0]) if sizes.any() else 0)
            yield from run.T[is_separate]
            if not is_separate.all():
                yield run[:, ~is_separate]


def tables(text: Text) -> list[Table]:
    """Groups the text's lines that have numbers into tables, in order of first appearance."""
    groups: dict[object, list[Line]] = defaultdict(list)
    # `block` advances at every line that is not purely numbers, so such a line splits a table that has no words.
    headed, block = set(), 0
    for above, line in itertools.pairwise([None, *text.lines]):
        assert line
        is_wordless = bool(line.places) and not any(line.pattern)
        block += not is_wordless
        if line.places:
            key = line.pattern, block if is_wordless else None
            # The line above a table's first is a header if it has a word for each column, and fewer numbers.
            if key not in groups and above and sum(map(bool, above.pattern)) >= len(line.places) > len(above.places):
                headed.add(key)
            groups[key].append(line)
    return [Table(lines, key in headed) for key, lines in groups.items()]


def coarsened(text: Text, places: Array) -> tuple[Array, Array] | None:
    """Returns a sample of an output's numbers, and a copy shifted by the largest error that printing could hide.

    The shift is half a unit in the last printed digit. `%g` drops trailing zeros, so `0.5` beside `0.123456` is taken
    as `0.500000`. Returns None if the numbers are all integers or zeros, which count as exact.
    """
    # Take evenly spaced numbers, at most `_MAX_SAMPLED` of them.
    chosen = [place for place in places.flat[:: -(-places.size // _MAX_SAMPLED)] if np.isfinite(text.values[place])]
    if all(text.spellings[place].lstrip("+-").isdigit() for place in chosen):
        return None
    values = text.values[chosen]
    # Skip numbers that parse as 0. They may be spelt with an exponent beyond a float's range, as in `1e-999`.
    printed = [Decimal(text.spellings[place]).as_tuple() for place in chosen if text.values[place]]
    if not printed:
        return None
    # For each number: the power of ten of its last digit, and its count of significant digits.
    last, digits = np.array([(number.exponent, len(number.digits)) for number in printed]).T
    values = values[values != 0]
    # Treat each number as padded to the greatest count of digits, but not beyond the finest decimal place seen.
    return values, values + 10.0 ** np.maximum(last + digits - digits.max(), last.min()) / 2
