"""Decides, for each loop and branch that a trace meets, whether it becomes an op.

A short loop is better unrolled, so each starts that way. When one turns out to be long or to end by its data, or a
branch to depend on data, the flow notes that in its `Decisions` and the trace starts again. So it does when something
cannot be kept. Python's own state never has to be rolled back further than one block.
"""

from __future__ import annotations

import contextlib
import enum
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NoReturn

from motune.frontends.numpy.control import items as iterables
from motune.frontends.numpy.control.items import as_items
from motune.frontends.numpy.control.joins import join, kind_of, read
from motune.frontends.numpy.control.jumps import CONTINUE, Block, Ending, Jump, Jumps, Place, Site, holds
from motune.frontends.numpy.control.loops import DONE, LoopTracer, Turn
from motune.frontends.numpy.control.state import NotKept
from motune.frontends.numpy.proxies import Proxy
from motune.frontends.numpy.recorder import Untraceable
from motune.frontends.numpy.tracer import Tracer
from motune.ir.graph import Location
from motune.ir.limits import MAX_OPS

#: A loop is kept once it is set to pass both, counting the loops inside it.
LONG_OPS, LONG_TURNS = 4096, 256
#: A loop's first turns may be this many times as long as its average one.
_SHRINKAGE = 4


class Restart(BaseException):
    """The trace must start again, under new decisions. It passes through the user's handlers."""


class Mode(enum.Enum):
    KEEP = enum.auto()
    #: The first turn is unrolled, since it gives the variables their types.
    PEEL = enum.auto()
    #: A loop is unrolled, and the ways of a branch do not meet after it.
    FOLLOW = enum.auto()


@dataclass
class Decisions:
    #: Whether the user's functions are rewritten, and whether they may be at the first sign of a need.
    rewrites: bool = False
    may_rewrite: bool = True
    #: Whether a branch outside any loop may become an op.
    keeps_branches: bool = True
    modes: dict[Place, Mode] = field(default_factory=dict)
    #: Why each loop that was to be kept is not.
    reasons: dict[Location | None, str] = field(default_factory=dict)
    #: The line of each loop that is kept.
    loops: dict[Place, Location | None] = field(default_factory=dict)

    def reason_near(self, test: Location | None) -> str | None:
        """Why the loop that has a test on this line is not kept."""
        before = (x for x in self.loops.values() if x and test and x.file == test.file and x.line <= test.line)
        return self.reasons.get(loop) if (loop := max(before, key=lambda x: x.line, default=None)) else None

    def give_up(self, cause: str) -> bool:
        """After an error that no one loop or branch is to blame for: keeps less, unless there is nothing to give up."""
        kept = [place for place, mode in self.modes.items() if mode is not Mode.FOLLOW]
        branches = [place for place in kept if place not in self.loops]
        for place in branches or kept:
            self.modes[place], self.keeps_branches = Mode.FOLLOW, False
            self.reasons.setdefault(self.loops.get(place), cause)
        return bool(kept)


class Flow(Jumps):
    def __init__(self, tracer: Tracer, decisions: Decisions) -> None:
        self._tracer, self._r, self.stack, self.decisions = tracer, tracer.recorder, tracer.recorder.stack, decisions
        self.must_restart = False
        #: The loops and branches under way that could be ops, and are not.
        self._open: list[Place] = []
        self._turns = self._loops = 0
        self._r.on_branch, self._r.on_long = self._on_branch, self._start_rewriting
        self._r.unkept = decisions.reasons

    items = staticmethod(iterables.call)

    def function(self, site: Site, block: Block, returns_early: bool) -> Any:
        jump = self.join(site, block, "function") if returns_early else block()
        return jump and jump.value

    def join(self, site: Site, block: Block, kind: str = "branch") -> Jump | None:
        place = self.place(site, kind)
        mode = self.decisions.modes.get(place, Mode.KEEP if self._r.is_in_region else None)
        if mode is not Mode.KEEP:
            with self._opened(place, mode is None and self.decisions.keeps_branches):
                return block()
        with self._trying(place, Mode.FOLLOW):
            return join(self._tracer, Site(*site), block, widens=self._loops > 0)

    def for_(self, site: Site, iterable: Any, body: Block, ending: Ending) -> Jump | None:
        place, items, after = self.place(site, "loop"), as_items(iterable), Ending(*ending)
        if not items:
            self.decisions.reasons.setdefault(self.stack.location(), "it goes through neither a range nor an array")
            return after.after(self._unroll(place, map(body, iterable), None, Mode.FOLLOW))
        if isinstance(items.count, Proxy) and place not in self.decisions.modes:
            self.decisions.modes[place] = Mode.KEEP
        if (mode := self.decisions.modes.get(place)) in (None, Mode.FOLLOW):
            count = items.count if type(items.count) is int else None
            return after.after(self._unroll(place, map(body, items), count, mode))
        first = int(mode is Mode.PEEL)
        if first and (jump := body(items.at(0)) if items.count > 0 else DONE) not in (None, CONTINUE):
            return None if jump is DONE else after.after(jump)
        turn = Turn(Site(*site), [body], lambda index: body(items.at(index + first)), after)
        return after.after(self._keep(place, turn, lambda: items.count - first))

    def while_(self, site: Site, test: Block, body: Block, ending: Ending) -> Jump | None:
        place, after = self.place(site, "loop"), Ending(*ending)
        if (mode := self.decisions.modes.get(place)) in (None, Mode.FOLLOW):
            return after.after(self._unroll(place, (body() for _ in iter(lambda: holds(test), False)), None, mode))
        if mode is Mode.PEEL and (jump := body() if holds(test) else DONE) not in (None, CONTINUE):
            return None if jump is DONE else after.after(jump)

        def run(_: Any) -> Jump | None:
            jump = body()
            return jump if jump not in (None, CONTINUE) else None if holds(test) else DONE

        def first_test() -> Any:
            return holds(lambda: join(self._tracer, Site(*site), test, widens=True))

        return after.after(self._keep(place, Turn(Site(*site), [test, body], run, after), first_test))

    def _keep(self, place: Place, turn: Turn, head: Callable[[], Any]) -> Jump | None:
        r, self.decisions.loops[place] = self._r, self.stack.location()
        with self._trying(place, Mode.PEEL if self.decisions.modes[place] is Mode.KEEP else Mode.FOLLOW):
            value, r.location = head(), self.stack.location()
            if not isinstance(value, Proxy) and value <= 0:
                return None
            loop = LoopTracer(self._tracer, turn, read(r, value, kind_of(r, value, "the count")))
            self._loops += 1
            try:
                loop.trace()
            finally:
                self._loops -= 1
        return loop.leave()

    def _unroll(self, place: Place, turns: Iterable[Jump | None], count: int | None, mode: Mode | None) -> Jump | None:
        r, location = self._r, self.stack.location()
        ops, inner = r.count, self._turns
        with self._opened(place, mode is None):
            for done, jump in enumerate(turns, 1):
                if jump not in (None, CONTINUE):
                    return jump
                self._turns += 1
                scale = (count or done) / done
                if mode is None and (r.count - ops) * scale > LONG_OPS and (self._turns - inner) * scale > LONG_TURNS:
                    self._restart(place, Mode.KEEP)
                if r.count - ops > LONG_OPS and (r.count - ops) * scale > _SHRINKAGE * MAX_OPS and not r.is_in_region:
                    raise self._tracer.refuse(r.too_long(location), location)
        return None

    @contextlib.contextmanager
    def _opened(self, place: Place, could_be_kept: bool) -> Iterator[None]:
        self._open += [place] * could_be_kept
        try:
            yield
        finally:
            del self._open[len(self._open) - could_be_kept :]

    @contextlib.contextmanager
    def _trying(self, place: Place, otherwise: Mode) -> Iterator[None]:
        """What lies inside takes its own forks. If it cannot be an op, the trace starts again."""
        location, outer, self._open = self.stack.location(), self._open, []
        try:
            yield
        except (NotKept, Untraceable) as cause:
            self.decisions.reasons.setdefault(location, str(cause))
            self._restart(place, otherwise)
        finally:
            self._open = outer

    def _on_branch(self) -> None:
        """Data decides something. The innermost loop or branch around that becomes an op, if one can."""
        self._start_rewriting()
        if self._open:
            self._restart(self._open[-1], Mode.KEEP)

    def _start_rewriting(self) -> None:
        if self.decisions.may_rewrite and not self.decisions.rewrites:
            self.decisions.rewrites = self.must_restart = True
            raise Restart

    def _restart(self, place: Place, mode: Mode) -> NoReturn:
        if not self.must_restart:
            self.decisions.modes[place], self.must_restart = mode, True
        raise Restart
