"""Defines what a compiled program reports to its caller about the guard, and the callback that receives it.

The guard is compiled-in code that measures the error of each low-precision matrix product during a call, and predicts
whether the outputs stay within the user's error budget.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from motune.ir.graph import Op
from motune.ir.types import Array


@dataclass
class Signals:
    """The guard's findings for one call."""

    #: The float64 accumulators that hold the guard's measurements. See `motune.ir.ops.ledger`.
    cells: Array
    #: A product whose measured magnitude or error exceeded the limits set for it during tuning, or None.
    past_limits: Op | None = None
    #: Whether the guard's prediction, which a `warn` op tests, says that the call probably missed its budget.
    missed: bool = False


#: A callback that receives the findings. It runs once for a call in which the guard found something or a run-time
#: assertion failed, or for any call made with `always`. It runs before any error is raised.
Listener = Callable[[Signals], None]
