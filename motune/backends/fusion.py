"""Fuses pointwise operators into the loop that consumes them, so that their values never reach memory.

An operator joins a loop when nothing outside that loop uses it and it has the loop's own shape. So no value is
computed twice, whether for two users or under a broadcast.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from motune.ir.graph import Graph, Op
from motune.ir.operators import Pointwise, Reduce, Update
from motune.ir.types import Shape

#: A Python loop can unroll into any number of pointwise operators; this keeps each kernel quick to compile.
MAX_FUSED = 32


@dataclass(frozen=True)
class Formula:
    """A straight-line function of one element of each operand.

    Values are numbered with the operands first and the steps after them. The last one is the result.
    """

    steps: tuple[tuple[Pointwise, tuple[int, ...]], ...] = ()


@dataclass(frozen=True)
class Fused:
    """What a loop computes at each index: its result, or the value that it reduces or writes."""

    formula: Formula
    operands: tuple[Op, ...]
    shape: Shape


def fuse(graph: Graph) -> dict[Op, Fused | None]:
    """The ops that remain, in order. Those that are the root of a loop come with what it computes."""
    roots_using: dict[Op, set[Op | None]] = defaultdict(set, {output: {None} for output in graph.outputs})
    members: dict[Op, list[Op]] = {}
    remaining = []
    for op in reversed(graph.ops):
        if not (roots := roots_using[op]):
            continue
        root = next(iter(roots))
        if len(roots) == 1 and root in members and _can_join(op, root, len(members[root])):
            members[root].append(op)
        else:
            root = op
            remaining.append(op)
            if isinstance(op.operator, Pointwise | Reduce | Update):
                members[op] = [op] if isinstance(op.operator, Pointwise) else []
        for operand in op.operands:
            roots_using[operand].add(root)
        if isinstance(op.operator, Update):
            roots_using[op.operands[0]].add(None)
    return {op: _fused(op, members[op][::-1]) if op in members else None for op in reversed(remaining)}


def _element(root: Op) -> Op:
    return root if isinstance(root.operator, Pointwise) else root.operands[-1]


def _can_join(op: Op, root: Op, size: int) -> bool:
    # Broadcasting can add or stretch axes, so an equal size means that no element is repeated.
    return isinstance(op.operator, Pointwise) and op.type.size == _element(root).type.size and size < MAX_FUSED


def _fused(root: Op, members: list[Op]) -> Fused:
    read = dict.fromkeys(operand for op in members for operand in op.operands if operand not in members)
    operands = tuple(read) or (_element(root),)
    number = {op: index for index, op in enumerate((*operands, *members))}
    steps = tuple(
        (op.operator, tuple(number[operand] for operand in op.operands))
        for op in members
        if isinstance(op.operator, Pointwise)
    )
    return Fused(Formula(steps), operands, _element(root).type.shape)
