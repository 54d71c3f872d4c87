"""Parses the options that may follow a precision level's name, as in `sr4{indexes=4,seed=1}`."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from motune.errors import ArgumentError
from motune.levels.level import Level


def split_outside_braces(text: str, separator: str = ",") -> list[str]:
    """Splits text at each match of the regular expression `separator` that is not inside braces.

    For example, `int8,sr4{indexes=4,seed=1}` splits into two parts.
    """
    parts, start, depth = list[str](), 0, 0
    # The pattern matches either brace, or a separator.
    for match in re.finditer(rf"[{{}}]|{separator}", text):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth and match[0] != "}":
            parts, start = [*parts, text[start : match.start()]], match.end()
    return [*parts, text[start:]]


def with_options(level: Level, text: str) -> Level:
    """Returns a copy of `level` with the options in `text`, such as `indexes=4,seed=1`, applied.

    `level` must have no options yet. An unknown option or a bad value raises `ArgumentError`. The copy's `options`
    lists, in sorted order, the options that differ from the defaults, so equal levels are spelled alike.
    """
    allowed, changes = level.option_values, dict[str, Any]()
    for item in filter(None, map(str.strip, text.split(","))):
        option, _, word = (part.strip() for part in item.partition("="))
        if option not in allowed:
            raise ArgumentError(
                f"the level {level.name} has no option {option!r}; it takes {', '.join(allowed) or 'none'}"
            )
        choices, value = allowed[option], int(word) if re.fullmatch("[0-9]{1,19}", word) else word
        if type(value) is not type(choices[0]) or value not in choices:
            expected = f"from {choices[0]} to {choices[-1]}" if isinstance(choices, range) else " or ".join(choices)
            raise ArgumentError(f"{level.name}'s {option} is {word!r}, and must be {expected}")
        changes[option] = value
    changes = {option: value for option, value in sorted(changes.items()) if value != getattr(level, option)}
    return replace(level, **changes, options=",".join(f"{option}={value}" for option, value in changes.items()))
