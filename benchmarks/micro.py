"""The paper's Micro programs: three, six and nine products."""

import itertools
import time
from collections.abc import Sequence
from statistics import geometric_mean, mean

import motune
from benchmarks.comparison import METHODS, Problem, Result, compare, error_meter, race_calls
from benchmarks.options import Options
from benchmarks.plots import plot
from benchmarks.programs import plan
from benchmarks.tables import at_least, at_most, show
from benchmarks.workloads import DISTRIBUTIONS, MICRO, micro9, squares

THRESHOLDS = {"rel": (5e-2, 5e-3, 5e-4, 5e-5), "max_abs": (100, 10, 1, 0.1)}
#: The paper's mean over its Micro programs, on a GPU whose FP16 is four times its FP32.
PAPER_SPEEDUP = 2.43


def searches(options: Options) -> None:
    n, summary = options.size(512, 128), []
    for sites, program in MICRO.items():
        results = {}
        for distribution in DISTRIBUTIONS:
            calls = [squares(program, n, distribution, seed) for seed in range(4)]
            results[distribution] = compare(Problem(program, calls[:2], calls[2:], share=0.01), THRESHOLDS)
        everything = [*itertools.chain(*results.values())]
        groups = {_label(key): list(group) for key, group in _by_threshold(everything)}
        show(
            f"Micro-{sites}, n={n}: speedup over our FP32 / worst fresh error / most runs, over three distributions",
            ["Threshold", *_methods(everything)[1:], "refine's least share of Exhaust's speed", "refine's runs"],
            (_threshold_row(label, group, sites, options) for label, group in groups.items()),
        )
        summary += [[f"Micro-{sites}", *_summary_row(method, everything, sites)] for method in _methods(everything)]
        if options.plots:
            plot(options.plots / f"micro-{sites}.png", f"Micro-{sites}, n={n}", groups, PAPER_SPEEDUP)
    show(
        f"Micro, n={n}: means over distributions and thresholds. The paper has {PAPER_SPEEDUP}× on a GPU, in N+3 runs.",
        ["Program", "Method", "Against NumPy", "From precision", "Accuracy", "Worst error ÷ budget", "Runs", "Paper's"],
        summary,
    )


def _by_threshold(results: Sequence[Result]):
    keys = [(metric, budget) for metric, budgets in THRESHOLDS.items() for budget in budgets]
    return ((key, [x for x in results if (x.metric, x.budget) == key]) for key in keys)


def _label(key: tuple[str, float]) -> str:
    return f"{key[0]} {key[1]:g}"


def _methods(results: Sequence[Result]) -> list[str]:
    return [method for method in METHODS if any(x.method == method for x in results)]


def _threshold_row(label: str, group: Sequence[Result], sites: int, options: Options) -> list[str]:
    by_method = {method: [x for x in group if x.method == method] for method in _methods(group)[1:]}
    cells = [
        f"{geometric_mean(x.precision_speedup for x in own):.2f}× / {max(x.error for x in own):.1e} / "
        f"{max(x.runs for x in own)}"
        for own in by_method.values()
    ]
    pairs = zip(by_method["refine"], by_method.get("Exhaust", ()), strict=False)
    share = min((ours.speedup / best.speedup for ours, best in pairs), default=None)
    runs = max(x.runs for x in by_method["refine"])
    against = "" if share is None else f"{share:.3f} {at_least(share, options.target(0.97))}"
    return [label, *cells, against, f"{runs} {at_most(runs, 2 * sites + 10)}"]


def _summary_row(method: str, results: Sequence[Result], sites: int) -> list[str]:
    own = [x for x in results if x.method == method]
    worst = max(x.error / x.budget for x in own)
    return [
        method,
        f"{geometric_mean(x.speedup for x in own):.2f}×",
        f"{geometric_mean(x.precision_speedup for x in own):.2f}×",
        f"{1 - mean(x.error for x in own if x.metric == 'rel'):.2%}",
        f"{worst:.2f} {at_most(worst, 1 if method == 'refine' else None)}",
        f"{mean(x.runs for x in own):.0f}",
        f"{PAPER_SPEEDUP}×, {sites + 3} runs" if method == "levelized" else "",
    ]


def large(options: Options) -> None:
    n, targets = options.size(2048, 256), dict(zip(THRESHOLDS["rel"], (3.2, 1.75, 1.75, 0.97), strict=True))
    *known, fresh = (squares(micro9, n, "normal", seed) for seed in range(5))
    plans, effort = {}, {}
    for budget in targets:
        start = time.perf_counter()
        plans[budget] = motune.tune(micro9, known, budget, threads=1)
        effort[budget] = time.perf_counter() - start
    contenders = {"NumPy": micro9, "fp32": motune.compile(micro9, fresh, threads=1), **plans}
    seconds, meter, rows = race_calls(contenders, fresh, rounds=4), error_meter(micro9, [fresh]), []
    for budget, tuned in plans.items():
        error, speedup = meter(tuned), seconds["NumPy"] / seconds[budget]
        rows.append([
            plan(tuned),
            f"{error:.1e} {at_most(error, budget)}",
            f"{speedup:.2f}× {at_least(speedup, options.target(targets[budget]))}",
            f"{seconds['fp32'] / seconds[budget]:.2f}×",
            str(tuned.report.runs),
            f"{effort[budget]:.0f} {at_most(effort[budget], 60)}",
        ])  # fmt: skip
    show(
        f"Micro-9, n={n}, {len(known)} samples. Compiling alone gives {seconds['NumPy'] / seconds['fp32']:.2f}× NumPy.",
        ["Plan", "Fresh error and budget", "Against NumPy", "From precision", "Runs", "Seconds to tune"],
        rows,
    )
