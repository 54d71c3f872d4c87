"""What the guard measures of a product as it runs.

A product's *sketch* is `U @ C @ V`, where U adds up rows, and V columns, with fixed random signs. It has at most
16×16 entries, and on average the norm of C. The sketch that C should have is `(U @ A) @ (B @ V)`, which costs next
to nothing, and the difference between the two is a sketch of C's error.
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple, TypeVar

#: The most rows, and the most columns, of a sketch.
PROBES = 16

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


def chance(count: int) -> float:
    """The factor by which an estimate from this many values may pass a settled one, with nothing amiss."""
    return math.exp(1.5 / math.sqrt(max(count, 1)))
