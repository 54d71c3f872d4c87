"""The error of pointwise ops, by forward differentiation through each run of them that will be one loop."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from motune.guard.expressions import Expression, Operand
from motune.guard.instruments import UNIT, ZERO, Figure, Instruments
from motune.guard.sizes import Sizes, whole_of
from motune.guard.slopes import SLOPES
from motune.guard.ties import ROUNDINGS, Kernel, Tie, amplitude, gap_and_step, is_decision
from motune.ir.analysis.constants import is_constant
from motune.ir.graph import Graph, Op
from motune.ir.ops import Cast, Constant, Elementwise, Pointwise, Reduce, Select
from motune.ir.types import DTYPES

F32 = DTYPES["f32"]
#: The variance of float32's rounding, relative to a value's square; and that of an underflow.
ROUNDING, UNDERFLOW = 2.0**-48 / 3, 2.0**-298
#: The most ops in a run. With their slopes, they should still fit one loop.
_LONGEST_RUN = 16
_GENTLE = frozenset(["add", "subtract", "multiply", "negative", "maximum", "minimum", "tanh", "erf"])
_CAN_UNDERFLOW = frozenset(["multiply", "divide", "exp", "exp2", "power"])


class Error(NamedTuple):
    """The error that an op brings into a run. Two with equal variances are still independent."""

    op: Op | None
    variance: Figure


#: A value's error, as a sum of independent ones, each times its slope.
Tangent = dict[Error, Operand]


@dataclass(frozen=True)
class Storage:
    """The errors of keeping a float64 program's values in float32, as sources that hold 1."""

    rounding: Figure
    underflow: Figure


class PointwiseErrors:
    """`variances` and `sources` are those of the ops so far. With no `storage`, pointwise ops add no error."""

    def __init__(
        self,
        instruments: Instruments,
        sizes: Sizes,
        variances: dict[Op, Figure],
        sources: dict[Op, int],
        kernel: Kernel,
        storage: Storage | None,
    ) -> None:
        self._instruments, self._sizes, self._variances, self._sources = instruments, sizes, variances, sources
        self._kernel, self._storage, self._inner = kernel, storage, _inner_ops(instruments.graph)
        self._tangents: dict[Op, Tangent] = {}
        self._flips: dict[Op, Tangent] = {}
        #: The ops whose slopes may be far larger in a few entries than in the rest.
        self._steep: set[Op] = set()
        self.ties: list[Tie] = []
        #: Sizes whose overflow would hide an error.
        self.divisors: list[Figure] = []

    def variance(self, op: Op) -> Figure:
        """Of an op that ends its run. The others keep their tangents for it."""
        tangent: Tangent = defaultdict(float)
        if not _is_gentle(op) or any(x in self._steep and x in self._inner for x in op.operands):
            self._steep.add(op)
        for error, slope in self._terms(op):
            if error.variance and slope != 0:
                tangent[error] = tangent[error] + slope
        if op in self._inner:
            self._tangents[op] = tangent
            return ZERO
        instruments = self._instruments
        return instruments.sum(instruments.product(x.variance, self._mean_square(op, tangent[x])) for x in tangent)

    def _mean_square(self, op: Op, slope: Operand) -> Figure:
        if not isinstance(slope, Expression):
            return UNIT * (slope * slope)
        if is_constant(slope.op) or (slope.op is op and op in self._steep):
            return self._sizes[slope.op]
        # Zero times infinity, as at the root of a clipped value, is an overflow only where storage can cause one.
        slope = slope if self._storage else slope.where(slope.apply("equal", slope), 1)
        return self._instruments.tally(op, slope, rough=op not in self._steep)

    def _terms(self, op: Op) -> Iterator[tuple[Error, Operand]]:
        result = self._instruments.expression(op)
        if self._storage and op.type.dtype == F32:
            if isinstance(op.operator, Cast) and op.operands[0].type.dtype.itemsize >= F32.itemsize:
                yield Error(op, self._storage.rounding * ROUNDING), result
            if isinstance(op.operator, Cast) or vars(op.operator).get("function") in _CAN_UNDERFLOW:
                yield Error(None, self._storage.underflow * UNDERFLOW), 1
        tangents = [self._tangent(op, operand) for operand in op.operands]
        if not any(tangents):
            return
        if is_decision(op):
            yield from self._decide(op).items()
        if op.type.dtype.kind != "f":
            # What is not a float has the share of its entries that changed for its variance.
            for operand, tangent in zip(op.operands, tangents, strict=True):
                yield from tangent.items() if operand.type.dtype.kind != "f" else ()
            return
        if _is_below_maximum(op):
            # The largest entry loses its error, unless errors are so large that another entry may take its place.
            for error, slope in tangents[0].items():
                square = self._instruments.product(error.variance, error.variance)
                yield error, result.alike(slope).where(result < 0, 0)
                yield Error(error.op, self._instruments.product(square, square)), slope
            return
        for number, (tangent, slope) in enumerate(zip(tangents, self._slopes(op), strict=True)):
            for error, before in tangent.items():
                rescaled = self._rescaled(op, number, error.variance)
                yield (error, _times(slope, before)) if rescaled is None else (Error(error.op, rescaled), before)

    def _tangent(self, op: Op, operand: Op) -> Tangent:
        if operand in self._inner:
            return self._tangents.get(operand, {})
        if op.type.dtype.kind == "f" and operand.type.size != op.type.size:
            # A mean or a maximum that is folded back into what it came from adds little, and often cancels.
            whole = (self._sources[other] for other in op.operands if other.type.size == op.type.size)
            if any(self._sources[operand] | sources == sources for sources in whole):
                return {}
        return {Error(operand, variance): 1} if (variance := self._variances[operand]) else {}

    def _slopes(self, op: Op) -> tuple[Operand, ...]:
        result, *operands = map(self._instruments.expression, (op, *op.operands))
        match op.operator, [*map(_number, op.operands)]:
            case Cast(), _:
                # Nothing says by how much a changed integer is off.
                return (abs(result).apply("maximum", 1) if op.operands[0].type.dtype.kind in "iu" else 1,)
            case Select(), (_, x, y):
                condition, first, second = operands
                chosen = result.alike(1).where(condition, 0)
                # A filler such as −∞ is there to drop out later, so it does not dilute the other entries' errors.
                return first - second, 1 if y else chosen, 1 if x else 1 - chosen
            case Elementwise("multiply"), (x, y):
                return operands[1] if y is None else y, operands[0] if x is None else x
            case Elementwise("divide"), (_, float(y)) if y:
                return 1 / y, 0
            case Elementwise(function), _:
                return SLOPES[function](result, *operands)
        raise AssertionError(op.operator)

    def _rescaled(self, op: Op, number: int, variance: Figure) -> Figure | None:
        """For an operand that has one factor or divisor for many entries.

        A row's errors go with its magnitude, and a divisor mostly does too. So the mean of the divisors' squares is the
        better guide, and the cheaper.
        """
        if op.operator not in (Elementwise("multiply"), Elementwise("divide")):
            return None
        own, other = op.operands[number], op.operands[1 - number]
        if not other.type.size != own.type.size == op.type.size or _number(other) is not None:
            return None
        if op.operator == Elementwise("multiply"):
            return self._instruments.product(variance, self._sizes[other])
        if number == 1:
            return None
        self.divisors.append(self._sizes[other])
        return self._instruments.quotient(variance, self._sizes[other])

    def _decide(self, op: Op) -> Tangent:
        instruments, (first, *_) = self._instruments, op.operands
        if isinstance(op.operator, Cast) and vars(first.operator).get("function") in ROUNDINGS:
            return self._flips.get(first, {})
        variance = instruments.sum(self._variances[operand] for operand in op.operands)
        gap, step = gap_and_step(op, *map(instruments.expression, op.operands))
        chance = amplitude(gap, instruments.read(variance, after=op.operands), self._kernel)
        self.ties.append(tie := Tie(op, variance, instruments.source(), instruments.tally(op, chance) * op.type.size))
        self._flips[op] = {Error(op, tie.source): chance * step}
        return self._flips[op]


def _is_below_maximum(op: Op) -> bool:
    """Whether it is `x − max(x)`, as in softmax."""
    if op.operator != Elementwise("subtract"):
        return False
    x, peak = op.operands[0], whole_of(op.operands[1])
    return isinstance(peak.operator, Reduce) and peak.operator.function == "maximum" and peak.operands == (x,)


def _is_gentle(op: Op) -> bool:
    if op.operator == Elementwise("exp"):
        return _is_below_maximum(op.operands[0])
    if op.operator == Elementwise("divide"):
        return is_constant(op.operands[1])
    return vars(op.operator).get("function") in _GENTLE and op.type.dtype.kind == "f"


def _times(slope: Operand, before: Operand) -> Operand:
    return 0 if slope == 0 else slope * before


def _number(op: Op) -> float | None:
    return float(op.operator.value.item()) if isinstance(op.operator, Constant) and op.type.size == 1 else None


def _inner_ops(graph: Graph) -> set[Op]:
    """The pointwise ops that only later ops of one run use. A decision starts a run, since it needs variances."""
    runs: dict[Op, set[Op | None]] = defaultdict(set, {output: {None} for output in graph.outputs})
    inner, lengths = set[Op](), Counter[Op]()
    for op in reversed(graph.ops):
        last = next(iter(runs[op])) if len(runs[op]) == 1 else None
        is_pointwise = isinstance(op.operator, Pointwise)
        if is_pointwise and last and last.type.size == op.type.size and lengths[last] < _LONGEST_RUN:
            inner.add(op)
        else:
            last = op
        lengths[last] += 1
        for operand in op.operands:
            runs[operand].add(last if is_pointwise and not is_decision(op) else None)
    return inner
