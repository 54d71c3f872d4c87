"""Graph reachability over any kind of node, used for example to find all the ops that a value depends on."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")


def reach(starts: Iterable[T], inputs_of: Callable[[T], Iterable[T]]) -> set[T]:
    """Returns `starts`, and every node that can be reached from them by following `inputs_of` repeatedly."""
    found, pending = set[T](), list(starts)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += inputs_of(node)
    return found
