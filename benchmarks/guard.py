"""Whether the budget holds on inputs that tuning never saw, with the guard and without, and what the guard costs."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

import motune
from benchmarks.everyday import PROGRAMS, Program, Sample
from benchmarks.options import Options
from benchmarks.products import product
from benchmarks.shifts import SHIFTS
from benchmarks.steady import steady_times
from benchmarks.tables import at_least, at_most, show
from benchmarks.timing import paired_ratio
from benchmarks.variants import variant_of
from motune.levels import LEVELS, native_level

BUDGETS = (5e-2, 1e-2, 5e-4)
SAMPLES = 4
FRESH = "fresh"
#: How far over the budget a result on shifted inputs may be.
SHIFTED_LIMIT = 3


@dataclass(frozen=True)
class Call:
    program: str
    budget: float
    #: `FRESH`, or the name of a shift.
    inputs: str
    #: Errors as shares of the budget: with the guard, of the same plan without it, and at full precision.
    guarded: float
    unguarded: float
    full: float
    fired: bool


def budgets(options: Options) -> None:
    calls, plans = [], []
    for seed, program in enumerate(PROGRAMS):
        random = np.random.default_rng(seed)
        known = [program.draw(random) for _ in range(SAMPLES)]
        # A clock would keep full precision wherever this CPU gains nothing, and leave the guard untested.
        with steady_times():
            tuned = {budget: motune.tune(program.function, known, budget, threads=1) for budget in BUDGETS}
        plans.append([program.name, *(_plan(program, each, budget) for budget, each in tuned.items())])
        calls += _calls(program, tuned, _inputs(program, random, options.size(100, 20), options.size(40, 8)))
    show("Plans", ["Program", *(f"{budget:g}" for budget in BUDGETS)], plans)
    _show_fresh([call for call in calls if call.inputs == FRESH])
    _show_shifted([call for call in calls if call.inputs != FRESH and call.full <= 1])


def _plan(program: Program, tuned: motune.Tuned, budget: float) -> str:
    report = tuned.report
    is_lowered = any(site.level != native_level(np.dtype(program.dtype)).name for site in report.sites)
    storage = ", stored in fp32" if report.storage == "fp32" else ""
    missed = "" if is_lowered or budget < max(BUDGETS) else " MISSED"
    return f"{' '.join(site.level for site in report.sites)}{storage}{missed}"


def _inputs(program: Program, random: np.random.Generator, fresh: int, each: int) -> Iterator[tuple[str, Sample]]:
    for _ in range(fresh):
        yield FRESH, program.draw(random)
    for shift, _ in itertools.product(SHIFTS, range(each)):
        yield shift.__name__, tuple(x.astype(program.dtype) for x in shift(program, program.draw(random), random))


def _calls(program: Program, tuned: dict[float, motune.Tuned], inputs: Iterable[tuple[str, Sample]]) -> Iterator[Call]:
    bare = {budget: variant_of(each, guard=False) for budget, each in tuned.items()}
    full = motune.compile(program.function, program.draw(np.random.default_rng(0)), threads=1)
    for kind, sample in inputs:
        if (reference := _output(program.function, sample)) is None:
            continue
        floor = _error(reference, _output(full, sample))
        for budget, each in tuned.items():
            before = each.fallbacks
            guarded, unguarded = (_error(reference, _output(run, sample)) / budget for run in (each, bare[budget]))
            yield Call(program.name, budget, kind, guarded, unguarded, floor / budget, each.fallbacks > before)


def _output(run: Callable[..., np.ndarray | None], sample: Sample) -> np.ndarray | None:
    """The result, or else the last argument. None if a solver fails."""
    arguments = [x.copy() for x in sample]
    try:
        with np.errstate(all="ignore"):
            result = run(*arguments)
    except np.linalg.LinAlgError:
        return None
    return (arguments[-1] if result is None else result).astype(float)


def _error(reference: np.ndarray, result: np.ndarray | None) -> float:
    finite = np.isfinite(reference)
    if result is None or not np.array_equal(reference[~finite], result[~finite], equal_nan=True):
        return math.inf
    with np.errstate(all="ignore"):
        gap, size = np.linalg.norm(reference[finite] - result[finite]), np.linalg.norm(reference[finite])
        return 0.0 if gap == 0 else float(np.nan_to_num(gap / size, nan=math.inf, posinf=math.inf))


def _percent(calls: Sequence[Call], holds: Callable[[Call], bool]) -> float:
    return 100 * sum(map(holds, calls)) / len(calls)


def _groups(calls: Sequence[Call], field: str) -> dict[str, Sequence[Call]]:
    names = dict.fromkeys(getattr(call, field) for call in calls)
    return {name: [call for call in calls if getattr(call, field) == name] for name in names}


def _show_fresh(calls: Sequence[Call]) -> None:
    rows = []
    for name, group in (_groups(calls, "program") | {"all": calls}).items():
        within, fired = _percent(group, lambda call: call.guarded <= 1), _percent(group, lambda call: call.fired)
        worst, is_all = max(call.guarded for call in group), group is calls
        rows.append([
            name,
            str(len(group)),
            f"{within:.2f} {at_least(within, 99 if is_all else None)}",
            f"{worst:.2f} {at_most(worst, 1.5 if is_all else None)}",
            f"{fired:.2f} {at_most(fired, 1 if is_all else None)}",
        ])  # fmt: skip
    show("Fresh inputs of the same kind", ["Program", "Calls", "% within budget", "Worst ÷ budget", "% fired"], rows)


def _show_shifted(calls: Sequence[Call]) -> None:
    rows = []
    for name, group in (_groups(calls, "inputs") | _groups(calls, "program") | {"all": calls}).items():
        within = _percent(group, lambda call: call.guarded <= SHIFTED_LIMIT)
        rows.append([
            name,
            str(len(group)),
            f"{within:.2f} {at_least(within, 99 if group is calls else None)}",
            f"{max(call.guarded for call in group):.3g}",
            f"{_percent(group, lambda call: call.fired):.1f}",
            f"{_percent(group, lambda call: call.unguarded <= SHIFTED_LIMIT):.1f}",
            f"{max(call.unguarded for call in group):.2g}",
        ])  # fmt: skip
    within = f"% within {SHIFTED_LIMIT}× budget"
    columns = ["Shift or program", "Calls", within, "Worst ÷ budget", "% fired", f"No guard: {within}", "Its worst"]
    show("Shifted inputs on which the program at full precision is within budget", columns, rows)
    misses = Counter((call.program, call.inputs, call.fired) for call in calls if call.guarded > SHIFTED_LIMIT)
    rows = [[*map(str, kind), str(count)] for kind, count in misses.items()]
    show("Every miss with the guard on", ["Program", "Shift", "Fired", "Calls"], rows)


def cost(options: Options) -> None:
    n = options.size(2048, 512)
    sample, rows = tuple(np.random.default_rng(0).standard_normal((2, n, n), np.float32)), []
    for level in list(LEVELS)[2:]:
        guarded, bare = (motune.compile(product, sample, level, threads=1, guard=guard) for guard in (True, False))
        percent = 100 * (paired_ratio(partial(guarded, *sample), partial(bare, *sample)) - 1)
        rows.append([level, f"{percent:.1f} {at_most(percent, options.target(3))}", str(guarded.fallbacks)])
    show(f"What the guard adds to a {n}³ product", ["Level", "%", "Fallbacks"], rows)
