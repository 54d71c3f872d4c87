"""Adds run-time checks to a trace for the floating-point errors that the program could observe.

A NumPy program can observe an overflow, say, through `np.errstate` or a filter on warnings, whereas compiled code never
reports such errors. So where the program is watching, the tracer follows each op with a check that the op had no error.
A call that fails the check runs the original function instead. A check may fail needlessly, but passes only where NumPy
would report nothing.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from motune.frontends.numpy.recorder import WARNING, Recorder, Untraceable
from motune.frontends.numpy.rules.operands import fits
from motune.ir.builder import Value, all_of, where
from motune.ir.graph import Op
from motune.ir.ops import BRANCH, Cast, Elementwise, MatMul, Reduce, Scan
from motune.ir.ops.functions import EXACT_FUNCTIONS
from motune.ir.types import DTYPES

#: NumPy's kinds of floating-point error, and their names in messages.
_NAMES = {"divide": "a division by zero", "over": "an overflow", "under": "an underflow", "invalid": "an invalid value"}
#: The functions that are infinite only at a pole, which NumPy reports as a division by zero.
_ONLY_POLES = {"log", "log2", "log10", "log1p", "arctanh"}
#: The functions that have a pole where one operand is 0, and the index of that operand.
_POLES = {"divide": 1, "floor_divide": 1, "remainder": 1, "power": 0}
#: The functions whose result can underflow to 0 where no operand is 0.
_CAN_UNDERFLOW_TO_ZERO = {"multiply", "divide", "exp", "exp2", "power", "arctan2", "cast"}
#: The functions that can overflow on integers.
_CAN_WRAP = {"add", "subtract", "multiply", "negative", "absolute"}


class ErrorState:
    """Compares NumPy's error state, and the handling of warnings, with what they were when the trace began."""

    def __init__(self) -> None:
        self._modes, self._raises, self._sinks = np.geterr(), _raises_warnings(), _warning_sinks()

    def visible(self, has_handler: Callable[[], bool]) -> frozenset[str]:
        """Returns the kinds of error that the program would observe at this point, with `WARNING` for warnings.

        An error is observed if the program itself enabled its reporting, or if it would raise an exception that the
        program could catch. `has_handler` says whether the user's code is inside a `try` or a `with`.
        """
        # The program sees a warning if it has redirected warnings, or if they raise and it either asked for that or
        # could catch the exception.
        sees_warnings = _warning_sinks() != self._sinks or (_raises_warnings() and (not self._raises or has_handler()))
        kinds = {WARNING} if sees_warnings else set()
        for kind, mode in np.geterr().items():
            is_raised = mode in ("raise", "call", "log") and (mode != self._modes[kind] or has_handler())  # type: ignore[literal-required]
            if is_raised or (mode == "warn" and sees_warnings):
                kinds.add(kind)
        return frozenset(kinds)


def _raises_warnings() -> bool:
    """Returns whether the warning filters may turn a `RuntimeWarning` into an exception."""
    filters: Any = warnings.filters
    for action, message, category, module, _ in filters:
        is_general = issubclass(RuntimeWarning, category)
        if action == "error" and (is_general or issubclass(category, RuntimeWarning)):
            return True
        # This filter matches every `RuntimeWarning`, so the later ones never apply.
        if is_general and not message and not module:
            break
    return False


def _warning_sinks() -> tuple[object, ...]:
    """Returns the two hooks that display warnings. `catch_warnings(record=True)` replaces the second."""
    return warnings.showwarning, vars(warnings).get("_showwarnmsg_impl")


def require_no_errors(r: Recorder, op: Op) -> None:
    """Records run-time checks that an op has none of the errors in `r.visible_errors`."""
    if op.type.dtype.kind == "c" and isinstance(op.operator, Elementwise | MatMul | Reduce):
        raise Untraceable("floating-point errors of complex values cannot be watched; ignore them with np.errstate")
    for kinds, condition in _conditions(Value(r, op), *(Value(r, x) for x in op.operands)):
        if seen := [_NAMES[kind] for kind in kinds if kind in r.visible_errors]:
            cause = (
                f"this may meet {' or '.join(seen)}, which the program can see, and only calls without one are compiled"
            )
            # A failed check of the kind `BRANCH` sends the call to the original function.
            r.require(~condition(), BRANCH, f"{cause}; call the original function on such data")


#: Each item is some kinds of error, and a function that records the mask of elements that may have one of them. The
#: function is called only if the program observes one of those kinds.
_Conditions = Iterator[tuple[tuple[str, ...], Callable[[], Value]]]


def _conditions(result: Value, *operands: Value) -> _Conditions:
    """Yields the error conditions of the op that computes `result`."""
    kind = result.dtype.kind
    match result.op.operator:
        case Elementwise(function) if function not in EXACT_FUNCTIONS and kind == "f":
            yield from _float_conditions(result, operands, function)
        case Elementwise("floor_divide" | "remainder" as function):
            yield ("divide",), lambda: operands[1].apply("equal", 0)
            yield ("over",), lambda: _wraps_around(function, operands)
        # NumPy reports integer overflow for scalars, but not for arrays.
        case Elementwise(function) if function in _CAN_WRAP and kind in "iu" and not result.rank:
            yield ("over",), lambda: _wraps_around(function, operands)
        case Cast(dtype) if operands[0].dtype.kind == "f" and kind in "iu":
            yield ("invalid",), lambda: ~fits(operands[0], dtype)
        case Cast(dtype) if (operands[0].dtype, dtype) == (DTYPES["f64"], DTYPES["f32"]):
            yield from _float_conditions(result, operands, "cast")
        case Reduce("add" | "multiply") | Scan("add" | "multiply") as fold if kind == "f" and operands[0].size:
            yield from _reduction_conditions(result, operands[0], fold)
        case MatMul() if kind == "f" and all(x.size for x in operands):
            yield ("over", "invalid"), lambda: ~result.is_finite
            # No term of the product underflows unless the product of the two smallest entries does.
            yield ("under",), lambda: _is_tiny(_least_magnitude(operands[0]) * _least_magnitude(operands[1]))


def _float_conditions(result: Value, operands: Sequence[Value], function: str) -> _Conditions:
    """Yields the error conditions of an elementwise function of floats, or of a narrowing cast."""

    def becomes_infinite(at_pole: bool) -> Value:
        is_new_infinity = abs(result).apply("equal", math.inf) & all_of(x.is_finite for x in operands)
        if function not in _POLES:
            return is_new_infinity
        return is_new_infinity & operands[_POLES[function]].apply("equal" if at_pole else "not_equal", 0)

    def underflows() -> Value:
        if function not in _CAN_UNDERFLOW_TO_ZERO:
            return _is_tiny(result) & result.apply("not_equal", 0)
        return _is_tiny(result) & all_of(x.apply("not_equal", 0) & x.is_finite for x in operands)

    # An invalid operation makes a NaN from operands that are not NaN.
    yield ("invalid",), lambda: result.is_nan & all_of(x.apply("equal", x) for x in operands)
    if function in _POLES or function in _ONLY_POLES:
        yield ("divide",), lambda: becomes_infinite(at_pole=True)
    if function not in _ONLY_POLES:
        yield ("over",), lambda: becomes_infinite(at_pole=False)
    yield ("under",), underflows


def _reduction_conditions(result: Value, x: Value, fold: Reduce | Scan) -> _Conditions:
    """Yields the error conditions of a reduction or a scan that adds or multiplies.

    A NaN or an infinity among the terms can hide an error among the other terms, so the result alone is not enough.
    """
    # On a mask, the same reduction or scan with "maximum" says whether any term is true.
    any_term = replace(fold, function="maximum")
    # Fold the magnitudes of the finite terms alone, to see whether those can overflow.
    yield ("over", "invalid"), lambda: ~where(x.is_finite, abs(x), 1).then(fold).is_finite
    # A NaN result with an infinite term may come from inf - inf, or from 0 * inf.
    yield ("invalid",), lambda: result.is_nan & abs(x).apply("equal", math.inf).then(any_term)
    if fold.function == "multiply":
        yield ("under",), lambda: _is_tiny(result) & ~x.apply("equal", 0).then(any_term)


def _wraps_around(function: str, operands: Sequence[Value]) -> Value:
    """Returns the mask of elements where a function of integers may leave their type's range."""
    first, *others = (x.cast(DTYPES["f64"]) for x in operands)
    exact = first.apply(function, *others)
    return ~(fits(exact, operands[0].dtype) | ~exact.is_finite)


def _is_tiny(x: Value) -> Value:
    """Returns the mask of elements that are zero or subnormal."""
    return abs(x) < float(np.finfo(x.dtype).tiny)


def _least_magnitude(x: Value) -> Value:
    """Returns the smallest absolute value among the nonzero entries."""
    return where(x.apply("equal", 0), math.inf, abs(x)).reduce("minimum", range(x.rank))
