"""Finds the ops that are discontinuous in a float, and estimates the chance that an error changes their outcome.

Such an op is a *decision*: a comparison, a rounding or a sort. An error in its operand either changes nothing, or
*flips* it, so that the result jumps. The chance depends on the *gap* between the float and the nearest boundary, in
standard deviations of the float's error. The guard's error model uses these formulas at run time.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass

from motune.guard.expressions import Expression, Operand
from motune.guard.instruments import Quantity
from motune.ir.analysis.constants import constant_value, is_constant
from motune.ir.builder import replaced
from motune.ir.graph import Graph, Op
from motune.ir.ops import BRANCH, Cast, Check, Elementwise, HostCall
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.types import BOOL

#: A gap of more standard deviations than this is safe.
REACH = 5.0
ROUNDINGS = frozenset(["rint", "floor", "ceil", "trunc"])
#: The position of `axis` among the arguments of each NumPy function that returns sorting indices.
_SORTS = {"numpy.argsort": 1, "numpy.argpartition": 2}

#: A function from a gap in standard deviations to the square root of the chance of a flip.
FlipCurve = Callable[[Expression], Expression]


@dataclass(frozen=True)
class Tie:
    """A decision that an error could flip, with the run-time quantities that describe the risk."""

    op: Op
    #: The variance of the error in the float that decides.
    variance: Quantity
    #: A run-time cell that holds 1. Every error term that these flips cause is multiplied by it, so the derivative with
    #: respect to it is their contribution.
    source: Quantity
    #: The expected number of flips in a call.
    flips: Quantity


def within_reach(gap: Expression) -> Expression:
    """The guard's flip curve: it is 0 beyond `REACH`, and above the Gaussian chance until close to there."""
    nearness = (1 - gap * (1 / REACH)).apply("maximum", 0)
    return nearness * nearness * math.sqrt(0.5)


def long_tailed(gap: Expression) -> Expression:
    """The search's flip curve. It never reaches 0, so `nearest_gap` can tell how far a call was from any flip."""
    return math.sqrt(0.5) / (gap * gap + 1)


def nearest_gap(flips: float) -> float:
    """Inverts `long_tailed`: returns the gap at which a single decision would have this chance of flipping."""
    return math.sqrt(max(math.sqrt(0.5 / flips) - 1, 0)) if flips else math.inf


def flip_amplitude(gap: Expression, variance: Expression, flip_curve: FlipCurve) -> Expression:
    """Returns the square root of each entry's chance of flipping. Here `gap` is in the float's units.

    `variance` is the variance of the float's error. A gap of exactly 0 gives 0, because it is taken to be a maximum
    compared with itself, or a zero that the program stored, and not a near-tie.
    """
    distance = abs(gap)
    return flip_curve(distance * (1 / variance.apply("sqrt"))).where(distance > 0, 0)


def is_decision(op: Op) -> bool:
    """Returns whether the op is pointwise and discontinuous at finite values of a float operand."""
    if not op.operands or op.operands[0].type.dtype.kind != "f":
        return False
    match op.operator:
        case Cast(dtype):
            return dtype.kind != "f"
        case Elementwise(function) if FUNCTIONS[function].is_predicate:
            # No finite error changes `x != x` or `x < inf`.
            return op.operands[0] is not op.operands[1] and not any(map(_is_infinite, op.operands))
        case Elementwise(function):
            return function in (*ROUNDINGS, "sign", "floor_divide", "remainder")
    return False


def gap_and_jump(op: Op, x: Expression, y: Expression | None = None) -> tuple[Expression, Operand]:
    """Returns how far a decision's first operand is from the nearest boundary, and how much the result jumps there."""
    match op.operator, y:
        case Elementwise("floor_divide" | "remainder" as function), Expression() as divisor:
            return x - (x / divisor).apply("rint") * divisor, divisor if function == "remainder" else 1
        # Any other decision with two operands is a comparison.
        case _, Expression() as other:
            return x - other, 1
        case Elementwise("sign"), _:
            return x, 2
        case Elementwise("rint"), _:
            return 0.5 - abs(x - x.apply("rint")), 1
        case Elementwise("floor" | "ceil"), _:
            return x - x.apply("rint"), 1
    # What remains is a cast to bool, whose only boundary is 0, and truncation, whose boundaries are the integers other
    # than 0.
    return x if op.type.dtype == BOOL else abs(x) - abs(x).apply("rint").apply("maximum", 1), 1


def sorted_gaps(call: HostCall, x: Expression) -> Expression | None:
    """Returns, for each index from `argsort` or `argpartition` of `x`, its value's gap to the nearer neighbour.

    It returns None for any other function, and for a sort of the flattened array.
    """
    if call.function not in _SORTS:
        return None
    args, kwargs = json.loads(call.arguments)
    # The axis is given by position, or by keyword, or is the default of -1.
    axis, type = (*args[_SORTS[call.function] :], kwargs.get("axis", -1))[0], x.op.type
    if not isinstance(axis, int) or call.returns[0].shape != type.shape:
        return None
    # This op calls `numpy.sort(x, axis)`.
    sort = HostCall("numpy.sort", json.dumps([[{"operand": 0}, axis], {}]), (type,))
    (ordered,), indices = x.results(sort), range(type.shape[axis])
    gaps = ordered.sliced(axis, indices[1:]) - ordered.sliced(axis, indices[:-1])
    far = x.coerce(math.inf).broadcast(x.shape)
    starts = (replaced((0,) * type.rank, x.axis(axis), start) for start in (0, 1))
    # Each value's gaps to the next and the previous value. They are infinite at the ends, and between equal values.
    above, below = (far.updated(start, gaps.where(gaps > 0, math.inf)) for start in starts)
    return above.apply("minimum", below)


def deciding(graph: Graph) -> set[Op]:
    """Returns the ops whose values reach a decision that an output or a branch depends on."""
    live = {*graph.outputs, *(op for op in graph.ops if isinstance(op.operator, Check) and op.operator.kind == BRANCH)}
    found: set[Op] = set()
    live.update(op for op in graph.ops if op.regions)
    for op in filter(live.__contains__, reversed(graph.ops)):
        live.update(op.operands)
        if op.regions:
            # The first operand of a loop or branch, its condition or trip count, always decides. If the op holds a
            # decision or feeds a decision, every op inside counts, since its value may get there in the next iteration.
            found.update(op.walk() if op in found or any(map(is_decision, op.walk())) else op.operands[:1])
        # A call into NumPy that returns integers or bools, such as `argsort`, is a decision too.
        gives_integers = isinstance(op.operator, HostCall) and any(
            x.dtype.kind not in "fc" for x in op.operator.returns
        )
        if op in found or gives_integers or is_decision(op):
            found.update(op.operands)
    return found


def _is_infinite(op: Op) -> bool:
    return op.type.size == 1 and is_constant(op) and math.isinf(constant_value(op).item())
