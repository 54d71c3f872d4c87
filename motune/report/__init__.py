"""Defines `Report`, which tells the user what tuning chose and measured, as text, JSON or an HTML page.

`records.py` has its fields, `text.py` and `page.py` render it, and `reading.py` parses its JSON. The package also draws
the data flow between matrix products for `motune graph` (`flow.py`), and the search's progress bar (`progress.py`).
"""

from __future__ import annotations

import dataclasses
import json
import math
from typing import Any

from motune.report.reading import read_report
from motune.report.records import (
    JSON_VERSION,
    Attempt,
    Candidate,
    Change,
    Comparison,
    Note,
    Repair,
    ReportFields,
    Site,
    SizeRange,
)
from motune.report.text import render


@dataclasses.dataclass(frozen=True, repr=False)
class Report(ReportFields):
    """What a program was compiled to, and what was measured on the way. `str` gives it as a table."""

    def to_json(self) -> str:
        """Returns the report as strict JSON. An infinite field is null, and its key is listed under `infinite`."""
        fields = dataclasses.asdict(self, dict_factory=_finite_fields)
        return json.dumps({"version": JSON_VERSION, **fields}, indent=2, allow_nan=False)

    @staticmethod
    def from_json(text: str | bytes) -> Report:
        """Returns the report whose `to_json` is `text`. Keys that this release does not know are ignored."""
        return read_report(text, Report)

    def to_html(self) -> str:
        """Returns the report as one HTML page, which needs no other file and no network."""
        from motune.report.page import render_page  # Importing jinja2 would slow every start.

        return render_page(self)

    def _repr_html_(self) -> str:
        from motune.report.page import render_frame

        return render_frame(self)

    def __repr__(self) -> str:
        return render(self)


def _finite_fields(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds one record's JSON object, with None for each non-finite float and their names under `infinite`."""
    infinite = [name for name, value in fields if isinstance(value, float) and not math.isfinite(value)]
    return dict(fields) | dict.fromkeys(infinite) | ({"infinite": infinite} if infinite else {})
