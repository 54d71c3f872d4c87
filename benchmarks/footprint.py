"""What motune itself takes: time and memory for long traces, and peak memory. Each figure has a new process.

Peak memory is the growth of the resident set's peak, as Linux counts it, so it includes LLVM and native buffers.
"""

import math
import multiprocessing
import os
import pickle
import re
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import threadpool_limits

import motune
from benchmarks import programs, workloads
from benchmarks.options import Options
from benchmarks.tables import at_most, show
from motune.search.timing import seconds_of

SAMPLES = 4
#: By name: the program, its sample for a size and a seed, and its budget.
PROGRAMS = {
    "chain": (programs.chain, lambda n, seed: workloads.squares(programs.chain, n, "normal", seed), 1e-3),
    "Micro-9": (workloads.micro9, lambda n, seed: workloads.squares(workloads.micro9, n, "normal", seed), 5e-3),
    "Cholesky": (workloads.tiled_cholesky, lambda n, seed: (workloads.symmetric_dominant(n, seed), n // 8), 1e-3),
}


def long_trace(options: Options) -> None:
    few, many = (len(motune.trace(workloads.recurrent, _sequence(steps)).ops) for steps in (10, 20))
    sizes = options.size((2_000, 20_000), (500, 5_000))
    short, long = (in_new_process(_compile_trace, 10 + math.ceil(10 * (size - few) / (many - few))) for size in sizes)
    rows = [
        [f"{operators:,}", f"{cold + seconds:.2f} {at_most(cold + seconds, 20)}", f"{seconds:.2f}", f"{peak:.1f}"]
        for operators, cold, seconds, peak in (short, long)
    ]
    ratios = (long[index] / short[index] for index in (2, 3))
    rows.append([f"{long[0] / short[0]:.1f}×", "", *(f"{x:.1f}× {at_most(x, options.target(12))}" for x in ratios)])
    columns = ["Operators", "Seconds from an empty cache", "Seconds with its kernels built", "MB"]
    show("Tracing, checking and compiling a loop", columns, rows)


def _sequence(steps: int) -> tuple[np.ndarray, ...]:
    random = np.random.default_rng(0)
    return tuple(random.standard_normal(shape, np.float32) / 16 for shape in ((steps, 8, 32), (32, 32), (8, 32)))


def _compile_trace(steps: int) -> tuple[int, float, float, float]:
    """A short loop goes first, so that the fixed cost of the kernels does not flatter the ratio."""
    compile_loop = partial(motune.compile, workloads.recurrent, threads=1)
    sample, start = _sequence(steps), time.perf_counter()
    short = compile_loop(_sequence(3))
    cold = time.perf_counter() - start
    seconds = min(seconds_of(compile_loop, sample) for _ in range(2))
    # A short trace fits in pages that the allocator already has, so the resident set would hardly show it.
    tracemalloc.start()
    operators = len(compile_loop(sample).graph.ops)
    del short
    return operators, cold, seconds, tracemalloc.get_traced_memory()[1] / 2**20


def memory(options: Options) -> None:
    rows = []
    for name, n in zip(PROGRAMS, options.size((1024, 1024, 4096), (256, 256, 512)), strict=True):
        tuning, tuned = in_new_process(_tuning_peak, name, n)
        (arguments, _, original), (_, loading, call) = (in_new_process(_call_peak, name, n, x) for x in (None, tuned))
        rows.append([
            f"{name}, n={n}",
            f"{arguments:.0f}",
            f"{original:.0f}",
            f"{loading:.0f}",
            f"{call:.0f}, {call / original:.2f}× {at_most(call / original, options.target(1.5))}",
            f"{tuning:.0f}, {tuning / original:.2f}× {at_most(tuning / original, options.target(4))}",
        ])  # fmt: skip
    columns = [
        "Program",
        "Arguments",
        "NumPy, with those",
        "Loading LLVM and the code",
        "A tuned call, with those",
        f"Tuning, beyond {SAMPLES} samples",
    ]
    show("Peak memory in MB", columns, rows)


def _tuning_peak(name: str, n: int) -> tuple[float, bytes]:
    program, sample, budget = PROGRAMS[name]
    samples = [sample(n, seed) for seed in range(SAMPLES)]
    before = _reset_peak()
    tuned = motune.tune(program, samples, budget, threads=1)
    return megabytes("VmHWM") - before, pickle.dumps(tuned)


def _call_peak(name: str, n: int, tuned: bytes | None) -> tuple[float, float, float]:
    """The arguments' size, what loading and a small call take, and the first full call's peak with its arguments."""
    program, sample, _ = PROGRAMS[name]
    arguments = sample(n, SAMPLES)
    size = sum(np.asarray(x).nbytes for x in arguments) / 2**20
    start = _reset_peak()
    function = pickle.loads(tuned) if tuned else program
    function(*sample(min(n // 2, 128), SAMPLES))
    before = _reset_peak()
    function(*arguments)
    return size, before - start, size + megabytes("VmHWM") - before


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn, _isolate, (cache,)) as pool:
        return pool.submit(function, *arguments).result()


def _isolate(cache: str) -> None:
    os.environ["XDG_CACHE_HOME"] = cache
    threadpool_limits(1)


def _reset_peak() -> float:
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) / 1024
