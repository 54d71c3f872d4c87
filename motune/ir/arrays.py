"""Helpers for inspecting large NumPy arrays, such as a graph's constants, bit for bit and without copying them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from motune.ir.types import Array


def bits_of(array: Array) -> Array:
    """Views the elements as unsigned integers, which tell -0.0 from 0.0 and one NaN from another."""
    return bits_of(as_pairs(array)) if array.dtype.kind == "c" else array.view(f"u{array.itemsize}")


def as_pairs(array: Array) -> Array:
    """Views a complex array as reals, with the real and imaginary parts along a new last axis."""
    return np.asarray(array)[..., None].view(array.real.dtype)


def unbroadcast(array: Array) -> Array:
    """Returns a view with each broadcast (zero-stride) axis cut to one element: what the array holds in memory."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def pieces(a: Array, b: Array, dtype: type | None = None, order: Literal["C", "K"] = "K") -> Iterable[Sequence[Array]]:
    """Iterates over two arrays of one shape in matching flat chunks, converted to `dtype` if one is given.

    A chunk fits the cache, so the caller needs no temporary as large as the arrays.
    """
    flags: list[Any] = ["external_loop", "buffered", "zerosize_ok"]
    return np.nditer([a, b], flags, op_dtypes=[dtype, dtype], order=order, buffersize=1 << 14)


def is_uniform(array: Array) -> bool:
    """Whether the array has elements, and all have the same bits."""
    if array.dtype.kind == "c":
        return is_uniform(array.real) and is_uniform(array.imag)
    stored = bits_of(unbroadcast(array))
    # Comparing the first element with the last rejects most arrays without a pass over all the elements.
    return array.size > 0 and bool(stored.flat[0] == stored.flat[-1] and stored.min() == stored.max())
