"""What the guard measures of a product as it runs.

A product's *sketch* is `U @ C @ V`, where U adds up rows, and V columns, with fixed random signs. It has at most
16×16 entries, and on average the norm of C. The sketch that C should have is `(U @ A) @ (B @ V)`, which costs next
to nothing, and the difference between the two is a sketch of C's error.
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from motune.ir.sizes import at_least, minimum
from motune.ir.types import Array, DType

#: The most rows, and the most columns, of a sketch.
PROBES = 16
#: Rows form groups as large as this, while that leaves enough of them to tell one error from chance.
MAX_GROUP = 16
MIN_GROUPS = 12

#: The signs repeat after so many, so that one table serves any number of rows.
SIGN_PERIOD = 1 << 14
#: Offsets of both operands add two dominant components to a product. One is taken away for every so many of its rank.
_MAX_COMPONENTS, _RANK_PER_COMPONENT = 2, 4

T = TypeVar("T")


class Readings(NamedTuple, Generic[T]):
    """Estimates for one matrix of a product, or limits on them."""

    #: The root mean square of its entries, and of their errors. A later step can amplify more when these grow.
    size: T
    error: T
    #: The error over the size.
    relative: T
    #: The error over what is left of the size without its two dominant components, and at most 1. That is all that
    #: remains after centring, or in the distances between neighbours.
    residual: T


class Squares(NamedTuple, Generic[T]):
    """What a product adds to the ledger: mean squares of entries, each times the number of C's entries."""

    #: Of C's errors, and of C.
    error: T
    size: T
    #: Of the operands. A low-bit product gives 0 for both.
    a: T
    b: T

    @staticmethod
    def from_cell(first: int) -> Squares[int]:
        return Squares(*range(first, first + len(Squares._fields)))


def group_size(rows: int) -> int:
    """How many neighbouring rows go into one probe."""
    halves = [1 << power for power in range(MAX_GROUP.bit_length() - 1)]
    return 1 + sum(half * at_least(rows, 2 * half * MIN_GROUPS) for half in halves)


def random_signs(count: int, dtype: DType, is_left: bool) -> Array:
    """The signs of rows, or of columns. The nth is the same for every count."""
    # Unlike a Generator's methods, the raw stream is the same in every NumPy.
    bits = np.random.PCG64(int(is_left)).random_raw(min(count, SIGN_PERIOD)) >> 63
    return np.resize(1 - 2 * bits.astype(dtype), count)


def probe_matrix(count: int, dtype: DType, is_left: bool) -> Array:
    """U, or V transposed: a row for each probe, with a sign for each of `count` rows or columns that belongs to it."""
    probes = np.arange(count) // (group_size(count) if is_left else 1) % PROBES
    return np.where(probes == np.arange(PROBES)[:, None], random_signs(count, dtype, is_left), 0)


def sampling_tolerance(count: int) -> float:
    """The factor by which an estimate from this many values may pass a settled one, with nothing amiss."""
    return math.exp(1.5 / math.sqrt(max(count, 1)))


def components_of(*extents: int) -> int:
    """How many the `residual` leaves out, for a product of these."""
    return minimum(minimum(*extents) // _RANK_PER_COMPONENT, _MAX_COMPONENTS)


def readings_of(expected: Array, found: Array, entries: int, components: int) -> Readings[float]:
    """The largest over a batch of sketches, of matrices with so many entries."""
    with np.errstate(all="ignore"):
        unit = np.abs([expected, found], dtype=float).max(axis=(0, -2, -1))[..., None, None].clip(2.0**-1000)
        rest, error = expected / unit, np.linalg.matrix_norm(found / unit - expected / unit)
        size = np.linalg.matrix_norm(rest)
        for _ in range(components):
            squares = np.square(rest).sum(axis=-1, keepdims=True)
            longest = np.take_along_axis(rest, squares.argmax(axis=-2, keepdims=True), axis=-2)
            rest = rest - rest @ longest.mT * longest / squares.max(axis=-2, keepdims=True).clip(2.0**-1000)
        per_entry = unit[..., 0, 0] / math.sqrt(entries)
        ratios = (np.where(error == 0, 0, error / x) for x in (size, np.maximum(np.linalg.matrix_norm(rest), error)))
        return Readings(*(float(np.max(x)) for x in (size * per_entry, error * per_entry, *ratios)))
