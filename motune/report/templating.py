"""Renders the files in `templates`. Every value is escaped, since names and source lines are the user's text."""

from __future__ import annotations

from typing import Any

import jinja2
from markupsafe import Markup

from motune.report import glossary, palette, wording


def _as_text(value: Any) -> Any:
    """Escaping leaves control characters and lone surrogates, which XML and UTF-8 cannot hold."""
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
# Levels keep their order, from the most accurate.
_ENVIRONMENT.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def render(template: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template).render(values)
