"""Describes what goes into an exported native library: its graphs, and the names and status codes of its C interface.

`motune.export` fills in these records and writes the C header from them, and `standalone.py` compiles them. A library
has run functions for fixed shapes, and may have one *sized* run function, whose caller passes the shapes. A *named
size* is an extent that a graph leaves open until run time.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum

from motune.ir.graph import Graph
from motune.ir.sizes import Condition

#: The graphs that a call tries in order: first the graph at the tuned precisions, and then a fallback at full
#: precision. There is a fallback only if the first graph can give up at run time, as when its error check fails.
FallbackChain = tuple[Graph, ...]


@dataclass(frozen=True)
class Call:
    """A run function for fixed shapes. If its graphs have named sizes, their values are built in."""

    chain: FallbackChain
    sizes: Mapping[str, int]


@dataclass(frozen=True)
class SizedVariant:
    """Graphs for the sized run function, with the conditions on the caller's shapes under which they apply."""

    chain: FallbackChain
    #: A name for each number in the caller's array of shapes: the inputs' extents, and then the int arguments. The
    #: graphs' named sizes are among them.
    variables: Sequence[str]
    #: The conditions, each with the error message for a call that breaks it.
    requirements: Mapping[Condition, str]


@dataclass(frozen=True)
class ExportContents:
    """Everything that an exported library can run."""

    calls: Sequence[Call]
    #: A sized call uses the first variant whose conditions hold. With no variants, there is no sized run function.
    sized: Sequence[SizedVariant] = ()
    #: The names of the program's int arguments, whose values follow the inputs' extents among the caller's numbers.
    integers: Sequence[str] = ()


class Status(IntEnum):
    """The codes that the C functions return."""

    OK = 0
    UNSUPPORTED_CPU = 1
    OUT_OF_MEMORY = 2
    BAD_ARGUMENT = 3
    SIZES_OUT_OF_RANGE = 4
    #: Each check in the program, and each requirement on its sizes, has a separate code, from this value up.
    FIRST_CHECK = 100


@dataclass(frozen=True)
class Symbols:
    """The names of the C interface's functions."""

    create: str
    destroy: str
    message: str
    #: The functions that count the calls whose error check failed, and the calls that probably exceeded the error
    #: budget.
    fallbacks: str
    misses: str
    #: The function that computes the results' shapes from the inputs' shapes, for `run_sized`.
    infer: str
    run_sized: str
    #: The run functions for fixed shapes, one for each `Call`.
    runs: Sequence[str]
