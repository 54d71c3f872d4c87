"""Parses and validates a report's JSON, for `Report.from_json`.

The text may come from anywhere, so this checks more than the types: any report that it accepts can be rendered as text,
HTML and JSON without an error.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from typing import Any, TypeVar

import msgspec

from motune.errors import ArgumentError
from motune.report.records import JSON_VERSION, ReportFields

R = TypeVar("R", bound=ReportFields)

#: The fields that can be infinite.
_MAY_BE_INFINITE = ("error", "holdout_error", "output_error", "bound")


def read_report(text: str | bytes, kind: type[R]) -> R:
    """Parses JSON into the report class `kind`. Raises `ArgumentError` if it is malformed or of another version."""
    try:
        fields = json.loads(text, object_hook=_infinities, parse_float=_float, parse_constant=_float, parse_int=_int)
        if (version := msgspec.convert(fields, _Header).version) != JSON_VERSION:
            raise ArgumentError(
                f"the report's JSON has version {version}, and this motune reads version {JSON_VERSION}; upgrade motune"
            )
        report = msgspec.convert(fields, kind)
        if fault := next(_faults(report), None):
            raise ValueError(fault)
    except (ValueError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise ArgumentError(f"this is not a report's JSON ({error}); use the text that to_json gave") from None
    return report


class _Header(msgspec.Struct):
    version: int


def _infinities(fields: dict[str, Any]) -> dict[str, Any]:
    """Restores the infinite fields of one JSON object. They are written as null, with their keys under `infinite`."""
    names = msgspec.convert(fields.get("infinite", []), list[str])
    return fields | {name: math.inf for name in names if name in _MAY_BE_INFINITE}


def _float(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:20]} is not a finite number")
    return number


def _int(text: str) -> int:
    if (number := int(text)).bit_length() > 64:
        raise ValueError(f"the integer {text[:20]}… is too large")
    return number


def _faults(report: ReportFields) -> Iterator[str]:
    """Yields a message for each inconsistency that the types allow, such as an unknown site id or a negative time."""
    ids = range(1, len(report.sites) + 1)
    if [site.id for site in report.sites] != list(ids):
        yield "the sites are not numbered from 1 in order"

    named = [id for site in report.sites for id in site.reads]
    named += [id for repair in report.repairs for id in repair.blamed]
    named += [change.site for attempt in report.attempts for change in attempt.changes]
    named += [change.site for repair in report.repairs for change in repair.changes]
    yield from (f"there is no site {id}" for id in named if id not in ids)

    amounts = [report.other_seconds, *(attempt.seconds for attempt in report.attempts)]
    for site in report.sites:
        amounts += [site.seconds, site.error_share, *(candidate.seconds for candidate in site.candidates)]
    if comparison := report.comparison:
        amounts += [comparison.largest_difference, *comparison.histogram]
        if not (comparison.points and any(comparison.histogram)):
            yield "the comparison is empty"
    yield from (f"{amount} is a negative time, share or count" for amount in amounts if amount and amount < 0)
