"""The `simplify` pass: constant folding, common-subexpression and dead-code elimination, and bit-exact identities.

One sweep does it all: `_Simplifier.add` returns the simplest form of an op whose operands are already simplified.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from motune.ir import views
from motune.ir.analysis.constants import constant_value, is_constant, view_chain
from motune.ir.arrays import unbroadcast
from motune.ir.control import Control, map_regions, trimmed
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ops import Broadcast, Cast, Constant, Operator, Part, Pointwise, Slice, Update, View
from motune.ir.sizes import is_symbolic
from motune.ir.types import Array, TensorType, broadcast_shapes
from motune.passes.manager import Context, Pass, register

#: A constant of at most this many bytes is always worth folding, and is compared by value.
SMALL = 256
#: Folding may create this many bytes of larger constants, plus twice the bytes of the graph's existing constants.
ALLOWANCE = 64 << 20


@register
@dataclass(frozen=True)
class Simplify(Pass):
    """Runs `simplify`. The pipeline applies it to each graph that a front end captures, before the user's passes."""

    name = "simplify"
    requires = ("split-complex",)
    supports_named_sizes = True

    def run(self, graph: Graph, context: Context) -> Graph:
        return simplify(graph)


def simplify(graph: Graph) -> Graph:
    """Returns an equivalent, simpler graph with the same inputs, and outputs that correspond one to one."""
    # `trimmed` removes dead ops, and the values that loops and branches carry needlessly.
    return trimmed(_sweep(trimmed(graph)))


def _sweep(graph: Graph) -> Graph:
    """Simplifies each op once, in order, starting with the bodies of loops and branches."""
    graph = map_regions(graph, _sweep)
    constants = [op.operator.value for op in graph.ops if isinstance(op.operator, Constant)]
    stored = sum(unbroadcast(value).nbytes for value in constants)
    return graph.rewrite(_Simplifier(ALLOWANCE + 2 * stored).replace)


class _Simplifier:
    """The rewrite rule for one graph. `allowance` is how many bytes of large constants folding may still create."""

    builder: Builder

    def __init__(self, allowance: int) -> None:
        self.allowance = allowance
        self.seen: dict[Hashable, Op] = {}

    def replace(self, builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op:
        self.builder = builder
        return self.add(op.operator, *operands)

    def add(self, operator: Operator, *operands: Op) -> Op:
        """Returns the simplest op for an operator on these operands. An equal op that was added before is reused."""
        key = _constant_key(operator.value) if isinstance(operator, Constant) else (operator, operands)
        if key not in self.seen:
            simpler = self.reduce(operator, operands) or self.fold(operator, operands)
            self.seen[key] = simpler or self.builder.add(operator, *operands)
        return self.seen[key]

    def reduce(self, operator: Operator, operands: tuple[Op, ...]) -> Op | None:
        """Returns a simpler equivalent by an algebraic identity, or None if none applies."""
        match operator:
            case View():
                return self.view(operator, *operands)
            case Update():
                return self.update(operator, *operands)
            case Cast(dtype) if dtype == operands[0].type.dtype:
                return operands[0]
            case Pointwise():
                return self.sink_broadcasts(operator, operands)
        return None

    def view(self, view: View, x: Op) -> Op | None:
        """Simplifies an identity view, a view of a view, or a slice of just what an update wrote. Else None."""
        if views.is_identity(view, x.type.shape):
            return x
        if isinstance(x.operator, View) and (both := views.compose(x.operator, view)):
            return self.add(both, *x.operands)
        if isinstance(x.operator, Broadcast) and not x.operands[0].type.shape and not isinstance(view, Part):
            return self.add(Broadcast(view.infer(x.type).shape), *x.operands)
        if isinstance(x.operator, Update) and _is_region(view, x.operator, x.operands[1]):
            return x.operands[1]
        return None

    def update(self, update: Update, base: Op, value: Op) -> Op | None:
        """Simplifies an update that overwrites the whole array, or that changes nothing. Otherwise returns None."""
        if views.is_identity(update.region(value.type.shape), base.type.shape):
            return value
        # This is `x[s] = x[s]`.
        puts_back = value.operands == (base,) and _is_region(value.operator, update, value)
        return base if puts_back or value.type.size == 0 else None

    def sink_broadcasts(self, operator: Pointwise, operands: tuple[Op, ...]) -> Op | None:
        """Moves broadcasts from a pointwise op's operands to its result, so that it computes on fewer elements."""
        sources = tuple(x.operands[0] if isinstance(x.operator, Broadcast) else x for x in operands)
        if sources == operands:
            return None
        shape = broadcast_shapes(*(operand.type.shape for operand in operands))
        return self.add(Broadcast(shape), self.add(operator, *sources))

    def fold(self, operator: Operator, operands: tuple[Op, ...]) -> Op | None:
        """Evaluates an op on constant operands to a new constant. It returns None if it cannot, or should not."""
        if not operands or operator.has_effect or isinstance(operator, Broadcast | Control):
            return None
        if not all(map(is_constant, operands)) or is_symbolic(operator):
            return None
        result = operator.infer(*(operand.type for operand in operands))
        if not self.is_worth_folding(operator, operands, result):
            return None
        with np.errstate(all="ignore"):
            value = operator.evaluate(*map(constant_value, operands))
        if result.nbytes > SMALL:
            self.allowance -= result.nbytes
        # The copy keeps a small view from holding a large array alive.
        return self.add(Constant(value.copy() if isinstance(operator, View) else value))

    def is_worth_folding(self, operator: Operator, operands: tuple[Op, ...], result: TensorType) -> bool:
        """Returns whether the folded constant is worth its memory and the time to compute it.

        A large view is not folded, since kernels read it in place. A result that is larger than its sources is not
        folded either, since it is cheaper to compute at run time.
        """
        sources = [unbroadcast(root.operator.evaluate()).nbytes for *_, root in map(view_chain, operands)]
        work = max(operand.type.nbytes for operand in operands)
        if work > max(ALLOWANCE, *sources):
            return False
        # A cast to float64 can grow its operand eightfold.
        growth = 8 if isinstance(operator, Cast) else 1
        limit = 0 if isinstance(operator, View) else min(growth * sum(sources), self.allowance)
        return result.nbytes <= max(SMALL, limit)


def _constant_key(array: Array) -> Hashable:
    """Returns the key by which constants are merged: the value of a small array, and the identity of a large one."""
    return (array.dtype, array.shape, array.tobytes()) if array.nbytes <= SMALL else id(array)


def _is_region(operator: Operator, update: Update, value: Op) -> bool:
    """Whether `operator` is the slice that `update` fills with `value`."""
    region = views.normal_slice(update.starts, value.type.shape, update.steps)
    return isinstance(operator, Slice) and region == views.normal_slice(operator.starts, operator.sizes, operator.steps)
