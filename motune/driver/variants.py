"""Compiles a program's graph under a tuned plan, and runs it with a fallback to full precision.

A *variant* is the program compiled for one *signature*: a call's shapes, dtypes and static arguments. The *plan* gives
the precision of each matrix product, and may have a *guard*, run-time checks that stop a call whose error is predicted
to exceed the budget. A *capture* is the front end's graph for a signature, and the *prepared* graph is the capture
after the passes that do not depend on the plan's precisions. *Exact* code ignores the plan, and runs at *full
precision*: the dtypes in which the program was written. `dispatch.py` picks the variant for each call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from motune.backends.backend import Backend, Executable
from motune.backends.signals import Signals
from motune.backends.targets import target_named
from motune.cache import Cache
from motune.driver.pipeline import finalize, prepare
from motune.errors import GuardAlarm
from motune.fallbacks import Fallback
from motune.frontends.program import Capture
from motune.guard.insertion import Guarded, product_named
from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.ir.types import Array
from motune.passes.manager import AfterPass, Context
from motune.system import AllCores


class _Compiled(NamedTuple):
    """A graph's machine code, and its guard."""

    executable: Executable
    #: Explains which prediction made the guard fire. It is None if the code does not predict its outputs' errors.
    guard: Guarded | None


@dataclass(frozen=True)
class Compiler:
    """Compiles any signature of a program under one plan."""

    plan: Plan
    target: Backend
    threads: int
    #: The user's own passes, as a pipeline's text.
    passes: str = ""
    cache: Cache = field(default_factory=Cache, compare=False)

    @property
    def takes_sizes(self) -> bool:
        """Whether graphs may have symbolic dimensions. An integer-only plan allows none."""
        # Only an integer-only plan has `ranges`, the calibrated range of each tensor's values.
        return self.target.takes_sizes and self.plan.ranges is None

    def prepare(self, capture: Capture) -> Graph:
        """Runs the passes that do not depend on the plan's precisions, and returns the prepared graph.

        `plan.split` lists the products to compile twice, so that calls with few rows can have a precision of their own.
        """
        return prepare(capture.graph, Context(self.target, self.threads), self.passes, self.plan.split)

    def compile(self, capture: Capture, prepared: Graph | None = None, after_pass: AfterPass | None = None) -> Variant:
        """Returns the compiled variant for a capture. Pass `prepared` if that graph exists already."""
        prepared = prepared or self.prepare(capture)
        return Variant(self, capture, prepared, code=_Code(self.finalize(prepared, self.plan, after_pass)))

    def finalize(self, prepared: Graph, plan: Plan, after_pass: AfterPass | None = None) -> _Compiled:
        """Applies `plan` to a prepared graph, and compiles the result."""
        self.target.require_runnable()
        context = Context(self.target, self.threads, cache=self.cache, after_pass=after_pass)
        finalize(prepared, plan, context)
        assert context.executable
        return _Compiled(context.executable, context.guard)

    @property
    def fixed_target(self) -> str | None:
        """The target's name, or None for the default target, the host's CPU."""
        return None if self.target is target_named(None) else self.target.name

    @property
    def fixed_threads(self) -> int | None:
        """The thread count if the user gave one, or None for all the cores of whichever machine runs the program."""
        return None if isinstance(self.threads, AllCores) else self.threads


@dataclass(slots=True)
class _Code:
    """A variant's machine code, under the plan and at full precision. Each is compiled on first use.

    Two threads may both compile, and either result will do. There is no lock, since a forked child could inherit it
    while it is held.
    """

    planned: _Compiled | None = None
    exact: Executable | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        # Machine code cannot leave its process, so a pickled copy starts empty.
        return _Code, ()


@dataclass(frozen=True, slots=True)
class Variant:
    """A program at one signature, ready to run.

    If its graph has symbolic dimensions, `sizes` gives their values. The variants of one such graph differ only in
    `sizes`, and share their `code`.
    """

    compiler: Compiler
    capture: Capture
    prepared: Graph
    sizes: Mapping[str, int] | None = None
    code: _Code = field(default_factory=_Code, repr=False)

    def run(
        self, arrays: Sequence[Array], on_fallback: Callable[[Fallback], None] = lambda _: None, call_index: int = 0
    ) -> list[Array]:
        """Runs the program under the plan. If the guard stops the call, it runs again at full precision.

        `on_fallback` is called whenever the guard fires. That includes a call that goes on under the plan, because it
        cannot restart (see `Fallback.is_miss`). `call_index` is the call's number, which varies the random numbers of
        stochastic rounding.
        """
        received: list[Signals] = []
        try:
            # `received` stays empty unless the guard finds something.
            results = (self.code.planned or self.compile()).executable(
                arrays, listener=received.append, call_index=call_index, sizes=self.sizes
            )
        except GuardAlarm as alarm:
            on_fallback(Fallback(functools.partial(self._cause, received[0], str(alarm))))
        else:
            # The call ran to its end. The guard either redid a product at full precision, or predicts that the outputs
            # are over the budget (`signals.missed`) in a call that cannot restart.
            for signals in received:
                on_fallback(Fallback(functools.partial(self._cause, signals, ""), is_miss=signals.missed))
            return results
        return self.run_exact(arrays)

    def _cause(self, signals: Signals, alarm: str) -> str:
        """Returns the message that says why the guard fired. `alarm`, the failed check's text, is the last resort."""
        # This is the product, if any, whose magnitude or error was beyond the limits that were set from the samples.
        product = signals.past_limits
        if product and not signals.missed:
            return f"{product_named(product, self.prepared)}: its error or its size is far from the samples'"
        # `signals.cells` holds the sums that the guard measured in this call, from which it predicts the errors.
        guard = self.compile().guard
        return (guard and guard.explain(signals.cells)) or alarm

    def run_exact(self, arrays: Sequence[Array]) -> list[Array]:
        """Runs the program at full precision, with no plan."""
        return self.compile_exact()(arrays, sizes=self.sizes)

    def compile_exact(self) -> Executable:
        """Returns the code at full precision, and compiles it on first use."""
        if self.code.exact is None:
            self.code.exact = self.compiler.finalize(self.prepared, Plan()).executable
        return self.code.exact

    def compile(self) -> _Compiled:
        """Returns the code under the plan, and compiles it on first use."""
        if self.code.planned is None:
            self.code.planned = self.compiler.finalize(self.prepared, self.compiler.plan)
        return self.code.planned

    @property
    def executable(self) -> Executable:
        return self.compile().executable

    @property
    def finalized(self) -> Graph:
        """The graph that the back end compiled: with the plan applied, the guard inserted and the ops fused."""
        return self.executable.graph
