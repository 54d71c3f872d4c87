"""Search strategies. Each checks settings through a `Search`, which keeps the fastest valid one."""

from __future__ import annotations

from collections.abc import Callable

from motune.search.state import Search
from motune.search.strategies.levelized import levelized
from motune.search.strategies.refine import refine

#: Every strategy, by name.
STRATEGIES: dict[str, Callable[[Search], None]] = {"refine": refine, "levelized": levelized}
