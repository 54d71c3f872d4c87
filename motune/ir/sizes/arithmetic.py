"""What passes and back ends use in place of Python's `min`, `max` and comparisons, so as to record no condition."""

from __future__ import annotations

import functools
import math

from motune.ir.sizes.expressions import SCOPE, Size, T, call, names_in, substituted

#: A choice that must serve all calls takes each size to be at least this. Small calls are quick anyway.
_LARGE = 64


def lower_bound(x: int) -> float:
    """What the conditions so far prove."""
    return x if type(x) is not Size else SCOPE.get().lower_bound(x) if SCOPE.get() else -math.inf


def surely(x: int, least: int) -> bool:
    """Whether `x >= least` in every call."""
    return lower_bound(x - least) >= 0


def current(x: int) -> int:
    """The value in the call that is being compiled."""
    return int(SCOPE.get().value(x)) if type(x) is Size else x


def pinned(value: T) -> T:
    """A size, or what holds some, at the values of the call that is being compiled. Those become conditions."""
    return substituted(value, {name: int(Size.named(name)) for name in names_in(value)})


def typical(x: int) -> int:
    """A value to choose by, where either choice gives the right result."""
    if type(x) is not Size:
        return x
    scope = SCOPE.get()
    values = [(name, n) for name, n in scope.values.items() if name not in scope.indices]
    x = substituted(x, {name: scope.values[name] for name in scope.indices})
    return substituted(x, {name: int(min(max(n, _LARGE), -lower_bound(-Size.named(name)))) for name, n in values})


def minimum(*values: int) -> int:
    return functools.reduce(lambda x, y: y if surely(x, y) else x if surely(y, x) else call("min", x, y), values)


def maximum(*values: int) -> int:
    distinct = dict.fromkeys(values)
    return functools.reduce(lambda x, y: x if surely(x, y) else y if surely(y, x) else call("max", x, y), distinct)


def at_least(x: int, least: int) -> int:
    """1 where `x >= least`, and else 0."""
    return minimum(1, maximum(0, x - least + 1))


def ceil_div(x: int, y: int) -> int:
    """For a positive divisor."""
    return (x + y - 1) // y if type(y) is not Size else (x - 1) // y + 1
