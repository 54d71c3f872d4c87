"""Resolves the user's `pin` option to site ids.

A *pin* fixes the precision *level* of a *site*, the matrix products from one place in a program, so that the search
leaves it alone. Its key is a site id, or a glob pattern over PyTorch module paths or ONNX node names.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from motune.errors import ArgumentError
from motune.ir.analysis.sites import Site

#: The most site names that an error message lists.
_NAMES_SHOWN = 6


def pins_by_id(pins: Mapping[int | str, str], sites: Sequence[Site], has_names: bool) -> tuple[tuple[int, str], ...]:
    """Returns the pins as (site id, level) pairs. `has_names` says that the sites have names, as in a model."""
    # In a model, `location.code` is an operator and a name, as in `MatMul /encoder/layer.0/query/MatMul`.
    names = {site.id: site.location.code.partition(" ")[2] for site in sites if has_names and site.location}
    return pins_among(pins, names)


def pins_among(pins: Mapping[int | str, str], names: Mapping[int, str]) -> tuple[tuple[int, str], ...]:
    """Returns the pins as (site id, level) pairs, given each site's name by id.

    A pattern that matches a module also matches everything inside it: `encoder` matches `encoder.fc1`. A pattern that
    matches no site is an error. A later pin overrides an earlier pin.
    """
    found: dict[int, str] = {}
    for key, level in pins.items():
        ids = [key] if isinstance(key, int) else [id for id, x in names.items() if _matches(x, key)]
        if not ids:
            known = ", ".join([*dict.fromkeys(filter(None, names.values()))][:_NAMES_SHOWN])
            advice = f"the first sites are in {known}" if known else "give a dict from site ids to levels"
            raise ArgumentError(f"pin has the pattern {key!r}, which matches no site; {advice}")
        found.update(dict.fromkeys(ids, level))
    return tuple(found.items())


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
