"""Converts a `Guard` to and from its entry in the `manifest.json` of a saved `.motune` file.

A `Guard` holds the limits of a tuned program's run-time error check: on its matrix products (*sites*), its arguments
and its outputs. JSON has no infinity, so an infinite limit is stored as null.
"""

from __future__ import annotations

from msgspec.structs import astuple

from motune.archive.manifest import ArgumentRangeEntry, GuardEntry, SiteLimitsEntry, read_limit, spell_limit
from motune.ir.plan import ArgumentRange, Guard, SiteLimits
from motune.ir.readings import Readings


def guard_entry(guard: Guard) -> GuardEntry:
    """Returns the manifest's entry for a guard."""
    # `Readings` is a tuple of a site's four limits: on the result's magnitude, and on three measures of its error.
    limits = (Readings(*map(spell_limit, site.limits)) for site in guard.sites)
    sites = [SiteLimitsEntry(site.key, *each, site.depths) for site, each in zip(guard.sites, limits, strict=True)]
    arguments = [ArgumentRangeEntry(each.name, each.low, spell_limit(each.high)) for each in guard.arguments]
    outputs = None if guard.outputs is None else [*map(spell_limit, guard.outputs)]
    return GuardEntry(sites, arguments, outputs, guard.is_absolute, guard.watches_products)


def read_guard(entry: GuardEntry) -> Guard:
    """Returns the guard that a manifest's entry describes."""
    # The four limits are the fields of a `SiteLimitsEntry` between `key` and `depths`.
    sites = tuple(SiteLimits(x.key, Readings(*map(read_limit, astuple(x)[1:-1])), x.depths) for x in entry.sites)
    arguments = tuple(ArgumentRange(each.name, each.low, read_limit(each.high)) for each in entry.arguments)
    outputs = None if entry.outputs is None else tuple(map(read_limit, entry.outputs))
    return Guard(sites, arguments, outputs, entry.absolute, entry.watches_products)
