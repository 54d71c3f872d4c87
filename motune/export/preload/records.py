"""Defines the input (`Plan`) and output (`Trace`) of a run under the `LD_PRELOAD` library that intercepts BLAS calls.

A *site* is one BLAS routine called from one call stack, and a *level* is a precision at which motune's kernels can run
it. A call is *lowered* if it runs below its own precision. The *guard* measures each lowered call, and *fires*, redoing
the work at full precision, if a limit is exceeded. A *survey* is a run that tries every level on copies of the
operands.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from motune.ir.types import DType
from motune.levels import BlockedLevel


class Readings(NamedTuple):
    """The guard's measurements of a call, or the limits on them. It mirrors `struct readings` in `c/routines.h`."""

    #: The root mean square of a product's entries, and of their errors, each divided by √k, for the inner dimension k.
    size: float
    error: float
    #: `error / size`.
    relative: float
    #: The error relative to the result without its two dominant rank-one components, which centring would remove.
    residual: float
    #: An estimate of how much a factorisation or a solve amplifies errors.
    condition: float


@dataclass(frozen=True)
class Module:
    """An executable or a shared library that has a frame in some site's call stack."""

    #: The file's name, without its folder.
    name: str
    #: A hash of its GNU build id, or of its code if it has none, as 16 hexadecimal digits.
    identity: str


@dataclass(frozen=True)
class Choice:
    """How one site is to run: its level, and its guard's limits."""

    #: None leaves the site to the program's own BLAS.
    level: BlockedLevel | None = None
    #: None turns the guard off. The readings are still traced.
    limits: Readings | None = None


@dataclass(frozen=True)
class Plan:
    """The choices for all the sites of a program."""

    #: The choice for each `Site.key`. Sites that are not lowered should be listed too: where keys include size classes,
    #: a call with an unlisted key takes the choice of a listed key with the same stack and neighbouring classes.
    choices: Mapping[str, Choice] = field(default_factory=dict)
    #: The `modules` of the traces that the keys came from. They let the library notice a rebuilt binary.
    modules: tuple[Module, ...] = ()


@dataclass(frozen=True)
class Trial:
    """The time and error of one level at one site, measured on copies of the operands of a few calls."""

    #: The time, extrapolated to all the site's calls by their operation counts.
    seconds: float
    #: The largest relative error, in norm, against the result of the program's own BLAS. It may be infinite.
    error: float


@dataclass(frozen=True)
class Survey:
    """The results of trying every level at one site."""

    #: The time of the program's own BLAS. It is measured and extrapolated in the same way as each trial's time.
    own_seconds: float
    #: The trial of each level. A level is absent if the dtype cannot be lowered to it, if motune's routine handed a
    #: surveyed call back to the program's BLAS, or if every surveyed call was too small to lower.
    trials: Mapping[BlockedLevel, Trial]


@dataclass(frozen=True)
class Site:
    """All calls of one routine from one call stack, over all threads and processes."""

    #: The name by which a plan finds the site, such as "dgemm-91f3c2a07be45d18". It is equal in every run of the same
    #: binaries. Where stacks cannot tell sites apart, it ends with size classes: m, n and k to within a factor of four.
    key: str
    #: "gemm", "syrk", "trsm", "potrf", "getrf", "posv" or "gesv".
    routine: str
    #: float32, float64, complex64 or complex128.
    dtype: DType
    #: The source location of the innermost Python frame, or else of the innermost native frame.
    description: str
    #: The source locations of all frames, innermost first.
    stack: tuple[str, ...]
    #: The (m, n, k) of the call with the most operations. For a routine other than gemm, it is the shape of a matrix
    #: product that bounds the routine's work.
    shape: tuple[int, int, int]
    calls: int
    #: How many calls motune's kernels computed, and in how many the guard fired.
    taken_calls: int
    fired_calls: int
    #: Floating-point operations and seconds, each summed over the calls.
    operations: float
    seconds: float
    #: The keys of the sites that wrote memory which this site read. Only a run that lowers nothing records them.
    reads: frozenset[str]
    #: The maximum of each reading over the lowered calls.
    readings: Readings
    survey: Survey | None = None

    @property
    def real_dtype(self) -> DType:
        """The dtype, or that of its real part if it is complex. It decides which levels the site can take."""
        return np.finfo(self.dtype).dtype


@dataclass(frozen=True)
class Trace:
    """Everything that the library recorded during one run, over all its processes."""

    #: Whether any process loaded the library. A statically linked program never does.
    is_loaded: bool
    #: The sites, in the order of their first calls.
    sites: tuple[Site, ...]
    modules: tuple[Module, ...]
    #: The number of calls too small or too thin to gain from a level. Racing threads may lose a few counts.
    small_calls: int
    #: The number of calls whose sites did not fit in the trace's table. They still follow the plan.
    unrecorded_calls: int
    #: The names of the plan's modules that have been rebuilt since tuning.
    rebuilt: tuple[str, ...]
    #: Whether some BLAS's integer width (32 or 64 bits) could not be found, so that its calls were forwarded untraced.
    has_unknown_blas: bool
