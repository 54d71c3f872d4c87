"""Reads an op, or the region of a fused op, as the loop or the product that a back end has kernels for."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from motune.ir.graph import Op
from motune.ir.ops import Cast, Elementwise, MatMul, Pointwise, Reduce
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.regions import FusedLoop, FusedProduct
from motune.ir.types import DTYPES, DType, Shape, extremes


@dataclass(frozen=True)
class Formula:
    """A straight-line function of one element of each operand.

    Values are numbered with the operands first and the steps after them. The last one is the result.
    """

    steps: tuple[tuple[Pointwise, tuple[int, ...]], ...] = ()

    @staticmethod
    def of(operator: Pointwise, operands: int = 1) -> Formula:
        """One step, on all the operands."""
        return Formula(((operator, tuple(range(operands))),))


#: The square of its operand, in float64.
SQUARE = Formula(((Cast(DTYPES["f64"]), (0,)), (Elementwise("multiply"), (1, 1))))


@dataclass(frozen=True)
class LoopWork:
    """What a loop computes at each index: its result, or the value that it reduces."""

    formula: Formula
    operands: tuple[Op, ...]
    shape: Shape
    reduce: Reduce | None

    @property
    def reducer(self) -> str | None:
        return self.reduce.function if self.reduce else None


@dataclass(frozen=True)
class ProductWork:
    """`addend ± factor · (a @ b)`, or a loop on `a @ b`."""

    product: Op
    #: The product's left operand or, for a back end that asks for it, what that is a reshape of.
    a: Op
    b: Op
    factor: Op | None = None
    addend: Op | None = None
    is_subtracted: bool = False
    #: It runs on each part of the product while that is in cache. The product is one of its operands.
    then: LoopWork | None = None

    @property
    def a_shape(self) -> Shape:
        return self.product.operands[0].type.shape

    @property
    def operands(self) -> tuple[Op, ...]:
        others = [x for x in self.then.operands if x is not self.product] if self.then else []
        return (self.a, self.b, *filter(None, [self.factor, self.addend]), *others)


#: Any op that is neither a loop nor a product stands for itself.
Work = LoopWork | ProductWork | Op


def work_of(op: Op) -> Work:
    match op.operator:
        case Pointwise() | Reduce():
            return _loop([op], {})
        case MatMul():
            return _product([op], {})
        case FusedLoop(body):
            return _loop(body.ops, dict(zip(body.inputs, op.operands, strict=True)))
        case FusedProduct(body, epilogue):
            outer = dict(zip(body.inputs, op.operands, strict=True))
            work = _product(body.ops[:1] if epilogue else body.ops, outer)
            return replace(work, then=_loop(body.ops[1:], outer)) if epilogue else work
    return op


def _loop(members: Sequence[Op], outer: Mapping[Op, Op]) -> LoopWork:
    """`outer` gives the operand that each input of a region stands for."""
    read = dict.fromkeys(operand for op in members for operand in op.operands if operand not in members)
    number, last = {op: index for index, op in enumerate((*read, *members))}, members[-1]
    steps = tuple(
        (op.operator, tuple(number[operand] for operand in op.operands))
        for op in members
        if isinstance(op.operator, Pointwise)
    )
    reduce = last.operator if isinstance(last.operator, Reduce) else None
    shape = (last.operands[0] if reduce else last).type.shape
    return LoopWork(Formula(steps), tuple(outer.get(x, x) for x in read), shape, reduce)


def _product(members: Sequence[Op], outer: Mapping[Op, Op]) -> ProductWork:
    a, b = (outer.get(x, x) for x in members[0].operands)
    others = {vars(op.operator)["function"]: outer[x] for op in members[1:] for x in op.operands if x in outer}
    addend = others.get("add") or others.get("subtract")
    return ProductWork(members[0], a, b, others.get("multiply"), addend, "subtract" in others)


def total_type(dtype: DType, reducer: str) -> DType:
    """The type in which a reduction keeps its running total."""
    return DTYPES["f64"] if reducer == "add" and dtype == DTYPES["f32"] else dtype


def identity(reducer: str, dtype: DType) -> float:
    """The total of no elements."""
    neutral: float | None = FUNCTIONS[reducer].ufunc.identity
    return extremes(dtype)[reducer == "minimum"] if neutral is None else neutral
