"""Finds the sites whose values have no effect on any sample, and says what error the search assumes for them."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable, Mapping, Sequence, Set

import numpy as np

from motune.guard.observation import Tolerance
from motune.ir.analysis.sites import sites
from motune.ir.graph import Graph, Op
from motune.ir.ops import Pointwise, Reduce, Take, Update, View
from motune.ir.plan import Plan
from motune.ir.types import Array
from motune.search.candidates import Candidate
from motune.search.environment import Environment
from motune.search.metrics import Sample, max_abs_error

#: Gaps whose mean is more standard deviations from 0 than this are taken to keep away from it.
_CLEAR = 3.0


def never_picked(
    graph: Graph,
    samples: Sequence[Sample],
    plan: Plan,
    keys: Set[str],
    context: Environment,
    checkpoint: Callable[[], None],
) -> set[str]:
    """Of some sites that the error model hears, the keys of those that have no effect on any sample after all.

    The model cannot tell where an index or a maximum picks among several sites' results. Each of those is lowered
    alone, as in the plan, to see whether any output changes.
    """
    picked, compile = _picked_from(graph), functools.partial(Candidate, graph, context=context, lenient=True)
    doubtful = {x.key for x in context.analysis(sites, graph) if x.key in keys and picked.issuperset(x.executions)}
    if not doubtful:
        return doubtful
    exact = compile(Plan())
    for choice in [choice for choice in plan.choices if choice.key in doubtful]:
        checkpoint()
        alone = compile(Plan((choice,)))
        if any(_differ(exact, alone, sample) for sample in samples):
            doubtful.remove(choice.key)
    return doubtful


def _differ(first: Candidate, second: Candidate, sample: Sample) -> bool:
    outputs = (each.run(sample.arrays, 0, Tolerance())[0] for each in (first, second))
    return any(map(max_abs_error, *outputs))


def _picked_from(graph: Graph) -> set[Op]:
    """The ops whose values go into a stack of which an index or a maximum takes some parts."""
    choosing, stacked = set[Op](), set[Op]()
    for op in reversed(graph.ops):
        picks = isinstance(op.operator, Reduce) and op.operator.function in ("maximum", "minimum")
        if op in stacked or (op in choosing and isinstance(op.operator, Update)):
            stacked.update(op.operands)
        elif picks or isinstance(op.operator, Take) or (op in choosing and isinstance(op.operator, View | Pointwise)):
            choosing.update(op.operands)
    return stacked


def with_noise(outputs: Sequence[Array], relative: Mapping[int, float]) -> list[Array]:
    """The outputs with these relative errors added, by number. Any metric can then score what a silent site may do."""
    noisy = list(outputs)
    for number, error in relative.items():
        if number < len(outputs) and (x := outputs[number]).dtype.kind in "fc" and x.size:
            scale = math.sqrt(np.square(np.abs(x), dtype=float).sum(where=np.isfinite(x)) / x.size) or 1
            signs = np.random.default_rng(number).choice(np.array([-1, 1], x.dtype), x.shape)
            noisy[number] = np.asarray(x + signs * x.dtype.type(error * scale))
    return noisy


def tie_density(gaps: Sequence[float]) -> float:
    """The share of calls whose nearest gap is under one standard deviation of its error, from the samples' own.

    The gap between two scores is spread evenly near 0, so the mean gives its density there. A float that always lies
    far from its threshold is not, and each sample that shows this counts.
    """
    finite = [gap for gap in gaps if gap < math.inf]
    if not finite:
        return 0.0
    mean, spread = statistics.fmean(finite), statistics.stdev(finite) if finite[1:] else math.inf
    chance = min(1.0, _CLEAR * spread / mean) ** (len(finite) - 1) if mean else 1.0
    return min(1.0, chance / mean if mean else 1.0) * len(finite) / len(gaps)
