"""A plan's guard to and from its entry in the manifest."""

from __future__ import annotations

import math

from msgspec.structs import astuple

from motune.archive.manifest import ArgumentRangeEntry, GuardEntry, Limit, SiteLimitsEntry
from motune.ir.plan import ArgumentRange, Guard, SiteLimits
from motune.ir.readings import Readings


def guard_entry(guard: Guard) -> GuardEntry:
    limits = (Readings(*map(_spelled, site.limits)) for site in guard.sites)
    sites = [SiteLimitsEntry(site.key, *each, site.depths) for site, each in zip(guard.sites, limits, strict=True)]
    arguments = [ArgumentRangeEntry(each.name, each.low, _spelled(each.high)) for each in guard.arguments]
    outputs = None if guard.outputs is None else [*map(_spelled, guard.outputs)]
    return GuardEntry(sites, arguments, outputs, guard.is_absolute, guard.watches_products)


def read_guard(entry: GuardEntry) -> Guard:
    sites = tuple(SiteLimits(x.key, Readings(*map(_meant, astuple(x)[1:-1])), x.depths) for x in entry.sites)
    arguments = tuple(ArgumentRange(each.name, each.low, _meant(each.high)) for each in entry.arguments)
    outputs = None if entry.outputs is None else tuple(map(_meant, entry.outputs))
    return Guard(sites, arguments, outputs, entry.absolute, entry.watches_products)


def _spelled(limit: float) -> Limit:
    return limit if math.isfinite(limit) else None


def _meant(limit: Limit) -> float:
    return math.inf if limit is None else limit
