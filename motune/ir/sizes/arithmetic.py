"""Helpers that let passes and back ends compare and combine symbolic sizes without specialising the program.

A `Size` is an integer expression over *named sizes*, such as a batch size that is known only at run time. Python's
`min`, `max` and `<` on a `Size` decide by its value in the call being compiled, and may record a *condition* that later
calls must meet to reuse the code. Apart from `pinned`, these functions record no condition. All take plain ints too.
`SCOPE` holds the current call's values and the conditions so far.
"""

from __future__ import annotations

import functools
import math

from motune.ir.sizes.expressions import SCOPE, Size, T, call, names_in, substituted

#: `typical` assumes that each named size is at least this, since small calls are quick whatever a heuristic chooses.
_MIN_TYPICAL = 64


def lower_bound(x: int) -> float:
    """Returns a lower bound on `x` that the conditions recorded so far prove, or -inf if there is none."""
    return x if type(x) is not Size else SCOPE.get().lower_bound(x) if SCOPE.get() else -math.inf


def surely(x: int, least: int) -> bool:
    """Whether `x >= least` is proved for every call. False means only that it is not proved."""
    return lower_bound(x - least) >= 0


def current(x: int) -> int:
    """Returns the value of `x` in the call that is being compiled."""
    return int(SCOPE.get().value(x)) if type(x) is Size else x


def pinned(value: T) -> T:
    """Replaces the symbolic sizes in `value` by their values in this call, and records each equality as a condition.

    `value` is a size, or a tuple or dataclass that holds some.
    """
    return substituted(value, {name: int(Size.named(name)) for name in names_in(value)})


def typical(x: int) -> int:
    """Returns a representative value of `x`, for heuristics where any choice gives a correct result.

    Each named size takes its value in this call, raised to `_MIN_TYPICAL` as far as its upper bound allows. Loop
    indices take their example values.
    """
    if type(x) is not Size:
        return x
    scope = SCOPE.get()
    values = [(name, n) for name, n in scope.values.items() if name not in scope.indices]
    x = substituted(x, {name: scope.values[name] for name in scope.indices})
    # `-lower_bound(-size)` is the upper bound on a size.
    return substituted(x, {name: int(min(max(n, _MIN_TYPICAL), -lower_bound(-Size.named(name)))) for name, n in values})


def minimum(*values: int) -> int:
    """Returns the least value: an argument that is provably the least, or else a symbolic `min`."""
    return functools.reduce(lambda x, y: y if surely(x, y) else x if surely(y, x) else call("min", x, y), values)


def maximum(*values: int) -> int:
    """Returns the greatest value: an argument that is provably the greatest, or else a symbolic `max`."""
    distinct = dict.fromkeys(values)
    return functools.reduce(lambda x, y: x if surely(x, y) else y if surely(y, x) else call("max", x, y), distinct)


def at_least(x: int, least: int) -> int:
    """Returns an expression that is 1 where `x >= least`, and else 0."""
    return minimum(1, maximum(0, x - least + 1))


def ceil_div(x: int, y: int) -> int:
    """Returns `x / y` rounded up. The divisor must be positive."""
    return (x + y - 1) // y if type(y) is not Size else (x - 1) // y + 1
