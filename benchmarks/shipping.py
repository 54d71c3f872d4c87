"""A tuned program after it leaves the process that tuned it: exported, or saved and loaded."""

import os
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path

import numpy as np

import motune
from benchmarks.tables import at_most, show
from benchmarks.timing import ROUNDS
from examples.demo import batch, network

CALLS = 30

LOAD_AND_CALL = """
import sys, time, numpy, motune
x = numpy.load(sys.argv[2])
start = time.perf_counter()
motune.load(sys.argv[1])(x)
print(time.perf_counter() - start)
"""


def first_number(*command: str | Path, **environment: str) -> float:
    run = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=True)
    return float(run.stdout.split()[0])


def exported_speed() -> None:
    x, rows = batch(), []
    with tempfile.TemporaryDirectory() as folder:
        np.save(input := Path(folder, "x.npy"), x)
        for level in ("fp32", "int16", "int8"):
            tuned = motune.compile(network, (x,), level, threads=1)
            executable = tuned.export(Path(folder, level))
            jit = exported = float("inf")
            for _ in range(ROUNDS):
                jit = min(jit, 1e3 * min(timeit.repeat(lambda tuned=tuned: tuned(x), number=1, repeat=CALLS)))
                exported = min(exported, first_number(executable, input, "--repeat", str(CALLS)))
            rows.append(
                [level, f"{jit:.2f}", f"{exported:.2f}", f"{exported / jit:.3f}", at_most(exported / jit, 1.05)]
            )
    show(
        "The demo's network as an executable, at one thread",
        ["Level", "JIT, ms", "Export, ms", "Ratio", "Target"],
        rows,
    )


def loading() -> None:
    with tempfile.TemporaryDirectory() as folder:
        saved, input = Path(folder, "network.motune"), Path(folder, "x.npy")
        np.save(input, batch())
        motune.compile(network, (batch(),), {1: "int8", 2: "int16", 3: "bf16"}).save(saved)
        command = (sys.executable, "-c", LOAD_AND_CALL, saved, input)
        cold, *warm = (first_number(*command, XDG_CACHE_HOME=folder) for _ in range(6))
    rows = [["empty", f"{cold:.2f}", ""], ["warm", f"{max(warm):.2f}", at_most(max(warm), 0.5)]]
    show("Loading the demo's network at three levels, and its first call", ["Kernel cache", "Seconds", "Target"], rows)
