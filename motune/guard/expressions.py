"""Pointwise ops, written with Python's operators."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from motune.ir.graph import Builder, Op
from motune.ir.ops.core import Cast, Constant, Elementwise, Operator, Select
from motune.ir.types import DType


@dataclass(frozen=True, eq=False)
class Expression:
    """An op, and the builder that takes whatever is computed from it. A second operand is cast to its dtype."""

    builder: Builder
    op: Op

    def then(self, operator: Operator, *others: Expression) -> Expression:
        return Expression(self.builder, self.builder.add(operator, self.op, *(other.op for other in others)))

    def apply(self, function: str, *others: Operand) -> Expression:
        return self.then(Elementwise(function), *map(self.alike, others))

    def cast(self, dtype: DType) -> Expression:
        return self if self.op.type.dtype == dtype else self.then(Cast(dtype))

    def alike(self, value: Operand) -> Expression:
        if isinstance(value, Expression):
            return value.cast(self.op.type.dtype)
        with np.errstate(over="ignore"):
            return Expression(self.builder, self.builder.add(Constant(np.array(value).astype(self.op.type.dtype))))

    def where(self, condition: Expression, otherwise: Operand) -> Expression:
        return condition.then(Select(), self, self.alike(otherwise))

    def __add__(self, other: Operand) -> Expression:
        return self if other == 0 else self.apply("add", other)

    def __mul__(self, other: Operand) -> Expression:
        return self if other == 1 else self.apply("multiply", other)

    __radd__, __rmul__ = __add__, __mul__

    def __sub__(self, other: Operand) -> Expression:
        return self.apply("subtract", other)

    def __rsub__(self, other: float) -> Expression:
        return self.alike(other) - self

    def __truediv__(self, other: Operand) -> Expression:
        return self.apply("divide", other)

    def __rtruediv__(self, other: float) -> Expression:
        return self.alike(other) / self

    def __neg__(self) -> Expression:
        return self.apply("negative")

    def __abs__(self) -> Expression:
        return self.apply("absolute")

    def __lt__(self, other: Operand) -> Expression:
        return self.apply("less", other)

    def __gt__(self, other: Operand) -> Expression:
        return self.apply("greater", other)


Operand = Expression | float
