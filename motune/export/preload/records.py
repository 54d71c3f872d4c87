"""What goes into a run under the preloaded library, which is a plan, and what comes out, which is a trace."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from motune.ir.types import DType
from motune.levels import BlockedLevel


class Readings(NamedTuple):
    """What the guard measures of a call, or limits on that. It is `struct readings` of `c/routines.h`."""

    size: float
    error: float
    relative: float
    residual: float
    condition: float


@dataclass(frozen=True)
class Module:
    """An executable or a shared library that a site's stack runs through."""

    #: The file's name, without its folder.
    name: str
    #: A hash of its GNU build id, or of its code if it has none, as 16 hexadecimal digits.
    identity: str


@dataclass(frozen=True)
class Choice:
    #: None leaves the site to the program's own BLAS.
    level: BlockedLevel | None = None
    #: None turns the guard off. The readings are still traced.
    limits: Readings | None = None


@dataclass(frozen=True)
class Plan:
    #: By the site's key. List the sites that are not lowered too: a call whose class of shapes is new takes the choice
    #: of the nearest listed class.
    choices: Mapping[str, Choice] = field(default_factory=dict)
    #: The `modules` of the traces that the keys came from. They let the library notice a rebuilt binary.
    modules: tuple[Module, ...] = ()


@dataclass(frozen=True)
class Trial:
    """How one level did at a site, on copies of a few of its executions."""

    #: Scaled to all of the site's executions, by their operations.
    seconds: float
    #: The largest norm of the difference from the own BLAS's result, over that result's norm. It may be infinite.
    error: float
    readings: Readings


@dataclass(frozen=True)
class Survey:
    #: The time of the program's own BLAS, measured and scaled as the trials' are. Compare them with this.
    own_seconds: float
    #: A level is absent if the type cannot have it, or if the routine declined one of the executions.
    trials: Mapping[BlockedLevel, Trial]


@dataclass(frozen=True)
class Site:
    """All calls of one routine from one call stack, over all threads and processes."""

    #: Such as "dgemm-91f3c2a07be45d18". It is the same in every run of the same binaries.
    key: str
    #: "gemm", "syrk", "trsm", "potrf", "getrf", "posv" or "gesv".
    routine: str
    #: float32, float64, complex64 or complex128.
    dtype: DType
    #: For people: the innermost place that the program's author would know, and then the whole stack, innermost first.
    description: str
    stack: tuple[str, ...]
    #: Of the call with the most operations, as the product (m, n, k) that bounds its work.
    shape: tuple[int, int, int]
    calls: int
    #: Those that motune's kernels computed, and those in which the guard fired.
    taken_calls: int
    fired_calls: int
    #: Floating-point operations and seconds, each summed over the calls.
    operations: float
    seconds: float
    #: The keys of the sites whose written memory it read. Only a run whose plan lowers nothing records them.
    reads: frozenset[str]
    #: The largest over the lowered calls.
    readings: Readings
    survey: Survey | None = None

    @property
    def real_dtype(self) -> DType:
        """The type of a complex number's parts, which decides the levels that the site can have."""
        return np.finfo(self.dtype).dtype


@dataclass(frozen=True)
class Trace:
    #: Whether any process loaded the library. A statically linked one does not.
    is_loaded: bool
    #: In the order of their first calls.
    sites: tuple[Site, ...]
    modules: tuple[Module, ...]
    #: Calls that were too small or too thin to gain. Threads may lose a few counts.
    small_calls: int
    #: Calls of sites for which the trace had no more room. They still follow the plan.
    unrecorded_calls: int
    #: The names of the plan's modules that have been rebuilt since.
    rebuilt: tuple[str, ...]
    #: Whether the CPU lacks instructions that the library needs, so that no call was lowered.
    lacks_instructions: bool
    #: Whether the width of some BLAS's integers could not be found, so that its calls were passed on unseen.
    has_unknown_blas: bool
