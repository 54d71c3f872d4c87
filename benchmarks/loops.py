"""Scalar loops against Numba, an iteration with a schedule, a refined solve, and a complex product."""

import ctypes
import time
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import cython_lapack

import motune
from benchmarks.options import Options
from benchmarks.tables import at_least, at_most, show
from benchmarks.timing import race
from motune.backends.targets import target_named


def eliminate(a):
    n = len(a)
    for k in range(n - 1):
        for i in range(k + 1, n):
            a[i, k] /= a[k, k]
            for j in range(k + 1, n):
                a[i, j] -= a[i, k] * a[k, j]


def doolittle(a):
    n = len(a)
    for i in range(n):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[:j, j]) / a[j, j]
        for j in range(i, n):
            a[i, j] -= a[i, :i] @ a[:i, j]


def resonate(x):
    y = np.zeros(len(x))
    for t in range(2, len(x)):
        y[t] = 1.6 * y[t - 1] - 0.8 * y[t - 2] + np.tanh(x[t] - y[t - 1])
    return y


def smooth(x):
    y, level = np.empty(len(x)), 0.0
    for t in range(len(x)):
        level = 0.9 * level + 0.1 * x[t]
        y[t] = level
    return y


def recur(w, inputs):
    h = np.zeros(len(w))
    for x in inputs:
        h = np.tanh(w @ h + x)
    return h


def newton_schulz(a):
    x = a.T / (np.linalg.norm(a, 1) * np.linalg.norm(a, np.inf))
    identity = np.eye(len(a))
    for _ in range(100):
        residual = identity - a @ x
        if np.linalg.norm(residual) < 1e-12 * np.linalg.norm(identity):
            break
        x = x + x @ residual
    return x


def solve(a, b):
    return np.linalg.solve(a, b)


def multiply(a, b):
    return a @ b


def scalar(options: Options) -> None:
    import numba

    (n, steps), rng, rows = options.size((700, 10_000), (80, 2000)), np.random.default_rng(0), []
    matrix = rng.normal(size=(n, n)) + n * np.eye(n)
    programs = {
        f"LU by elimination, n={n}": (eliminate, matrix),
        f"LU by dot products, n={n}": (doolittle, matrix),
        f"Linear filter, {steps:,} steps": (smooth, rng.normal(size=steps)),
        f"Nonlinear filter, {steps:,} steps": (resonate, rng.normal(size=steps)),
        f"Recurrent layer of 32, {steps:,} steps": (recur, rng.normal(size=(32, 32)) / 8, rng.normal(size=(steps, 32))),
    }
    for name, (function, first, *others) in programs.items():
        work, start = first.copy(), time.perf_counter()
        contenders = {"ours": motune.compile(function, (work, *others), threads=1), "Numba": numba.njit(function)}
        effort = time.perf_counter() - start
        with warnings.catch_warnings(action="ignore"):
            calls = {key: partial(each, work, *others) for key, each in contenders.items()}
            seconds = race(calls, threads=1, rounds=5, reset=partial(np.copyto, work, first))
        ratio = seconds["Numba"] / seconds["ours"]
        rows.append(
            [name, f"{effort:.1f} s {at_most(effort, 5)}", f"{seconds['ours'] * 1e3:.3g} ms", _gain(ratio, 0.8)]
        )
    show("Scalar loops, float64", ["Program", "Compile", "Run", "Against Numba"], rows)


def schedule(options: Options) -> None:
    n = options.size(1024, 128)
    *known, fresh = ((matrix(1e3),) for matrix in map(partial(_matrices, n), range(3)))
    tuned = motune.tune(newton_schulz, known, 1e-10, threads=1)
    contenders = {"NumPy": newton_schulz, "own": motune.compile(newton_schulz, fresh, threads=1), "tuned": tuned}
    seconds = race({name: partial(each, *fresh) for name, each in contenders.items()}, threads=1, rounds=3)
    error = _relative(tuned(*fresh), newton_schulz(*fresh))
    row = [
        tuned.report.sites[0].correction or "none",
        f"{error:.1e} {at_most(error, 1e-10)}",
        _gain(seconds["NumPy"] / seconds["tuned"], 2.3 if _has_vnni() else 1.6),
        _gain(seconds["NumPy"] / seconds["own"]),
        _gain(seconds["own"] / seconds["tuned"]),
    ]
    columns = ["Schedule", "Fresh error", "Against NumPy", "From compiling", "From precision"]
    show(f"Newton-Schulz inverse, n={n}, float64, condition 1e3", columns, [row])


def refinement(options: Options) -> None:
    n = options.size(4096, 256)
    makers, b = [_matrices(n, seed) for seed in range(3)], np.random.default_rng(0).normal(size=(3, n))
    tuned = motune.tune(solve, [(makers[k](1e3), b[k]) for k in range(2)], 1e-11, threads=1)
    own, rows = motune.compile(solve, (makers[2](1e3), b[2]), threads=1), []
    for condition in (1e3, 1e5, 1e6, 1e7, 1e8, 1e9, 1e12):
        a, is_usual = makers[2](condition), condition == 1e3
        contenders = {"NumPy": solve, "tuned": tuned} | ({"own": own, "dsgesv": _dsgesv()} if is_usual else {})
        seconds = race({name: partial(each, a, b[2]) for name, each in contenders.items()}, threads=1, rounds=3)
        x, expected = tuned(a, b[2]), solve(a, b[2])
        backward, cost = _backward(a, x, b[2]) / _backward(a, expected, b[2]), seconds["tuned"] / seconds["NumPy"]
        rows.append(
            [f"{condition:.0e}", f"{backward:.2g}× {at_most(backward, 10)}", f"{cost:.2f}× {at_most(cost, 1.6)}"]
        )
        if is_usual:
            error = _relative(x, expected)
            usual = [
                tuned.report.sites[0].correction or "none",
                f"{error:.1e} {at_most(error, 1e-11)}",
                _gain(1 / cost, 3 if _has_vnni() else 2),
                _gain(seconds["dsgesv"] / seconds["tuned"], 1),
                _gain(seconds["NumPy"] / seconds["own"]),
                _gain(seconds["own"] / seconds["tuned"]),
            ]
    columns = ["Plan", "Fresh error", "Against NumPy", "Against dsgesv", "From compiling", "From precision"]
    show(f"np.linalg.solve, n={n}, float64, condition 1e3", columns, [usual])
    show("The same plan at other conditions", ["Condition", "Backward error over NumPy's", "Time over NumPy's"], rows)


def complex_product(options: Options) -> None:
    n, rng = options.size(2048, 128), np.random.default_rng(0)
    *known, fresh = (tuple(rng.normal(size=(2, n, n, 2)).view(complex)[..., 0]) for _ in range(3))
    own, tuned = motune.compile(multiply, fresh, threads=1), motune.tune(multiply, known, 1e-5, threads=1)
    seconds = race({each: partial(each, *fresh) for each in (multiply, own, tuned)}, threads=1, rounds=5)
    rows = [
        [
            x.report.sites[0].level,
            f"{_relative(x(*fresh), multiply(*fresh)):.1e}",
            _gain(seconds[multiply] / seconds[x], target),
        ]
        for x, target in ((own, 1.0), (tuned, 2.2))
    ]
    show(
        f"A complex128 product, {n}³, at its own precision and at 1e-5", ["Level", "Fresh error", "Against NumPy"], rows
    )


def _matrices(n: int, seed: int) -> Callable[[float], np.ndarray]:
    """From a condition number to a matrix whose singular values fall geometrically."""
    left, right = (np.linalg.qr(each)[0] for each in np.random.default_rng(seed).normal(size=(2, n, n)))
    return lambda condition: (left * np.geomspace(1, 1 / condition, n)) @ right


def _dsgesv() -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    """LAPACK's own refinement, which SciPy wraps only for Cython. It is spared a copy: it solves with the transpose."""
    capsule, api = cython_lapack.__pyx_capi__["dsgesv"], ctypes.pythonapi
    name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", api))(capsule)
    address = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(("PyCapsule_GetPointer", api))
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 13)(address(capsule, name))

    def run(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        size = len(b)
        n, one, iterations, info = (np.array([value], np.int32) for value in (size, 1, 0, 0))
        x, work, pivots, narrow = (
            np.empty(size),
            np.empty(size),
            np.empty(size, np.int32),
            np.empty(size * (size + 1), "f"),
        )
        function(*(each.ctypes.data for each in (n, one, a, n, pivots, b, n, x, n, work, narrow, iterations, info)))
        assert iterations[0] >= 0 == info[0], "it has fallen back, and so has overwritten the matrix"
        return x

    return run


def _backward(a: np.ndarray, x: np.ndarray, b: np.ndarray) -> float:
    residual = b - a.astype(np.longdouble) @ x
    return float(np.abs(residual).max() / (np.linalg.norm(a, np.inf) * np.abs(x).max() + np.abs(b).max()))


def _relative(x: np.ndarray, expected: np.ndarray) -> float:
    return float(np.linalg.norm(x - expected) / np.linalg.norm(expected))


def _gain(ratio: float, target: float | None = None) -> str:
    return f"{ratio:.2f}× {at_least(ratio, target)}".strip()


def _has_vnni() -> bool:
    return any("vnni" in feature for feature in target_named(None).isa.machine.features)
