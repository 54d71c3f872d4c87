"""Describes the iterable of a `for` loop as a trip count and a function from the iteration's index to its item.

`Flow` needs that form to record the loop as an op, where the count and the index may be *proxies*, objects that stand
for run-time values. It covers ranges and traced arrays, also under `reversed`, `enumerate` and `zip`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from motune.frontends.numpy.proxies import ArrayProxy, Proxy


@dataclass(frozen=True)
class Items:
    """An iterable with random access: it has `count` items, and `at(i)` gives the item of iteration `i`."""

    #: The trip count: an int, or a proxy for one. The index that `at` takes may be an int or a proxy too.
    count: Any
    at: Callable[[Any], Any]
    #: Makes the ordinary Python iterable, for unrolling. That needs concrete values for its bounds.
    plain: Callable[[], Iterable[Any]]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.plain())


def as_items(value: Any) -> Items | None:
    """Returns a range or a traced array as `Items`, and `Items` unchanged. Any other iterable gives None."""
    if type(value) is range:
        return Items(len(value), lambda iteration: value.start + iteration * value.step, lambda: value)
    if type(value) is ArrayProxy and value.ndim:
        return Items(value.shape[0], value.__getitem__, lambda: value)
    return value if type(value) is Items else None


def call(function: Any, *arguments: Any) -> Any:
    """Evaluates a call of `range`, `reversed`, `enumerate` or `zip` in a loop's header, as `Items` where possible.

    Otherwise it just calls the function.
    """

    def plain() -> Any:
        return function(*(x.plain() if type(x) is Items else x for x in arguments))

    if function is range and any(isinstance(x, Proxy) for x in arguments):
        return _range(plain, *arguments) or plain()
    parts = [part for part in map(as_items, arguments) if part]
    # `enumerate(xs, start)`: the `sum` adds the optional start to the index.
    if function is enumerate and parts and as_items(arguments[0]) and not parts[1:]:
        return Items(parts[0].count, lambda iteration: (sum(arguments[1:], iteration), parts[0].at(iteration)), plain)
    if parts and len(parts) == len(arguments) and function is zip:
        return Items(
            min(part.count for part in parts), lambda iteration: tuple(part.at(iteration) for part in parts), plain
        )
    if len(parts) == len(arguments) == 1 and function is reversed:
        return Items(parts[0].count, lambda iteration: parts[0].at(parts[0].count - 1 - iteration), plain)
    return plain()


def _range(plain: Callable[[], range], *bounds: Any) -> Items | None:
    """Returns a `range` with traced bounds as `Items`.

    It returns None unless all the bounds are integers, and the step is a nonzero constant.
    """
    if len(bounds) > 3 or not all(isinstance(x, int | np.signedinteger) for x in bounds):
        return None
    numbers = [x.item() if isinstance(x, np.generic) else x for x in bounds]
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    if type(step) is not int or not step:
        return None
    length = stop - start if step > 0 else start - stop
    return Items((length + (abs(step) - 1)) // abs(step), lambda iteration: start + iteration * step, plain)
