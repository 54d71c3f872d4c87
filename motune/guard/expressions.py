"""`Expression`, the kind of graph value that the guard writes its error formulas with.

Arithmetic on one adds ops to a graph, as on any `Value`. It differs in what suits those formulas: they mix dtypes, and
most of their factors are 0 or 1.
"""

from __future__ import annotations

from typing import Self

import numpy as np

from motune.ir.builder import Value, where


class Expression(Value):
    """A `Value` that casts the other operand to its own dtype, and adds no op for `+ 0` or `* 1`."""

    @np.errstate(over="ignore")
    def alike(self, other: Value | float) -> Self:
        op = other.op if isinstance(other, Value) else self.builder.constant(np.array(other).astype(self.dtype))
        return type(self)(self.builder, op).cast(self.dtype)

    def apply(self, function: str, *others: Value | float) -> Self:
        return self if (function, *others) in (("add", 0), ("multiply", 1)) else super().apply(function, *others)

    def where(self, condition: Expression, otherwise: Operand) -> Expression:
        """This value where the condition holds, and the other elsewhere."""
        return where(condition, self, otherwise)

    __radd__, __rmul__ = Value.__add__, Value.__mul__


Operand = Expression | float
