"""What rewritten code calls and returns, whether it is being traced or just run."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from motune.frontends.numpy.stack import Stack


class Site(NamedTuple):
    """A statement in the source."""

    line: int
    column: int
    #: The variables of its function that nothing reads again before it sets them.
    dead: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Jump:
    #: "break", "continue", "return" with a value, or "defer" with the block that gives the `return`.
    kind: str
    value: Any = None


BREAK, CONTINUE = Jump("break"), Jump("continue")
Block = Callable[..., Jump | None]
#: A statement, and the calls that lead to its function.
Place = Hashable


class Jumps:
    """The part of a flow that only names the ways out of a block."""

    stack: Stack

    def jump(self, kind: str) -> Jump:
        return BREAK if kind == BREAK.kind else CONTINUE

    def leave(self, value: Any) -> Jump:
        return Jump("return", value)

    def defer(self, block: Block) -> Jump:
        return Jump("defer", block)

    def is_return(self, jump: Jump | None) -> bool:
        return jump is not None and jump is not BREAK

    def place(self, site: Site, kind: str) -> Place:
        *callers, (function, _) = self.stack.call_path()
        return *callers, function, kind, *site[:2]


class Ending(NamedTuple):
    """What follows a loop."""

    #: The variables that are read then, unless it returns.
    live: tuple[str, ...]
    has_else: bool
    is_outermost: bool

    def after(self, jump: Jump | None) -> Jump | None:
        """A `return` that has waited for the outermost loop happens now. None means that the loop ran out."""
        return jump.value() if jump and jump.kind == "defer" and self.is_outermost else jump


def holds(test: Block) -> Any:
    jump = test()
    assert jump
    return jump.value
