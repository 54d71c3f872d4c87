"""The solvers in examples/, and the native factorisations, against NumPy at one thread."""

from functools import partial

import numpy as np

import motune
from benchmarks.programs import plan
from benchmarks.tables import at_least, at_most, show
from benchmarks.timing import race
from examples import kalman, newton_schulz, nmf, randomised_svd


def examples() -> None:
    rows = []
    for example in (randomised_svd, nmf, kalman, newton_schulz):
        function, budget = example.FUNCTION, example.BUDGET
        *known, fresh = (example.sample(example.SIZE, seed) for seed in range(5))
        tuned = motune.tune(function, known, budget, metric=example.METRIC, threads=1)
        error = example.error(function(*fresh), tuned(*fresh))
        seconds = race({"NumPy": partial(function, *fresh), "tuned": partial(tuned, *fresh)}, threads=1)
        speedup = seconds["NumPy"] / seconds["tuned"]
        figures = f"{error:.1e} {at_most(error, budget)}", f"{speedup:.2f}× {at_least(speedup, 1)}"
        rows.append([function.__name__, str(example.SIZE), plan(tuned), *figures])
    show("The examples", ["Program", "Size", "Plan", "Fresh error and budget", "Against NumPy"], rows)


def factorisations() -> None:
    functions = {
        "cholesky": lambda a, b: np.linalg.cholesky(a),
        "solve": lambda a, b: np.linalg.solve(a, b),
        "inv": lambda a, b: np.linalg.inv(a),
    }
    rows = []
    for n in (64, 1024):
        root = np.random.default_rng(0).standard_normal((n, n))
        system = root @ root.T + np.eye(n), root[0]
        for name, function in functions.items():
            compiled = motune.compile(function, system, threads=1)
            seconds = race({"NumPy": partial(function, *system), "ours": partial(compiled, *system)}, threads=1)
            rows.append([name, str(n), f"{seconds['ours'] * 1e3:.3g}", f"{seconds['NumPy'] / seconds['ours']:.2f}×"])
    show("np.linalg in float64, at full precision", ["Function", "n", "Milliseconds", "Against NumPy"], rows)
