"""From a program's sites and the user's options to decisions, and from settled decisions to a plan."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from motune.errors import ArgumentError
from motune.ir.sites import Site
from motune.levels import Level, level_named, levels_for
from motune.passes.plan import LEVEL, STORAGE, Choice, Decision, Plan
from motune.passes.storage import STORAGE_ERRORS


def merge_sites(per_graph: Iterable[Sequence[Site]]) -> list[Site]:
    """The sites of a program at several signatures: the first graph's, then those that only later ones have."""
    merged: dict[str, Site] = {}
    for sites in per_graph:
        for site in sites:
            merged.setdefault(site.key, replace(site, id=len(merged) + 1))
    return list(merged.values())


def possible_levels(site: Site) -> Sequence[Level]:
    """The levels that a site can take, the most accurate first."""
    return max((levels_for(op.type.dtype) for op in site.executions), key=len)


def level_decisions(sites: Sequence[Site], levels: Collection[str] | None, pins: Mapping[int, str]) -> list[Decision]:
    """One decision per site, among its own level and the less accurate of `levels`, unless it is pinned."""
    check_levels(sites, pins, "pin")
    allowed = None if levels is None else {level_named(name) for name in levels}

    def choices(site: Site) -> tuple[str, ...]:
        if site.id in pins:
            return (pins[site.id],)
        own = site.level
        lower = [level for level in possible_levels(site) if level.nominal_error > own.nominal_error]
        return tuple(level.name for level in (own, *lower) if allowed is None or level in {own, *allowed})

    return [Decision(LEVEL, site.key, choices(site)) for site in sites]


def storage_decision(levels: Collection[str] | None) -> Decision | None:
    """The choice of a storage type, unless `levels` rules out the narrow one."""
    _, narrow = choices = tuple(STORAGE_ERRORS)
    return Decision(STORAGE, "", choices) if levels is None or narrow in levels else None


def check_levels(sites: Sequence[Site], names: Mapping[int, str], option: str) -> None:
    """Raise an error unless each id is a site's, and the site can take the level named for it."""
    for id, name in names.items():
        if not 1 <= id <= len(sites):
            known = f"the sites are 1 to {len(sites)}" if sites else "the program has no float product"
            raise ArgumentError(f"{option} names site {id}, but {known}; see motune.trace or a report")
        site = sites[id - 1]
        if level_named(name) not in possible_levels(site):
            possible = ", ".join(level.name for level in possible_levels(site))
            place = f" ({site.location})" if site.location else ""
            raise ArgumentError(f"{option}: site {id}{place} cannot run at {name}; choose from {possible}")


def level_plan(sites: Sequence[Site], names: Mapping[int, str]) -> Plan:
    """The plan with these levels by site id. A site's own level is left out, and so follows a call's dtype."""
    moved = (site for site in sites if site.id in names and names[site.id] != site.level.name)
    return Plan(tuple(Choice(LEVEL, site.key, names[site.id]) for site in moved))
