"""A plan's guard to and from its entry in the manifest."""

from __future__ import annotations

import math

from motune.archive.manifest import ArgumentRangeEntry, GuardEntry, Limit, SiteLimitsEntry
from motune.ir.plan import ArgumentRange, Guard, SiteLimits
from motune.ir.readings import Readings


def guard_entry(guard: Guard) -> GuardEntry:
    return GuardEntry(
        [_site_entry(site) for site in guard.sites],
        [ArgumentRangeEntry(each.name, each.low, _spelled(each.high)) for each in guard.arguments],
        None if guard.outputs is None else [*map(_spelled, guard.outputs)],
        guard.is_absolute,
        guard.watches_products,
    )


def read_guard(entry: GuardEntry) -> Guard:
    return Guard(
        tuple(map(_site_limits, entry.sites)),
        tuple(ArgumentRange(each.name, each.low, _meant(each.high)) for each in entry.arguments),
        None if entry.outputs is None else tuple(map(_meant, entry.outputs)),
        entry.absolute,
        entry.watches_products,
    )


def _site_entry(site: SiteLimits) -> SiteLimitsEntry:
    size, error, relative, residual = map(_spelled, site.limits)
    return SiteLimitsEntry(site.key, size, error, relative, residual, site.depths)


def _site_limits(entry: SiteLimitsEntry) -> SiteLimits:
    limits = Readings(*map(_meant, (entry.size, entry.error, entry.relative, entry.residual)))
    return SiteLimits(entry.key, limits, entry.depths)


def _spelled(limit: float) -> Limit:
    return limit if math.isfinite(limit) else None


def _meant(limit: Limit) -> float:
    return math.inf if limit is None else limit
