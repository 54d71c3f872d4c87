"""Defines how the guard, the run-time error check, estimates the error of a matrix product C = A @ B.

The estimate uses a *sketch*, `U @ C @ V`, where U adds up rows of C and V adds up columns, with fixed random signs.
Each row of U or column of V is a *probe*. The sketch has at most 16×16 entries, and its expected sum of squares equals
C's. The exact product would have the sketch `(U @ A) @ (B @ V)`, which costs next to nothing. The difference between
the two sketches is therefore a sketch of C's error. The back ends compute the sketches, with the constants and signs
from this file.
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from motune.ir.sizes import at_least, minimum
from motune.ir.types import Array, DType

#: The most rows, and the most columns, of a sketch.
PROBES = 16
#: Adjacent rows go into the same probe in groups of up to `MAX_GROUP`, as long as that leaves `MIN_GROUPS` groups. With
#: fewer groups the estimate would be too noisy.
MAX_GROUP = 16
MIN_GROUPS = 12

#: The random signs repeat with this period, so that one table serves any number of rows.
SIGN_PERIOD = 1 << 14
#: Non-zero means in both operands add two dominant rank-one components to a product. `Readings.residual` leaves out one
#: component for every `_RANK_PER_COMPONENT` of the product's greatest possible rank, up to `_MAX_COMPONENTS`.
_MAX_COMPONENTS, _RANK_PER_COMPONENT = 2, 4

T = TypeVar("T")


class Readings(NamedTuple, Generic[T]):
    """Four statistics of one result matrix, estimated from its sketch. The same tuple holds limits on them."""

    #: The root mean square of the entries (`size`), and of their errors (`error`). The entries' magnitude is checked
    #: too, because later ops can amplify errors more when it grows.
    size: T
    error: T
    #: `error / size`.
    relative: T
    #: The error relative to the matrix without its two dominant components, capped at 1. That remainder is all that
    #: survives centring, or taking the distances between neighbours.
    residual: T


class Squares(NamedTuple, Generic[T]):
    """The four sums that a product adds to consecutive *cells*, the guard's float64 accumulators.

    Each is the mean square of a matrix's entries, times the number of entries in C.
    """

    #: The sums for C's error, and for C itself.
    error: T
    size: T
    #: The sums for the operands A and B. Both are 0 for a product whose constant operand is quantised ahead of time.
    a: T
    b: T

    @staticmethod
    def from_cell(first: int) -> Squares[int]:
        """Returns the numbers of the four cells that start at `first`."""
        return Squares(*range(first, first + len(Squares._fields)))


def group_size(rows: int) -> int:
    """Returns how many adjacent rows form a group: a power of two, as large as `MAX_GROUP` and `MIN_GROUPS` allow."""
    # The size doubles at each threshold of `rows`. It is a sum of 0-or-1 terms, so that `rows` may be symbolic.
    halves = [1 << power for power in range(MAX_GROUP.bit_length() - 1)]
    return 1 + sum(half * at_least(rows, 2 * half * MIN_GROUPS) for half in halves)


def random_signs(count: int, dtype: DType, is_left: bool) -> Array:
    """Returns the ±1 signs for rows (`is_left`) or for columns. The nth sign does not depend on `count`."""
    # Unlike a Generator's methods, the raw bit stream is the same in every version of NumPy.
    bits = np.random.PCG64(int(is_left)).random_raw(min(count, SIGN_PERIOD)) >> 63
    return np.resize(1 - 2 * bits.astype(dtype), count)


def probe_matrix(count: int, dtype: DType, is_left: bool) -> Array:
    """Returns U (`is_left`) or V transposed, with a row for each probe and `count` columns.

    An entry is a random sign where that row or column of C belongs to the probe, and 0 elsewhere.
    """
    # Groups of rows, or single columns, are dealt to the probes round-robin.
    probes = np.arange(count) // (group_size(count) if is_left else 1) % PROBES
    return np.where(probes == np.arange(PROBES)[:, None], random_signs(count, dtype, is_left), 0)


def sampling_tolerance(count: int) -> float:
    """Returns the factor by which an estimate from `count` values may exceed its limit through sampling noise alone."""
    return math.exp(1.5 / math.sqrt(max(count, 1)))


def components_of(*extents: int) -> int:
    """Returns how many dominant components `Readings.residual` leaves out, for a product with these dimensions."""
    return minimum(minimum(*extents) // _RANK_PER_COMPONENT, _MAX_COMPONENTS)
