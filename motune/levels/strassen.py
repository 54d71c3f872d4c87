"""Defines, in NumPy, the precision levels that compute C = A @ B by Strassen's algorithm.

That algorithm cuts each matrix into 2×2 blocks, and needs seven block products in place of eight. Relative to the norm
of the whole result, its error is a few times the error of a plain product in the same type. But it adds blocks
together, so a row or column of small values picks up the errors of larger rows or columns. A product therefore gets a
Strassen level only if the user names the level, or if the search has measured the resulting error. The guard, the
run-time error check, then monitors that product.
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


#: A list of block products. Each has a sum of A's blocks, a sum of B's blocks, and the blocks of C that the product of
#: the two sums is added to.
Products = list[tuple[list[Term], list[Term], list[Term]]]

#: Strassen's seven products, in the layout of `Products`. Each term is a sign, a row and a column, so the second entry
#: says that (A₁₀ + A₁₁)·B₀₀ is added to C₁₀ and subtracted from C₁₁. Kernels assume that the first term of each sum is
#: positive.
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
    """Expands nested sums into terms on the finest grid.

    `sums` has one sum from `_SEVEN`, such as "+10 -11", for each depth of the recursion, outermost first.
    """
    terms = [Term(0, 0, 1)]
    for words in map(str.split, sums):
        quarters = [(int(word[1]), int(word[2]), int(f"{word[0]}1")) for word in words]
        terms = [Term(2 * x.row + i, 2 * x.column + j, x.sign * sign) for x in terms for i, j, sign in quarters]
    return terms


@dataclass(frozen=True)
class StrassenLevel(BlockedLevel):
    """A level that applies Strassen's algorithm `halvings` deep, with plain float products on the blocks."""

    family = "strassen"
    #: The depth of the recursion: how many times the matrices are cut into 2×2 blocks.
    halvings: int = 1

    def products(self) -> Products:
        """Returns the `7 ** halvings` block products, on a grid of `2 ** halvings` blocks a side."""
        # Each choice takes one of the seven products at every depth, regrouped into the sums for A, for B and for C.
        choices = (zip(*each, strict=True) for each in itertools.product(_SEVEN, repeat=self.halvings))
        return [(_nested(a), _nested(b), _nested(c)) for a, b, c in choices]

    def product(self, a: Array, b: Array) -> Array:
        """Computes `a @ b`. Remainders, where the grid does not divide an extent, are multiplied in the usual way."""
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
            # The leftover part of K, and then the leftover rows and columns, are multiplied in the usual way.
            m, k, n = m * grid, k * grid, n * grid
            c[..., :m, :n] += plain(a[..., :m, k:], b[..., k:, :n])
            c[..., m:, :], c[..., :m, n:] = plain(a[..., m:, :], b), plain(a[..., :m, :], b[..., n:])
        return c
