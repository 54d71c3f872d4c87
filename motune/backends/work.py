"""Describes an op as one of the two kinds of *work* that back ends have kernels for: a loop or a matrix product.

The `fuse` pass groups ops into `FusedLoop` and `FusedProduct` ops, each with a body. `work_of` flattens such a body, or
a single op, into a `LoopWork` or a `ProductWork`, so that lowering treats fused and unfused ops alike.
"""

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
    """A straight-line scalar function of one element of each operand: the body of an elementwise loop.

    Each of `steps` is an operator and the numbers of its arguments. Values are numbered with the operands first and the
    steps after them. The last value is the result, so a formula with one operand and no steps is a copy. For the
    operands x, y and z, `x * y + z` has the steps `(multiply, (0, 1))` and `(add, (3, 2))`.
    """

    steps: tuple[tuple[Pointwise, tuple[int, ...]], ...] = ()

    @staticmethod
    def of(operator: Pointwise, operands: int = 1) -> Formula:
        """Returns the formula that applies one operator to all of its operands."""
        return Formula(((operator, tuple(range(operands))),))


#: The formula that squares its operand in float64.
SQUARE = Formula(((Cast(DTYPES["f64"]), (0,)), (Elementwise("multiply"), (1, 1))))


@dataclass(frozen=True)
class LoopWork:
    """An elementwise loop that evaluates `formula` at each index of `shape`, and may `reduce` the values."""

    formula: Formula
    operands: tuple[Op, ...]
    shape: Shape
    reduce: Reduce | None

    @property
    def reducer(self) -> str | None:
        return self.reduce.function if self.reduce else None


@dataclass(frozen=True)
class ProductWork:
    """A matrix product with its fused ops: `addend ± factor · (a @ b)`, or an elementwise epilogue on `a @ b`."""

    #: The `matmul` op itself.
    product: Op
    #: The product's left operand. If that operand is a reshape of sliding windows which the back end reads directly, as
    #: for a convolution, this is the view before the reshape.
    a: Op
    b: Op
    factor: Op | None = None
    addend: Op | None = None
    is_subtracted: bool = False
    #: The epilogue, which runs on each part of the product while the part is in cache. `product` is among the
    #: epilogue's operands.
    then: LoopWork | None = None

    @property
    def a_shape(self) -> Shape:
        """The left operand's shape as the `matmul` sees it, even if `a` is a view of windows."""
        return self.product.operands[0].type.shape

    @property
    def operands(self) -> tuple[Op, ...]:
        others = [x for x in self.then.operands if x is not self.product] if self.then else []
        return (self.a, self.b, *filter(None, [self.factor, self.addend]), *others)


#: What a kernel computes. For an op that is neither a loop nor a product, it is the op itself.
Work = LoopWork | ProductWork | Op


def work_of(op: Op) -> Work:
    """Returns the op as a `LoopWork` or a `ProductWork`, or the op itself if it is neither."""
    match op.operator:
        case Pointwise() | Reduce():
            return _loop([op], {})
        case MatMul():
            return _product([op], {})
        case FusedLoop(body):
            return _loop(body.ops, dict(zip(body.inputs, op.operands, strict=True)))
        case FusedProduct(body, epilogue):
            outer = dict(zip(body.inputs, op.operands, strict=True))
            # The body's first op is the `matmul`. The others are an epilogue, or else apply the factor and the addend.
            work = _product(body.ops[:1] if epilogue else body.ops, outer)
            return replace(work, then=_loop(body.ops[1:], outer)) if epilogue else work
    return op


def _loop(members: Sequence[Op], outer: Mapping[Op, Op]) -> LoopWork:
    """Builds the loop that computes `members`. `outer` maps each input of a fused body to the operand passed to it."""
    # The loop's operands are the values that come from outside `members`, in order of first use.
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
    """Builds the work for `members`: a `matmul`, and the multiplication and the addition that may follow it."""
    a, b = (outer.get(x, x) for x in members[0].operands)
    # This maps "multiply", "add" or "subtract" to the operand which that op takes from outside the body.
    others = {vars(op.operator)["function"]: outer[x] for op in members[1:] for x in op.operands if x in outer}
    addend = others.get("add") or others.get("subtract")
    return ProductWork(members[0], a, b, others.get("multiply"), addend, "subtract" in others)


def total_type(dtype: DType, reducer: str) -> DType:
    """Returns the type of a reduction's accumulator: float64 for a float32 sum, and otherwise `dtype`."""
    return DTYPES["f64"] if reducer == "add" and dtype == DTYPES["f32"] else dtype


def identity(reducer: str, dtype: DType) -> float:
    """Returns the reducer's identity element, which is the initial value of its accumulator."""
    neutral: float | None = FUNCTIONS[reducer].ufunc.identity
    # NumPy gives `maximum` and `minimum` no identity. They start from the type's lowest and highest value.
    return extremes(dtype)[reducer == "minimum"] if neutral is None else neutral
