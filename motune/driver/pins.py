"""Finds the sites that a pattern of module paths or node names stands for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from motune.errors import ArgumentError
from motune.ir.analysis.sites import Site

_NAMES_SHOWN = 6


def pins_by_id(pins: Mapping[int | str, str], sites: Sequence[Site], has_names: bool) -> tuple[tuple[int, str], ...]:
    """A pattern also takes what is inside the modules that it matches. A later entry overrides an earlier."""
    names = {site.id: site.location.code.partition(" ")[2] for site in sites if has_names and site.location}
    return pins_among(pins, names)


def pins_among(pins: Mapping[int | str, str], names: Mapping[int, str]) -> tuple[tuple[int, str], ...]:
    """The same for sites that have these names, by id."""
    found: dict[int, str] = {}
    for key, level in pins.items():
        ids = [key] if isinstance(key, int) else [id for id, x in names.items() if _matches(x, key)]
        if not ids:
            known = ", ".join([*dict.fromkeys(filter(None, names.values()))][:_NAMES_SHOWN])
            way_out = f"the first sites are in {known}" if known else "give a dict from site ids to levels"
            raise ArgumentError(f"pin has the pattern {key!r}, which matches no site; {way_out}")
        found.update(dict.fromkeys(ids, level))
    return tuple(found.items())


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
