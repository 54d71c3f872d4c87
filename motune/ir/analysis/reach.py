"""Finds everything that some ops, or some of the guard's cells, depend on."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reach(starts: Iterable[T], inputs_of: Callable[[T], Iterable[T]]) -> set[T]:
    """The starts, and all that `inputs_of` leads to from them."""
    found, pending = set[T](), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += inputs_of(node)
    return found
