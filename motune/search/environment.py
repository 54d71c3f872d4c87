"""What a search is given: the machine, the samples, its time limit, and a way to compile the plans that it tries."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

from motune.backends.backend import Backend, Executable
from motune.backends.targets import target_named
from motune.cache import Cache
from motune.guard.observation import Observed
from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.search.metrics import METRICS, Metric, Sample
from motune.system import AllCores

T = TypeVar("T")

#: Hears what a long pass is doing, how many runs it has made, and how many it expects to make.
Progress = Callable[[str, int, int], None]


@dataclass
class Environment(ABC):
    """By default it is for this CPU and all its cores, and has no samples. The pass manager's `Context` is one."""

    target: Backend = field(default_factory=lambda: target_named(None))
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
    cache: Cache = field(default_factory=Cache)

    _analyses: WeakKeyDictionary[Graph, dict[object, Any]] = field(
        default_factory=WeakKeyDictionary, init=False, repr=False
    )

    def analysis(self, analyse: Callable[[Graph], T], graph: Graph) -> T:
        """`analyse(graph)`, computed once. Graphs are immutable, so a result never goes stale."""
        results = self._analyses.setdefault(graph, {})
        if analyse not in results:
            results[analyse] = analyse(graph)
        return cast(T, results[analyse])

    @abstractmethod
    def compile(self, graph: Graph, plan: Plan, **options: Any) -> tuple[Executable, Observed | None]:
        """Runs `finalize`, with these options, on a graph under a plan. The second result is `observe`'s, if it ran."""
