"""What a compiled program tells its caller about the guard."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from motune.ir.graph import Op
from motune.ir.types import Array


@dataclass
class Signals:
    #: The call's ledger, as `motune.ir.ops.ledger` describes it.
    cells: Array
    #: A product that passed its limits, if any did.
    past_limits: Op | None = None
    #: Whether a `warn` operator found that the call probably missed its budget.
    missed: bool = False


#: Hears once of a call in which the guard found something or a check failed, before any error is raised.
Listener = Callable[[Signals], None]
