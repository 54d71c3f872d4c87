"""Propagates the guard's error estimates through pointwise ops, by forward-mode differentiation.

`ErrorModel` calls this for each pointwise op. The ops are grouped into *chains* that will fuse into one loop. Within a
chain, each value carries a *slope* (a derivative) with respect to each independent error that enters the chain. At the
chain's last op, the mean squares of the slopes are *tallied*, that is, summed at run time inside the same loop. Each
mean square then multiplies the variance of its error. A variance is a `Quantity`, a run-time scalar that is falsy if it
is known to be 0.

A *decision* is an op that is discontinuous in a float, such as a comparison or a rounding. It *flips* if an error
changes its outcome, and a `Tie` records the risk of that.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from motune.guard.expressions import Expression, Operand
from motune.guard.instruments import UNIT, ZERO, Instruments, Quantity
from motune.guard.sizes import Sizes, base_of
from motune.guard.slopes import SLOPES
from motune.guard.ties import ROUNDINGS, FlipCurve, Tie, flip_amplitude, gap_and_jump, is_decision
from motune.ir.analysis.constants import is_constant
from motune.ir.graph import Graph, Op
from motune.ir.ops import Cast, Constant, Elementwise, Pointwise, Reduce, Select
from motune.ir.types import DTYPES

F32 = DTYPES["f32"]
#: The variance of float32's rounding error, relative to the value's square, and the absolute variance of an underflow.
ROUNDING, UNDERFLOW = 2.0**-48 / 3, 2.0**-298
#: The most ops in a chain. Together with their slopes, they should still fit one fused loop.
_LONGEST_CHAIN = 16
#: The functions whose slopes vary little enough between entries to be tallied on a sample of the rows.
_MILD_FUNCTIONS = frozenset(["add", "subtract", "multiply", "negative", "maximum", "minimum", "tanh", "erf"])
#: The functions that can turn ordinary float32 values into a value too small for float32.
_CAN_UNDERFLOW = frozenset(["multiply", "divide", "exp", "exp2", "power"])


class Error(NamedTuple):
    """One independent error that enters a chain. `op` is its origin, and tells apart errors of equal variance."""

    op: Op | None
    variance: Quantity


#: A value's error as a linear combination: the slope with respect to each independent error.
Tangent = dict[Error, Operand]


@dataclass(frozen=True)
class Storage:
    """The two error sources that come from keeping a float64 program's values in float32.

    Each is a run-time scalar that holds 1 and multiplies all error terms of its kind. The derivative with respect to
    that scalar is then the source's contribution, which the guard uses to explain a failure.
    """

    rounding: Quantity
    underflow: Quantity


class PointwiseErrors:
    """Computes the error variances of one graph's pointwise ops, which must be visited in order.

    The caller keeps `variances` and `sources` (bit masks of the error sources behind each value) filled for all earlier
    ops. Without `storage`, pointwise ops pass errors on but add no rounding error themselves.
    """

    def __init__(
        self,
        instruments: Instruments,
        sizes: Sizes,
        variances: dict[Op, Quantity],
        sources: dict[Op, int],
        flip_curve: FlipCurve,
        storage: Storage | None,
    ) -> None:
        self._instruments, self._sizes, self._variances, self._sources = instruments, sizes, variances, sources
        self._flip_curve, self._storage, self._inner = flip_curve, storage, _inner_ops(instruments.graph)
        self._tangents: dict[Op, Tangent] = {}
        #: For each decision, the error that its flips cause.
        self._flips: dict[Op, Tangent] = {}
        #: The ops whose slopes may be far larger in a few entries than in the rest.
        self._steep: set[Op] = set()
        self.ties: list[Tie] = []
        #: The mean squares by which variances are divided. An overflow in one would hide an error.
        self.divisors: list[Quantity] = []

    def variance(self, op: Op) -> Quantity:
        """Returns the error variance of an op that ends its chain.

        For an op inside a chain, it records the tangent for the later ops and returns 0.
        """
        tangent: Tangent = defaultdict(float)
        if not _has_mild_slope(op) or any(x in self._steep and x in self._inner for x in op.operands):
            self._steep.add(op)
        for error, slope in self._terms(op):
            if error.variance and slope != 0:
                tangent[error] = tangent[error] + slope
        if op in self._inner:
            self._tangents[op] = tangent
            return ZERO
        instruments = self._instruments
        return instruments.sum(instruments.product(x.variance, self._mean_square(op, tangent[x])) for x in tangent)

    def _mean_square(self, op: Op, slope: Operand) -> Quantity:
        """Returns the mean square of one of `op`'s slopes. It adds a tally only if there is no cheaper way."""
        if not isinstance(slope, Expression):
            return UNIT * (slope * slope)
        # A slope that is a constant, or the op's result as for `exp`, shares that value's measurement.
        if is_constant(slope.op) or (slope.op is op and op in self._steep):
            return self._sizes[slope.op]
        # A NaN slope comes from zero times infinity, as in `sqrt(maximum(x, 0))`, and counts as 1. Under float32
        # storage a NaN may mean an overflow, so it is kept.
        slope = slope if self._storage else slope.where(slope.apply("equal", slope), 1)
        return self._instruments.tally(op, slope, rough=op not in self._steep)

    def _terms(self, op: Op) -> Iterator[tuple[Error, Operand]]:
        """Yields the terms of an op's tangent as (error, slope) pairs. One error may occur in several terms."""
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
            yield from self._decision_tangent(op).items()
        if op.type.dtype.kind != "f":
            # The variance of a non-float is the share of its entries that changed, which passes on as it is.
            for operand, tangent in zip(op.operands, tangents, strict=True):
                yield from tangent.items() if operand.type.dtype.kind != "f" else ()
            return
        if _subtracts_maximum(op):
            # In `x - max(x)`, the largest entry is exactly 0 and loses its error, unless errors are so large that
            # another entry may take its place. The second term covers that case: it has the fourth power of the
            # variance, so it is negligible until the variance nears 1.
            for error, slope in tangents[0].items():
                square = self._instruments.product(error.variance, error.variance)
                yield error, result.coerce(slope).where(result < 0, 0)
                yield Error(error.op, self._instruments.product(square, square)), slope
            return
        for number, (tangent, slope) in enumerate(zip(tangents, self._slopes(op), strict=True)):
            for error, before in tangent.items():
                rescaled = self._rescaled(op, number, error.variance)
                yield (error, _times(slope, before)) if rescaled is None else (Error(error.op, rescaled), before)

    def _tangent(self, op: Op, operand: Op) -> Tangent:
        """Returns the tangent of one operand of `op`. An operand from outside the chain is a new independent error."""
        if operand in self._inner:
            return self._tangents.get(operand, {})
        if op.type.dtype.kind == "f" and operand.type.size != op.type.size:
            # A broadcast operand is ignored if a full-size operand has all of its error sources, as in `x - mean(x)`.
            # Such a mean or maximum adds little error, and often cancels some.
            whole = (self._sources[other] for other in op.operands if other.type.size == op.type.size)
            if any(self._sources[operand] | sources == sources for sources in whole):
                return {}
        return {Error(operand, variance): 1} if (variance := self._variances[operand]) else {}

    def _slopes(self, op: Op) -> tuple[Operand, ...]:
        """Returns the partial derivative of an op with respect to each operand."""
        result, *operands = map(self._instruments.expression, (op, *op.operands))
        # The list has the value of each operand that is a scalar constant, and None for any other.
        match op.operator, [*map(_scalar_constant, op.operands)]:
            case Cast(), _:
                # It is unknown by how much a changed integer is off, so its magnitude stands in, or at least 1.
                return (abs(result).apply("maximum", 1) if op.operands[0].type.dtype.kind in "iu" else 1,)
            case Select(), (_, x, y):
                condition, first, second = operands
                chosen = result.coerce(1).where(condition, 0)
                # If one choice is a non-zero constant, as in `where(mask, x, -inf)`, the other gets the slope 1
                # everywhere. Such a filler drops out later, so it must not dilute the other entries' errors.
                return first - second, 1 if y else chosen, 1 if x else 1 - chosen
            case Elementwise("multiply"), (x, y):
                return operands[1] if y is None else y, operands[0] if x is None else x
            case Elementwise("divide"), (_, float(y)) if y:
                return 1 / y, 0
            case Elementwise(function), _:
                return SLOPES[function](result, *operands)
        raise AssertionError(op.operator)

    def _rescaled(self, op: Op, number: int, variance: Quantity) -> Quantity | None:
        """Returns the variance of operand `number` after it is multiplied or divided by a broadcast array, else None.

        The variance is scaled by that array's mean square, and no slope is tallied. In `x / norm(x)`, a row's errors
        and its divisor both grow with the row's magnitude, so this estimate is better than a tally, as well as cheaper.
        """
        if op.operator not in (Elementwise("multiply"), Elementwise("divide")):
            return None
        own, other = op.operands[number], op.operands[1 - number]
        # Operand `number` must have the result's full size, and the other must be broadcast and no scalar constant.
        if not other.type.size != own.type.size == op.type.size or _scalar_constant(other) is not None:
            return None
        if op.operator == Elementwise("multiply"):
            return self._instruments.product(variance, self._sizes[other])
        if number == 1:
            return None
        self.divisors.append(self._sizes[other])
        return self._instruments.quotient(variance, self._sizes[other])

    def _decision_tangent(self, op: Op) -> Tangent:
        """Returns the error that a decision's flips cause, and records the decision in `ties`."""
        instruments, (first, *_) = self._instruments, op.operands
        # In `rint(x).astype(int)`, the cast flips exactly when the rounding does.
        if isinstance(op.operator, Cast) and vars(first.operator).get("function") in ROUNDINGS:
            return self._flips.get(first, {})
        variance = instruments.sum(self._variances[operand] for operand in op.operands)
        gap, jump = gap_and_jump(op, *map(instruments.expression, op.operands))
        # `gap` is the distance to the boundary, and `jump` the change in the result there. `chance` is the square root
        # of the probability of a flip, so its squares add up to the expected number of flips.
        chance = flip_amplitude(gap, instruments.read(variance, after=op.operands), self._flip_curve)
        self.ties.append(tie := Tie(op, variance, instruments.source(), instruments.tally(op, chance) * op.type.size))
        self._flips[op] = {Error(op, tie.source): chance * jump}
        return self._flips[op]


def _subtracts_maximum(op: Op) -> bool:
    """Returns whether the op is `x − max(x)`, as in softmax."""
    if op.operator != Elementwise("subtract"):
        return False
    x, peak = op.operands[0], base_of(op.operands[1])
    return isinstance(peak.operator, Reduce) and peak.operator.function == "maximum" and peak.operands == (x,)


def _has_mild_slope(op: Op) -> bool:
    """Returns whether an op's slope is unlikely to be far larger in a few entries than in the rest."""
    if op.operator == Elementwise("exp"):
        return _subtracts_maximum(op.operands[0])
    if op.operator == Elementwise("divide"):
        return is_constant(op.operands[1])
    return vars(op.operator).get("function") in _MILD_FUNCTIONS and op.type.dtype.kind == "f"


def _times(slope: Operand, before: Operand) -> Operand:
    return 0 if slope == 0 else slope * before


def _scalar_constant(op: Op) -> float | None:
    return float(op.operator.value.item()) if isinstance(op.operator, Constant) and op.type.size == 1 else None


def _inner_ops(graph: Graph) -> set[Op]:
    """Returns the pointwise ops that are inside a chain: all their users are later ops of the same chain.

    A decision starts a new chain, since it needs the finished variances of its operands.
    """
    # For each value, the last ops of the chains that use it. None stands for a user that needs a finished variance.
    chains: dict[Op, set[Op | None]] = defaultdict(set, {output: {None} for output in graph.outputs})
    inner, lengths = set[Op](), Counter[Op]()
    for op in reversed(graph.ops):
        last = next(iter(chains[op])) if len(chains[op]) == 1 else None
        is_pointwise = isinstance(op.operator, Pointwise)
        if is_pointwise and last and last.type.size == op.type.size and lengths[last] < _LONGEST_CHAIN:
            inner.add(op)
        else:
            last = op
        lengths[last] += 1
        for operand in op.operands:
            chains[operand].add(last if is_pointwise and not is_decision(op) else None)
    return inner
