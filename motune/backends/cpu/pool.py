"""Emits the thread pool that runs a kernel's tasks in parallel, as generated code over POSIX threads.

There is one pool per process, and its workers start on first need. The native entry in `runtime.py` hands it one *step*
at a time: a kernel, and a number of independent tasks.

The *team* is the threads that run one step. Each gets a contiguous range of the tasks, which keeps its caches warm, and
then steals what is left of the other ranges. A *seat* is one thread's shared state. The caller is thread 0, and
*invites* each worker by setting the state in its seat. The caller never waits for a worker that has not begun, but
withdraws the invitation. A caller that finds the pool in use runs its step alone. No result depends on which thread
runs a task.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum
from typing import Generic, NamedTuple

from motune.backends.cpu.tasks import Reader, W
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import I32, Pointer, Value

MAX_THREADS = 256
#: An idle worker polls this many times, for some hundreds of microseconds, before it sleeps.
SPINS = 20_000


class Job(NamedTuple, Generic[W]):
    """One step for the pool. Each task is a call of `kernel(record, task, previous task, scratch)`."""

    kernel: W
    tasks: W
    #: How many tasks a thread claims at once.
    grain: W
    #: The address of the kernel's arguments.
    record: W
    #: The address of the threads' private memory, and the bytes of it that each thread gets.
    scratch: W
    scratch_per_thread: W
    threads: W


class _Pool(IntEnum):
    """The offsets, in 64-bit words, of the pool's global state. The seats, one for each thread, come last.

    `CLAIMED_BY` is the id of the process that is using the pool, or 0. `STARTED_BY` is the id of the process that
    started the workers. With ids rather than flags, a forked child can tell that the workers and any user of the pool
    stayed in the parent. `THREADS` counts the started workers plus the caller, and `JOB` is the current `Job`.
    """

    CLAIMED_BY = 0
    STARTED_BY = 1
    THREADS = 2
    JOB = 8
    SEATS = 16


class _Seat(IntEnum):
    """The word offsets of one thread's state. Each POSIX object gets 64 bytes, which is enough on every platform."""

    STATE = 0
    ASLEEP = 1
    #: The part of the thread's range of tasks that no thread has taken yet.
    NEXT_TASK = 8
    END_TASK = 9
    MUTEX = 16
    #: The condition variable on which the worker sleeps.
    WAKE = 24
    SIZE = 32


#: The values of a seat's `STATE`.
IDLE, INVITED, WORKING = range(3)


@dataclass(frozen=True)
class Pool:
    """Emits the pool's operations into one function."""

    e: Emitter
    #: The intrinsic that eases a spin loop, if the architecture has one.
    pause: str | None

    def define(self) -> None:
        """Adds the functions that `run` relies on to the module."""
        with self.e.function("work", 1) as e:
            Pool(e, self.pause)._work(*e.parameters)
        with self.e.function("serve", 1) as e:
            Pool(e, self.pause)._serve(*e.parameters)

    def run(self, job: Job[Value], process: Value) -> None:
        """Emits code that runs a job's tasks: on a team if it has enough tasks and the pool is free, else alone."""
        e, pool = self.e, self._words
        team = job.threads.min((job.tasks + job.grain - 1) // job.grain)
        claimed = e.variable(team > 1)
        with e.when(claimed.value):
            holder = (pool + _Pool.CLAIMED_BY).atomic_load()
            # The pool is busy only if this process holds it. Another process's id was inherited through a fork.
            claimed.value = (holder != process) & (pool + _Pool.CLAIMED_BY).compare_exchange(holder, process)
        with e.either(claimed.value) as (together, alone):
            with together:
                self._run_together(job._replace(threads=self._start_workers(team, process)))
                (pool + _Pool.CLAIMED_BY).atomic("xchg", 0)
            with alone, e.range(0, job.tasks) as task:
                e.invoke(job.kernel, job.record, task, task - 1, job.scratch)

    @property
    def _words(self) -> Pointer:
        return self.e.static("pool", _Pool.SEATS + MAX_THREADS * _Seat.SIZE)

    def _seat(self, thread: Value) -> Pointer:
        return self._words + (thread * _Seat.SIZE + _Pool.SEATS)

    def _start_workers(self, wanted: Value, process: Value) -> Value:
        """Starts any missing workers. Returns the team's size: `wanted`, or less if the system refuses a thread."""
        e, pool = self.e, self._words
        # On first use, and after a fork, there are no workers yet.
        with e.when(pool[_Pool.STARTED_BY] != process):
            pool[_Pool.STARTED_BY], pool[_Pool.THREADS] = process, 1
        team, handle = e.variable(wanted.min(MAX_THREADS)), e.array(wanted.dtype, 1)
        with e.loop(lambda: pool[_Pool.THREADS] < team.value):
            thread = pool[_Pool.THREADS]
            seat = self._seat(thread)
            seat[_Seat.STATE], seat[_Seat.ASLEEP] = IDLE, 0
            e.call("pthread_mutex_init", I32, seat + _Seat.MUTEX, 0)
            e.call("pthread_cond_init", I32, seat + _Seat.WAKE, 0)
            started = e.call("pthread_create", I32, handle, 0, e.address_of("serve"), thread) == 0
            pool[_Pool.THREADS] = started.select(thread + 1, thread)
            team.value = started.select(team.value, thread)
        return team.value

    def _run_together(self, job: Job[Value]) -> None:
        """Splits the tasks into ranges, invites the workers, works as thread 0, and waits for workers that began."""
        e = self.e
        (self._words + _Pool.JOB).store_all(job)
        with e.range(0, job.threads) as thread:
            seat = self._seat(thread)
            seat[_Seat.NEXT_TASK] = job.tasks * thread // job.threads
            seat[_Seat.END_TASK] = job.tasks * (thread + 1) // job.threads
        with e.range(1, job.threads) as thread:
            self._invite(self._seat(thread))
        e.invoke(e.address_of("work"), 0)
        with e.range(1, job.threads) as thread:
            self._wait_for_worker(self._seat(thread) + _Seat.STATE)

    def _invite(self, seat: Pointer) -> None:
        """Marks a worker as invited, and wakes it if it sleeps."""
        e = self.e
        (seat + _Seat.STATE).atomic("xchg", INVITED)
        with e.when((seat + _Seat.ASLEEP).atomic("xchg", 0) != 0):
            # The worker holds the mutex until it is waiting, so taking the mutex ensures that the signal is not lost.
            e.call("pthread_mutex_lock", I32, seat + _Seat.MUTEX)
            e.call("pthread_mutex_unlock", I32, seat + _Seat.MUTEX)
            e.call("pthread_cond_signal", I32, seat + _Seat.WAKE)

    def _wait_for_worker(self, state: Pointer) -> None:
        """Withdraws a worker's invitation or, if it has accepted, waits until it is done."""
        e = self.e
        state.compare_exchange(INVITED, IDLE)
        spins = e.variable(0)
        with e.loop(lambda: state.atomic_load() != IDLE):
            self._relax()
            spins.value += 1
            # Yield after a while, since the worker may be waiting for the core that this thread spins on.
            with e.when(spins.value > SPINS // 10):
                e.call("sched_yield", I32)

    def _work(self, thread: Value) -> None:
        """Emits one thread's share of a job: it claims tasks from its own range, and then from each of the others."""
        e = self.e
        job = Reader(e, self._words + _Pool.JOB).record(Job)
        scratch, previous = job.scratch + thread * job.scratch_per_thread, e.variable(-1)
        with e.range(0, job.threads) as distance:
            seat = self._seat((thread + distance) % job.threads)
            first, end = e.variable((seat + _Seat.NEXT_TASK).atomic("add", job.grain)), seat[_Seat.END_TASK]
            with e.loop(lambda: first.value < end):
                with e.range(first.value, end.min(first.value + job.grain)) as task:
                    e.invoke(job.kernel, job.record, task, previous.value, scratch)
                    previous.value = task
                first.value = (seat + _Seat.NEXT_TASK).atomic("add", job.grain)

    def _serve(self, thread: Value) -> None:
        """Emits a worker's endless main loop: it spins until it is invited, works, and sleeps after a long wait."""
        e, seat = self.e, self._seat(thread)
        state, spins = seat + _Seat.STATE, e.variable(0)
        # The condition is always true, since workers are numbered from 1.
        with e.loop(lambda: thread > 0):
            with e.when(state.atomic_load() == INVITED), e.when(state.compare_exchange(INVITED, WORKING)):
                e.invoke(e.address_of("work"), thread)
                state.atomic("xchg", IDLE)
                spins.value = e.constant(0)
            self._relax()
            spins.value += 1
            with e.when(spins.value > SPINS):
                self._sleep(seat)
                spins.value = e.constant(0)

    def _sleep(self, seat: Pointer) -> None:
        """Emits a wait until the worker is woken. It skips the wait if an invitation has arrived meanwhile."""
        e = self.e
        e.call("pthread_mutex_lock", I32, seat + _Seat.MUTEX)
        (seat + _Seat.ASLEEP).atomic("xchg", 1)
        with e.when((seat + _Seat.STATE).atomic_load() != INVITED):
            e.call("pthread_cond_wait", I32, seat + _Seat.WAKE, seat + _Seat.MUTEX)
        e.call("pthread_mutex_unlock", I32, seat + _Seat.MUTEX)

    def _relax(self) -> None:
        if self.pause:
            self.e.procedure(self.pause)
