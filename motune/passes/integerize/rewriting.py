"""Rewrites a float graph into integer-only ops, by the calibrated ranges and the widths that tuning put in its plan.

A value stays a `Fixed` (integers with a scale, offset and clamp still to be applied) while constant factors, biases and
clamps accumulate on it. It is requantised to a `Stored` int8 or int16 tensor only when an operator needs that form. The
operator picks the *peak*, the largest integer that it can take, so that every sum stays within `BOUND`. That is 2³⁰,
which leaves room in an int32 for a bias. A `Grid` is a scale, a zero point and a peak. The *statics* are the values
that depend on no input, such as weights.

If the plan has a *guard*, the graph also checks at run time that its tensors stay within their ranges.
"""

from __future__ import annotations

import functools
import math
from dataclasses import replace

import numpy as np

from motune.errors import ArgumentError
from motune.guard.arguments import MANY
from motune.ir.analysis.sites import execution_ids, sites
from motune.ir.arrays import unbroadcast
from motune.ir.builder import Value
from motune.ir.graph import Graph, Op
from motune.ir.ops import GUARD, Check, Dequantise, Elementwise, MatMul, Quantise, View
from motune.ir.ops.integers import I32, I64
from motune.ir.plan import LEVEL, NARROW, STORAGE, WIDE, Plan
from motune.ir.types import Array
from motune.passes.integerize import fixed
from motune.passes.integerize import rules as kinds
from motune.passes.integerize.fixed import BOUND, Fixed, Grid, IntegerBuilder, Stored
from motune.passes.integerize.rowwise import Normalisation, Softmax
from motune.passes.integerize.subgraphs import Subgraph

_PEAKS = {WIDE: 2**15 - 1, NARROW: 2**7 - 1}
#: The peak of an int16 tensor that indexes a lookup table, which then has 4,096 entries.
_TABLE_PEAK = 2**11 - 1
#: Under the guard, `max(abs(input)) * _SHRINKAGE` must reach the least `max(abs(input))` of any sample. A smaller input
#: would use too few of its integers.
_SHRINKAGE = 2.5


def integerized(graph: Graph, plan: Plan) -> Graph:
    """Returns the integer-only form of a graph.

    Under a guard, it ends with one check that no tensor has saturated, and that no input is far below its range.
    """
    return _Rewriter(graph, plan).run()


def _peaks(graph: Graph, plan: Plan) -> dict[Op, int]:
    """Returns the peak of each op's full width: 127 for int8, or 32,767 for int16.

    A matrix product has the width that the plan gives it. Any other tensor takes the greatest width among the nearest
    products that it is computed from, or if there are none, among the products that it feeds.
    """
    names = plan.of_kind(LEVEL)
    # The width of a tensor that is connected to no product. It is the plan's `STORAGE` choice, if there is one. That
    # choice is for the whole program and not for a site, so its key is "".
    default = plan.of_kind(STORAGE).get("", WIDE if WIDE in names.values() else NARROW)
    peaks = {op: _PEAKS[names.get(site.key, WIDE)] for site in sites(graph) for op in site.executions}
    for op in graph.ops:
        if op not in peaks and (earlier := [peaks[x] for x in op.operands if x in peaks]):
            peaks[op] = max(earlier)
    later: dict[Op, int] = {}
    for op in reversed(graph.ops):
        for operand in op.operands:
            later[operand] = max(later.get(operand, 0), later.get(op, 0), peaks.get(op, 0))
    return {op: peaks.get(op) or later.get(op) or _PEAKS[default] for op in (*graph.inputs, *graph.ops)}


class _Rewriter:
    """Builds the integer graph, by the rule that `rules.py` matched to each op."""

    def __init__(self, graph: Graph, plan: Plan) -> None:
        self.graph, self.rules, self.is_guarded = graph, kinds.rules_of(graph), plan.guard is not None
        # The plan has a list of ranges for each `structure`, a hash of the kinds of op in a graph.
        ranges = next((each.tensors for each in plan.ranges or () if each.structure == self.rules.structure), None)
        if ranges is None or len(ranges) != len(self.rules.tensors):
            raise ArgumentError(
                f"{graph.name} has other operators for these arguments than for any sample that it was calibrated on; "
                "tune it with such a sample, and not only as a held-out one"
            )
        self.ranges = dict(zip(self.rules.tensors, ranges, strict=True))
        self.peaks, self.ids = _peaks(graph, plan), execution_ids(graph)
        self.builder = IntegerBuilder(graph.name, graph.inputs)
        #: The new form of each op. `kept` has the inputs and the non-floats, unchanged. `pending` has the floats that
        #: are not yet requantised. `stores` has the requantised floats, by op and peak.
        self.kept = {op: Value(self.builder, op) for op in graph.inputs}
        self.pending: dict[Op, Fixed] = {}
        self.stores: dict[tuple[Op, int], Stored] = {}
        #: Bool scalars, any of which makes the guard's check fail.
        self.alarms: list[Value] = []

    def run(self) -> Graph:
        graph = self.graph
        for op, rule in self.rules.by_op.items():
            self.builder.location = op.location
            self._visit(op, rule)
        stored = {op: self.stored(op) for op in graph.outputs if op.type.dtype.kind == "f"}
        if self.alarms:
            is_sound = ~functools.reduce(lambda x, y: x | y, self.alarms)
            is_sound.then(Check(GUARD, "a tensor is outside the range that it was calibrated for"))
        real = {op: x.value.then(Dequantise(op.type.dtype, x.grid.scale, x.grid.zero)) for op, x in stored.items()}
        outputs = {op: (real.get(op) or self.non_float(op)).op for op in graph.outputs}
        writes = [(target, outputs[value]) for target, value in graph.writes]
        results = tuple(outputs[op] for op in graph.results)
        # Even an unused input keeps its `quantise` op, since the export of the program's integer part reads the
        # argument's scale and zero point from that op. So the ops count as results while dead code is pruned.
        entries = (op for op in self.builder.ops if isinstance(op.operator, Quantise))
        return replace(self.builder.finish([*results, *entries], writes).pruned(), results=results)

    def _visit(self, op: Op, rule: kinds.Rule) -> None:
        """Translates one op by its rule.

        An op that only moves integers, or looks them up in a table, is left to `_store`, which knows the peak wanted.
        """
        peak = self.peaks[op]
        match rule:
            # An op on integers or bools, which stays as it is.
            case kinds.Kept() if op not in self.kept:
                self.kept[op] = self.non_float(op.operands[0]).then(op.operator, *map(self.non_float, op.operands[1:]))
            # A float input.
            case kinds.Entry():
                self._quantise_input(op, peak)
            # `source * factor + term`, with a constant factor and term.
            case kinds.Affine(source, factor, term):
                x = self.unstored(source)
                # A pending clamp must be applied, by requantising, before the value is scaled.
                self.pending[op] = (self.stored(source).fixed if x.is_clamped else x).affine(factor, term)
            # `clip(source, low, high)`, such as a ReLU.
            case kinds.Clamp(source, low, high):
                self.pending[op] = self.unstored(source).clamped(low, high)
            # An op that only picks elements, here a view of a value that is not yet requantised.
            case kinds.Moved() if isinstance(op.operator, View) and op.operands[0] in self.pending:
                self._view(op, self.pending[op.operands[0]])
            # A matrix product.
            case kinds.Product():
                self.pending[op] = self._product(op, peak)
            # The elementwise product of two tensors, neither of them constant.
            case kinds.Combined() if op.operator == Elementwise("multiply"):
                # Subtracting the zero point can double each operand, and their product must stay within `BOUND`.
                a, b = (self.stored(x, min(self.peaks[x], math.isqrt(BOUND) // 2 - 1)) for x in op.operands)
                self.pending[op] = fixed.multiply(a, b)
            # Their sum or difference.
            case kinds.Combined():
                a, b = map(self.stored, op.operands)
                self.pending[op] = fixed.add(a, b, 1 if op.operator == Elementwise("add") else -1)
            # A sum along axes.
            case kinds.Total():
                count = op.operands[0].type.size // op.type.size
                a = self.stored(op.operands[0], min(peak, BOUND // count - 1))
                self.pending[op] = Fixed(a.value.cast(I32).then(op.operator), a.fixed.scale, a.fixed.offset * count)
            # LayerNorm or RMS norm.
            case Normalisation(source, is_centred, gain, epsilon):
                self.pending[op] = fixed.normalise(self.stored(source), is_centred, epsilon).affine(gain, np.zeros(()))
            # The softmax of `slope * source`, over the entries where the constant `mask` is true.
            case Softmax(source, slope, mask):
                a = self.stored(source, min(self.peaks[source], _TABLE_PEAK))
                self.pending[op] = fixed.softmax(a, slope, _compact(mask))

    def _quantise_input(self, op: Op, peak: int) -> None:
        """Quantises a float input. Under the guard, it adds an alarm for an input far smaller than in the samples."""
        grid = self._grid(op, peak)
        x = self._with_saturation_check(Stored(self.kept[op].then(Quantise(grid.dtype, grid.scale, grid.zero)), grid))
        self.stores[op, peak], self.pending[op] = x, x.fixed
        # The integer magnitude that some element must reach. An input with few elements may be small by chance.
        # `least_peak` is a real number and not a grid's peak: the least `max(abs(input))` of any sample.
        least = math.floor(self.ranges[op].least_peak / _SHRINKAGE / grid.scale)
        if self.is_guarded and op.type.size >= MANY and least:
            self.alarms.append(~(abs(x.minus_zero_point()) >= least).overall("maximum"))

    def _view(self, op: Op, x: Fixed) -> None:
        """Applies a view to a value that is not yet requantised, unless that would enlarge its scale or offset arrays.

        A ReLU after the view can then still fold into the same requantisation.
        """
        shape = op.operands[0].type.shape
        if x.value.shape == shape:
            scale, offset = (unbroadcast(op.operator.evaluate(np.broadcast_to(c, shape))) for c in (x.scale, x.offset))
            if scale.size <= x.scale.size and offset.size <= x.offset.size:
                self.pending[op] = replace(x, value=x.value.then(op.operator), scale=scale, offset=offset)

    def _product(self, op: Op, peak: int) -> Fixed:
        """Translates a matrix product, with operands limited to peaks at which its int32 sums cannot overflow."""
        (a, b), statics = op.operands, self.rules.statics
        assert isinstance(op.operator, MatMul)
        # `balanced` is the magnitude that both operands could have, with K terms per sum, within `BOUND`.
        id, balanced = op.operator.id or self.ids[op], math.isqrt(BOUND // a.type.shape[-1])
        if a in statics or b in statics:
            x, weights = (b, a) if a in statics else (a, b)
            # `dense` scales the weights so that their actual sums fit, whatever peak `x` has. Twice `balanced` leaves
            # them a mean magnitude of up to half of `balanced`, and most weights are well below their largest.
            return fixed.dense(self.stored(x, min(peak, 2 * balanced)), statics[weights], a in statics, peak, id)
        # Neither operand is known, so the worst case must fit. Subtracting a zero point can give `2 * peak + 1`, which
        # must stay within `balanced`.
        left, right = (self.stored(x, min(peak, balanced // 2 - 1)) for x in (a, b))
        return fixed.product(left, right, id)

    def non_float(self, op: Op) -> Value:
        """Returns the new value of an op whose result is an integer or a bool."""
        return self.kept[op] if op in self.kept else self._constant(self.rules.statics[op])

    def _constant(self, array: Array) -> Value:
        return Value(self.builder, self.builder.constant(array))

    def unstored(self, op: Op) -> Fixed:
        """Returns a float op's value as a `Fixed`, without requantising it if that can be avoided."""
        return self.pending.get(op) or self.stored(op).fixed

    def stored(self, op: Op, peak: int = 0) -> Stored:
        """Returns a float op's value quantised with this peak, or for 0 with the op's full width. It is cached."""
        key = op, peak or self.peaks[op]
        if key not in self.stores:
            self.stores[key] = self._store(*key)
        return self.stores[key]

    def _store(self, op: Op, peak: int) -> Stored:
        """Adds the ops that quantise a value with this peak, including any move or table lookup that was put off."""
        if op in self.rules.statics:
            value = self.rules.statics[op]
            grid = Grid.over(float(value.min()), float(value.max()), peak)
            return Stored(self._on_grid(op, grid), grid)
        match self.rules.by_op[op]:
            # A view, a gather, a maximum or a minimum, which works directly on the integers.
            case kinds.Moved():
                x = self.stored(op.operands[0], peak)
                return Stored(x.value.then(op.operator, *map(self.non_float, op.operands[1:])), x.grid)
            # A chain of updates, as from a concatenation, whose pieces all get one grid.
            case kinds.Assembly(source, updates):
                whole = self._on_grid(source, grid := self._grid(op, peak))
                for update in updates:
                    whole = whole.then(update.operator, self._on_grid(update.operands[1], grid))
            # An elementwise function of one tensor, such as GELU, which becomes a lookup table.
            case Subgraph(source) as function:
                x = self.stored(source, min(self.peaks[source], _TABLE_PEAK))
                # The table has the function's value for every integer of `x`, starting at `-peak - 1`.
                table = function(x.grid.values, is_pointwise=True)
                grid = self._grid(op, peak, np.nanmin(table), np.nanmax(table))
                whole = fixed.look_up(grid.nearest(table), x.value.cast(I64) + (x.grid.peak + 1))
            case _:
                whole = self._on_grid(op, grid := self._grid(op, peak, self.pending[op].low, self.pending[op].high))
        return self._with_saturation_check(Stored(whole, grid))

    def _grid(self, op: Op, peak: int, low: float = -math.inf, high: float = math.inf) -> Grid:
        """Returns the scale and zero point that cover an op's calibrated range, cut to the known bounds."""
        return Grid.over(max(self.ranges[op].low, float(low)), min(self.ranges[op].high, float(high)), peak)

    def _on_grid(self, op: Op, grid: Grid) -> Value:
        """Returns a float tensor's integers on this grid."""
        if op in self.rules.statics:
            return self._constant(grid.nearest(_compact(self.rules.statics[op]))).broadcast(op.type.shape)
        return fixed.requantise(self.unstored(op), grid).broadcast(op.type.shape)

    def _with_saturation_check(self, x: Stored) -> Stored:
        """Returns `x`. Under the guard, it first adds an alarm for integers that have saturated."""
        if self.is_guarded:
            # Only a value outside the calibrated range is mapped to the least or the greatest integer.
            low, high = (x.value.apply("equal", rail) for rail in (-x.grid.peak - 1, x.grid.peak))
            self.alarms.append((low | high).overall("maximum"))
        return x


def _compact(x: Array) -> Array:
    """Returns the array with each axis along which it is constant cut to one element."""
    for axis in range(x.ndim):
        first = x.take([0], axis)
        x = first if (x == first).all() else x
    return x
