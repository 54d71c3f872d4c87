"""The tokeniser for the IR's text form, with the token-level helpers that `parser.py` is written in.

Tokens are read on demand, so a file that is not IR fails at its first line.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

from motune.errors import IRError
from motune.ir.text.literals import WORD

T = TypeVar("T")

#: A double-quoted string with backslash escapes, on one line. The possessive `++` and `*+` never backtrack.
_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
#: Skips blanks and `//` comments, and matches one token: a word (`matmul`, `1e-3`), a string, a value (`%x`, `%"a b"`),
#: a newline, the end of the text, or any other single character.
_TOKEN = re.compile(
    rf"""(?:[ \t\r]++|//[^\n]*+)*+
    (?: (?P<word>{WORD}) | (?P<string>{_STRING}) | (?P<value>%(?:{WORD}|{_STRING}))
      | (?P<newline>\n) | (?P<end>\Z) | (?P<symbol>.) )""",
    re.VERBOSE,
)


class Lexer:
    """A cursor over the tokens. `kind`, `text` and `line` describe the current one.

    `kind` is the name of a group in `_TOKEN`, or for punctuation the character itself.
    """

    def __init__(self, source: str) -> None:
        self._matches = _TOKEN.finditer(source)
        self._open_brackets = 0
        self.kind = self.text = ""
        self.line = 1
        self.advance()

    def advance(self) -> str:
        """Consume the current token, and return its text. Newlines inside `( )` and `[ ]` are skipped."""
        passed = self.text
        self.line += self.kind == "newline"
        self._open_brackets += (self.kind in ("(", "[")) - (self.kind in (")", "]"))
        for match in self._matches:
            group = str(match.lastgroup)
            if group != "newline" or not self._open_brackets:
                self.text = match[group]
                self.kind = self.text if group == "symbol" else group
                break
            self.line += 1
        return passed

    def accept(self, text: str) -> bool:
        """Consume this keyword or symbol if it is the current token, and return whether it was."""
        found = self.text == text
        if found:
            self.advance()
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.unexpected(f"'{text}'")

    def take(self, what: str, *kinds: str) -> str:
        """Consume a token of one of these kinds, and return its text. `what` describes it in the error otherwise."""
        if self.kind not in kinds:
            raise self.unexpected(what)
        return self.advance()

    def separated(self, item: Callable[[], T]) -> list[T]:
        """Parse one or more items separated by commas."""
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def until(self, closing: str, item: Callable[[], T]) -> list[T]:
        """Parse comma-separated items up to and including a closing bracket. A trailing comma is allowed."""
        items = []
        while not self.accept(closing):
            items.append(item())
            if self.kind != closing and not self.accept(","):
                raise self.unexpected(f"',' or '{closing}'")
        return items

    def skip_blank_lines(self) -> None:
        while self.kind == "newline":
            self.advance()

    def end_line(self) -> None:
        self.take("the end of the line", "newline")
        self.skip_blank_lines()

    def unexpected(self, what: str) -> IRError:
        """Return the error that says `what` was expected in place of the current token."""
        found = {
            "end": "the end of the text; is the file cut short?",
            "newline": "the end of the line",
            '"': "a string with no closing quote",
        }.get(self.kind, repr(self.text[:40]))
        return IRError(f"expected {what}, and found {found}")
