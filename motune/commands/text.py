"""Extracts the numbers from a program's printed output, so that two runs of a tuned command can be compared.

Text is tokenised into numbers and words, and all other characters are separators. A token that has digits but is not a
number, such as `float64` or `1.2.3`, is a word. Words must be identical in every run, so a number that is misread as a
word is still checked.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from motune.ir.types import Array
from motune.report.wording import printable

#: Matches one token. The three branches for a number are, in order:
#: - a number with a decimal point: `1.5`, `.5e-3`, Fortran's `1.5D+03` and `1.5-100`, or the start of `1.5ms`;
#: - an integer with a signed exponent: `1e-5`;
#: - an integer, `1e5`, `nan` or `inf`, unless more of a word follows, as in `3rd` or `info`.
#: A word may hold digits, dots and a numeric suffix: `float64`, `1.2.3`, `utf-8`.
_TOKEN = re.compile(
    r"""
    (?P<number> [-+]? (?:
        # A unit or an `i` may follow a fraction. Fortran drops the letter of a three-digit exponent.
        (?> (?: \d+\.\d* | (?<!\.)\.\d+ ) (?: [edq][-+]?\d+ | [-+]\d{3}(?![\d.]) )? ) (?!\.\d)
      | \d++ [edq][-+]\d++
      | (?> \d+ (?: e\d{1,3} )? | nan | inf(?:inity)? ) (?! \w | \.\d )
    ))
    | (?P<word> \w+ (?: \.\w+ | (?<=[a-z])-\d++(?![.e]) )* )
    """,
    re.VERBOSE | re.IGNORECASE,
)
#: Matches a field with a decimal comma, such as `1,5`, between semicolons, tabs or quotes. Spreadsheets and R's
#: `write.csv2` write those.
_DECIMAL_COMMA = re.compile(r"""((?:^|[;\t"]) *[-+]?\d+),(\d+(?:e[-+]?\d+)? *)(?=$|[;\t"])""", re.IGNORECASE)
#: Matches where a Fortran exponent needs an `e`: at a `d` or a `q`, or before a sign that follows the digits.
_EXPONENT = re.compile(r"[dq]|(?<=[\d.])(?=[-+])", re.IGNORECASE)
#: Matches an ANSI colour escape sequence.
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_SHOWN_CHARACTERS = 60


@dataclass(frozen=True, slots=True)
class Line:
    """One tokenised line. Its `str` is a short quotation for messages."""

    #: The line number in the file, counted from 1.
    number: int
    text: str
    #: The line's tokens in order: each word itself, and None for each number.
    pattern: tuple[str | None, ...]
    #: The indices of the line's numbers among all the numbers of the text.
    places: range

    def __str__(self) -> str:
        text = " ".join(self.text.split())
        ellipsis = "…" if len(text) > _SHOWN_CHARACTERS else ""
        return f"line {self.number} (`{printable(text[:_SHOWN_CHARACTERS])}{ellipsis}`)"


@dataclass(frozen=True)
class Text:
    """A tokenised text: its lines, and all its numbers in order."""

    lines: list[Line]
    #: Each number as a string that `float` accepts, with exactly the digits that were printed.
    spellings: list[str]

    @staticmethod
    def parse(text: str, match: re.Pattern[str] | None = None) -> Text:
        """Tokenises a text. With the regular expression `match`, only the lines in which it is found are kept."""
        lines, spellings = list[Line](), list[str]()
        for number, line in enumerate(_COLOUR.sub("", text).replace("\N{MINUS SIGN}", "-").splitlines(), 1):
            if match and not match.search(line):
                continue
            # A comma can be a decimal comma only in a line that has another field separator, or quotes.
            has_fields = "," in line and any(mark in line for mark in ';\t"')
            tokens = _TOKEN.findall(_DECIMAL_COMMA.sub(r"\1.\2", line) if has_fields else line)
            start = len(spellings)
            spellings += (_EXPONENT.sub("e", spelling) for spelling, _ in tokens if spelling)
            lines.append(Line(number, line, tuple(word or None for _, word in tokens), range(start, len(spellings))))
        return Text(lines, spellings)

    @cached_property
    def values(self) -> Array:
        return np.array([float(spelling) for spelling in self.spellings])

    def line_of(self, place: int) -> Line:
        """Returns the line that holds the number with this index."""
        return next(line for line in self.lines if place in line.places)

    def first_departure(self, other: Text) -> Line | None:
        """Returns the first line at which the two texts differ in anything but the values of their numbers, or None.

        Only the sequence of tokens is compared, so the lines may wrap differently.
        """
        # No token is "", so that value marks the end of the other text.
        theirs = (token for line in other.lines for token in line.pattern)
        for line in self.lines:
            if any(token != next(theirs, "") for token in line.pattern):
                return line
        return self.lines[-1] if next(theirs, "") != "" else None
