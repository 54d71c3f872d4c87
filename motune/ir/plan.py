"""A plan: the levels, the storage type and the guard's limits that tuning chose for a program.

A graph carries its plan, and prints it, from the pass that makes a decision to the pass that writes it into the ops.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Annotated

from msgspec import Meta

from motune.ir.readings import Readings
from motune.ir.sizes import is_symbolic

#: The kind of choice that sets a site's level.
LEVEL = "level"
#: The kind that sets the type in which a float64 program keeps its values, or an integer-only one with no site.
#: A program has one, with an empty key.
STORAGE = "storage"
#: The kind that gives a loop the levels to go through before its own, as in `int16,fp32`.
SCHEDULE = "schedule"
#: The kind that has a solve factorise at a level, and refine its solution. Its key is that of the largest site.
REFINEMENT = "refinement"
#: What any kind becomes once a pass has written it into the ops.
APPLIED = "applied"
#: The only levels of an integer-only program.
WIDE, NARROW = "int16", "int8"
#: The limits of a product that never fires.
UNLIMITED = Readings(*[math.inf] * len(Readings._fields))


@dataclass(frozen=True)
class Choice:
    """The level of the site with this key, the program's storage type, or the levels of a loop or a solve."""

    kind: Annotated[str, Meta(pattern=f"^({LEVEL}|{STORAGE}|{SCHEDULE}|{REFINEMENT}|{APPLIED})$")]
    key: str
    name: str


@dataclass(frozen=True)
class TensorRange:
    """The values that one tensor of an integer-only program can hold."""

    #: What its integers must cover, headroom included.
    low: float
    high: float
    #: The largest magnitude in the sample where that was least.
    least_peak: float


@dataclass(frozen=True)
class Ranges:
    """The range of each tensor, in order, for all graphs that have this structure."""

    structure: str
    tensors: tuple[TensorRange, ...]


@dataclass(frozen=True)
class SiteLimits:
    """Limits on the `Readings` of one site's products."""

    key: str
    limits: Readings[float]
    #: The least and the greatest K at which they were measured.
    depths: tuple[Annotated[int, Meta(ge=1)], Annotated[int, Meta(ge=1)]]


@dataclass(frozen=True)
class ArgumentRange:
    """Where the largest magnitude among an argument's elements must lie."""

    name: str
    low: float
    high: float


@dataclass(frozen=True)
class Guard:
    """What a call is held to. An empty guard fires only in an integer-only program, whose limits are its ranges."""

    sites: tuple[SiteLimits, ...] = ()
    arguments: tuple[ArgumentRange, ...] = ()
    #: The largest error that may be predicted for each output: relative for floats, and a share of changed entries for
    #: the rest. A file of format 1 has none.
    outputs: tuple[float, ...] | None = None
    #: Whether the limits of floats are on the root mean square of the errors, and so not relative.
    is_absolute: bool = False
    #: Whether products are always held to the limits in `sites`. If not, only in a call that cannot start again.
    watches_products: bool = True

    def product_limits(self, key: str, depth: int) -> Readings[float]:
        """The limits for one execution of a site, which sums over `depth` values."""
        if (site := self._by_key.get(key)) is None:
            return UNLIMITED
        # A sum of independent terms grows with the root of their number, and an average shrinks so.
        least, most = site.depths
        depth = least if is_symbolic(depth) else max(depth, 1)
        stretch = math.sqrt(max(1, depth / most, least / depth))
        return site.limits._replace(size=site.limits.size * stretch, error=site.limits.error * stretch)

    def output_limit(self, number: int) -> float:
        """Other static arguments can give a program more outputs than its samples had."""
        assert self.outputs is not None
        return self.outputs[number] if number < len(self.outputs) else min(filter(None, self.outputs), default=0)

    @cached_property
    def _by_key(self) -> dict[str, SiteLimits]:
        return {site.key: site for site in self.sites}


@dataclass(frozen=True)
class Plan:
    """Where a program departs from its own precision.

    It goes by keys, since another input shape can renumber the sites. Whatever it does not name stays as the
    program has it.
    """

    choices: tuple[Choice, ...] = ()
    guard: Guard | None = None
    #: With these, the program is integer-only.
    ranges: tuple[Ranges, ...] | None = None
    #: The keys of the sites that have a second site, with a level of its own, for calls with few rows.
    split: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.ranges is not None and not {choice.name for choice in self.choices} <= {WIDE, NARROW}:
            raise ValueError(f"an integer-only plan has no levels but {WIDE} and {NARROW}")

    @property
    def is_narrowed(self) -> bool:
        """Whether a float64 program stores its values in float32."""
        return any((choice.key, choice.name) == ("", "fp32") for choice in self.choices)

    def applied(self, kind: str) -> Plan:
        """The plan with its choices of this kind marked as applied."""
        return replace(self, choices=tuple(replace(x, kind=APPLIED) if x.kind == kind else x for x in self.choices))

    def of_kind(self, kind: str) -> dict[str, str]:
        """What was chosen, by key."""
        return {choice.key: choice.name for choice in self.choices if choice.kind == kind}


#: All that the text of a plan can name.
FIELD_NAMES = {
    each.name for kind in (Plan, Choice, Guard, SiteLimits, ArgumentRange, Ranges, TensorRange) for each in fields(kind)
}
