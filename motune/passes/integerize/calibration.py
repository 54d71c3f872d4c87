"""Calibration for integer-only programs: finds the range of values that each float tensor's integers must cover.

It runs the float graph on the samples in the interpreter, and widens the extremes that it sees by some headroom, for
inputs that the samples lack. `rewriting.py` derives each tensor's scale and zero point from its range.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from motune.errors import ArgumentError
from motune.ir.graph import Builder, Graph, Op
from motune.ir.interpreter import interpret
from motune.ir.ops import Reduce
from motune.ir.plan import Ranges, TensorRange
from motune.ir.types import Array
from motune.passes.integerize.rowwise import Softmax
from motune.passes.integerize.rules import Rules, rules_of

#: The headroom is the factor by which a range exceeds the samples' extremes. These are its least value, its greatest,
#: and its value with fewer than `_ENOUGH_SAMPLES` samples.
_HEADROOM, _MOST_HEADROOM, _FEW_SAMPLES_HEADROOM = 1.4, 2.5, 1.75
#: Within those bounds, a range extends past the furthest extreme by this many standard deviations of the extremes.
_DEVIATIONS = 5
_ENOUGH_SAMPLES = 4
#: The least headroom for a softmax's result. Its greatest probability has a long tail, which a few samples do not show.
_SOFTMAX_HEADROOM = 3.0


def calibrate(calls: Iterable[tuple[Graph, Sequence[Array]]]) -> tuple[Ranges, ...]:
    """Returns the tensors' ranges, from pairs of a graph and one sample's inputs.

    `Rules` says which tensors of a graph need a range, and `Rules.structure` is a hash of the kinds of op that compute
    them. There is one `Ranges` for each distinct hash, so graphs that differ only in shapes share their samples.
    """
    extremes, rules, match = defaultdict(list), {}, functools.cache(rules_of)
    for graph, inputs in calls:
        found = rules[match(graph).structure] = match(graph)
        extremes[found.structure].append(_extremes(graph, found.tensors, inputs))

    def ranges(found: Rules) -> Ranges:
        least = (_SOFTMAX_HEADROOM if isinstance(found.by_op[op], Softmax) else _HEADROOM for op in found.tensors)
        return Ranges(found.structure, tuple(map(_range, np.stack(extremes[found.structure], axis=-1), least)))

    return tuple(map(ranges, rules.values()))


def _extremes(graph: Graph, tensors: Sequence[Op], inputs: Sequence[Array]) -> Array:
    """Runs the graph on one sample, and returns a row for each tensor with its least and greatest value."""
    builder, reductions = Builder(graph.name, graph.inputs), {}
    wanted = set(tensors)
    for op in (*graph.inputs, *graph.ops):
        # Each tensor is reduced as soon as it is computed, so that it need not outlive its uses.
        builder.ops += [] if op in graph.inputs else [op]
        if op in wanted:
            axes = tuple(range(op.type.rank))
            reductions[op] = [builder.add(Reduce(function, axes), op) for function in ("minimum", "maximum")]
    found = interpret(builder.finish([reduction for op in tensors for reduction in reductions[op]]), inputs)
    extremes = np.array([x.item() for x in found], float).reshape(-1, 2)
    for op, pair in zip(tensors, extremes, strict=True):
        if not np.isfinite(pair).all():
            place = op.location or graph.name
            raise ArgumentError(
                f"{place}: {op.type} is not finite on a sample, and no integer can hold that; mend the sample"
            )
    return extremes


def _range(extremes: Array, least_headroom: float) -> TensorRange:
    """Returns one tensor's range. `extremes` has two rows: each sample's least value, and each sample's greatest."""
    # How far each sample extends below 0, and how far above.
    sides = np.maximum([-extremes[0], extremes[1]], 0)
    furthest = sides.max(axis=1)
    reach = furthest * _FEW_SAMPLES_HEADROOM
    if sides.shape[1] >= _ENOUGH_SAMPLES:
        # The spread is pooled over both ends of the range, since a few samples show it poorly.
        spread = np.sqrt(sides.var(axis=1, ddof=1).mean())
        reach = np.minimum(furthest + _DEVIATIONS * spread, furthest * _MOST_HEADROOM)
    reach = np.maximum(reach, furthest * least_headroom)
    # The third field is the least peak magnitude of any sample, by which a far smaller input is detected at run time.
    return TensorRange(-float(reach[0]), float(reach[1]), float(sides.max(axis=0).min()))
