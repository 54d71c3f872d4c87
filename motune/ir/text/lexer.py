"""Cuts the text form into tokens, one at a time, so that foreign text fails at its first line."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import TypeVar

from motune.errors import IRError
from motune.ir.text.literals import WORD

T = TypeVar("T")

_STRING = r'"(?:[^"\\\n]++|\\.)*+"'
_TOKEN = re.compile(
    rf"""(?:[ \t\r]++|//[^\n]*+)*+
    (?: (?P<word>{WORD}) | (?P<string>{_STRING}) | (?P<value>%(?:{WORD}|{_STRING}))
      | (?P<newline>\n) | (?P<end>\Z) | (?P<symbol>.) )""",
    re.VERBOSE,
)


class Lexer:
    """A cursor on one token. Its `kind` is a group of `_TOKEN`, or for a symbol the symbol itself."""

    def __init__(self, source: str) -> None:
        self._matches = _TOKEN.finditer(source)
        self._open_brackets = 0
        self.kind = self.text = ""
        self.line = 1
        self.advance()

    def advance(self) -> str:
        """Move on, and return the text of the token left behind. Inside brackets, lines run together."""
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
        """Pass this keyword or symbol, if it is next."""
        found = self.text == text
        if found:
            self.advance()
        return found

    def expect(self, text: str) -> None:
        if not self.accept(text):
            raise self.unexpected(f"'{text}'")

    def take(self, what: str, *kinds: str) -> str:
        if self.kind not in kinds:
            raise self.unexpected(what)
        return self.advance()

    def separated(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def until(self, closing: str, item: Callable[[], T]) -> list[T]:
        """The items up to a closing bracket, which is passed too. A comma may follow the last."""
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
        found = {
            "end": "the end of the text; is the file cut short?",
            "newline": "the end of the line",
            '"': "a string with no closing quote",
        }.get(self.kind, repr(self.text[:40]))
        return IRError(f"expected {what}, and found {found}")
