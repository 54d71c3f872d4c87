"""Finds the range of each tensor of a float graph, with room for inputs that the samples lack."""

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

#: The factor by which a range passes the samples' extremes: the least, the most, and that for too few samples.
_HEADROOM, _MOST_HEADROOM, _BLIND_HEADROOM = 1.4, 2.5, 1.75
#: Between those, it reaches this many standard deviations of a sample's extreme beyond the furthest.
_DEVIATIONS = 5
_ENOUGH_SAMPLES = 4
#: The greatest probability has a long tail, and a few samples do not show it.
_SOFTMAX_HEADROOM = 3.0


def calibrate(calls: Iterable[tuple[Graph, Sequence[Array]]]) -> tuple[Ranges, ...]:
    extremes, rules, match = defaultdict(list), {}, functools.cache(rules_of)
    for graph, inputs in calls:
        found = rules[match(graph).structure] = match(graph)
        extremes[found.structure].append(_extremes(graph, found.tensors, inputs))

    def ranges(found: Rules) -> Ranges:
        least = (_SOFTMAX_HEADROOM if isinstance(found.by_op[op], Softmax) else _HEADROOM for op in found.tensors)
        return Ranges(found.structure, tuple(map(_range, np.stack(extremes[found.structure], axis=-1), least)))

    return tuple(map(ranges, rules.values()))


def _extremes(graph: Graph, tensors: Sequence[Op], inputs: Sequence[Array]) -> Array:
    """The least and the greatest value of each tensor."""
    builder, folds = Builder(graph.name, graph.inputs), {}
    wanted = set(tensors)
    for op in (*graph.inputs, *graph.ops):
        # Each is folded at once, so that it need not outlive its uses.
        builder.ops += [] if op in graph.inputs else [op]
        if op in wanted:
            axes = tuple(range(op.type.rank))
            folds[op] = [builder.add(Reduce(function, axes), op) for function in ("minimum", "maximum")]
    found = interpret(builder.finish([fold for op in tensors for fold in folds[op]]), inputs)
    extremes = np.array([x.item() for x in found], float).reshape(-1, 2)
    for op, pair in zip(tensors, extremes, strict=True):
        if not np.isfinite(pair).all():
            place = op.location or graph.name
            raise ArgumentError(
                f"{place}: {op.type} is not finite on a sample, and no integer can hold that; mend the sample"
            )
    return extremes


def _range(extremes: Array, least_headroom: float) -> TensorRange:
    """From each sample's least values, and its greatest."""
    sides = np.maximum([-extremes[0], extremes[1]], 0)
    furthest = sides.max(axis=1)
    reach = furthest * _BLIND_HEADROOM
    if sides.shape[1] >= _ENOUGH_SAMPLES:
        # Both ends tell of the spread, which a few samples show poorly.
        spread = np.sqrt(sides.var(axis=1, ddof=1).mean())
        reach = np.minimum(furthest + _DEVIATIONS * spread, furthest * _MOST_HEADROOM)
    reach = np.maximum(reach, furthest * least_headroom)
    return TensorRange(-float(reach[0]), float(reach[1]), float(sides.max(axis=0).min()))
