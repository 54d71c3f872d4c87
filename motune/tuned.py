"""A compiled program that is called like the original."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

from motune.backends.cpu import Executable, Target
from motune.frontends.program import Call, Capture, Program
from motune.ir.graph import Graph
from motune.passes.context import Context
from motune.passes.finalizer import Finalizer
from motune.passes.manager import Pipeline
from motune.passes.marker import Marker
from motune.passes.plan import Plan
from motune.passes.simplify import Simplify
from motune.report import Report

#: How many signatures stay compiled besides the samples'. An int that counts steps makes a new one each call.
_MAX_LATER_VARIANTS = 64


def prepare(graph: Graph, context: Context) -> Graph:
    """A captured graph as the search and the report see it."""
    return Pipeline((Simplify(), Marker())).run(graph, context)


@dataclass(frozen=True)
class Compiler:
    """Compiles any signature of a program under one plan."""

    plan: Plan
    target: Target
    threads: int

    def compile(self, capture: Capture, prepared: Graph | None = None) -> Variant:
        self.target.require_runnable()
        context = Context(self.target, self.threads, plan=self.plan)
        prepared = prepared or prepare(capture.graph, context)
        finalized = Pipeline((Finalizer(),)).run(prepared, context)
        assert context.executable
        return Variant(self, capture, prepared, finalized, context.executable)


@dataclass(frozen=True, slots=True)
class Variant:
    """A program compiled at one signature."""

    compiler: Compiler
    capture: Capture
    prepared: Graph
    finalized: Graph
    executable: Executable

    def __reduce__(self) -> tuple[Any, ...]:
        # Machine code stays in its process.
        return self.compiler.compile, (self.capture,)


class Tuned:
    """A compiled program, from `tune` or `compile`. It takes, returns and mutates what the original does.

    Other shapes, dtypes or static arguments compile again under the same plan. Any thread may call it, and it
    survives a fork and pickling.
    """

    def __init__(self, program: Program, variants: Mapping[Hashable, Variant], report: Report) -> None:
        self._program, self._report = program, report
        self._first = next(iter(variants.values()))
        self._sampled = len(variants)
        self._variants = dict(variants)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self._program.bind(args, kwargs)
        variant = self._variants.get(call.signature) or self._specialise(call)
        return variant.capture.returned(variant.executable(call.arrays), call)

    @property
    def report(self) -> Report:
        return self._report

    @property
    def graph(self) -> Graph:
        """The program at the first sample's signature, with the ids that the report uses."""
        return self._first.prepared

    @property
    def fallbacks(self) -> int:
        """How many calls left the plan. Nothing is checked at run time, so none does."""
        return 0

    def __repr__(self) -> str:
        levels = ", ".join(dict.fromkeys(site.level for site in self._report.sites))
        return f"<motune.Tuned {self._report.program}: {levels or 'no sites'}>"

    def _specialise(self, call: Call) -> Variant:
        capture = self._program.capture(call)
        self._program.check(capture, call)
        variant = self._first.compiler.compile(capture)
        # The table is replaced and never changed, so there is no lock for a fork to inherit. Where two threads
        # race, one variant is lost, and is compiled again when it is next needed.
        known = [*self._variants.items(), (call.signature, variant)]
        self._variants = dict(known[: self._sampled] + known[self._sampled :][-_MAX_LATER_VARIANTS:])
        return variant
