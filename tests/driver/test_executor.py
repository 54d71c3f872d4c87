"""Searches whose samples run on an executor. Each must come out exactly as it does without one."""

import multiprocessing
import os
import threading
import time
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from distributed import Client, LocalCluster

import motune
from motune.backends.cpu import Target
from motune.backends.cpu.target import CPUS
from motune.search import parallel, worker
from motune.search.candidates import Candidate
from tests.driver.harness import chain, draw, outcome, squares, tune

pytestmark = pytest.mark.usefixtures("steady_times")

BUDGET = 1.5e-2
SAMPLES = squares(12)


@pytest.fixture(autouse=True)
def no_final_timing(monkeypatch):
    monkeypatch.setattr("motune.tuning.measure_speedup", lambda *_: 1.0)


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as executor:
        yield executor


class Watched(Executor):
    """Passes tasks on, after showing their number to `before`."""

    def __init__(self, executor, before=lambda count: None):
        self.executor, self.before, self.tasks, self.futures = executor, before, [], []

    def submit(self, function, task):
        self.tasks.append(task)
        self.before(len(self.tasks))
        self.futures.append(self.executor.submit(function, task))
        return self.futures[-1]


class Inline(Executor):
    """Runs the tasks that `runs` picks, after `change`, and leaves the others pending for ever."""

    def __init__(self, runs=lambda task: True, change=lambda task: task):
        self.runs, self.change = runs, change

    def submit(self, function, task):
        future = Future()
        if self.runs(task):
            try:
                future.set_result(function(self.change(task)))
            except Exception as error:
                future.set_exception(error)
        return future


def layers():
    """A closure that cannot be pickled, with constants, two outputs and a mutated argument."""
    (first, second), lock = squares(1, seed=5)[0], threading.Lock()

    def program(x, total):
        hidden = np.tanh(x @ first / 8) if lock else None
        total += hidden @ second
        return hidden

    return program


@pytest.mark.parametrize("options", [{}, {"strategy": "levelized"}, {"metric": "top1"}, {"guard": False}])
def test_threads_change_nothing(options):
    with ThreadPoolExecutor(3) as executor:
        watched = Watched(executor)
        spread = tune(chain, SAMPLES, BUDGET, executor=watched, **options)
    assert outcome(spread) == outcome(tune(chain, SAMPLES, BUDGET, **options))
    assert len(watched.tasks) > len(SAMPLES)
    assert not spread.report.warnings
    assert not any(task.job for task in watched.tasks)
    assert not worker._jobs


def test_processes_get_no_function_and_the_constants_hardly_ever(processes):
    program, watched = layers(), Watched(processes)
    samples = [*draw(6, (64, 64), (64, 64)), *draw(6, (32, 64), (32, 64))]
    spread = tune(program, samples, BUDGET, executor=watched)
    assert outcome(spread) == outcome(tune(program, samples, BUDGET))
    assert spread.report.guard
    assert not spread.report.warnings
    assert 1 <= sum(task.job is not None for task in watched.tasks) <= len(watched.tasks) / 4


def test_a_custom_metric_runs_here_on_what_the_workers_computed(processes):
    callers = []

    def metric(reference, result):
        callers.append((os.getpid(), threading.get_ident()))
        return np.abs(result.value - reference.value).mean() / np.abs(result.inputs[0]).mean()

    spread = tune(chain, SAMPLES, 0.6, metric=metric, executor=processes)
    count = len(callers)
    assert outcome(spread) == outcome(tune(chain, SAMPLES, 0.6, metric=metric))
    assert not spread.report.warnings
    assert callers == [(os.getpid(), threading.get_ident())] * 2 * count


def test_a_plan_that_fails_a_check_on_a_worker_is_rejected(processes):
    def program(a, b):
        return np.linalg.cholesky(a @ b + 1e-2 * np.eye(64, dtype=np.float32))

    # The operands round apart, so the product is no Gram matrix.
    scales = np.linspace(1, 9, 32, dtype=np.float32)
    samples = [(a * scales, (a / scales).T) for (a,) in draw(3, (64, 32))]
    spread = tune(program, samples, 0.1, executor=processes)
    assert outcome(spread) == outcome(tune(program, samples, 0.1))
    assert any(attempt.error == np.inf for attempt in spread.report.attempts)
    assert not spread.report.warnings


def test_dask_survives_the_loss_of_a_worker(tmp_path):
    program = layers()
    options = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path, "threads_per_worker": 1}
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=2, scheduler_kwargs=scheduler, **options) as cluster, Client(cluster) as client:
        lost, victim = next(iter(client.run(os.getpid).items()))
        watched = Watched(client.get_executor(), lambda count: count == 24 and os.kill(victim, 9))
        spread = tune(program, SAMPLES, BUDGET, executor=watched)
        assert len(watched.tasks) > 24
        assert lost not in client.scheduler_info()["workers"]
    assert outcome(spread) == outcome(tune(program, SAMPLES, BUDGET))
    assert not spread.report.warnings


def test_a_process_compiles_a_plan_once(monkeypatch):
    plans = []

    def compile_candidate(graph, plan, context, real=worker.Candidate):
        plans.append(plan)
        return real(graph, plan, context)

    monkeypatch.setattr(worker, "Candidate", compile_candidate)
    with ThreadPoolExecutor(3) as executor:
        report = tune(chain, SAMPLES, 5e-2, holdout=[], executor=executor).report
    assert len(plans) == len(report.attempts)


def test_workers_that_keep_forgetting_the_job_still_finish():
    def forget(task):
        worker.drop_job(task.job_id)
        return task

    spread = tune(chain, SAMPLES, 5e-2, executor=Inline(change=forget))
    assert outcome(spread) == outcome(tune(chain, SAMPLES, 5e-2))


def test_only_a_window_of_samples_is_under_way(monkeypatch):
    monkeypatch.setattr(parallel, "_WINDOW_BYTES", 3 * 3 * SAMPLES[0][0].nbytes)
    watched = Watched(Inline(lambda task: False))
    tune(chain, SAMPLES, BUDGET, time_limit=1, executor=watched)
    assert len(watched.tasks) <= 3


def test_a_plan_over_budget_on_one_sample_cancels_the_rest(monkeypatch):
    monkeypatch.setattr("motune.search.measured._HOPELESS", 1e9)

    def is_wanted(task):
        return {choice.name for choice in task.question.plan.choices} != {"int8"} or task.arrays[0] is SAMPLES[0][0]

    watched = Watched(Inline(is_wanted))
    spread = tune(chain, SAMPLES, 1e-3, levels=["int8", "int16"], executor=watched)
    assert outcome(spread) == outcome(tune(chain, SAMPLES, 1e-3, levels=["int8", "int16"]))
    assert any(future.cancelled() for future in watched.futures)
    assert all(future.done() for future in watched.futures)


@pytest.mark.parametrize("stop", ["time_limit", "interrupt"])
def test_a_stop_cancels_what_is_pending_and_needs_no_worker_afterwards(stop, monkeypatch):
    def wait(*arguments, real=parallel.wait):
        if not all(future.done() for future in watched.futures):
            if stop == "interrupt":
                raise KeyboardInterrupt
            contexts[0].deadline = 0
        return real(*arguments)

    def remember(self, executor, graphs, context, real=parallel.ParallelVerifier.__init__):
        contexts.append(context)
        real(self, executor, graphs, context)

    contexts, watched = [], Watched(Inline(lambda task: not task.question.plan.choices))
    monkeypatch.setattr(parallel, "wait", wait)
    monkeypatch.setattr(parallel.ParallelVerifier, "__init__", remember)
    report = tune(chain, SAMPLES, BUDGET, executor=watched).report
    assert report.stopped_by == stop
    assert report.holdout_error <= BUDGET
    assert [future.cancelled() for future in watched.futures] == [False] * 9 + [True] * 9


def test_a_pool_that_breaks_leaves_the_rest_to_this_machine():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        watched = Watched(executor, lambda count: count == 5 and executor.submit(os._exit, 1))
        spread = tune(chain, SAMPLES, BUDGET, executor=watched)
    assert outcome(spread) == outcome(tune(chain, SAMPLES, BUDGET))
    assert "The executor failed (BrokenProcessPool" in str(spread.report)


def test_so_does_one_that_is_shut_down_midway():
    executor = ThreadPoolExecutor(1)
    spread = tune(chain, SAMPLES, BUDGET, executor=Watched(executor, lambda count: count == 14 and executor.shutdown()))
    assert outcome(spread) == outcome(tune(chain, SAMPLES, BUDGET))
    assert "after shutdown" in spread.report.warnings[0]


def test_workers_run_this_machines_target_and_not_their_own(monkeypatch):
    def compile_candidate(graph, plan, context, real=worker.Candidate):
        targets.add(context.target)
        return real(graph, plan, context)

    def move(task):
        monkeypatch.setattr("motune.backends.cpu.target._host", lambda: Target("elsewhere", CPUS["x86-64"]))
        return task

    targets, here = set(), Target.named(None)
    monkeypatch.setattr(worker, "Candidate", compile_candidate)
    tune(chain, SAMPLES[:2], 5e-2, executor=Inline(change=move))
    assert targets == {here}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cpu": "other", "isa": "foreign"}, r"worker .+:\d+ .* cannot run the \S+ code for other; .* name a target"),
        ({"release": "0.0.1"}, "the search has 0.0.1; install the same"),
    ],
)
def test_a_worker_that_would_compute_something_else_is_an_error(fields, message):
    here = Target.named(None).isa.machine.architecture
    foreign = next(isa.name for isa in CPUS.values() if isa.machine.architecture != here)
    fields = {name: foreign if value == "foreign" else value for name, value in fields.items()}

    def change(task):
        worker.drop_job(task.job_id)
        return replace(task, job=task.job and replace(task.job, **fields))

    with pytest.raises(motune.MotuneError, match=message):
        tune(chain, SAMPLES, BUDGET, executor=Inline(change=change))


def test_anything_else_is_refused_as_an_executor():
    with pytest.raises(motune.MotuneError, match=r"executor is 4, and must be .* get_executor\(\)"):
        tune(chain, SAMPLES, BUDGET, executor=4)


def test_timing_waits_for_the_tasks_that_dask_has_started(monkeypatch):
    running, overlaps = [], []

    def run(self, *arguments, real=Candidate.run):
        running.append(self)
        try:
            if threading.current_thread() is not threading.main_thread():
                time.sleep(0.05)
            return real(self, *arguments)
        finally:
            running.remove(self)

    def settle(self, checkpoint, real=parallel.ParallelVerifier.settle):
        real(self, checkpoint)
        overlaps.append(len(running))

    monkeypatch.setattr(Candidate, "run", run)
    monkeypatch.setattr(parallel.ParallelVerifier, "settle", settle)
    with Client(processes=False, n_workers=1, threads_per_worker=2, dashboard_address=None) as client:
        tune(chain, SAMPLES, 1e-3, levels=["int8", "int16"], executor=client.get_executor())
    assert set(overlaps) == {0}
