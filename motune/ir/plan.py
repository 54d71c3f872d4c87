"""`Plan`, the record of what tuning chose for a program: precisions, the storage type and the guard's limits.

A plan is attached to a graph, and printed with it, so that one pass can make a decision and a later pass can write the
decision into the ops.

A *site* is a matrix product in the user's source, with all its executions, and is identified by a string *key*. A
*level* is a precision at which a product can run, such as `bf16` or `int8`. The *guard* is the run-time error check.
When a call's error looks too large, the guard *fires* and the call falls back to full precision. Its limits are
calibrated on the *samples*, the calls that the program was tuned on. An *integer-only* program has every tensor
quantised to integers.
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
#: The kind of choice that sets the type in which values are stored, for a float64 program or for an integer-only one
#: with no site. A program has one such choice, with an empty key.
STORAGE = "storage"
#: The kind of choice that lists the levels of a loop's early iterations, as in `int16,fp32`. The last iterations run at
#: the loop's original precision.
SCHEDULE = "schedule"
#: The kind of choice that makes a linear solve factorise at a level, and then use iterative refinement. The choice has
#: the key of the solve's largest site.
REFINEMENT = "refinement"
#: The kind that a choice gets once a pass has written it into the ops.
APPLIED = "applied"
#: The only levels of an integer-only program.
WIDE, NARROW = "int16", "int8"
#: Limits that no product can exceed.
UNLIMITED = Readings(*[math.inf] * len(Readings._fields))


@dataclass(frozen=True)
class Choice:
    """One decision: a site's level, the program's storage type, or the levels of a loop or a solve.

    `key` says which site, loop or solve it is for, and `name` is what was chosen.
    """

    kind: Annotated[str, Meta(pattern=f"^({LEVEL}|{STORAGE}|{SCHEDULE}|{REFINEMENT}|{APPLIED})$")]
    key: str
    name: str


@dataclass(frozen=True)
class TensorRange:
    """The calibrated range of one tensor in an integer-only program."""

    #: The interval that the tensor's integers must be able to represent, headroom included.
    low: float
    high: float
    #: The minimum, over the samples, of the tensor's largest magnitude. The guard fires on an input whose largest
    #: magnitude is far below this, since the input would use too few of the integers.
    least_peak: float


@dataclass(frozen=True)
class Ranges:
    """The range of each tensor, in order, for all graphs whose operators have the digest `structure`."""

    structure: str
    tensors: tuple[TensorRange, ...]


@dataclass(frozen=True)
class SiteLimits:
    """The guard's limits on the magnitude and error that are measured for one site's products."""

    key: str
    #: The limits on the root mean square of the result (`size`) and of its error (`error`), and on two relative errors.
    limits: Readings[float]
    #: The least and the greatest inner dimension K of the products on which the limits were calibrated.
    depths: tuple[Annotated[int, Meta(ge=1)], Annotated[int, Meta(ge=1)]]


@dataclass(frozen=True)
class ArgumentRange:
    """The interval in which the guard requires an argument's largest absolute value to lie."""

    name: str
    low: float
    high: float


@dataclass(frozen=True)
class Guard:
    """The limits that the guard checks in each call: on products, on arguments and on the outputs' predicted errors.

    In an integer-only program the tensors' ranges also act as limits, so there even an empty `Guard` can fire.
    """

    sites: tuple[SiteLimits, ...] = ()
    arguments: tuple[ArgumentRange, ...] = ()
    #: The limit on each output's predicted error: a relative error for floats, and the fraction of changed entries for
    #: other types. It is None in a guard loaded from a `.motune` file of format version 1.
    outputs: tuple[float, ...] | None = None
    #: Whether the limits on float outputs are on the root mean square error instead of the relative error.
    is_absolute: bool = False
    #: Whether the limits in `sites` always apply. If false, they apply only to a graph that overwrites more than 16 MiB
    #: of its arguments, so that a call cannot be undone and restarted (see `guard.insertion.can_start_again`).
    watches_products: bool = True

    def product_limits(self, key: str, depth: int) -> Readings[float]:
        """Returns the limits for one execution of a site, widened if its K (`depth`) is outside `site.depths`."""
        if (site := self._by_key.get(key)) is None:
            return UNLIMITED
        # A sum of K independent terms grows as sqrt(K), and their mean shrinks as sqrt(K). So the absolute limits widen
        # for a K on either side of the calibrated range. A symbolic K counts as inside the range.
        least, most = site.depths
        depth = least if is_symbolic(depth) else max(depth, 1)
        stretch = math.sqrt(max(1, depth / most, least / depth))
        return site.limits._replace(size=site.limits.size * stretch, error=site.limits.error * stretch)

    def output_limit(self, number: int) -> float:
        """Returns the limit on the predicted error of the output with this index.

        With other non-array arguments, a call may have more outputs than the samples had. Each extra output gets the
        least non-zero limit.
        """
        assert self.outputs is not None
        return self.outputs[number] if number < len(self.outputs) else min(filter(None, self.outputs), default=0)

    @cached_property
    def _by_key(self) -> dict[str, SiteLimits]:
        return {site.key: site for site in self.sites}


@dataclass(frozen=True)
class Plan:
    """All the ways in which a tuned program departs from its original precision.

    Sites are identified by key and not by number, since another input shape can renumber them. Whatever the plan does
    not mention stays as it is in the program.
    """

    choices: tuple[Choice, ...] = ()
    guard: Guard | None = None
    #: The tensors' ranges if the program is integer-only, and else None.
    ranges: tuple[Ranges, ...] | None = None
    #: The keys of the sites that are split in two, so that a site can have one level in calls where its product has few
    #: rows, as in decoding one token, and another level in other calls.
    split: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.ranges is not None and not {choice.name for choice in self.choices} <= {WIDE, NARROW}:
            raise ValueError(f"an integer-only plan has no levels but {WIDE} and {NARROW}")

    @property
    def is_narrowed(self) -> bool:
        """Whether a float64 program stores its values in float32."""
        # The storage choice is recognised by its empty key, since its kind may have become `APPLIED`.
        return any((choice.key, choice.name) == ("", "fp32") for choice in self.choices)

    def applied(self, kind: str) -> Plan:
        """The plan with its choices of this kind marked as applied."""
        return replace(self, choices=tuple(replace(x, kind=APPLIED) if x.kind == kind else x for x in self.choices))

    def of_kind(self, kind: str) -> dict[str, str]:
        """Returns the name chosen for each key, among the choices of this kind."""
        return {choice.key: choice.name for choice in self.choices if choice.kind == kind}


#: Every field name that may appear in the text form of a plan.
FIELD_NAMES = {
    each.name for kind in (Plan, Choice, Guard, SiteLimits, ArgumentRange, Ranges, TensorRange) for each in fields(kind)
}
