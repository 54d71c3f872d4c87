"""Works out which precision levels a search may choose for each site, and turns chosen levels into a plan.

A *site* is one matrix product in the program's source, and its *executions* are the ops that it became in the graph.
Its *own* level is the precision of its dtype. Levels are ordered by their *nominal error*, the typical relative error
of one product. A `Decision` lists the choices for one site, or for the type in which a float64 program stores its
values. A *pin* is a level that the user fixes for a site. A *plan* lists the chosen levels by site *key*, a string that
identifies a site whatever the input shapes.
"""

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

#: By default, the low-bit weight levels (`w4` to `w1`) are tried only where a few rows multiply a constant with at
#: least this many weights.
_MANY_WEIGHTS = 1 << 14
#: Strassen's levels are tried only if the blocks have at least this extent. With smaller blocks, the extra additions
#: cost more than the algorithm saves.
_STRASSEN_BLOCK = 768
#: A product that uses each entry of a constant at most this often can be bound by memory, and not by arithmetic.
_FEW_USES = 32
#: The levels known at import. Any other level comes from a plug-in, and is offered whether or not it can be faster.
_BUILT_IN = frozenset(LEVELS)


def merge_sites(per_graph: Iterable[Sequence[Site]]) -> list[Site]:
    """Merges the sites of one program's graphs at several signatures (argument types), and numbers them from 1.

    Sites are matched by key. The first graph's come first, then those that only later graphs have.
    """
    merged: dict[str, Site] = {}
    for sites in per_graph:
        for site in sites:
            merged.setdefault(site.key, replace(site, id=len(merged) + 1))
    return list(merged.values())


def can_run_at(site: Site, level: Level) -> bool:
    """Whether some execution of the site can run at this level. The other executions would keep their own level."""
    return any(can_take(op, level) for op in site.executions)


def level_decisions(
    sites: Sequence[Site], levels: Collection[str] | None, pins: Mapping[int, str], target: Backend | None = None
) -> list[Decision]:
    """Returns one decision per site. Its choices are the site's own level, and the less accurate `levels`.

    A pinned site has its pin as its only choice. Without `levels`, a site is offered the levels that can be faster for
    it on the target.
    """
    check_levels(sites, pins, "pin")

    def choices(site: Site) -> tuple[str, ...]:
        if site.id in pins:
            return (pins[site.id],)
        offered, own = _default_levels(site, target) if levels is None else {*map(level_named, levels)}, site.level
        lower = (level for level in offered if level.nominal_error > own.nominal_error and can_run_at(site, level))
        return tuple(map(str, (own, *sorted(lower, key=lambda level: level.nominal_error))))

    return [Decision(LEVEL, site.key, choices(site)) for site in sites]


def _default_levels(site: Site, target: Backend | None) -> Iterable[Level]:
    """Returns the levels to offer a site when the user names none.

    A stochastic (randomly rounding) level is never offered: only the user knows whether a program averages the noise
    away.
    """
    low_bit = (level for level in LOW_BIT_LEVELS.values() if not level.is_stochastic)
    halved = (level for level in STRASSEN_LEVELS.values() if any(_is_large(x, level.halvings) for x in site.executions))
    # If reading a constant dominates the time, a level can gain by its narrower storage, with no faster arithmetic.
    streams = any(_reads_constant_seldom(site, product) for product in site.executions)
    plain = (x for x in LEVELS.values() if not target or x.name not in _BUILT_IN or target.can_gain(x, streams))
    return [*plain, *halved, *(low_bit if all(map(_streams_weights, site.executions)) else ())]


def _reads_constant_seldom(site: Site, product: Op) -> bool:
    """Whether the product uses each entry of a constant operand only a few times. Symbolic sizes count as yes."""
    work = math.prod(site.extents(product))
    # Inside a loop, a size can depend on the loop indices. `site.indices` has their values in a typical iteration.
    sizes = (substituted(x.type.size, site.indices.get(product, {})) for x in product.operands if is_constant(x))
    return any(is_symbolic(work, size) or work <= _FEW_USES * size for size in sizes)


def _is_large(product: Op, halvings: int) -> bool:
    """Whether M, K and N are all large enough for Strassen's algorithm with this depth of recursion."""
    extents = *product.operands[0].type.shape[-2:], product.type.shape[-1]
    return not is_symbolic(*extents) and min(extents) >> halvings >= _STRASSEN_BLOCK


def _streams_weights(product: Op) -> bool:
    """Whether the product multiplies a few rows by a large constant, so that reading the constant can dominate."""
    weights = [product.operands[side == "b"] for side in constant_sides(product)]
    return bool(weights) and weights[0].type.size >= _MANY_WEIGHTS and has_few_rows(product)


def storage_decision(levels: Collection[str] | None) -> Decision | None:
    """Returns the decision between float64 and float32 storage, or None if `levels` leaves out fp32."""
    _, narrow = choices = tuple(STORAGE_ERRORS)
    return Decision(STORAGE, "", choices) if levels is None or narrow in levels else None


def check_levels(sites: Sequence[Site], names: Mapping[int, str], option: str) -> None:
    """Raises an error unless each id in `names` is a site's, and the site can run at the level named for it.

    `option` is the name of the user's option, for the message.
    """
    for id, name in names.items():
        if not 1 <= id <= len(sites):
            known = f"the sites are 1 to {len(sites)}" if sites else "the program has no float product"
            raise ArgumentError(f"{option} names site {id}, but {known}; see motune.trace or a report")
        site = sites[id - 1]
        if not can_run_at(site, level := level_named(name)):
            possible = ", ".join(name for name, each in (LEVELS | LOW_BIT_LEVELS).items() if can_run_at(site, each))
            place = f" ({site.location})" if site.location else ""
            cause = ", which needs one operand to be a constant matrix" if level.needs_constant else ""
            raise ArgumentError(f"{option}: site {id}{place} cannot run at {name}{cause}; choose from {possible}")


def level_plan(sites: Sequence[Site], names: Mapping[int, str]) -> Plan:
    """Returns the plan that gives the sites these levels, which are keyed by site id.

    A site at its own level is left out of the plan, so that it follows the dtype of each call.
    """
    moved = (site for site in sites if site.id in names and names[site.id] != str(site.level))
    return Plan(tuple(Choice(LEVEL, site.key, names[site.id]) for site in moved))
