"""Helps the search to account for errors that the samples do not show: those of silent sites, and of near-ties.

A *site* is one matrix product. It is *silent* if its values have no effect on any sample's outputs, as behind a zero
mask or in an expert that is never chosen. The *error model*, which predicts errors for the run-time check, finds most
silent sites, and `never_picked` finds others. `with_noise` adds the error that is assumed for silent sites. A
*near-tie* is a comparison or an argmax so close that rounding could change its outcome, and `tie_density` estimates how
often new inputs will have a near-tie.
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

#: If the samples' mean distance from a tie is over this many standard deviations, new inputs are taken to stay clear
#: too.
_CLEAR_DEVIATIONS = 3.0


def never_picked(
    graph: Graph,
    samples: Sequence[Sample],
    plan: Plan,
    keys: Set[str],
    context: Environment,
    checkpoint: Callable[[], None],
) -> set[str]:
    """Returns the silent sites among `keys`, which are the sites that the error model takes to have an effect.

    The model cannot tell which of several stacked results an index or a maximum picks, as in `np.stack(experts)[best]`.
    So for each site that feeds such a stack, the program runs with only that site at its precision in `plan`, to see
    whether any output changes.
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
    # Walks backwards. `choosing` has the values that are picked from, traced through views and elementwise ops. A stack
    # is built by `Update` ops, so everything upstream of an `Update` in `choosing` goes into `stacked`.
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
    between two scores is spread evenly near 0, so one over the mean gap estimates the density there. This overstates
    the density for a value that always lies far from its threshold. So if the gaps are tightly clustered away from 0,
    the estimate shrinks with each further sample.
    """
    finite = [gap for gap in gaps if gap < math.inf]
    if not finite:
        return 0.0
    mean, spread = statistics.fmean(finite), statistics.stdev(finite) if finite[1:] else math.inf
    # The factor by which the estimate shrinks. It is 1 unless the mean is over `_CLEAR_DEVIATIONS` spreads from 0.
    chance = min(1.0, _CLEAR_DEVIATIONS * spread / mean) ** (len(finite) - 1) if mean else 1.0
    return min(1.0, chance / mean if mean else 1.0) * len(finite) / len(gaps)
