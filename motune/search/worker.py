"""The worker's side of a parallel search: `perform` compiles a candidate plan, and runs one sample under it.

A *plan* is a choice of precision for each matrix product. `parallel.py` submits the tasks. An executor cannot address a
particular worker, so each process caches the `Job` (the program's graphs) that it has been sent, and answers
`Unprepared` to a task whose job it lacks. Only graphs, plans and arrays are sent, and never the user's code.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import version

from motune.backends.backend import Backend
from motune.backends.cuda import Gpu
from motune.backends.targets import target_named
from motune.cache import Cache
from motune.errors import CheckError, TargetError
from motune.guard.observation import Observation, Tolerance
from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.ir.types import Array
from motune.search.candidates import Candidate
from motune.search.environment import Environment
from motune.search.metrics import BuiltIn, Score
from motune.search.silence import with_noise

#: How many jobs a process keeps, since nothing tells a worker that a search has ended.
_KEPT_JOBS = 2


@dataclass(frozen=True)
class Job:
    """What all the tasks of a search share. The graphs go together, since they share their constants."""

    graphs: Sequence[Graph]
    #: The target's CPU name and instruction set. A pickled `Backend` for "this CPU" would come to mean the worker's
    #: CPU.
    cpu: str
    isa: str
    #: Whether the tuned program will have a run-time error check.
    guarded: bool
    #: The class of the search's environment, which knows how to compile a plan.
    environment: type[Environment]
    #: The cache of packed constants. A worker in another process gets an empty cache.
    cache: Cache
    release: str = field(default_factory=lambda: version("motune"))


@dataclass(frozen=True)
class Question:
    """A plan to verify, and how to judge it. All the samples' runs of that plan share it."""

    plan: Plan
    #: The error budget, in the units of the error model that predicts each call's error.
    tolerance: Tolerance
    #: Keyed by output index, the relative error to add for products that have no effect on any sample.
    assumed: Mapping[int, float]

    def answer(
        self, candidate: Candidate, arrays: Sequence[Array], call_index: int
    ) -> tuple[list[Array], Observation | None]:
        """Runs one call. Returns its outputs with the assumed error added as noise, and the predicted errors."""
        outputs, observation = candidate.run(arrays, call_index, self.tolerance)
        return with_noise(outputs, self.assumed), observation


@dataclass(frozen=True)
class Task:
    """A request to run one sample, `arrays`, under one plan."""

    job_id: str
    #: The job itself, or None if the worker is expected to have it already.
    job: Job | None
    #: An index into the job's graphs.
    graph: int
    question: Question
    #: The call's number, on which stochastic rounding depends.
    call_index: int
    arrays: Sequence[Array]
    #: The metric with which to score the outputs against `reference`. With None, the outputs themselves come back.
    metric: BuiltIn | None
    reference: Sequence[Array]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    def __dask_tokenize__(self) -> str:
        # With no unique token, Dask would hash the arrays, and answer a resubmitted task from its cache.
        return self.id


@dataclass(frozen=True)
class Unprepared:
    """The answer of a worker that does not have the job. The task must be sent again, with the job."""

    worker: str


@dataclass(frozen=True)
class Result:
    """The answer to a task: the scores if it had a metric, and otherwise the outputs."""

    scores: list[Score]
    outputs: list[Array]
    observation: Observation | None


def perform(task: Task) -> Result | Unprepared | CheckError:
    """Runs a task on a worker. If the program fails a run-time check, that error is returned and not raised."""
    job = keep_job(task.job_id, task.job) if task.job else _jobs.get(task.job_id)
    if job is None:
        return Unprepared(_name())
    candidate = job.candidate(task.graph, task.question.plan)
    try:
        outputs, observation = task.question.answer(candidate, task.arrays, task.call_index)
    except CheckError as error:
        return error
    if task.metric is None:
        return Result([], outputs, observation)
    return Result(task.metric.compare(task.reference, outputs), [], observation)


class _LoadedJob:
    """A job in this process, with each graph's executable for the latest plan."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._latest: dict[int, Candidate] = {}
        self._lock = threading.Lock()

    def candidate(self, graph: int, plan: Plan) -> Candidate:
        """Returns a graph compiled under a plan, and compiles it only if the plan has changed."""
        with self._lock:
            if graph not in self._latest or self._latest[graph].plan != plan:
                # One thread: the executor decides how many cores are busy, and no result depends on the thread count.
                context = self._job.environment(
                    _target_of(self._job), 1, guarded=self._job.guarded, cache=self._job.cache
                )
                self._latest[graph] = Candidate(self._job.graphs[graph], plan, context)
            return self._latest[graph]


def _target_of(job: Job) -> Backend:
    """Returns the search's target, or raises `TargetError` if this worker could not compute the same results."""
    place, host = f"the executor's worker {_name()}", target_named(None)
    if (release := version("motune")) != job.release:
        raise TargetError(f"{place} has motune {release}, and the search has {job.release}; install the same there")
    if job.cpu == Gpu.name:
        # `Gpu()` raises its own error if this worker has no GPU.
        return Gpu()
    with contextlib.suppress(KeyError, TargetError):
        target = target_named(job.cpu, job.isa)
        target.require_runnable()
        return target
    raise TargetError(
        f"{place} has a {host.name} CPU, which cannot run the {job.isa} code for {job.cpu}; use workers like this "
        "machine, or name a target that all of them can run, such as target='haswell'"
    )


_jobs: dict[str, _LoadedJob] = {}


def keep_job(job_id: str, job: Job) -> _LoadedJob:
    """Caches a job for the workers in this process, and evicts the oldest jobs past `_KEPT_JOBS`."""
    loaded = _jobs.setdefault(job_id, _LoadedJob(job))
    for old in list(_jobs)[:-_KEPT_JOBS]:
        drop_job(old)
    return loaded


def drop_job(job_id: str) -> None:
    _jobs.pop(job_id, None)


def _name() -> str:
    return f"{socket.gethostname()}:{os.getpid()}"
