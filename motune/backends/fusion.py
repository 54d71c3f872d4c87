"""Groups operators so that their values never reach memory.

A pointwise operator joins a loop when nothing outside that loop uses it and it has the loop's own size. So no value
is computed twice, whether for two users or under a broadcast. A product takes in a scalar factor of its result,
and either the addition or the loop that follows it. A factor of an operand stays where it is, since it may be there to
keep the product in range.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from motune.ir.graph import Graph, Op
from motune.ir.ledger import Cell
from motune.ir.operators import Cast, Constant, Elementwise, MatMul, Pointwise, Reduce, View
from motune.ir.sites import is_low_bit
from motune.ir.types import DTYPES, Shape

#: A Python loop can unroll into any number of pointwise operators; this keeps each kernel quick to compile.
MAX_FUSED = 32


@dataclass(frozen=True)
class Formula:
    """A straight-line function of one element of each operand.

    Values are numbered with the operands first and the steps after them. The last one is the result.
    """

    steps: tuple[tuple[Pointwise, tuple[int, ...]], ...] = ()


#: The square of its operand, in float64.
SQUARE = Formula(((Cast(DTYPES["f64"]), (0,)), (Elementwise("multiply"), (1, 1))))


@dataclass(frozen=True)
class FusedLoop:
    """What a loop computes at each index: its result, or the value that it reduces."""

    formula: Formula
    operands: tuple[Op, ...]
    shape: Shape


@dataclass(frozen=True)
class FusedProduct:
    """`addend ± factor · (a @ b)`, or a loop on `factor · (a @ b)`."""

    product: Op
    a: Op
    b: Op
    factor: Op | None = None
    addend: Op | None = None
    is_subtracted: bool = False
    #: It runs on each part of the product while that is in cache. The product is one of its operands.
    then: FusedLoop | None = None

    @property
    def operands(self) -> tuple[Op, ...]:
        others = [x for x in self.then.operands if x is not self.product] if self.then else []
        return (self.a, self.b, *filter(None, [self.factor, self.addend]), *others)


#: What runs in an op's place. Any op outside a group runs as it is.
Work = FusedLoop | FusedProduct | Op


def fuse(graph: Graph) -> dict[Op, Work]:
    """The ops that remain, in order."""
    matcher = _ProductMatcher(graph)
    roots_using: dict[Op, set[Op | None]] = defaultdict(set, {output: {None} for output in graph.outputs})
    loops: dict[Op, list[Op]] = {}
    remaining: dict[Op, Work] = {}
    for op in reversed(graph.ops):
        if not (roots := roots_using[op]) and not op.operator.has_effect:
            continue
        root = next(iter(roots), None)
        if len(roots) == 1 and root in loops and _can_join(op, root, len(loops[root])):
            loops[root].append(op)
            operands = op.operands
        else:
            root = op
            work: Work = matcher.match(op) or op
            remaining[op] = work
            operands = work.operands
            if work is op and isinstance(op.operator, Pointwise | Reduce):
                loops[op] = [op] if isinstance(op.operator, Pointwise) else []
        for operand in operands:
            roots_using[operand].add(root)

    program: dict[Op, Work] = {}
    latest: Op | None = None
    for op, work in reversed(remaining.items()):
        program[op] = work = _loop(op, loops[op][::-1]) if op in loops else work
        # Only the latest product can move to its loop: an earlier one would keep its operands alive for longer.
        if latest and roots_using[latest] == {op} and isinstance(op.operator, Pointwise) and op.type == latest.type:
            product = program[latest]
            if isinstance(work, FusedLoop) and isinstance(product, FusedProduct):
                program[op] = replace(product, then=work)
                del program[latest]
        if not isinstance(op.operator, View | Constant | Cell):
            latest = op if _is_matrix_product(op) else None
    return program


def _element(root: Op) -> Op:
    return root if isinstance(root.operator, Pointwise) else root.operands[0]


def _can_join(op: Op, root: Op, size: int) -> bool:
    # Broadcasting can add or stretch axes, so an equal size means that no element is repeated.
    return isinstance(op.operator, Pointwise) and op.type.size == _element(root).type.size and size < MAX_FUSED


def _loop(root: Op, members: list[Op]) -> FusedLoop:
    read = dict.fromkeys(operand for op in members for operand in op.operands if operand not in members)
    operands = tuple(read) or (_element(root),)
    number = {op: index for index, op in enumerate((*operands, *members))}
    steps = tuple(
        (op.operator, tuple(number[operand] for operand in op.operands))
        for op in members
        if isinstance(op.operator, Pointwise)
    )
    return FusedLoop(Formula(steps), operands, _element(root).type.shape)


class _ProductMatcher:
    def __init__(self, graph: Graph) -> None:
        self._uses = Counter([*(operand for op in graph.ops for operand in op.operands), *graph.outputs])

    def match(self, root: Op) -> FusedProduct | None:
        if isinstance(root.operator, MatMul) and not _is_matrix_product(root):
            return FusedProduct(root, root.operands[0], root.operands[1])
        if root.operator not in (Elementwise("add"), Elementwise("subtract")):
            return self._term(root)
        is_subtracted = root.operator == Elementwise("subtract")
        for addend, term in [root.operands] if is_subtracted else [root.operands, root.operands[::-1]]:
            if addend.type == term.type and self._uses[term] == 1 and (fused := self._term(term)):
                return replace(fused, addend=addend, is_subtracted=is_subtracted)
        return None

    def _term(self, op: Op) -> FusedProduct | None:
        """A product, or a scalar times one."""
        product, factor = _scaled(op)
        if not _is_matrix_product(product) or (factor and self._uses[product] > 1):
            return None
        return FusedProduct(product, product.operands[0], product.operands[1], factor)


def _is_matrix_product(op: Op) -> bool:
    """Whether it is a float product with no vector and no empty operand, and has a kernel with an epilogue."""
    is_product = isinstance(op.operator, MatMul) and op.type.dtype.kind == "f" and not is_low_bit(op)
    return is_product and min(op.type.shape[-2:]) > 1 and all(operand.type.size for operand in op.operands)


def _scaled(op: Op) -> tuple[Op, Op | None]:
    """The op as a value and the scalar that multiplies it, if there is one."""
    if op.operator == Elementwise("multiply"):
        for value, factor in (op.operands, op.operands[::-1]):
            if factor.type.rank == 0:
                return value, factor
    return op, None
