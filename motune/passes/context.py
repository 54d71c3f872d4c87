"""What the passes of one pipeline share."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar, cast
from weakref import WeakKeyDictionary

from motune.backends.targets import Executable, Target, target_named
from motune.ir.graph import Graph
from motune.search.metrics import METRICS, Metric, Sample
from motune.search.plan import Plan
from motune.system import available_threads

if TYPE_CHECKING:
    from motune.search.findings import Findings

T = TypeVar("T")

#: Hears what a long pass is doing, how many runs it has made, and how many it expects to make.
Progress = Callable[[str, int, int], None]


class AllCores(int):
    """A number of threads that is this machine's and not the user's, so a saved or exported program counts anew."""

    @classmethod
    def here(cls) -> AllCores:
        return cls(available_threads())


@dataclass
class Context:
    """`Context()` is for this CPU and all its cores, and has no samples."""

    target: Target = field(default_factory=lambda: target_named(None))
    threads: int = field(default_factory=AllCores.here)
    #: The calls that a search measures, and those that only check its result.
    samples: Sequence[Sample] = ()
    holdout: Sequence[Sample] = ()
    metric: Metric = METRICS["rel"]
    #: Whether the plan will get a guard, whose cost the search must then count.
    guarded: bool = False
    #: When a search must stop, by `time.monotonic`.
    deadline: float = math.inf
    #: Where a search's plans run on the samples, if not in this thread.
    executor: Executor | None = None
    progress: Progress = lambda activity, runs, expected: None
    #: Hears each pass's name, and the graph that it returned.
    after_pass: Callable[[str, Graph], None] = lambda name, graph: None

    #: The Adjuster sets these two, the Calibrator adds a guard to the plan, and the Finalizer reads it.
    plan: Plan = field(default_factory=Plan)
    findings: Findings | None = None
    #: The Finalizer sets this.
    executable: Executable | None = None
    #: The name and seconds of each pass that has run.
    timings: list[tuple[str, float]] = field(default_factory=list)

    _analyses: WeakKeyDictionary[Graph, dict[object, Any]] = field(
        default_factory=WeakKeyDictionary, init=False, repr=False
    )

    def analysis(self, analyse: Callable[[Graph], T], graph: Graph) -> T:
        """`analyse(graph)`, computed once. Graphs are immutable, so a result never goes stale."""
        results = self._analyses.setdefault(graph, {})
        if analyse not in results:
            results[analyse] = analyse(graph)
        return cast(T, results[analyse])
