"""Plans a matrix product C = A @ B on the GPU: its cuBLASLt calls, and the kernels before and after them.

The product's *level* is the precision that it runs at. At a level below the program's dtype, each row of A and each
column of B is scaled and rounded. If the product is *guarded*, its error is measured at run time from *sketches*: sums,
with random signs, of *strips* of neighbouring rows or columns. The ops that are fused with a product, if any, are
either `addend ± factor · (A @ B)` or an elementwise *epilogue* (`work.then`).

A product that needs no scales and no sketch is usually one call, in which cuBLASLt also applies the factor (`alpha`),
the addend (`beta`), or an epilogue that only adds a bias row. Any other product has these launches:

    sketch+convert    for each operand that is not prepared yet: sums its strips, and scales and rounds it
    gemm
    loop+sketch       multiplies by the scales, applies the ops fused with the product, and sums C's strips
    sketches+compare  computes the product's error, and adds it to the ledger, the guard's accumulators

cuBLASLt could apply the scales of only one operand, so the last loop applies both.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from motune.backends.cuda.kernels import VECTOR_BYTES
from motune.backends.cuda.operands import Operand, Operands
from motune.backends.cuda.steps import Gemm, layout_of, stacked
from motune.backends.cuda.strips import Rounding
from motune.backends.cuda.sweeps import Draft, Sweep
from motune.backends.cuda.verdict import Ledger
from motune.backends.tensors import Tensor, fold_batch
from motune.backends.work import Formula, ProductWork
from motune.backends.writer import Writer
from motune.ir.graph import Op
from motune.ir.ops import Cast, Elementwise, MatMul, Pointwise, Slice
from motune.ir.types import TensorType
from motune.levels import TensorLevel

#: The most matrices that one call of cuBLASLt takes.
_MOST_MATRICES = 65535
_ADD, _SUBTRACT, _MULTIPLY = map(Elementwise, ("add", "subtract", "multiply"))
#: The epilogues that only add two operands, in either order. cuBLASLt may be able to apply such an epilogue as a bias.
_SUMS = Formula.of(_ADD, 2), Formula(((_ADD, (1, 0)),))


@dataclass(frozen=True)
class Product:
    """Plans the steps of one product. They are all charged to the `matmul`, so a profile shows a level's whole cost."""

    out: Writer[Draft]
    operands: Operands
    ledger: Ledger
    work: ProductWork
    level: TensorLevel

    def plan(self, c: Tensor, tensors: Mapping[Op, Tensor]) -> None:
        """Emits the steps that compute the product, with its fused ops, into `c`.

        `tensors` maps the work's operands to their tensors. `c` overlaps none of them, except that it may be the
        addend.
        """
        work, batch = self.work, c.shape[:-2]
        a, b = (tensors[x].broadcast((*batch, *x.type.shape[-2:])) for x in (work.a, work.b))
        # `others` has the operands of the fused ops: the factor, the addend, or the epilogue's inputs.
        others = {x: tensors[x].broadcast(c.shape) for x in work.operands[2:]}
        if folded := fold_batch(b, a, c, *others.values()):
            b, a, c, *rest = folded
            others = dict(zip(others, rest, strict=True))
        product = work.product.operator
        assert isinstance(product, MatMul)
        # A product is guarded if it has limits on its error, or a ledger cell in which to report the error.
        is_guarded, is_scaled = bool(product.limits) or product.cell >= 0, self.level.rounding.is_scaled(c.dtype)
        if not (is_guarded or is_scaled) and _is_writable(c) and (alpha := self._alpha(others)):
            self._in_one_call(c, a, b, alpha, others)
            return

        formula, prepared = _FormulaBuilder(), list[Operand]()
        for side, lines in enumerate((a, b.mT) if is_scaled or is_guarded else ()):
            rounding = self._rounding(lines, side) if is_scaled else None
            prepared.append(self.operands.prepare(work.product, lines, rounding, side if is_guarded else None))
        if is_scaled:
            value = self._scaled(formula, c, *prepared)
        else:
            self._multiply(Gemm(sums := Tensor.allocate(c.type), a, b, c.dtype))
            value = formula.operand(sums)
        self._fused(formula, value, others)
        sweep = formula.sweep(c)
        if is_guarded:
            self._guard(sweep, formula.number(value), *prepared)
        else:
            self.out.emit(work.product, [sweep])

    def _in_one_call(self, c: Tensor, a: Tensor, b: Tensor, alpha: float, others: Mapping[Op, Tensor]) -> None:
        """Plans an unscaled, unguarded product straight into `c`. An epilogue other than a bias follows as a loop."""
        work, op = self.work, self.work.product
        if work.addend:
            self.out.move(op, c, others[work.addend])
        is_sum = work.then and work.then.formula in _SUMS and math.prod(c.shape[:-2]) == 1
        bias = next((x for x in others.values() if is_sum and _is_usable_bias(x, a.shape[-1])), None)
        self._multiply(Gemm(c, a, b, c.dtype, alpha=alpha, beta=bool(work.addend), bias=bias))
        if work.then and not bias:
            self.out.loop(op, work.then.formula, c, [c if x is op else others[x] for x in work.then.operands])

    def _alpha(self, others: Mapping[Op, Tensor]) -> float:
        """Returns the product's signed factor as cuBLASLt's `alpha`, or 0 if cuBLASLt cannot apply it.

        `alpha` must be a constant. A factor of 0 is not applied either, since cuBLASLt would skip the product and lose
        its NaNs.
        """
        sign, factor = -1 if self.work.is_subtracted else 1, self.work.factor and others[self.work.factor]
        if not factor:
            return sign
        return sign * float(factor.array().flat[0]) if factor.is_constant else 0

    def _rounding(self, lines: Tensor, side: int) -> Rounding:
        """Returns how to convert one operand: A's rows for `side` 0, or B's columns for `side` 1."""
        parts = tuple(term[side] for term in self.level.terms)
        return Rounding(self.level.rounding_at(lines.shape[-1]), parts, self.level.chunk)

    def _scaled(self, formula: _FormulaBuilder, c: Tensor, a: Operand, b: Operand) -> int:
        """Emits the product of converted operands, adds its rescaling to `formula`, and returns that value's handle."""
        assert a.conversion
        assert b.conversion
        batch, rounding = c.shape[:-2], self.level.rounding
        left, right = (x.broadcast((*batch, *x.shape[-2:])) for x in (a.conversion.data, b.conversion.data.mT))
        sums = Tensor.allocate(TensorType(rounding.sums, (*batch, left.shape[-2], right.shape[-1])))
        self._multiply(Gemm(sums, left, right, rounding.operands))
        value = formula.apply(Cast(c.dtype), formula.operand(replace(sums, shape=c.shape)))
        # The two scales are applied one at a time, since their product can underflow where the result does not.
        for scales in (a.conversion.scales, b.conversion.scales.mT):
            value = formula.apply(_MULTIPLY, value, formula.operand(scales))
        return value

    def _fused(self, formula: _FormulaBuilder, value: int, others: Mapping[Op, Tensor]) -> None:
        """Adds the fused factor, addend and epilogue to `formula`, in which `value` is the product."""
        work = self.work
        if work.factor:
            value = formula.apply(_MULTIPLY, value, formula.operand(others[work.factor]))
        if work.addend:
            formula.apply(_SUBTRACT if work.is_subtracted else _ADD, formula.operand(others[work.addend]), value)
        if work.then:
            values = [value if x is work.product else formula.operand(others[x]) for x in work.then.operands]
            for step, arguments in work.then.formula.steps:
                values.append(formula.apply(step, *(values[number] for number in arguments)))

    def _guard(self, sweep: Sweep, value: int, a: Operand, b: Operand) -> None:
        """Emits the final loop, extended to sketch the product, and then the launches that measure the error.

        `value` is the product's number among the values of the loop's formula. C's rows are summed in the same strips
        as A's, and with the same signs.
        """
        assert a.sums
        assert b.sums
        assert sweep.result
        shape, op = sweep.result.shape, self.work.product
        sweep, sums = replace(sweep, height=a.height).sketching(value, side=0)
        self.out.emit(op, [sweep, *self.ledger.plan_readings(op, shape, (a.sums, b.sums, sums), b.height)])

    def _multiply(self, whole: Gemm) -> None:
        """Emits the cuBLASLt calls for `whole`, split where the batch is too large or the level sums K in chunks.

        The calls for later chunks add to the result, and that addition rounds to nearest.
        """
        b, a, c = fold_batch(whole.b, whole.a, whole.target) or (whole.b, whole.a, whole.target)
        (a, b, c), level = map(self._readable, (a, b, c)), self.level
        matrices, rows, depth = a.shape
        # A converted operand stores the parts for all the level's terms side by side, which lengthens each chunk.
        chunk = level.chunk * len(level.terms) or depth
        for first in range(0, matrices, _MOST_MATRICES):
            count, call = min(matrices - first, _MOST_MATRICES), replace(whole, is_tf32=level.is_tf32)
            target = c.sliced(Slice((first, 0, 0), (count, *c.shape[1:]), (1, 1, 1)))
            for start in range(0, depth, chunk):
                length = min(depth - start, chunk)
                left = a.sliced(Slice((first, 0, start), (count, rows, length), (1, 1, 1)))
                right = b.sliced(Slice((first, start, 0), (count, length, c.shape[-1]), (1, 1, 1)))
                self.out.emit(self.work.product, [replace(call, target=target, a=left, b=right)])
                call = replace(call, beta=1, bias=None)

    def _readable(self, x: Tensor) -> Tensor:
        """Returns `x` with one batch axis and a layout that cuBLASLt can read.

        That is a view if possible, and otherwise a copy that keeps the order of the last two axes in memory.
        """
        if (stack := stacked(x)) and stack.strides[0] >= 0 and layout_of(stack):
            return stack
        is_by_rows = x.has_contiguous_rows or not x.mT.has_contiguous_rows
        copy = Tensor.allocate(x.type, None if is_by_rows else [*range(len(x.shape) - 2), -1, -2])
        self.out.move(self.work.product, copy, x)
        return self._readable(copy)


def _is_writable(c: Tensor) -> bool:
    """Returns whether cuBLASLt can write straight to `c`: its matrices must be row-major and evenly spaced."""
    stack = stacked(c)
    return bool(stack and stack.strides[0] >= 0 and (layout := layout_of(stack)) and not layout.is_column_major)


def _is_usable_bias(x: Tensor, depth: int) -> bool:
    """Whether an addend is one contiguous row that cuBLASLt's epilogue can take.

    PyTorch's users have seen cuBLASLt fault on a bias aligned to less than `VECTOR_BYTES`, and refuse a bias for a
    product with an extent of 1. `depth` is K.
    """
    is_row = x.strides[-2:] == (0, x.dtype.itemsize)
    return is_row and x.address.offset % VECTOR_BYTES == 0 and 1 not in (*x.shape[-2:], depth)


class _FormulaBuilder:
    """Builds a `Formula` whose operands are added along the way.

    A finished formula numbers its operands before its operators, and the count of operands is not known until the end.
    So `operand` and `apply` return handles, negative for operands, which `number` translates afterwards.
    """

    def __init__(self) -> None:
        self._operands: list[Tensor] = []
        self._steps: list[tuple[Pointwise, tuple[int, ...]]] = []

    def operand(self, x: Tensor) -> int:
        self._operands.append(x)
        return -len(self._operands)

    def apply(self, step: Pointwise, *arguments: int) -> int:
        self._steps.append((step, arguments))
        return len(self._steps) - 1

    def number(self, value: int) -> int:
        """Returns the number that a handle has in the finished formula."""
        return ~value if value < 0 else len(self._operands) + value

    def sweep(self, result: Tensor) -> Sweep:
        """Returns the elementwise loop that evaluates the finished formula into `result`."""
        formula = Formula(tuple((step, tuple(map(self.number, arguments))) for step, arguments in self._steps))
        return Sweep(formula, tuple(x.broadcast(result.shape) for x in self._operands), result)
