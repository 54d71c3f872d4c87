"""From a program's sites and the user's options to decisions, and from settled decisions to a plan."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from motune.backends.backend import Backend
from motune.errors import ArgumentError
from motune.ir.analysis.constants import constant_sides, is_constant
from motune.ir.analysis.sites import Site, can_take, has_few_rows
from motune.ir.graph import Op
from motune.ir.plan import LEVEL, STORAGE, Choice, Plan
from motune.ir.sizes import is_symbolic, substituted
from motune.levels import LEVELS, LOW_BIT_LEVELS, STRASSEN_LEVELS, Level, level_named
from motune.search.evaluator import Decision
from motune.search.storage import STORAGE_ERRORS

#: Unless `levels` names them, `w4` to `w1` are tried on few rows, and at least this many weights.
_MANY_WEIGHTS = 1 << 14
#: Under this extent, the sums of a block cost more than Strassen's algorithm saves.
_STRASSEN_BLOCK = 768
#: Reading a constant can bound a product that uses each of its entries at most this often.
_FEW_USES = 32
#: A level that a plug-in adds later counts as named by the user.
_BUILT_IN = frozenset(LEVELS)


def merge_sites(per_graph: Iterable[Sequence[Site]]) -> list[Site]:
    """The sites of a program at several signatures: the first graph's, then those that only later ones have."""
    merged: dict[str, Site] = {}
    for sites in per_graph:
        for site in sites:
            merged.setdefault(site.key, replace(site, id=len(merged) + 1))
    return list(merged.values())


def can_run_at(site: Site, level: Level) -> bool:
    """Whether some execution can. The others then keep their own level."""
    return any(can_take(op, level) for op in site.executions)


def level_decisions(
    sites: Sequence[Site], levels: Collection[str] | None, pins: Mapping[int, str], target: Backend | None = None
) -> list[Decision]:
    """One decision per site, among its own level and the less accurate of `levels`, unless it is pinned.

    Without `levels`, a site is offered those that can be faster for it on the target.
    """
    check_levels(sites, pins, "pin")

    def choices(site: Site) -> tuple[str, ...]:
        if site.id in pins:
            return (pins[site.id],)
        offered, own = _by_default(site, target) if levels is None else {*map(level_named, levels)}, site.level
        lower = (level for level in offered if level.nominal_error > own.nominal_error and can_run_at(site, level))
        return tuple(map(str, (own, *sorted(lower, key=lambda level: level.nominal_error))))

    return [Decision(LEVEL, site.key, choices(site)) for site in sites]


def _by_default(site: Site, target: Backend | None) -> Iterable[Level]:
    """A stochastic level is never among them: only the user knows that a program averages its noise away."""
    low_bit = (level for level in LOW_BIT_LEVELS.values() if not level.is_stochastic)
    halved = (level for level in STRASSEN_LEVELS.values() if any(_is_large(x, level.halvings) for x in site.executions))
    streams = any(_reads_constant_seldom(site, product) for product in site.executions)
    plain = (x for x in LEVELS.values() if not target or x.name not in _BUILT_IN or target.can_gain(x, streams))
    return [*plain, *halved, *(low_bit if all(map(_streams_weights, site.executions)) else ())]


def _reads_constant_seldom(site: Site, product: Op) -> bool:
    work = math.prod(site.extents(product))
    sizes = (substituted(x.type.size, site.indices.get(product, {})) for x in product.operands if is_constant(x))
    return any(is_symbolic(work, size) or work <= _FEW_USES * size for size in sizes)


def _is_large(product: Op, halvings: int) -> bool:
    extents = *product.operands[0].type.shape[-2:], product.type.shape[-1]
    return not is_symbolic(*extents) and min(extents) >> halvings >= _STRASSEN_BLOCK


def _streams_weights(product: Op) -> bool:
    """Whether reading a constant can be most of its work."""
    weights = [product.operands[side == "b"] for side in constant_sides(product)]
    return bool(weights) and weights[0].type.size >= _MANY_WEIGHTS and has_few_rows(product)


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
        if not can_run_at(site, level := level_named(name)):
            possible = ", ".join(name for name, each in (LEVELS | LOW_BIT_LEVELS).items() if can_run_at(site, each))
            place = f" ({site.location})" if site.location else ""
            cause = ", which needs one operand to be a constant matrix" * level.needs_constant
            raise ArgumentError(f"{option}: site {id}{place} cannot run at {name}{cause}; choose from {possible}")


def level_plan(sites: Sequence[Site], names: Mapping[int, str]) -> Plan:
    """The plan with these levels by site id. A site's own level is left out, and so follows a call's dtype."""
    moved = (site for site in sites if site.id in names and names[site.id] != str(site.level))
    return Plan(tuple(Choice(LEVEL, site.key, names[site.id]) for site in moved))
