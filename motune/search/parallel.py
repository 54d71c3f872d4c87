"""Verifies a candidate plan in parallel, by running each sample as one task on the user's `Executor`.

This module submits the tasks, and `worker.py` runs them. A *plan* is a choice of precision for each matrix product. A
`Question` is a plan with the terms on which to judge it. The *job* holds the program's graphs, which are large, so a
task carries it only after a worker has answered `Unprepared`. Results are used in the samples' order, whatever order
they come in, so that a search takes the same steps with or without an executor.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait

from motune.errors import CheckError, TargetError
from motune.guard.observation import Observation
from motune.ir.graph import Graph
from motune.search import worker
from motune.search.environment import Environment
from motune.search.metrics import BuiltIn, Sample, Score
from motune.search.worker import Job, Question, Result, Task, Unprepared

#: The most samples in flight at once, and the most bytes in them. Two samples are allowed whatever their size.
_WINDOW, _WINDOW_BYTES = 64, 512 << 20
#: The seconds between checks of the time limit, while waiting for results.
_POLL_SECONDS = 0.05

_Answer = Result | Unprepared | CheckError


class _ExecutorFailed(Exception):
    """The executor failed to carry out a task, so the search stops using it."""


class ParallelVerifier:
    """Runs one search's samples on an executor. The executor stays the user's to shut down."""

    def __init__(self, executor: Executor, graphs: Iterable[Graph], context: Environment) -> None:
        self._executor, self._context = executor, context
        self._numbers = {graph: number for number, graph in enumerate(dict.fromkeys(graphs))}
        target = context.target.name, context.target.instruction_set
        self._job = Job(list(self._numbers), *target, context.guarded, type(context), context.cache)
        self._job_id = uuid.uuid4().hex
        #: Tasks that are no longer wanted, and may still be running.
        self._stragglers: list[Future[_Answer]] = []
        #: Why the executor was given up, if it was.
        self.failure: str | None = None
        # Workers that are threads of this process then have the job already.
        worker.keep_job(self._job_id, self._job)

    def close(self) -> None:
        for future in self._stragglers:
            future.cancel()
        worker.drop_job(self._job_id)

    def run(
        self, runs: Sequence[tuple[Graph, Sample]], question: Question, checkpoint: Callable[[], None]
    ) -> Generator[tuple[list[Score], Observation | None]]:
        """Runs the question's plan, and yields in order each sample's measured scores and predicted errors.

        Closing the generator abandons the pending tasks. It ends early if the executor fails or the search's time is
        up, and the caller must then run the rest. `checkpoint` is called while it waits, and may raise to stop the
        search.
        """
        largest = max(map(_bytes_of_a_sample, self._numbers))
        window = min(max(_WINDOW_BYTES // max(largest, 1), 2), _WINDOW)
        batch = _Batch(lambda index, with_job: self._submit(*runs[index], question, index, with_job))
        try:
            for index, (_, sample) in enumerate(runs):
                while index not in batch.answers:
                    checkpoint()
                    if not self._is_usable:
                        return
                    batch.advance(min(index + window, len(runs)))
                if isinstance(answer := batch.answers.pop(index), CheckError):
                    raise answer
                metric = self._context.metric
                scores = answer.scores if isinstance(metric, BuiltIn) else metric.scores(sample, answer.outputs)
                yield scores, answer.observation
                checkpoint()
        except _ExecutorFailed as error:
            self.failure = str(error)
        finally:
            # Dask marks a task as cancelled while it still runs, and never reports its end, so its tasks are left to
            # finish.
            for future in () if type(self._executor).__module__.startswith("distributed.") else batch.pending:
                future.cancel()
            self._stragglers = [future for future in (*self._stragglers, *batch.pending) if not future.done()]

    def settle(self, checkpoint: Callable[[], None]) -> None:
        """Wait for the abandoned tasks, which may be on the cores that are about to be timed."""
        while self._is_usable and not all(future.done() for future in self._stragglers):
            checkpoint()
            wait(self._stragglers, _POLL_SECONDS)

    @property
    def _is_usable(self) -> bool:
        # Once the search is stopped, an executor with no workers left must not hold up the checks that remain.
        return self.failure is None and time.monotonic() < self._context.deadline

    def _submit(
        self, graph: Graph, sample: Sample, question: Question, call_index: int, with_job: bool
    ) -> Future[_Answer]:
        """Submits one sample as call number `call_index`. A worker scores it only if the metric is built in."""
        metric = self._context.metric if isinstance(self._context.metric, BuiltIn) else None
        job, reference = self._job if with_job else None, list(sample.reference) if metric else []
        task = Task(
            self._job_id, job, self._numbers[graph], question, call_index, list(sample.arrays), metric, reference
        )
        try:
            return self._executor.submit(worker.perform, task)
        except Exception as error:
            raise _executor_failed(error) from None


class _Batch:
    """Tracks the tasks of one plan, and resubmits those that a worker refused because it lacks the job.

    `submit` takes a sample's index, and whether to send the job with it.
    """

    def __init__(self, submit: Callable[[int, bool], Future[_Answer]]) -> None:
        self._submit, self._submitted = submit, 0
        #: Maps each task to its sample's index and a worker's name. The name is None unless the task carries the job,
        #: and is then that of the worker whose refusal caused the job to be sent.
        self.pending: dict[Future[_Answer], tuple[int, str | None]] = {}
        #: The samples refused by a worker for which the job has already been sent. They are resubmitted once a task
        #: that carries the job has finished.
        self._parked: list[int] = []
        self.answers: dict[int, Result | CheckError] = {}

    def advance(self, end: int) -> None:
        """Submit the samples before `end`, and wait a moment for answers."""
        for index in range(self._submitted, end):
            self._send(index)
        self._submitted = end
        wait(self.pending, _POLL_SECONDS, FIRST_COMPLETED)
        answers = {future: _answer(future) for future in self.pending if future.done()}
        # Refusals go first: a finished task that carried the job still counts as pending, so the job is not sent twice.
        for future, answer in answers.items():
            if isinstance(answer, Unprepared):
                index, _ = self.pending.pop(future)
                if any(answer.worker == supplied for _, supplied in self.pending.values()):
                    self._parked.append(index)
                else:
                    self._send(index, answer.worker)
        for future, answer in answers.items():
            if not isinstance(answer, Unprepared):
                index, supplied = self.pending.pop(future)
                self.answers[index] = answer
                while supplied and self._parked:
                    self._send(self._parked.pop(0))

    def _send(self, index: int, supplied: str | None = None) -> None:
        """Submits a sample. `supplied` names the worker that lacks the job, if the task is to carry it."""
        self.pending[self._submit(index, supplied is not None)] = index, supplied


def _answer(future: Future[_Answer]) -> _Answer:
    """Returns a finished task's result. A `TargetError` is raised as it is; other errors blame the executor."""
    if future.cancelled():
        raise _ExecutorFailed("a task was cancelled")
    if isinstance(error := future.exception(), TargetError):
        raise error
    if error is not None:
        raise _executor_failed(error)
    return future.result()


def _executor_failed(error: BaseException) -> _ExecutorFailed:
    return _ExecutorFailed(f"{type(error).__name__}: {str(error)[:200]}")


def _bytes_of_a_sample(graph: Graph) -> int:
    return sum(op.type.nbytes for op in (*graph.inputs, *graph.outputs))
