"""Whole programs, tuned on a few samples and then timed and checked on fresh ones, at one thread."""

import time
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np

import motune
from benchmarks.tables import at_least, at_most, show
from benchmarks.timing import race
from motune.levels import levels_for

N = 1024
Sample = tuple[np.ndarray, ...]


def chain(x, w1, w2, w3, w4, w5, w6):
    x = np.tanh(x @ w1 / 32)
    x = np.maximum(x @ w2 / 16, 0) - 0.5
    x = x @ w3 / 32 + 0.1
    x = np.tanh(x @ w4 / 32)
    x = 0.5 * (x @ w5) / 8
    return x @ w6


def amplified(x, w1, w2, w3, w4, w5, w6):
    """Centring removes a large offset from the first product, and leaves the error that the offset caused."""
    x = (x + 100) @ w1
    x = (x - x.mean(axis=0)) / 32
    x = x @ w2 / 32
    x = x @ w3 / 32
    x = x @ w4 / 32
    x = x @ w5 / 32
    return x @ w6


def samples(count: int, seed: int) -> list[Sample]:
    return [tuple(sample) for sample in np.random.default_rng(seed).standard_normal((count, 7, N, N), np.float32)]


def fresh_error(program: Callable[..., np.ndarray], tuned: motune.Tuned) -> float:
    pairs = ((program(*sample).astype(float), tuned(*sample)) for sample in samples(8, seed=1))
    return max(np.linalg.norm(result - reference) / np.linalg.norm(reference) for reference, result in pairs)


def plan(tuned: motune.Tuned) -> str:
    return " ".join(site.level for site in tuned.report.sites)


def tuned_chain() -> None:
    known, (fresh,) = samples(4, seed=0), samples(1, seed=2)
    runs = {"NumPy": partial(chain, *fresh), "fp32": partial(motune.compile(chain, fresh, threads=1), *fresh)}
    targets = {5e-2: 3.0, 2e-2: None, 1.5e-2: None, 1e-3: 1.7, 2.5e-4: None}
    plans, effort = {}, {}
    for budget in targets:
        start = time.perf_counter()
        plans[budget] = motune.tune(chain, known, budget, threads=1)
        effort[budget], runs[budget] = time.perf_counter() - start, partial(plans[budget], *fresh)
    seconds = race(runs, threads=1)
    rows = []
    for budget, tuned in plans.items():
        error, speedup = fresh_error(chain, tuned), seconds["NumPy"] / seconds[budget]
        rows.append([
            plan(tuned),
            f"{error:.1e} {at_most(error, budget)}",
            f"{speedup:.2f}× {at_least(speedup, targets[budget])}",
            f"{seconds['fp32'] / seconds[budget]:.2f}×",
            f"{effort[budget]:.0f} {at_most(effort[budget], 30)}",
        ])  # fmt: skip
    title = f"Six dependent {N}³ products. Compiling alone gives {seconds['NumPy'] / seconds['fp32']:.2f}× NumPy."
    show(title, ["Plan", "Fresh error and budget", "Against NumPy", "From precision", "Seconds to tune"], rows)


def amplified_site(budget: float = 5e-2) -> None:
    known, (fresh,) = samples(4, seed=0), samples(1, seed=2)
    plans = {
        level.name: motune.compile(amplified, fresh, level.name, threads=1) for level in levels_for(fresh[0].dtype)
    }
    uniform = list(plans)
    for strategy in ("levelized", "refine"):
        plans[strategy] = motune.tune(amplified, known, budget, strategy=strategy, threads=1)
    errors = {name: fresh_error(amplified, tuned) for name, tuned in plans.items()}
    seconds = race({name: partial(tuned, *fresh) for name, tuned in plans.items()}, threads=1)
    best = min(seconds[name] for name in uniform if errors[name] <= budget)
    rows = []
    for name, tuned in plans.items():
        gain = best / seconds[name]
        rows.append(
            [
                name,
                plan(tuned),
                f"{errors[name]:.1e}",
                f"{gain:.2f}× {at_least(gain, 1.3 if name == 'refine' else None)}",
            ]
        )
    columns = ["Level or strategy", "Plan", "Fresh error", "Against the best uniform plan within budget"]
    show(f"Six {N}³ products, the first with its error amplified, at a budget of {budget:g}", columns, rows)


def overhead() -> None:
    sample = tuple(np.ones((7, 2, 2), np.float32))
    tuned = motune.compile(chain, sample)
    microseconds = min(timeit.repeat(lambda: tuned(*sample), number=1000, repeat=20)) * 1e3
    rows = [[f"{microseconds:.1f}", at_most(microseconds, 30)]]
    show("A whole call of the chain on seven 2×2 arrays", ["Microseconds", "Target"], rows)
