"""Decides, for each loop and branch that a trace meets, whether it is *kept*: recorded as a control-flow op.

`syntax.py` rewrites the user's function so that each such statement calls a method of `Flow`, and passes its body as a
*block*, a nested function. A short loop is better unrolled, so every loop starts out unrolled. When a loop turns out to
be long or to end by its data, or a branch to depend on data, `Flow` notes that in its `Decisions` and the trace starts
again. The trace also starts again when something cannot be kept. Thanks to these restarts, the program's Python state
never has to be rolled back further than one block.

A block returns None if it reaches its end, or else a `Jump` for its `break`, `continue` or `return`. A `Place`
identifies a statement together with the calls that led to it.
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
from motune.frontends.numpy.control.jumps import CONTINUE, Block, Ending, Jump, Jumps, Place, Statement, run_test
from motune.frontends.numpy.control.loops import DONE, LoopCode, LoopTracer
from motune.frontends.numpy.control.state import NotKept
from motune.frontends.numpy.proxies import Proxy
from motune.frontends.numpy.recorder import Untraceable
from motune.frontends.numpy.tracer import Tracer
from motune.ir.graph import Location
from motune.ir.limits import MAX_OPS

#: A loop is kept once it is projected to exceed both this many ops and this many iterations, inner loops included.
LONG_OPS, LONG_ITERATIONS = 4096, 256
#: A loop's first iterations may have this many times the ops of its average iteration, as over a shrinking triangle. So
#: unrolling is refused early only if its projected length exceeds the op limit by this factor.
_SHRINKAGE = 4


class Restart(BaseException):
    """The trace must start again under new decisions. As a `BaseException`, it passes the user's `except Exception`."""


class Mode(enum.Enum):
    """How one loop or branch is traced."""

    #: It becomes an op.
    KEEP = enum.auto()
    #: The first iteration is unrolled, since it gives the variables their types. The rest become a loop op.
    PEEL = enum.auto()
    #: It runs as plain Python: a loop is unrolled, and the paths of a branch are not merged after it. Outside any kept
    #: statement, a branch then follows the traced call's data.
    FOLLOW = enum.auto()


@dataclass
class Decisions:
    """What the attempts at one trace have learnt about its loops and branches. It outlives each restart."""

    #: `rewrites` says whether the user's functions are rewritten to call `Flow`. `may_rewrite` says whether rewriting
    #: may be switched on, at the first data-dependent branch or long loop.
    rewrites: bool = False
    may_rewrite: bool = True
    #: Whether a branch outside any loop may become an op.
    keeps_branches: bool = True
    #: The mode of each statement that has been decided. Any other runs as plain Python until there is a reason to keep
    #: it.
    modes: dict[Place, Mode] = field(default_factory=dict)
    #: By source line, why a loop or a branch could not be kept.
    reasons: dict[Location | None, str] = field(default_factory=dict)
    #: The source line of each loop that a trace has tried to keep.
    loops: dict[Place, Location | None] = field(default_factory=dict)

    def reason_near(self, test: Location | None) -> str | None:
        """Returns why a loop was not kept. The loop is the nearest at or above `test`, the line of a condition."""
        before = (x for x in self.loops.values() if x and test and x.file == test.file and x.line <= test.line)
        return self.reasons.get(loop) if (loop := max(before, key=lambda x: x.line, default=None)) else None

    def give_up(self, cause: str) -> bool:
        """Stops keeping the kept branches or, if there are none, the kept loops. Returns whether any were kept.

        It is called after an error that no single loop or branch is to blame for.
        """
        kept = [place for place, mode in self.modes.items() if mode is not Mode.FOLLOW]
        branches = [place for place in kept if place not in self.loops]
        for place in branches or kept:
            self.modes[place], self.keeps_branches = Mode.FOLLOW, False
            self.reasons.setdefault(self.loops.get(place), cause)
        return bool(kept)


class Flow(Jumps):
    """The object that rewritten code calls, during a trace, to run each of its loops and branches."""

    def __init__(self, tracer: Tracer, decisions: Decisions) -> None:
        self._tracer, self._r, self.stack, self.decisions = tracer, tracer.recorder, tracer.recorder.stack, decisions
        #: Set when a restart is due, so that it happens even if the user's code swallows `Restart`.
        self.must_restart = False
        #: The statements that are running as plain Python but could still be kept, outermost first.
        self._candidates: list[Place] = []
        #: `_iterations` counts the iterations unrolled so far, and `_loops` is the nesting depth of kept loops.
        self._iterations = self._loops = 0
        # The recorder calls these hooks at a data-dependent branch and in a long loop, and quotes `unkept` in errors.
        self._r.on_branch, self._r.on_long = self._on_branch, self._start_rewriting
        self._r.unkept = decisions.reasons

    items = staticmethod(iterables.call)

    def function(self, statement: Statement, block: Block, returns_early: bool) -> Any:
        """Runs a function's body, and returns its result. With `returns_early`, its `return` paths may be merged."""
        jump = self.join(statement, block, "function") if returns_early else block()
        return jump and jump.value

    def join(self, statement: Statement, block: Block, kind: str = "branch") -> Jump | None:
        """Runs a statement that may branch. If it is kept, every path through it is traced, and they merge after it."""
        place = self.place(statement, kind)
        # Inside a kept statement there is no single call's data to follow, so a branch is kept by default.
        mode = self.decisions.modes.get(place, Mode.KEEP if self._r.is_in_region else None)
        if mode is not Mode.KEEP:
            with self._as_candidate(place, mode is None and self.decisions.keeps_branches):
                return block()
        with self._trying(place, Mode.FOLLOW):
            # In a kept loop, `widens` lets a Python number merge with a NumPy scalar, as for a sum that starts at 0.
            return join(self._tracer, Statement(*statement), block, widens=self._loops > 0)

    def for_(self, statement: Statement, iterable: Any, body: Block, ending: Ending) -> Jump | None:
        """Unrolls a `for` loop or records it as an op. Returns the jump that left it, or None if it ran to its end."""
        # `items` is the iterable as a count and a function from index to item, or None if it has no such form.
        # `after.after` passes a jump on, and evaluates a `return` that was deferred until the loops had ended.
        place, items, after = self.place(statement, "loop"), as_items(iterable), Ending(*ending)
        if not items:
            self.decisions.reasons.setdefault(self.stack.location(), "it goes through neither a range nor an array")
            return after.after(self._unroll(place, map(body, iterable), None, Mode.FOLLOW))
        # A trip count that is known only at run time calls for a loop op at once.
        if isinstance(items.count, Proxy) and place not in self.decisions.modes:
            self.decisions.modes[place] = Mode.KEEP
        if (mode := self.decisions.modes.get(place)) in (None, Mode.FOLLOW):
            count = items.count if type(items.count) is int else None
            return after.after(self._unroll(place, map(body, items), count, mode))
        # `first` is the index at which the loop op starts. A peeled iteration runs here, and may end the loop. `DONE`
        # means that the loop had no iteration to run.
        first = int(mode is Mode.PEEL)
        if first and (jump := body(items.at(0)) if items.count > 0 else DONE) not in (None, CONTINUE):
            return None if jump is DONE else after.after(jump)
        code = LoopCode(Statement(*statement), [body], lambda index: body(items.at(index + first)), after)
        return after.after(self._keep(place, code, lambda: items.count - first))

    def while_(self, statement: Statement, test: Block, body: Block, ending: Ending) -> Jump | None:
        """Unrolls a `while` loop or records it as an op. Returns the jump that left it, or None if its test failed.

        In the op, the test runs once before the loop and then at the end of each iteration.
        """
        place, after = self.place(statement, "loop"), Ending(*ending)
        if (mode := self.decisions.modes.get(place)) in (None, Mode.FOLLOW):
            # The generator runs the body for as long as the test is true.
            return after.after(self._unroll(place, (body() for _ in iter(lambda: run_test(test), False)), None, mode))
        if mode is Mode.PEEL and (jump := body() if run_test(test) else DONE) not in (None, CONTINUE):
            return None if jump is DONE else after.after(jump)

        def run(_: Any) -> Jump | None:
            jump = body()
            return jump if jump not in (None, CONTINUE) else None if run_test(test) else DONE

        def first_test() -> Any:
            return run_test(lambda: join(self._tracer, Statement(*statement), test, widens=True))

        return after.after(self._keep(place, LoopCode(Statement(*statement), [test, body], run, after), first_test))

    def _keep(self, place: Place, code: LoopCode, head: Callable[[], Any]) -> Jump | None:
        """Records a loop as an op, and returns the jump that left it.

        `head` gives the trip count of a `for`, or the first test of a `while`. If the loop cannot be kept, the trace
        restarts with its first iteration peeled, and if that fails too, with the loop unrolled.
        """
        r, self.decisions.loops[place] = self._r, self.stack.location()
        with self._trying(place, Mode.PEEL if self.decisions.modes[place] is Mode.KEEP else Mode.FOLLOW):
            value, r.location = head(), self.stack.location()
            # A constant count of 0 or less, or a test that is plainly false, means that the loop never runs.
            if not isinstance(value, Proxy) and value <= 0:
                return None
            loop = LoopTracer(self._tracer, code, read(r, value, kind_of(r, value, "the count")))
            self._loops += 1
            try:
                loop.trace()
            finally:
                self._loops -= 1
        return loop.leave()

    def _unroll(
        self, place: Place, iterations: Iterable[Jump | None], count: int | None, mode: Mode | None
    ) -> Jump | None:
        """Runs a loop as plain Python, and restarts the trace to keep it if it is undecided and grows too long.

        Each item of `iterations` runs the body once. `count` is the trip count, if it is known.
        """
        r, location = self._r, self.stack.location()
        ops, inner = r.count, self._iterations
        with self._as_candidate(place, mode is None):
            for done, jump in enumerate(iterations, 1):
                if jump not in (None, CONTINUE):
                    return jump
                self._iterations += 1
                # `scale` projects the ops and iterations so far onto the whole loop. It is 1 if the count is unknown.
                scale = (count or done) / done
                all_ops, all_iterations = (r.count - ops) * scale, (self._iterations - inner) * scale
                if mode is None and all_ops > LONG_OPS and all_iterations > LONG_ITERATIONS:
                    self._restart(place, Mode.KEEP)
                if r.count - ops > LONG_OPS and all_ops > _SHRINKAGE * MAX_OPS and not r.is_in_region:
                    raise self._tracer.refuse(r.too_long(location), location)
        return None

    @contextlib.contextmanager
    def _as_candidate(self, place: Place, could_be_kept: bool) -> Iterator[None]:
        """Marks a running statement as a candidate to keep, should a data-dependent branch occur inside it."""
        if could_be_kept:
            self._candidates.append(place)
        try:
            yield
        finally:
            if could_be_kept:
                self._candidates.pop()

    @contextlib.contextmanager
    def _trying(self, place: Place, otherwise: Mode) -> Iterator[None]:
        """Wraps an attempt to keep a statement. If that fails, the trace restarts with the mode `otherwise`.

        The statement handles the branches inside it, so the candidates around it are hidden meanwhile.
        """
        location, outer, self._candidates = self.stack.location(), self._candidates, []
        try:
            yield
        except (NotKept, Untraceable) as cause:
            self.decisions.reasons.setdefault(location, str(cause))
            self._restart(place, otherwise)
        finally:
            self._candidates = outer

    def _on_branch(self) -> None:
        """Handles a data-dependent branch: restarts the trace to keep the innermost candidate around it, if any."""
        self._start_rewriting()
        if self._candidates:
            self._restart(self._candidates[-1], Mode.KEEP)

    def _start_rewriting(self) -> None:
        """Restarts the trace with the user's functions rewritten, unless they already are or may not be."""
        if self.decisions.may_rewrite and not self.decisions.rewrites:
            self.decisions.rewrites = self.must_restart = True
            raise Restart

    def _restart(self, place: Place, mode: Mode) -> NoReturn:
        """Sets a statement's mode and restarts the trace. Only the first call in an attempt sets a mode."""
        if not self.must_restart:
            self.decisions.modes[place], self.must_restart = mode, True
        raise Restart
