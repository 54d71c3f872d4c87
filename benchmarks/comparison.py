"""The four searches on one program: each one's winner is compiled, and all are timed side by side."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

import motune
from benchmarks.baselines import Replay, exhaust, prior_k
from benchmarks.timing import race
from motune.driver import options
from motune.driver.captures import Captures
from motune.passes.manager import Context
from motune.search.decisions import level_decisions
from motune.search.measured import MeasuredEvaluator
from motune.search.state import Search
from motune.search.strategies import levelized

#: The paper's three, with int16 in the place of FP16, which is no faster than FP32 on a CPU.
LEVELS = ("int8", "int16", "fp32")
METHODS = ("baseline", "Exhaust", "PriorK", "levelized", "refine")
#: Exhaust and PriorK are left out past this many combinations.
MOST_COMBINATIONS = 3**6

Metric = str | Callable[[motune.Outcome, motune.Outcome], float]
#: A level for each site, in the order of their ids.
Levels = tuple[str, ...]


@dataclass(frozen=True)
class Problem:
    program: Callable[..., Any]
    samples: Sequence[tuple[Any, ...]]
    #: Calls that no search sees.
    fresh: Sequence[tuple[Any, ...]]
    #: The share of the qualifying settings that PriorK picks from.
    share: float
    #: Sites that all searches leave at fp32, by id.
    fixed: Sequence[int] = ()


@dataclass(frozen=True)
class Result:
    method: str
    metric: Metric
    budget: float
    levels: Levels
    runs: int
    #: On the fresh calls.
    error: float
    #: Over the NumPy program, and over the baseline, which is the program compiled at its own precision.
    speedup: float
    precision_speedup: float


def compare(problem: Problem, thresholds: Mapping[Metric, Sequence[float]]) -> list[Result]:
    winners = {
        (method, metric, budget): winner
        for metric, budgets in thresholds.items()
        for method, budget, winner in _winners(problem, metric, budgets)
    }
    compiled = {
        levels: motune.compile(problem.program, problem.fresh[0], dict(enumerate(levels, 1)), threads=1)
        for levels in {levels for levels, _ in winners.values()}
    }
    seconds = race_calls({"NumPy": problem.program, **compiled}, problem.fresh[0], turn=0.005)
    baseline = next(seconds[levels] for (method, *_), (levels, _) in winners.items() if method == "baseline")
    meters = {metric: error_meter(problem.program, problem.fresh, metric) for metric in thresholds}
    error = functools.cache(lambda metric, levels: meters[metric](compiled[levels]))
    return [
        Result(
            *key, levels, runs, error(key[1], levels), seconds["NumPy"] / seconds[levels], baseline / seconds[levels]
        )
        for key, (levels, runs) in winners.items()
    ]


def _winners(
    problem: Problem, metric: Metric, budgets: Sequence[float]
) -> Iterator[tuple[str, float, tuple[Levels, int]]]:
    """`refine` is a plain call of `tune`, with timings of its own. The rest share one set of measurements."""
    context, pin = Context(threads=1, metric=options.metric(metric)), dict.fromkeys(problem.fixed, "fp32")
    captures = Captures(problem.program, context)
    samples = [captures.add(sample, "sample")[1] for sample in problem.samples]
    decide = functools.partial(level_decisions, levels=LEVELS, pins=pin)
    random = np.random.default_rng(0)

    def outcome(search: Search) -> tuple[Levels, int]:
        chosen = zip(replay.decisions, search.best().setting, strict=True)
        return tuple(decision.choices[choice] for decision, choice in chosen), replay.runs

    with closing(MeasuredEvaluator(captures.graph, samples, decide, context, lambda activity: None)) as machine:
        replay = Replay(machine)
        for budget in budgets:
            yield "baseline", budget, outcome(replay.search(budget))
            if math.prod(len(decision.choices) for decision in machine.decisions) <= MOST_COMBINATIONS:
                exhaust(everything := replay.search(budget))
                yield "Exhaust", budget, outcome(everything)
                prior_k(search := replay.search(budget), everything, problem.share, random)
                yield "PriorK", budget, outcome(search)
            levelized(search := replay.search(budget))
            yield "levelized", budget, outcome(search)
            report = motune.tune(
                problem.program, problem.samples, budget, metric=metric, levels=LEVELS, pin=pin, threads=1
            ).report
            yield "refine", budget, (tuple(site.level for site in report.sites), report.runs)


def race_calls(functions: Mapping[Any, Callable[..., Any]], sample: tuple[Any, ...], **timing: Any) -> dict[Any, float]:
    """Each function's best seconds on a sample, at one thread. What they overwrite is put back outside the timing."""
    arguments = _copied(sample)
    next(iter(functions.values()))(*arguments)
    written = [
        (ours, theirs) for ours, theirs in zip(arguments, sample, strict=True) if not np.array_equal(ours, theirs)
    ]

    def reset() -> None:
        for ours, theirs in written:
            ours[...] = theirs

    calls = {name: functools.partial(function, *arguments) for name, function in functions.items()}
    return race(calls, threads=1, reset=reset, **timing)


def error_meter(
    program: Callable[..., Any], calls: Sequence[tuple[Any, ...]], metric: Metric = "rel"
) -> Callable[[Callable[..., Any]], float]:
    """A function that gives another's worst error against `program`. It shares no code with the search's metrics."""

    def run(function: Callable[..., Any], call: tuple[Any, ...]) -> motune.Outcome:
        arguments = _copied(call)
        return motune.Outcome(function(*arguments), call, arguments)

    def error(reference: motune.Outcome, result: motune.Outcome) -> float:
        if callable(metric):
            return metric(reference, result)
        pairs = zip(_outputs(reference), _outputs(result), strict=True)
        gaps = ((x.astype(float), y.astype(float) - x) for x, y in pairs)
        return np.max(
            [np.linalg.norm(gap) / np.linalg.norm(x) if metric == "rel" else abs(gap).max() for x, gap in gaps]
        )

    references = [run(program, call) for call in calls]
    return lambda function: float(np.max([error(known, run(function, known.inputs)) for known in references]))


def _outputs(outcome: motune.Outcome) -> Sequence[np.ndarray]:
    """What a program returns, or if that is nothing, its arrays."""
    if outcome.value is None:
        return [x for x in outcome.arguments if isinstance(x, np.ndarray)]
    return outcome.value if isinstance(outcome.value, tuple) else [outcome.value]


def _copied(sample: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(x.copy() if isinstance(x, np.ndarray) else x for x in sample)
