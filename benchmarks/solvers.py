"""The paper's applications: tiled Cholesky, and an HPL-AI style solve."""

import math
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import lapack

import motune
from benchmarks import workloads
from benchmarks.comparison import Problem, compare, error_meter
from benchmarks.options import Options
from benchmarks.plots import plot
from benchmarks.tables import at_least, at_most, show
from benchmarks.timing import race
from benchmarks.workloads import gmres, refined_residual, scaled_residual, tiled_cholesky, tiled_lu

#: The paper's mean over its applications, on a GPU.
PAPER_SPEEDUP = 1.14
CHOLESKY_BUDGET = 1e-3
#: HPL's limit on the scaled residual.
HPL_LIMIT = 16
#: Exhaust can afford this many sites of an application.
SEARCHED_SITES = 4
MATRICES = {"diagonally dominant": workloads.symmetric_dominant, "covariance": workloads.covariance}


def cholesky(options: Options) -> None:
    n, tile = options.size((4096, 512), (512, 128))
    rows = []
    for name, matrix in MATRICES.items():
        *known, fresh = ((matrix(n, seed), tile) for seed in range(3))
        start = time.perf_counter()
        tuned = motune.tune(tiled_cholesky, known, CHOLESKY_BUDGET, threads=1)
        effort, error = time.perf_counter() - start, error_meter(tiled_cholesky, [fresh])(tuned)
        seconds = _race_cholesky(tuned, *fresh)
        over_lapack, over_own = seconds["spotrf"] / seconds["tuned"], seconds["fp32"] / seconds["tuned"]
        targets = (1.5, 1.3) if matrix is workloads.symmetric_dominant and not options.quick else (None, None)
        rows.append([
            name,
            _tally(tuned),
            f"{error:.1e} {at_most(error, CHOLESKY_BUDGET)}",
            f"{over_lapack:.2f}× {at_least(over_lapack, targets[0])}",
            f"{over_own:.2f}× {at_least(over_own, targets[1])}",
            f"{seconds['spotrf'] / seconds['fp32']:.2f}×",
            f"{seconds['NumPy'] / seconds['tuned']:.2f}×",
            f"{tuned.report.runs}, {effort:.0f} s",
        ])  # fmt: skip
    columns = ["Against spotrf", "From precision", "Our FP32 against spotrf", "Against the NumPy program", "Runs"]
    title = f"Tiled Cholesky ({n}, {tile}), float32. The paper gains {PAPER_SPEEDUP}× from precision."
    show(title, ["Matrix", "Sites", "Fresh error and budget", *columns], rows)


def _race_cholesky(tuned: motune.Tuned, matrix: np.ndarray, tile: int) -> dict[str, float]:
    work = matrix.copy()
    functions = {
        "NumPy": tiled_cholesky,
        "fp32": motune.compile(tiled_cholesky, (work, tile), threads=1),
        "tuned": tuned,
    }
    contenders = {name: partial(function, work, tile) for name, function in functions.items()}
    # The matrix is symmetric, so its transpose is the same one in Fortran order. LAPACK gets its better triangle.
    for lower in (False, True):
        contenders[lower] = partial(lapack.spotrf, work.T, lower=lower, clean=False, overwrite_a=True)
    seconds = race(contenders, threads=1, rounds=5, reset=partial(np.copyto, work, matrix))
    return {name: seconds[name] for name in functions} | {"spotrf": min(seconds[False], seconds[True])}


def hpl_ai(options: Options) -> None:
    n, tile = options.size((6144, 512), (768, 128))
    start = time.perf_counter()
    tuned = motune.tune(
        tiled_lu, [(workloads.dominant(n, seed=0), tile)], HPL_LIMIT, metric=refined_residual, threads=1
    )
    effort = time.perf_counter() - start

    a, b = workloads.dominant(n, seed=1), workloads.right_side(n, seed=1)
    work, solutions = np.asfortranarray(a), {}

    def refined(name: str, factor: Callable[..., np.ndarray]) -> None:
        solutions[name] = gmres(a, factor(a, tile), b)

    def direct() -> None:
        solutions["dgesv"] = lapack.dgesv(work, b, overwrite_a=True)[2], 0

    factors = {"NumPy": tiled_lu, "our FP32": motune.compile(tiled_lu, (a, tile), threads=1), "tuned": tuned}
    contenders = {"dgesv": direct} | {name: partial(refined, name, factor) for name, factor in factors.items()}
    seconds = race(contenders, threads=1, rounds=3, reset=partial(np.copyto, work, work.copy(order="F")))
    rows = []
    for name, (x, iterations) in solutions.items():
        residual, speedup = scaled_residual(a, x, b), seconds["dgesv"] / seconds[name]
        rows.append([
            name,
            f"{seconds[name]:.3f}",
            str(iterations),
            f"{residual:.1e} {at_most(residual, HPL_LIMIT)}",
            f"{speedup:.2f}× {at_least(speedup, options.target(2.5) if name == 'tuned' else None)}",
            f"{seconds['our FP32'] / seconds[name]:.2f}×" if name == "tuned" else "",
        ])  # fmt: skip
    show(
        f"HPL-AI style ({n}, {tile}), whole solve: {_tally(tuned)}, in {tuned.report.runs} runs and {effort:.0f} s.",
        ["Solver", "Seconds", "GMRES iterations", "Scaled residual", "Against dgesv", "From precision"],
        rows,
    )


def searches(options: Options) -> None:
    n, tile = options.size((1024, 256), (384, 96))
    cases = {f"Cholesky, {name}": (tiled_cholesky, matrix, "rel", CHOLESKY_BUDGET) for name, matrix in MATRICES.items()}
    cases["HPL-AI style LU"] = (tiled_lu, workloads.dominant, refined_residual, HPL_LIMIT)
    groups = {}
    for name, (program, matrix, metric, budget) in cases.items():
        calls = [(matrix(n, seed), tile) for seed in range(4)]
        problem = Problem(program, calls[:2], calls[2:], share=0.5, fixed=_light_sites(program, calls[0]))
        groups[name] = compare(problem, {metric: [budget]})
    rows = [
        [
            name,
            x.method,
            f"{x.speedup:.2f}×",
            f"{x.precision_speedup:.2f}×",
            f"{x.error:.1e} {at_most(x.error, x.budget)}",
            str(x.runs),
        ]
        for name, group in groups.items()
        for x in group
    ]
    title = f"The applications ({n}, {tile}), their {SEARCHED_SITES} heaviest sites"
    columns = ["Program", "Method", "Against NumPy", "From precision", "Fresh error and budget", "Runs"]
    show(f"{title}. The paper gains {PAPER_SPEEDUP}× from precision.", columns, rows)
    if options.plots:
        plot(options.plots / "applications.png", title, groups, PAPER_SPEEDUP)


def _light_sites(program: Callable[..., Any], sample: tuple[Any, ...]) -> list[int]:
    sites = motune.compile(program, sample, threads=1).report.sites
    return [site.id for site in sorted(sites, key=lambda x: x.executions * math.prod(x.shape))[:-SEARCHED_SITES]]


def _tally(tuned: motune.Tuned) -> str:
    return ", ".join(f"{count} at {level}" for level, count in Counter(x.level for x in tuned.report.sites).items())
