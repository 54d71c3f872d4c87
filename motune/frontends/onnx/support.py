"""Why a model cannot be imported. The user learns every reason at once."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from motune.errors import ArgumentError
from motune.frontends.onnx.rules.table import RULES

#: The rules follow the operators' definitions between these. A model of another opset passes if its operators do.
OLDEST_OPSET, NEWEST_OPSET = 11, 29
#: The domain of classical machine learning, whose opsets are counted apart. No name is in both domains.
ML_DOMAIN, NEWEST_ML_OPSET = "ai.onnx.ml", 5

#: What is unsupported, and where.
Obstacle = tuple[str, str]

_QUANTISED = re.compile(r"[Qq]uantize|^QLinear|^QGemm|^QAttention|^QOrdered|Integer|NBits$|Bnb4$")
#: Later versions of these only take more.
_OLDER = {"Scan": 9}
_PLACES_SHOWN = 8
#: For what skl2onnx writes unless it is told otherwise.
_WAYS_OUT = {
    f"{ML_DOMAIN}.ZipMap": "export with options={'zipmap': False}",
    "LinearClassifier with the attribute classlabels_strings": "train it on integer labels",
}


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
    if not min(oldest, _OLDER.get(operator, oldest)) <= version <= NEWEST_OPSET:
        return f"{operator} as of opset {version} (convert the model to one from {OLDEST_OPSET} to {NEWEST_OPSET})"
    if unknown := [name for name in attributes if not RULES[operator].takes(name)]:
        return f"{operator} with the attribute {', '.join(unknown)}"
    return None


def why_not_ml(operator: str, opset: int, is_defined: bool, attributes: Collection[str]) -> str | None:
    if operator not in RULES or not is_defined:
        return f"{ML_DOMAIN}.{operator}"
    if opset > NEWEST_ML_OPSET:
        return f"{operator} as of {ML_DOMAIN} opset {opset} (export the model for one up to {NEWEST_ML_OPSET})"
    return why_not(operator, 1, 1, attributes)


def require_none(file: str, obstacles: Iterable[Obstacle]) -> None:
    places: dict[str, list[str]] = defaultdict(list)
    for cause, place in obstacles:
        places[f"{cause} ({_WAYS_OUT[cause]})" if cause in _WAYS_OUT else cause].append(place)
    if places:
        lines = "".join(f"  {cause}: {_listed(each)}\n" for cause, each in places.items())
        raise ArgumentError(
            f"{file} has parts that motune does not support:\n{lines}Export it without them, or cut out "
            "the rest with onnx.utils.extract_model; docs/onnx.md lists what is supported"
        )


def _listed(places: list[str]) -> str:
    hidden = len(places) - _PLACES_SHOWN
    return ", ".join(places[:_PLACES_SHOWN]) + f", and {hidden} more" * (hidden > 0)
