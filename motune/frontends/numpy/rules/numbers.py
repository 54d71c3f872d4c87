"""The tracing rule for operators whose operands are all Python numbers, such as a float argument times a constant.

Python's integers are unbounded, and Python raises errors where NumPy gives an infinity or a NaN. The graph computes in
int64 and float64, so it gets run-time checks for those differences. A check has a kind: "zero" and "overflow" raise the
same errors as Python, and `BRANCH` reports data that the compiled code does not cover. `r.require` checks that a
condition holds, and `r.forbid` that several conditions do not all hold.

A traced Python number is a `Tensor` of `Form.NUMBER`, and a constant is a plain int or float. A `Size` is a symbolic
integer, such as a dimension that varies between calls.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from motune.frontends.numpy.proxies import BITWISE, COMPARISONS, python_operator
from motune.frontends.numpy.recorder import Recorder
from motune.frontends.numpy.rules.elementwise import apply_ufunc
from motune.frontends.numpy.rules.operands import fits, promotion_type, read_as, weak_or_tensor
from motune.frontends.numpy.rules.table import rule
from motune.frontends.numpy.tensor import Form, Tensor
from motune.ir.builder import Value
from motune.ir.ops import BRANCH, SIZE_FUNCTIONS
from motune.ir.sizes import Size, may_overflow
from motune.ir.types import BOOL, DTYPES

_FLOAT = DTYPES["f64"]
#: The end of the message for an int that does not fit.
_FIT_ADVICE = "and only integers that do are compiled; call the original function on such data"


@rule(python_operator, takes_recorder=True)
def apply_operator(r: Recorder, ufunc: np.ufunc, *operands: Any) -> Any:
    """Traces the Python operator that `ufunc` stands for. Integer arithmetic on sizes stays symbolic where it can."""
    if ufunc.__name__ in SIZE_FUNCTIONS and all(type(x) in (Size, int, bool) for x in operands):
        result = python_operator(ufunc, *operands)
        # A product of loop indices that could pass 64 bits is recorded as ops instead, with a check for overflow.
        if not (ufunc is np.multiply and may_overflow(result)):
            return result
    return arithmetic(r, ufunc, *(weak_or_tensor(r, x) if type(x) is Size else x for x in operands))


def arithmetic(r: Recorder, ufunc: np.ufunc, *operands: Any) -> Tensor:
    """Records `ufunc` on Python numbers, with checks for division by zero, overflow and inexact comparison."""

    def number(ufunc: np.ufunc, *operands: Any) -> Tensor:
        return replace(apply_ufunc(ufunc, r, *operands), form=Form.NUMBER)

    if ufunc not in (*BITWISE.values(), *COMPARISONS.values()):
        # Python's arithmetic takes a bool for an int.
        operands = tuple(number(np.multiply, x, 1) if _is_traced_bool(x) else x for x in operands)
    if ufunc in (np.divide, np.floor_divide, np.remainder) and (isinstance(operands[1], Tensor) or operands[1] == 0):
        r.require(read_as(r, operands[1], BOOL), "zero", "division by zero")
    # Python compares an int with a float exactly. The graph converts the int to float64, which is exact only below
    # 2**53.
    if ufunc in COMPARISONS.values() and {int, float} == {*map(promotion_type, operands)}:
        for x in (x for x in operands if promotion_type(x) is int and (isinstance(x, Tensor) or abs(x) >= 2**53)):
            is_exact = abs(read_as(r, x, _FLOAT)) < 2**53
            r.require(is_exact, BRANCH, f"a Python int that is compared with a float does not fit one, {_FIT_ADVICE}")

    result = number(ufunc, *operands)
    if ufunc is np.power and result.dtype == _FLOAT:
        _check_power(r, result.read(), *operands)
    elif result.dtype.kind == "i" and ufunc not in (*BITWISE.values(), np.invert, np.remainder, np.positive):
        # The int64 result may have wrapped around, so the operation is repeated in float64 to test its range.
        first, *others = (read_as(r, x, _FLOAT) for x in operands)
        exact = first.apply(ufunc.__name__, *others)
        r.require(fits(exact, result.dtype), BRANCH, f"a Python int does not fit 64 bits, {_FIT_ADVICE}")
    return result


def _check_power(r: Recorder, result: Value, base: Any, exponent: Any) -> None:
    """Adds checks for a float power that Python treats specially: a zero division, a complex result or an overflow."""
    x, y = (read_as(r, operand, _FLOAT) for operand in (base, exponent))
    are_finite = x.is_finite & y.is_finite
    # A constant exponent needs the next check only if it is negative, and the check after that only if it is
    # fractional.
    if isinstance(exponent, Tensor) or exponent < 0:
        r.forbid("zero", "zero has no negative power", are_finite, x.apply("equal", 0), y < 0)
    if isinstance(exponent, Tensor) or exponent % 1:
        cause = "this power of a negative number is complex, which is not compiled; use np.power for a NaN"
        r.forbid(BRANCH, cause, are_finite, x < 0, y.apply("not_equal", y.apply("floor")))
    r.forbid("overflow", "a power is too large for a float", are_finite, ~result.is_finite)


def _is_traced_bool(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype == BOOL
