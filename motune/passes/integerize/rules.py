"""Classifies each op of a float graph by the *rule* with which an integer-only program computes it.

A rule may cover several ops, such as all the ops of a softmax, and then names their input as `source`. `calibration.py`
uses the rules to find the tensors that need a range, and `rewriting.py` to emit the integer ops. *Requantisation* is
the step that rescales, clamps and rounds a wide integer result to int8 or int16. Values that depend on no input, the
*statics*, get no rule.

The rule classes' names are hashed into `Rules.structure`, which is saved with the calibrated ranges, so renaming a
class invalidates saved files.
"""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass

import numpy as np

from motune.errors import ArgumentError
from motune.ir.arrays import is_uniform, unbroadcast
from motune.ir.graph import Graph, Op
from motune.ir.ops import Cast, Check, Elementwise, Input, MatMul, Pointwise, Reduce, Take, Update, View
from motune.ir.types import Array
from motune.passes.integerize.rowwise import Normalisation, Softmax, recognise
from motune.passes.integerize.subgraphs import Statics, Subgraph

#: The most terms in a sum or a dot product. With more, even the coarsest operands could overflow int32.
MAX_DEPTH = 1 << 22
#: The most unsupported ops that an error message lists.
_LISTED = 20


class Kept:
    """An op on integers or bools, which stays as it is."""


class Entry:
    """A float input, which gets quantised."""


class Moved:
    """An op that only picks elements of its first operand, and so works directly on the quantised integers.

    It is a view, a gather, or a reduction to the maximum or the minimum.
    """


class Product:
    """A matrix product."""


class Combined:
    """The elementwise sum, difference or product of two tensors, neither of them constant."""


class Total:
    """A sum along axes."""


@dataclass(frozen=True)
class Affine:
    """`source * factor + term` with constant factor and term, which folds into the next requantisation."""

    source: Op
    factor: Array
    term: Array


@dataclass(frozen=True)
class Clamp:
    """`clip(source, low, high)`, such as a ReLU, which folds into the next requantisation."""

    source: Op
    low: float
    high: float


@dataclass(frozen=True)
class Assembly:
    """A chain of `update` ops on `source`, as from concatenating arrays. All the pieces get one scale."""

    source: Op
    updates: tuple[Op, ...]


#: Three rules are imported. A `Subgraph` is an elementwise function of one tensor, such as GELU, which becomes a lookup
#: table. A `Normalisation` (LayerNorm or RMS norm) and a `Softmax` work along the last axis.
Rule = (
    Kept | Entry | Moved | Product | Combined | Total | Affine | Clamp | Assembly | Subgraph | Normalisation | Softmax
)


@dataclass(frozen=True)
class Rules:
    """The rules of one graph, and its compile-time constant values."""

    #: The rule of each live op, in execution order.
    by_op: dict[Op, Rule]
    statics: Statics

    @property
    def tensors(self) -> list[Op]:
        """The ops that need a calibrated range. A `Moved` op shares its operand's range."""
        return [op for op, rule in self.by_op.items() if not isinstance(rule, Kept | Moved)]

    @property
    def structure(self) -> str:
        """A hash of the rule classes of `tensors`, in order, by which a graph finds its calibrated ranges.

        One program traced with different input shapes usually gives graphs with the same hash. Their tensors correspond
        one to one, so they can share ranges.
        """
        kinds = " ".join(type(self.by_op[op]).__name__ for op in self.tensors)
        return hashlib.sha256(kinds.encode()).hexdigest()[:16]


def rules_of(graph: Graph) -> Rules:
    """Returns a graph's rules, or raises an `ArgumentError` that lists the ops that have no integer form."""
    return _Matcher(graph).run()


class _Matcher:
    """Matches rules from the outputs backwards, so that the ops inside a larger rule need no separate rule."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.statics = graph, Statics(graph)
        #: For each op that is an elementwise function of one tensor: that tensor, and whether it needs a lookup table.
        self.chains: dict[Op, tuple[Op, bool]] = {}
        for op in graph.ops:
            self._extend_chain(op)

    def run(self) -> Rules:
        needed, rules, refused = {*self.graph.outputs, *self.graph.inputs}, dict[Op, Rule](), []
        for op in reversed([*self.graph.inputs, *self.graph.ops]):
            if (op in needed or op.operator.has_effect) and op not in self.statics:
                if rule := self._match(op):
                    rules[op] = rule
                else:
                    refused.append(op)
                # A rule with a `source` covers every op back to that source, so only the source needs a rule.
                needed.update([rule.source] if rule and hasattr(rule, "source") else op.operands)
                needed.update(update.operands[1] for update in (rule.updates if isinstance(rule, Assembly) else ()))
        if refused:
            raise _refusal(self.graph, refused[::-1])
        return Rules(dict(reversed(rules.items())), self.statics)

    def _extend_chain(self, op: Op) -> None:
        """Records the op in `chains` if it is an elementwise function of one float tensor and of uniform constants."""
        if not isinstance(op.operator, Pointwise) or op in self.statics:
            return
        # An operand that is in no chain starts a chain. All operands must come from the same tensor.
        links = [self.chains.get(x, (x, False)) for x in op.operands if x not in self.statics]
        (source, _), constants = links[0], (self.statics[x] for x in op.operands if x in self.statics)
        is_single = all(each is source for each, _ in links) and all(map(is_uniform, constants))
        if is_single and source.type.dtype.kind == "f" and source.type.shape == op.type.shape:
            # A chain needs a table once any of its ops is more than a scaling, a shift or a clamp.
            self.chains[op] = source, any(needs_table for _, needs_table in links) or not self._linear(op)

    def _match(self, op: Op) -> Rule | None:
        """Returns the rule for the op, or None if it has no integer form."""
        operator, is_float = op.operator, op.type.dtype.kind == "f"
        if not is_float:
            is_plain = isinstance(operator, Input | Pointwise | Reduce | View | Take | Update | Check)
            return Kept() if is_plain and all(x.type.dtype.kind != "f" for x in op.operands) else None
        if not op.type.size:
            return None
        source, needs_table = self.chains.get(op, (op, False))
        match operator:
            case Input():
                return Entry()
            case View() | Take() | Reduce("maximum" | "minimum") if self._are_finite(op):
                return Moved()
            case Reduce("add") if 0 < op.operands[0].type.size // op.type.size <= MAX_DEPTH:
                return Total()
            case MatMul() if 0 < op.operands[0].type.shape[-1] <= MAX_DEPTH and self._are_finite(op):
                return Product()
            case Update():
                updates = [op]
                while (
                    isinstance(updates[-1].operands[0].operator, Update) and updates[-1].operands[0] not in self.statics
                ):
                    updates.append(updates[-1].operands[0])
                return Assembly(updates[-1].operands[0], tuple(updates[::-1]))
            # This case comes before the next three, so that one table covers the whole chain, including the last op of
            # `2 * tanh(x)` or of `x * tanh(x)`.
            case _ if needs_table:
                return Subgraph(source, op, self.statics)
            case _ if linear := self._linear(op):
                return linear
            # A softmax or a normalisation ends in a division, a multiplication by a reciprocal, or the `exp` of
            # `x - logsumexp(x)`. `recognise` tests whether the ops that end here compute either function.
            case Elementwise("multiply" | "divide" | "exp") if found := recognise(op, self.statics):
                return found
            case Elementwise("add" | "subtract" | "multiply") if not any(x in self.statics for x in op.operands):
                return Combined()
        return None

    def _are_finite(self, op: Op) -> bool:
        """Returns whether the op's constant operands are all finite."""
        return all(np.isfinite(unbroadcast(self.statics[x])).all() for x in op.operands if x in self.statics)

    def _linear(self, op: Op) -> Affine | Clamp | None:
        """Returns the rule for an op that scales, shifts or clamps one tensor by a constant, and otherwise None."""
        sources = [x for x in op.operands if x not in self.statics]
        if len(sources) != 1 or not op.type.dtype.kind == sources[0].type.dtype.kind == "f":
            return None
        (x,), one, zero = sources, np.ones(()), np.zeros(())
        # `c` is the constant operand, or 0 for an op that has none.
        c = next((unbroadcast(self.statics[other]).astype(float) for other in op.operands if other is not x), zero)
        is_first, is_finite = op.operands[0] is x, bool(np.isfinite(c).all())
        match op.operator:
            case Cast():
                return Affine(x, one, zero)
            case Elementwise("negative"):
                return Affine(x, -one, zero)
            case Elementwise("add") if is_finite:
                return Affine(x, one, c)
            case Elementwise("subtract") if is_finite:
                return Affine(x, one, -c) if is_first else Affine(x, -one, c)
            case Elementwise("multiply") if is_finite:
                return Affine(x, c, zero)
            case Elementwise("divide") if is_first and is_finite and c.all():
                return Affine(x, 1 / c, zero)
            case Elementwise("maximum") if is_uniform(c) and c.flat[0] < math.inf:
                return Clamp(x, float(c.flat[0]), math.inf)
            case Elementwise("minimum") if is_uniform(c) and c.flat[0] > -math.inf:
                return Clamp(x, -math.inf, float(c.flat[0]))
        return None


def _refusal(graph: Graph, ops: list[Op]) -> ArgumentError:
    """Returns the error that lists these unsupported ops, with their source lines."""

    def line(op: Op) -> str:
        name = op.operator.function if isinstance(op.operator, Elementwise) else op.operator.mnemonic
        types = " and ".join(str(x.type) for x in op.operands)
        return f"  {name} of {types}" + (f", at {op.location}" if op.location else "")

    lines = list(dict.fromkeys(map(line, ops)))
    more = [f"  and {len(lines) - _LISTED} more"] if len(lines) > _LISTED else []
    advice = "Move them out of the program, or tune without integer_only; docs/integers.md lists what is covered."
    return ArgumentError(
        "\n".join([f"{graph.name} has operators with no integer form:", *lines[:_LISTED], *more, advice])
    )
