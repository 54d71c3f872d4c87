"""Spreads the runs that verify a plan over an executor's workers.

Results are used in the samples' order, whatever order they come in, so a search goes as it would with no executor.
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

#: The most samples that are under way at once, and the most bytes in them. Two always are.
_WINDOW, _WINDOW_BYTES = 64, 512 << 20
#: The seconds between looks at the time limit.
_POLL = 0.05

_Answer = Result | Unprepared | CheckError


class _Broken(Exception):
    """The executor did not carry out a task."""


class ParallelVerifier:
    """One search's use of an executor, which stays the user's to shut down."""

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
        worker.keep_job(self._job_id, self._job)

    def close(self) -> None:
        for future in self._stragglers:
            future.cancel()
        worker.drop_job(self._job_id)

    def run(
        self, runs: Sequence[tuple[Graph, Sample]], question: Question, checkpoint: Callable[[], None]
    ) -> Generator[tuple[list[Score], Observation | None]]:
        """Each sample's scores and what the error model made of it, in order. Closing it abandons what is pending.

        It ends early if the executor fails or the search's time is up, and the caller must then run the rest.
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
        except _Broken as error:
            self.failure = str(error)
        finally:
            # Dask calls a task cancelled while it runs on, and gives no word of its end. So its tasks are left to end.
            for future in () if type(self._executor).__module__.startswith("distributed.") else batch.pending:
                future.cancel()
            self._stragglers = [future for future in (*self._stragglers, *batch.pending) if not future.done()]

    def settle(self, checkpoint: Callable[[], None]) -> None:
        """Wait for the abandoned tasks, which may be on the cores that are about to be timed."""
        while self._is_usable and not all(future.done() for future in self._stragglers):
            checkpoint()
            wait(self._stragglers, _POLL)

    @property
    def _is_usable(self) -> bool:
        # Once the search is stopped, an executor with no workers left must not hold up the checks that remain.
        return self.failure is None and time.monotonic() < self._context.deadline

    def _submit(self, graph: Graph, sample: Sample, question: Question, turn: int, with_job: bool) -> Future[_Answer]:
        metric = self._context.metric if isinstance(self._context.metric, BuiltIn) else None
        job, reference = self._job if with_job else None, list(sample.reference) if metric else []
        task = Task(self._job_id, job, self._numbers[graph], question, turn, list(sample.arrays), metric, reference)
        try:
            return self._executor.submit(worker.perform, task)
        except Exception as error:
            raise _broken(error) from None


class _Batch:
    """The tasks of one plan. `submit` takes a sample's index, and whether to send the job with it."""

    def __init__(self, submit: Callable[[int, bool], Future[_Answer]]) -> None:
        self._submit, self._submitted = submit, 0
        #: Each task's sample, and the worker for whose sake it carries the job, if it does.
        self.pending: dict[Future[_Answer], tuple[int, str | None]] = {}
        #: The samples that were turned down by a worker to which the job is already on its way.
        self._parked: list[int] = []
        self.answers: dict[int, Result | CheckError] = {}

    def advance(self, end: int) -> None:
        """Submit the samples before `end`, and wait a moment for answers."""
        for index in range(self._submitted, end):
            self._send(index)
        self._submitted = end
        wait(self.pending, _POLL, FIRST_COMPLETED)
        answers = {future: _answer(future) for future in self.pending if future.done()}
        # Refusals go first, while the tasks that will put an end to them still count as pending.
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
        self.pending[self._submit(index, supplied is not None)] = index, supplied


def _answer(future: Future[_Answer]) -> _Answer:
    if future.cancelled():
        raise _Broken("a task was cancelled")
    if isinstance(error := future.exception(), TargetError):
        raise error
    if error is not None:
        raise _broken(error)
    return future.result()


def _broken(error: BaseException) -> _Broken:
    return _Broken(f"{type(error).__name__}: {str(error)[:200]}")


def _bytes_of_a_sample(graph: Graph) -> int:
    return sum(op.type.nbytes for op in (*graph.inputs, *graph.outputs))
