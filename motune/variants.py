"""A program at one signature, compiled under a plan."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from motune.backends.signals import Signals
from motune.backends.targets import Executable, Target, target_named
from motune.errors import GuardAlarm
from motune.fallbacks import Fallback
from motune.frontends.program import Capture
from motune.guard.insertion import product_named
from motune.ir.graph import Graph
from motune.ir.types import Array
from motune.passes.context import AllCores, Context
from motune.passes.finalizer import Finalizer, apply_guard
from motune.passes.manager import Pipeline
from motune.passes.preparation import prepare
from motune.search.plan import Plan


@dataclass(frozen=True)
class Compiler:
    """Compiles any signature of a program under one plan."""

    plan: Plan
    target: Target
    threads: int

    def compile(self, capture: Capture, prepared: Graph | None = None) -> Variant:
        prepared = prepared or prepare(capture.graph, Context(self.target, self.threads))
        return Variant(self, capture, prepared, self.finalize(prepared))

    def finalize(self, prepared: Graph) -> Executable:
        self.target.require_runnable()
        context = Context(self.target, self.threads, plan=self.plan)
        Pipeline((Finalizer(),)).run(prepared, context)
        assert context.executable
        return context.executable

    @property
    def fixed_target(self) -> str | None:
        """The target, if the user named one."""
        return None if self.target is target_named(None) else self.target.name

    @property
    def fixed_threads(self) -> int | None:
        return None if isinstance(self.threads, AllCores) else self.threads


@dataclass(slots=True)
class Variant:
    """A program at one signature. One that was loaded or unpickled is compiled when it is first needed."""

    compiler: Compiler
    capture: Capture
    prepared: Graph
    _executable: Executable | None = field(default=None, repr=False)
    _exact: Executable | None = field(default=None, repr=False)

    def run(
        self, arrays: Sequence[Array], on_fallback: Callable[[Fallback], None] = lambda _: None, turn: int = 0
    ) -> list[Array]:
        """As an `Executable`. Where the guard stops the call, it starts again at the program's own precision."""
        heard: list[Signals] = []
        try:
            results = self.executable(arrays, heard.append, turn)
        except GuardAlarm as alarm:
            on_fallback(Fallback(functools.partial(self._cause, heard[0], str(alarm))))
        else:
            for signals in heard:
                on_fallback(Fallback(functools.partial(self._cause, signals, ""), signals.missed))
            return results
        return self.exact(arrays)

    def _cause(self, signals: Signals, alarm: str) -> str:
        if signals.past_limits and not signals.missed:
            return (
                f"{product_named(signals.past_limits, self.prepared)}: its error or its size is far from the samples'"
            )
        guarded = apply_guard(self.prepared, self.compiler.plan)
        return (guarded and guarded.explain(signals.cells)) or alarm

    @property
    def exact(self) -> Executable:
        """At the program's own precision."""
        if self._exact is None:
            self._exact = replace(self.compiler, plan=Plan()).finalize(self.prepared)
        return self._exact

    @property
    def executable(self) -> Executable:
        # Two threads may both compile, and either result will do. A lock could be held across a fork.
        if self._executable is None:
            self._executable = self.compiler.finalize(self.prepared)
        return self._executable

    @property
    def finalized(self) -> Graph:
        return self.executable.graph

    def __reduce__(self) -> tuple[Any, ...]:
        # Machine code stays in its process.
        return Variant, (self.compiler, self.capture, self.prepared)
