"""Levels that save multiplications by Strassen's algorithm: seven products of halves in place of eight.

Their error is a few times that of their precision, measured against the whole result. A small row or column gets the
errors of the large ones that it is summed with, so only a search chooses them, and the guard watches them.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from motune.levels.blocked import BlockedLevel
from motune.levels.level import Array


class Term(NamedTuple):
    """One block of a matrix that is cut into a square grid, with a sign."""

    row: int
    column: int
    sign: int


#: Each is a sum of A's blocks, a sum of B's, and the blocks of C that their product is added to.
Products = list[tuple[list[Term], list[Term], list[Term]]]

#: Each term is a sign, a row and a column. Kernels take the first of each sum to be positive.
_SEVEN = (
    ("+00 +11", "+00 +11", "+00 +11"),
    ("+10 +11", "+00", "+10 -11"),
    ("+00", "+01 -11", "+01 +11"),
    ("+11", "+10 -00", "+00 +10"),
    ("+00 +01", "+11", "+01 -00"),
    ("+10 -00", "+00 +01", "+11"),
    ("+01 -11", "+10 +11", "+00"),
)


def _nested(sums: tuple[str, ...]) -> list[Term]:
    """The terms of a sum whose blocks are each cut again, and summed as the next says."""
    terms = [Term(0, 0, 1)]
    for words in map(str.split, sums):
        quarters = [(int(word[1]), int(word[2]), int(f"{word[0]}1")) for word in words]
        terms = [Term(2 * x.row + i, 2 * x.column + j, x.sign * sign) for x in terms for i, j, sign in quarters]
    return terms


@dataclass(frozen=True)
class StrassenLevel(BlockedLevel):
    family = "strassen"
    #: How many times the matrices are cut in four.
    halvings: int = 1

    def products(self) -> Products:
        choices = (zip(*each, strict=True) for each in itertools.product(_SEVEN, repeat=self.halvings))
        return [(_nested(a), _nested(b), _nested(c)) for a, b, c in choices]

    def product(self, a: Array, b: Array) -> Array:
        """The rows, columns and depth that the grid leaves over are multiplied in the usual way."""
        plain, grid = super().product, 1 << self.halvings
        m, k, n = (extent // grid for extent in (*a.shape[-2:], b.shape[-1]))
        if 0 in (m, k, n):
            return plain(a, b)

        def block(x: Array, term: Term, rows: int, columns: int) -> Array:
            return x[..., term.row * rows :, term.column * columns :][..., :rows, :columns]

        c = np.zeros((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)
        with np.errstate(all="ignore"):
            for left, right, targets in self.products():
                x = np.sum([term.sign * block(a, term, m, k) for term in left], axis=0)
                part = plain(x, np.sum([term.sign * block(b, term, k, n) for term in right], axis=0))
                for term in targets:
                    block(c, term, m, n)[...] += term.sign * part
            m, k, n = m * grid, k * grid, n * grid
            c[..., :m, :n] += plain(a[..., :m, k:], b[..., k:, :n])
            c[..., m:, :], c[..., :m, n:] = plain(a[..., m:, :], b), plain(a[..., :m, :], b[..., n:])
        return c
