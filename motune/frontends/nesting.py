"""Arguments and results nest in tuples, named tuples, lists and dicts. Anything else is a leaf."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

MAPPINGS = (dict, OrderedDict)


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def map_leaves(function: Callable[[Any, str], Any], value: Any, path: str = "") -> Any:
    """The same nesting around `function(leaf, path)`. A path is spelled as in Python: `params['w'][0]`."""
    kind = type(value)
    if kind is tuple or kind is list:
        return kind([map_leaves(function, item, f"{path}[{i}]") for i, item in enumerate(value)])
    if kind in MAPPINGS:
        return kind({key: map_leaves(function, item, f"{path}[{key!r}]") for key, item in value.items()})
    if is_named_tuple(kind):
        return kind._make(map_leaves(function, item, f"{path}.{name}") for name, item in value._asdict().items())
    return function(value, path)


def leaves(value: Any, path: str = "") -> dict[str, Any]:
    """Every leaf by its path, in order."""
    found: dict[str, Any] = {}
    map_leaves(lambda leaf, place: found.setdefault(place, leaf), value, path)
    return found
