"""Tests on the arrays of constants, by their bits and with broadcast axes left unexpanded."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from motune.ir.types import Array


def bits_of(array: Array) -> Array:
    """The elements as unsigned integers, which tell -0.0 from 0.0 and one NaN from another."""
    return bits_of(as_pairs(array)) if array.dtype.kind == "c" else array.view(f"u{array.itemsize}")


def as_pairs(array: Array) -> Array:
    """A view of a complex array's two parts, along a new last axis."""
    return np.asarray(array)[..., None].view(array.real.dtype)


def unbroadcast(array: Array) -> Array:
    """The array with each broadcast axis cut to one element: what it really holds in memory."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def pieces(a: Array, b: Array, dtype: type | None = None, order: Literal["C", "K"] = "K") -> Iterable[Sequence[Array]]:
    """Two arrays of one shape in flat pieces that fit the cache, so that no temporary need be as large as they."""
    flags: list[Any] = ["external_loop", "buffered", "zerosize_ok"]
    return np.nditer([a, b], flags, op_dtypes=[dtype, dtype], order=order, buffersize=1 << 14)


def is_uniform(array: Array) -> bool:
    """Whether the array has elements, and all have the same bits."""
    if array.dtype.kind == "c":
        return is_uniform(array.real) and is_uniform(array.imag)
    stored = bits_of(unbroadcast(array))
    return array.size > 0 and bool(stored.flat[0] == stored.flat[-1] and stored.min() == stored.max())
