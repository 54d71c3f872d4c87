"""What an export holds, and the names and statuses of its C interface."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from motune.ir.graph import Graph
from motune.ir.sizes import Condition

#: A finalised graph and, if it is guarded, the one at full precision that takes over from it.
Tries = tuple[Graph, ...]


@dataclass(frozen=True)
class Call:
    """A run function for fixed shapes. If its graphs have named sizes, their values are built in."""

    tries: Tries
    sizes: Mapping[str, int]


@dataclass(frozen=True)
class Gate:
    """Says which calls of the sized run function some graphs take."""

    tries: Tries
    #: A name for each number that the caller passes. The graphs' named sizes are among them.
    variables: Sequence[str]
    #: With the message for a call that breaks each.
    requirements: Mapping[Condition, str]


@dataclass(frozen=True)
class Offer:
    calls: Sequence[Call]
    #: A call takes the first that it passes. With none, there is no sized run function.
    gates: Sequence[Gate] = ()
    #: The int arguments, whose values follow the inputs' extents among the caller's numbers.
    integers: Sequence[str] = ()


class Status(IntEnum):
    OK = 0
    UNSUPPORTED_CPU = 1
    OUT_OF_MEMORY = 2
    BAD_ARGUMENT = 3
    SIZES_OUT_OF_RANGE = 4
    #: Each check in the program, and each requirement on its sizes, has a status of its own, from this one on.
    FIRST_CHECK = 100


@dataclass(frozen=True)
class Symbols:
    """The C names of the interface."""

    create: str
    destroy: str
    message: str
    fallbacks: str
    misses: str
    infer: str
    run_sized: str
    #: One for each `Call`.
    runs: Sequence[str]
