"""Sets up Jinja to render the HTML report from the files in `templates/`.

Every value is escaped, since names and source lines are the user's text. All templates can use the formatting functions
of `wording.py` as `say`, and a precision level's `colour` and `meaning`.
"""

from __future__ import annotations

from typing import Any

import jinja2
from markupsafe import Markup

from motune.report import glossary, palette, wording


def _as_text(value: Any) -> Any:
    """Replaces unprintable characters in each string that a template prints.

    HTML escaping leaves control characters and lone surrogates, which XML and UTF-8 cannot hold.
    """
    return wording.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("motune.report"),
    autoescape=True,
    finalize=_as_text,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.globals.update(say=wording, colour=palette.colour, meaning=glossary.level)
# This drops Jinja's default `sort_keys`, so that the levels in the page's JSON stay ordered by accuracy.
_ENVIRONMENT.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(values)
