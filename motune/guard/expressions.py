"""The values that the guard's formulas compute with."""

from __future__ import annotations

from typing import Self

import numpy as np

from motune.ir.builder import Value, where


class Expression(Value):
    """A second operand is cast to its dtype. Adding 0 and multiplying by 1 add no op, since most slopes are those."""

    @np.errstate(over="ignore")
    def alike(self, other: Value | float) -> Self:
        op = other.op if isinstance(other, Value) else self.builder.constant(np.array(other).astype(self.dtype))
        return type(self)(self.builder, op).cast(self.dtype)

    def apply(self, function: str, *others: Value | float) -> Self:
        return self if (function, *others) in (("add", 0), ("multiply", 1)) else super().apply(function, *others)

    def where(self, condition: Expression, otherwise: Operand) -> Expression:
        return where(condition, self, otherwise)

    __radd__, __rmul__ = Value.__add__, Value.__mul__


Operand = Expression | float
