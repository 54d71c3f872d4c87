"""Runs the user's function on real arrays with its loops cut short, to check a long-running trace against it.

A loop of a billion iterations cannot be run in Python just to check its trace, but its first few can. So
`FunctionProgram` gives the same limit to this run and to the interpreter of the graph. Only the loops that the trace
*kept*, that is, recorded as loop ops, are limited.
"""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any

from motune.frontends.numpy.control.flow import Mode
from motune.frontends.numpy.control.jumps import CONTINUE, Block, Ending, Jump, Jumps, Place, Statement, run_test
from motune.frontends.numpy.control.syntax import FLOW, rewritten
from motune.frontends.numpy.stack import Stack, UserCode


class ShortRun(Jumps):
    """Takes the place of the tracer's `Flow` in rewritten code, and runs each loop and branch as plain Python.

    `syntax.py` rewrites each such statement into a call of one of these methods, with its body as a nested function, a
    `Block`. A block returns None, or a `Jump` for a `break`, `continue` or `return`. `modes` says which loops the trace
    kept, and each of those stops after `max_iterations`.
    """

    def __init__(self, user_code: UserCode, modes: Mapping[Place, Mode], max_iterations: int) -> None:
        self.stack, self._modes, self._max_iterations = Stack(user_code, ShortRun.call.__code__), modes, max_iterations

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function.

        This frame marks where the user's stack begins, so that each loop gets the same key into `modes` as in the
        trace.
        """
        return function(*args, **kwargs)

    def stand_in(self, value: Any) -> Any:
        """Returns an object's substitute in the copied function: rewritten code, or builtins that hold this object."""
        if type(value) is CodeType:
            return rewritten(value, self.stack)
        return {**value, FLOW: self} if value is vars(builtins) else value

    def items(self, function: Any, *arguments: Any) -> Any:
        return function(*arguments)

    def function(self, statement: Statement, block: Block, returns_early: bool) -> Any:
        return (jump := block()) and jump.value

    def join(self, statement: Statement, block: Block) -> None:
        block()

    def for_(self, statement: Statement, iterable: Any, body: Block, ending: Ending) -> Jump | None:
        return self._loop(statement, map(body, iterable), ending)

    def while_(self, statement: Statement, test: Block, body: Block, ending: Ending) -> Jump | None:
        return self._loop(statement, (body() for _ in iter(lambda: run_test(test), False)), ending)

    def _loop(self, statement: Statement, iterations: Iterable[Jump | None], ending: Ending) -> Jump | None:
        """Runs a loop up to its limit, one item of `iterations` at a time, and returns the jump that left it.

        A peeled loop gets one more iteration, since the trace put its first iteration before the loop op. An unrolled
        loop has no limit.
        """
        limits = {Mode.KEEP: self._max_iterations, Mode.PEEL: self._max_iterations + 1}
        jumps = itertools.islice(iterations, limits.get(self._modes.get(self.place(statement, "loop"), Mode.FOLLOW)))
        return Ending(*ending).after(next((jump for jump in jumps if jump not in (None, CONTINUE)), None))
