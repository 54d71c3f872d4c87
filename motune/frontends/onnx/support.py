"""Why a model cannot be imported. The user learns every reason at once."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from motune.errors import ArgumentError
from motune.frontends.onnx.rules.table import RULES

#: The rules follow the operators' definitions between these. A model of another opset passes if its operators do.
OLDEST_OPSET, NEWEST_OPSET = 11, 29

#: What is unsupported, and where.
Obstacle = tuple[str, str]

_QUANTISED = re.compile(r"[Qq]uantize|^QLinear|^QGemm|^QAttention|^QOrdered|Integer|NBits$|Bnb4$")
_PLACES_SHOWN = 8


def require_float(file: str, operators: Iterable[str]) -> None:
    if found := sorted(set(filter(_QUANTISED.search, operators))):
        raise ArgumentError(
            f"{file} is already quantised (it has {', '.join(found)}); pass the float32 model that it was made from, "
            "since motune chooses each product's precision itself"
        )


def why_not(operator: str, version: int, oldest: int, attributes: Collection[str]) -> str | None:
    """`version` is the operator's in the model, and `oldest` its version in `OLDEST_OPSET`."""
    if operator not in RULES or not version:
        return operator
    if not oldest <= version <= NEWEST_OPSET:
        return f"{operator} as of opset {version} (convert the model to one from {OLDEST_OPSET} to {NEWEST_OPSET})"
    if unknown := [name for name in attributes if not RULES[operator].takes(name)]:
        return f"{operator} with the attribute {', '.join(unknown)}"
    return None


def require_none(file: str, obstacles: Iterable[Obstacle]) -> None:
    places: dict[str, list[str]] = defaultdict(list)
    for cause, place in obstacles:
        places[cause].append(place)
    if places:
        lines = "".join(f"  {cause}: {_listed(each)}\n" for cause, each in places.items())
        raise ArgumentError(
            f"{file} has parts that motune does not support:\n{lines}Export it in float32 without them, or cut out "
            "the rest with onnx.utils.extract_model; docs/onnx.md lists what is supported"
        )


def _listed(places: list[str]) -> str:
    hidden = len(places) - _PLACES_SHOWN
    return ", ".join(places[:_PLACES_SHOWN]) + f", and {hidden} more" * (hidden > 0)
