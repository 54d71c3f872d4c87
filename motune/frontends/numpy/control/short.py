"""Runs the user's function with each kept loop cut short, as the interpreter can run its graph.

A loop of a billion turns cannot be run in Python just to check its trace, but its first few turns can.
"""

from __future__ import annotations

import builtins
import itertools
from collections.abc import Callable, Iterable, Mapping
from types import CodeType
from typing import Any

from motune.frontends.numpy.control.flow import Mode
from motune.frontends.numpy.control.jumps import CONTINUE, Block, Ending, Jump, Jumps, Place, Site, holds
from motune.frontends.numpy.control.syntax import FLOW, rewritten
from motune.frontends.numpy.stack import Stack, UserCode


class ShortRun(Jumps):
    def __init__(self, user_code: UserCode, modes: Mapping[Place, Mode], turns: int) -> None:
        self.stack, self._modes, self._turns = Stack(user_code, ShortRun.call.__code__), modes, turns

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def stand_in(self, value: Any) -> Any:
        """What an object becomes in the copy of the function."""
        if type(value) is CodeType:
            return rewritten(value, self.stack)
        return {**value, FLOW: self} if value is vars(builtins) else value

    def items(self, function: Any, *arguments: Any) -> Any:
        return function(*arguments)

    def function(self, site: Site, block: Block, returns_early: bool) -> Any:
        return (jump := block()) and jump.value

    def join(self, site: Site, block: Block) -> None:
        block()

    def for_(self, site: Site, iterable: Any, body: Block, ending: Ending) -> Jump | None:
        return self._loop(site, map(body, iterable), ending)

    def while_(self, site: Site, test: Block, body: Block, ending: Ending) -> Jump | None:
        return self._loop(site, (body() for _ in iter(lambda: holds(test), False)), ending)

    def _loop(self, site: Site, turns: Iterable[Jump | None], ending: Ending) -> Jump | None:
        limits = {Mode.KEEP: self._turns, Mode.PEEL: self._turns + 1}
        jumps = itertools.islice(turns, limits.get(self._modes.get(self.place(site, "loop"), Mode.FOLLOW)))
        return Ending(*ending).after(next((jump for jump in jumps if jump not in (None, CONTINUE)), None))
