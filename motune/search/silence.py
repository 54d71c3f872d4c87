"""Helps the search to account for errors that the samples do not show: those of silent sites, and of near-ties.

A *site* is one matrix product. It is *silent* if its values have no effect on any sample's outputs, as behind a zero
mask or in an expert that is never chosen. `never_picked` finds some of those, and `with_noise` adds the error that is
assumed for them. A *near-tie* is a comparison or an argmax so close that rounding could change its outcome, and
`tie_density` estimates how often new inputs will have one.
"""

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

#: If the samples' mean gap is more than this many times their standard deviation, gaps are taken to stay clear of 0.
_CLEAR_DEVIATIONS = 3.0


def never_picked(
    graph: Graph,
    samples: Sequence[Sample],
    plan: Plan,
    keys: Set[str],
    context: Environment,
    checkpoint: Callable[[], None],
) -> set[str]:
    """Returns those of the site `keys` that have no effect on any sample, though the error model says that they do.

    The guard's error model cannot tell which of several stacked results an index or a maximum picks. So each site that
    feeds such a stack runs alone at its level in `plan`, to see whether any output changes.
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
    """Returns the ops whose values go into a stacked array from which an index, a maximum or a minimum picks parts."""
    choosing, stacked = set[Op](), set[Op]()
    for op in reversed(graph.ops):
        picks = isinstance(op.operator, Reduce) and op.operator.function in ("maximum", "minimum")
        if op in stacked or (op in choosing and isinstance(op.operator, Update)):
            stacked.update(op.operands)
        elif picks or isinstance(op.operator, Take) or (op in choosing and isinstance(op.operator, View | Pointwise)):
            choosing.update(op.operands)
    return stacked


def with_noise(outputs: Sequence[Array], relative: Mapping[int, float]) -> list[Array]:
    """Returns the outputs with noise of random sign added. `relative` has its relative size, by output index.

    Any metric can then score the error that a silent site may cause.
    """
    noisy = list(outputs)
    for number, error in relative.items():
        if number < len(outputs) and (x := outputs[number]).dtype.kind in "fc" and x.size:
            scale = math.sqrt(np.square(np.abs(x), dtype=float).sum(where=np.isfinite(x)) / x.size) or 1
            signs = np.random.default_rng(number).choice(np.array([-1, 1], x.dtype), x.shape)
            noisy[number] = np.asarray(x + signs * x.dtype.type(error * scale))
    return noisy


def tie_density(gaps: Sequence[float]) -> float:
    """Estimates the share of calls that come within one standard deviation of a tie.

    `gaps` has each sample's distance from its nearest tie, in standard deviations of the rounding error. The gap
    between two scores is spread evenly near 0, so one over the mean gap estimates the density there. That overstates it
    for a float that always lies far from its threshold, so the estimate shrinks with each sample that shows this.
    """
    finite = [gap for gap in gaps if gap < math.inf]
    if not finite:
        return 0.0
    mean, spread = statistics.fmean(finite), statistics.stdev(finite) if finite[1:] else math.inf
    chance = min(1.0, _CLEAR_DEVIATIONS * spread / mean) ** (len(finite) - 1) if mean else 1.0
    return min(1.0, chance / mean if mean else 1.0) * len(finite) / len(gaps)
