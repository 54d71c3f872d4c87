"""What a constant's array holds, bit for bit."""

from __future__ import annotations

from motune.ir.types import Array


def bits_of(array: Array) -> Array:
    """The elements as unsigned integers, which tell -0.0 from 0.0 and one NaN from another."""
    return array.view(f"u{array.itemsize}")


def unbroadcast(array: Array) -> Array:
    """The array with each broadcast axis cut to one element: what it really holds in memory."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def is_uniform(array: Array) -> bool:
    """Whether the array has elements, and all have the same bits."""
    stored = bits_of(unbroadcast(array))
    return array.size > 0 and bool(stored.flat[0] == stored.flat[-1] and stored.min() == stored.max())
