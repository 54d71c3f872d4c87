"""Walks the nested containers in a program's arguments and results, like JAX's pytrees.

Tuples, named tuples, lists and dicts are containers. Anything else is a *leaf*.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Collection
from typing import Any

MAPPINGS = (dict, OrderedDict)
#: The deepest nesting allowed. It is limited because this module, `pickle` and `json` all recurse over containers.
MAX_DEPTH = 32
#: The most entries allowed, over all depths. A container that appears twice counts twice, as it is walked twice.
MAX_ENTRIES = 100_000


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def why_too_large(values: Collection[Any]) -> str | None:
    """Returns None if the values together are within both limits, and otherwise a description of the excess.

    The text continues a sentence such as "the arguments hold ...".
    """
    containers, entries = [values], 0
    for _ in range(MAX_DEPTH + 1):
        if (entries := entries + sum(map(len, containers))) > MAX_ENTRIES:
            return f"more than {MAX_ENTRIES:,} entries in tuples, lists and dicts; join them into arrays"
        items = (item for container in containers for item in container)
        containers = [item.values() if type(item) in MAPPINGS else item for item in items if _is_container(type(item))]
        if not containers:
            return None
    return f"a list, tuple or dict that contains itself, or nests more than {MAX_DEPTH} deep; flatten it"


def _is_container(kind: type) -> bool:
    return kind in (tuple, list, *MAPPINGS) or is_named_tuple(kind)


def map_leaves(function: Callable[[Any, str], Any], value: Any, path: str = "") -> Any:
    """Returns a copy of the nesting with each leaf replaced by `function(leaf, path)`.

    A leaf's path is written as in Python, such as `params['w'][0]`, and starts with the given `path`.
    """
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(function, item, f"{path}[{i}]") for i, item in enumerate(value)])
    if kind in MAPPINGS:
        return kind({key: map_leaves(function, item, f"{path}[{key!r}]") for key, item in value.items()})
    if is_named_tuple(kind):
        return kind._make(map_leaves(function, item, f"{path}.{name}") for name, item in value._asdict().items())
    return function(value, path)


def leaves(value: Any, path: str = "") -> dict[str, Any]:
    """Returns every leaf by its path, in order."""
    found: dict[str, Any] = {}
    map_leaves(lambda leaf, place: found.setdefault(place, leaf), value, path)
    return found
