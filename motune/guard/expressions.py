"""Defines `Expression`, the wrapper of a graph value in which the run-time accuracy guard writes its error formulas.

Python arithmetic on an `Expression` appends ops to a graph, as on any `Value`. The subclass suits those formulas, which
mix dtypes and whose factors are mostly 0 or 1.
"""

from __future__ import annotations

from typing import Self

import numpy as np

from motune.ir.builder import Value, where


class Expression(Value):
    """A `Value` that casts the other operand of an arithmetic op to `self.dtype`, and skips `+ 0` and `* 1`."""

    @np.errstate(over="ignore")
    def coerce(self, other: Value | float) -> Self:
        """Returns `other`, a value or a Python number, as an expression of `self.dtype`."""
        op = other.op if isinstance(other, Value) else self.builder.constant(np.array(other).astype(self.dtype))
        return type(self)(self.builder, op).cast(self.dtype)

    def apply(self, function: str, *others: Value | float) -> Self:
        return self if (function, *others) in (("add", 0), ("multiply", 1)) else super().apply(function, *others)

    def where(self, condition: Expression, otherwise: Operand) -> Expression:
        """Returns this value where `condition` holds, and `otherwise` elsewhere."""
        return where(condition, self, otherwise)

    # These put the number second, so that `0 + x` and `1 * x` add no op either.
    __radd__, __rmul__ = Value.__add__, Value.__mul__


Operand = Expression | float
