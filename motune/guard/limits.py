"""What a plan's guard holds a call to."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from motune.ir.graph import Op
from motune.ir.readings import Readings

#: The limits of a product that never fires.
UNLIMITED = Readings(*[math.inf] * len(Readings._fields))


@dataclass(frozen=True)
class SiteLimits:
    key: str
    limits: Readings[float]
    #: The least and the greatest K at which they were measured.
    depths: tuple[int, int]


@dataclass(frozen=True)
class ArgumentRange:
    """Where the largest magnitude among an argument's elements must lie."""

    name: str
    low: float
    high: float


@dataclass(frozen=True)
class Guard:
    """An empty one never fires, except in an integer-only program, whose limits are its ranges."""

    sites: tuple[SiteLimits, ...] = ()
    arguments: tuple[ArgumentRange, ...] = ()
    #: The largest error that may be predicted for each output: relative for floats, and a share of changed entries for
    #: the rest. A file of format 1 has none.
    outputs: tuple[float, ...] | None = None
    #: Whether the limits of floats are on the root mean square of the errors, and so not relative.
    is_absolute: bool = False
    #: Whether products are always held to the limits in `sites`. If not, only in a call that cannot start again.
    watches_products: bool = True

    def product_limits(self, key: str, product: Op) -> Readings[float]:
        if (site := self._by_key.get(key)) is None:
            return UNLIMITED
        # A sum of independent terms grows with the root of their number, and an average shrinks so.
        depth, (least, most) = max(product.operands[0].type.shape[-1], 1), site.depths
        stretch = math.sqrt(max(1, depth / most, least / depth))
        return site.limits._replace(size=site.limits.size * stretch, error=site.limits.error * stretch)

    def output_limit(self, number: int) -> float:
        """Other static arguments can give a program more outputs than its samples had."""
        assert self.outputs is not None
        return self.outputs[number] if number < len(self.outputs) else min(filter(None, self.outputs), default=0)

    @cached_property
    def _by_key(self) -> dict[str, SiteLimits]:
        return {site.key: site for site in self.sites}
