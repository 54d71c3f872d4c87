"""Decides which ONNX operators, opsets and attributes can be imported, and reports all the unsupported ones at once.

It is used when a model is read from a `.onnx` file or from a saved program. An operator is supported if `RULES` has a
function that imports it, and an attribute if that function takes it.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable

from motune.errors import ArgumentError
from motune.frontends.onnx.rules.table import RULES

#: The rules implement the operators as this range of opsets defines them. A model of another opset is accepted if each
#: of its operators has the same definition there as in some opset of the range.
OLDEST_OPSET, NEWEST_OPSET = 11, 29
#: The domain of classical machine learning, and the newest of its opsets that is supported. The domain numbers its
#: opsets separately. It shares no operator name with the standard domain, so one table of rules serves both.
ML_DOMAIN, NEWEST_ML_OPSET = "ai.onnx.ml", 5

#: A pair of phrases: an unsupported feature, and where it occurs in the model.
Obstacle = tuple[str, str]

#: Matches the operators of a quantised model, such as `DequantizeLinear`, `QLinearConv`, `MatMulInteger` and
#: `MatMulNBits`.
_QUANTISED = re.compile(r"[Qq]uantize|^QLinear|^QGemm|^QAttention|^QOrdered|Integer|NBits$|Bnb4$")
#: For operators that are also accepted in a version from before `OLDEST_OPSET`: the oldest such version. Their later
#: versions only add features.
_OLDER_VERSIONS = {"Scan": 9}
#: How many places the error lists for each unsupported feature.
_PLACES_SHOWN = 8
#: Advice to add to the error, for unsupported features that skl2onnx writes by default.
_ADVICE = {
    f"{ML_DOMAIN}.ZipMap": "export with options={'zipmap': False}",
    "LinearClassifier with the attribute classlabels_strings": "train it on integer labels",
}


def require_float(file: str, operators: Iterable[str]) -> None:
    """Raises `ArgumentError` if the operators' names show that the model is already quantised."""
    if found := sorted(set(filter(_QUANTISED.search, operators))):
        raise ArgumentError(
            f"{file} is already quantised (it has {', '.join(found)}); pass the float32 model that it was made from, "
            "since motune chooses each product's precision itself"
        )


def why_not(operator: str, version: int, oldest: int, attributes: Collection[str]) -> str | None:
    """Returns a phrase for what is unsupported about a node, or None if it can be imported.

    An operator's *version* is the opset in which its definition last changed. `version` is the version in the model's
    opset, or 0 if that opset lacks the operator. `oldest` is the version in `OLDEST_OPSET`.
    """
    if operator not in RULES or not version:
        return operator
    if not min(oldest, _OLDER_VERSIONS.get(operator, oldest)) <= version <= NEWEST_OPSET:
        return f"{operator} as of opset {version} (convert the model to one from {OLDEST_OPSET} to {NEWEST_OPSET})"
    if unknown := [name for name in attributes if not RULES[operator].takes(name)]:
        return f"{operator} with the attribute {', '.join(unknown)}"
    return None


def why_not_ml(operator: str, opset: int, is_defined: bool, attributes: Collection[str]) -> str | None:
    """Does the same as `why_not` for a node of `ML_DOMAIN`. `is_defined` says whether `opset` has the operator."""
    if operator not in RULES or not is_defined:
        return f"{ML_DOMAIN}.{operator}"
    if opset > NEWEST_ML_OPSET:
        return f"{operator} as of {ML_DOMAIN} opset {opset} (export the model for one up to {NEWEST_ML_OPSET})"
    # The opset has been checked, so version 1 is passed for both versions, and only the attributes are tested.
    return why_not(operator, 1, 1, attributes)


def require_none(file: str, obstacles: Iterable[Obstacle]) -> None:
    """Raises one `ArgumentError` that lists all the obstacles, grouped by cause, if there are any."""
    places: dict[str, list[str]] = defaultdict(list)
    for cause, place in obstacles:
        places[f"{cause} ({_ADVICE[cause]})" if cause in _ADVICE else cause].append(place)
    if places:
        lines = "".join(f"  {cause}: {_listed(each)}\n" for cause, each in places.items())
        raise ArgumentError(
            f"{file} has parts that motune does not support:\n{lines}Export it without them, or cut out "
            "the rest with onnx.utils.extract_model; docs/onnx.md lists what is supported"
        )


def _listed(places: list[str]) -> str:
    hidden = len(places) - _PLACES_SHOWN
    return ", ".join(places[:_PLACES_SHOWN]) + (f", and {hidden} more" if hidden > 0 else "")
