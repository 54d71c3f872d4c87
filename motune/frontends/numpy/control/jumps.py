"""The interface between a rewritten user function and the object that runs its loops and branches.

`syntax.py` moves the body of each loop and branch into a *block*, a nested function, and passes it to that object:
`Flow` during a trace, or `ShortRun` during a check. A block reports a `break`, `continue` or `return` by returning a
`Jump`, and returns None if it reaches its end. A variable is *live* at a point if later code may read its value, and
otherwise *dead*.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

from motune.frontends.numpy.stack import Stack


class Statement(NamedTuple):
    """A loop, branch or function in the user's source. Rewritten code passes it as a plain tuple."""

    line: int
    column: int
    #: The function's local variables that are dead after the statement; for a loop, also between its iterations. They
    #: need not be merged or carried.
    dead: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Jump:
    """How control left a block early."""

    #: "break", "continue", "return" or "defer". For "return", `value` is the result. A "defer" is a `return` inside a
    #: loop, and its `value` is a block that evaluates the result once the loops have ended. That way a loop op need
    #: carry only variables, and not the return value.
    kind: str
    value: Any = None


BREAK, CONTINUE = Jump("break"), Jump("continue")
Block = Callable[..., Jump | None]
#: Identifies a statement together with the chain of calls that led to its function.
Place = Hashable


class Jumps:
    """The base of `Flow` and `ShortRun`: the methods by which rewritten code makes and tests jumps."""

    stack: Stack

    def jump(self, kind: str) -> Jump:
        """Returns the jump for a `break` or a `continue`."""
        return BREAK if kind == BREAK.kind else CONTINUE

    def leave(self, value: Any) -> Jump:
        """Returns the jump for `return value`."""
        return Jump("return", value)

    def defer(self, block: Block) -> Jump:
        """Returns the jump for a `return` whose value `block` computes after the enclosing loops have ended."""
        return Jump("defer", block)

    def is_return(self, jump: Jump | None) -> bool:
        """Returns whether the jump that ended a loop must also leave the enclosing block."""
        return jump is not None and jump is not BREAK

    def place(self, statement: Statement, kind: str) -> Place:
        """Returns the key under which the decision to keep or unroll a statement is stored, for this call path."""
        *callers, (function, _) = self.stack.call_path()
        return *callers, function, kind, *statement[:2]


class Ending(NamedTuple):
    """Facts about the code after a loop. Rewritten code passes them as a plain tuple."""

    #: The variables that may be read after the loop, or in its `else` clause.
    live: tuple[str, ...]
    has_else: bool
    #: Whether no other loop of the same function encloses this loop.
    is_outermost: bool

    def after(self, jump: Jump | None) -> Jump | None:
        """Returns the jump to pass on after the loop. After the outermost loop, a deferred `return` is evaluated.

        None means that the loop ran to its end.
        """
        return jump.value() if jump and jump.kind == "defer" and self.is_outermost else jump


def run_test(test: Block) -> Any:
    """Runs the block that holds a `while` loop's test, and returns the outcome, which comes as a `return` jump."""
    jump = test()
    assert jump
    return jump.value
