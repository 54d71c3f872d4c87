"""The registry of search strategies, which choose a precision level for each matrix product.

A strategy is a function of a `Search`. It verifies combinations of levels with `Search.check`, and returns nothing: the
`Search` keeps the fastest combination that is within the error budget. `refine` is the default.
"""

from __future__ import annotations

from collections.abc import Callable

from motune.errors import ArgumentError
from motune.search.state import Search
from motune.search.strategies.levelized import levelized
from motune.search.strategies.refine import refine

Strategy = Callable[[Search], None]

#: Every strategy, by name.
STRATEGIES: dict[str, Strategy] = {"refine": refine, "levelized": levelized}


def register_strategy(strategy: Strategy) -> Strategy:
    """A decorator that makes a function known as a strategy, under the function's name."""
    if STRATEGIES.setdefault(strategy.__name__, strategy) is not strategy:
        raise ArgumentError(f"there is already a strategy named {strategy.__name__!r}; give the function another name")
    return strategy
