"""Defines what a search is given: the target, the samples, the time limit, and a method that compiles its plans.

A *plan* gives each matrix product a precision level. The passes that compile a plan lie in a layer that the search may
not import, so `compile` is abstract here, and the pass manager's `Context` implements it.
"""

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

#: A progress callback. It takes the current activity, the number of runs so far, and the number expected in all.
Progress = Callable[[str, int, int], None]


@dataclass
class Environment(ABC):
    """The inputs of a search. By default it targets this CPU and all its cores, and has no samples."""

    target: Backend = field(default_factory=lambda: target_named(None))
    threads: int = field(default_factory=AllCores.here)
    #: The calls that a search measures, and the held-out calls that only check its result.
    samples: Sequence[Sample] = ()
    holdout: Sequence[Sample] = ()
    metric: Metric = METRICS["rel"]
    #: Whether the plan will get a guard (a run-time error check), whose cost the search must then count.
    guarded: bool = False
    #: When a search must stop, on the `time.monotonic` clock.
    deadline: float = math.inf
    #: The executor on whose workers plans are verified. With None, they run in the calling thread.
    executor: Executor | None = None
    progress: Progress = lambda activity, runs, expected: None
    cache: Cache = field(default_factory=Cache)

    _analyses: WeakKeyDictionary[Graph, dict[object, Any]] = field(
        default_factory=WeakKeyDictionary, init=False, repr=False
    )

    def analysis(self, analyse: Callable[[Graph], T], graph: Graph) -> T:
        """Returns `analyse(graph)`, cached per graph. Graphs are immutable, so a result never goes stale."""
        results = self._analyses.setdefault(graph, {})
        if analyse not in results:
            results[analyse] = analyse(graph)
        return cast(T, results[analyse])

    @abstractmethod
    def compile(self, graph: Graph, plan: Plan, **options: Any) -> tuple[Executable, Observed | None]:
        """Compiles a graph under a plan, by running the `finalize` pass with these options.

        With `observe=True`, the second result is the object that reads the predicted errors after a call.
        """
