"""Where a float decides something: a comparison, a rounding or a sort.

An error there changes nothing, or else changes the result by a whole step. What counts is the *gap* between the float
and the edge, in standard deviations of its error.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from dataclasses import dataclass

from motune.guard.expressions import Expression, Operand
from motune.guard.instruments import Figure
from motune.ir.analysis.constants import constant_value, is_constant
from motune.ir.builder import replaced
from motune.ir.graph import Graph, Op
from motune.ir.ops import BRANCH, Cast, Check, Elementwise, HostCall
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.types import BOOL

#: A gap of more standard deviations than this is safe.
REACH = 5.0
ROUNDINGS = frozenset(["rint", "floor", "ceil", "trunc"])
#: The place of `axis` among the arguments of each function that sorts.
_SORTS = {"numpy.argsort": 1, "numpy.argpartition": 2}

#: From a gap in standard deviations, the root of the chance of a flip.
Kernel = Callable[[Expression], Expression]


@dataclass(frozen=True)
class Tie:
    op: Op
    #: Of the float's error.
    variance: Figure
    #: It holds 1, and all the error that flips cause is a multiple of it.
    source: Figure
    #: The expected number of flips in a call.
    flips: Figure


def within_reach(gap: Expression) -> Expression:
    """The guard's kernel. It is above a normal error's up to `REACH`, and 0 from there on."""
    nearness = (1 - gap * (1 / REACH)).apply("maximum", 0)
    return nearness * nearness * math.sqrt(0.5)


def long_tailed(gap: Expression) -> Expression:
    """The search's kernel. It never reaches 0, so `nearest_gap` can tell how far a call was from any flip."""
    return math.sqrt(0.5) / (gap * gap + 1)


def nearest_gap(flips: float) -> float:
    """The one gap to which `long_tailed` gives this chance."""
    return math.sqrt(max(math.sqrt(0.5 / flips) - 1, 0)) if flips else math.inf


def amplitude(gap: Expression, variance: Expression, kernel: Kernel) -> Expression:
    """A gap of exactly 0 is no near-tie: it is a maximum that meets itself, or a zero that was put there."""
    distance = abs(gap)
    return kernel(distance * (1 / variance.apply("sqrt"))).where(distance > 0, 0)


def is_decision(op: Op) -> bool:
    """Whether a pointwise op has steps at finite values of a float."""
    if not op.operands or op.operands[0].type.dtype.kind != "f":
        return False
    match op.operator:
        case Cast(dtype):
            return dtype.kind != "f"
        case Elementwise(function) if FUNCTIONS[function].is_predicate:
            return op.operands[0] is not op.operands[1] and not any(map(_is_infinite, op.operands))
        case Elementwise(function):
            return function in (*ROUNDINGS, "sign", "floor_divide", "remainder")
    return False


def gap_and_step(op: Op, x: Expression, y: Expression | None = None) -> tuple[Expression, Operand]:
    """How far the first operand of a decision is from the nearest edge, and by how much the result changes there."""
    match op.operator, y:
        case Elementwise("floor_divide" | "remainder" as function), Expression() as divisor:
            return x - (x / divisor).apply("rint") * divisor, divisor if function == "remainder" else 1
        case _, Expression() as other:
            return x - other, 1
        case Elementwise("sign"), _:
            return x, 2
        case Elementwise("rint"), _:
            return 0.5 - abs(x - x.apply("rint")), 1
        case Elementwise("floor" | "ceil"), _:
            return x - x.apply("rint"), 1
    # Truncation has no edge at 0.
    return x if op.type.dtype == BOOL else abs(x) - abs(x).apply("rint").apply("maximum", 1), 1


def sorted_gaps(call: HostCall, x: Expression) -> Expression | None:
    """For each index that a sort returns, the gap to the nearer of its neighbours. None for any other function."""
    if call.function not in _SORTS:
        return None
    args, kwargs = json.loads(call.arguments)
    axis, type = (*args[_SORTS[call.function] :], kwargs.get("axis", -1))[0], x.op.type
    if not isinstance(axis, int) or call.returns[0].shape != type.shape:
        return None
    sort = HostCall("numpy.sort", json.dumps([[{"operand": 0}, axis], {}]), (type,))
    (ordered,), indices = x.results(sort), range(type.shape[axis])
    gaps = ordered.sliced(axis, indices[1:]) - ordered.sliced(axis, indices[:-1])
    far = x.alike(math.inf).broadcast(x.shape)
    starts = (replaced((0,) * type.rank, x.axis(axis), start) for start in (0, 1))
    above, below = (far.updated(start, gaps.where(gaps > 0, math.inf)) for start in starts)
    return above.apply("minimum", below)


def deciding(graph: Graph) -> set[Op]:
    """The ops whose values reach a decision that an output or a branch depends on."""
    live = {*graph.outputs, *(op for op in graph.ops if isinstance(op.operator, Check) and op.operator.kind == BRANCH)}
    found: set[Op] = set()
    live.update(op for op in graph.ops if op.regions)
    for op in filter(live.__contains__, reversed(graph.ops)):
        live.update(op.operands)
        if op.regions:
            # Its first operand is a decision, and any of its ops may lead to one in this turn or the next.
            found.update(op.walk() if op in found or any(map(is_decision, op.walk())) else op.operands[:1])
        gives_integers = isinstance(op.operator, HostCall) and any(
            x.dtype.kind not in "fc" for x in op.operator.returns
        )
        if op in found or gives_integers or is_decision(op):
            found.update(op.operands)
    return found


def _is_infinite(op: Op) -> bool:
    return op.type.size == 1 and is_constant(op) and math.isinf(constant_value(op).item())
