"""Floating-point errors that the program can see, through `np.errstate` or a filter on warnings.

Compiled code raises none. So where the program would see one, each op gets a check that it has none, and a call that
fails the check goes to the original function. A check may fail needlessly, but passes only where NumPy is silent.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, cast

import numpy as np

from motune.frontends.numpy.recorder import WARNING, Recorder, Untraceable
from motune.frontends.numpy.rules.numbers import stays_in_range
from motune.frontends.numpy.rules.operands import fits
from motune.ir.builder import Value, where
from motune.ir.graph import Op
from motune.ir.ops import BRANCH, Cast, Elementwise, MatMul, Reduce, Scan, Select
from motune.ir.types import DTYPES

_NAMES = {"divide": "a division by zero", "over": "an overflow", "under": "an underflow", "invalid": "an invalid value"}
_EXACT = {"maximum", "minimum", "negative", "absolute", "sign", "copysign", "rint", "floor", "ceil", "trunc"}
#: The functions that are infinite only at a pole; and for those that have one at 0, the operand that is 0 there.
_ONLY_POLES = {"log", "log2", "log10", "log1p", "arctanh"}
_POLES = {"divide": 1, "floor_divide": 1, "remainder": 1, "power": 0}
#: The functions whose result can underflow to 0 where no operand is 0.
_CAN_VANISH = {"multiply", "divide", "exp", "exp2", "power", "arctan2", "cast"}


class ErrorState:
    """Compares NumPy's error state, and the handling of warnings, with what they were when the trace began."""

    def __init__(self) -> None:
        self._modes, self._raises, self._sinks = np.geterr(), _raises_warnings(), _warning_sinks()

    def visible(self, has_handler: Callable[[], bool]) -> frozenset[str]:
        """The errors that the program asked for itself, or that would reach one of its handlers."""
        hears = _warning_sinks() != self._sinks or (_raises_warnings() and (not self._raises or has_handler()))
        kinds = {WARNING} if hears else set()
        for kind, mode in np.geterr().items():
            is_raised = mode in ("raise", "call", "log") and (mode != self._modes[kind] or has_handler())  # type: ignore[literal-required]
            if is_raised or (mode == "warn" and hears):
                kinds.add(kind)
        return frozenset(kinds)


def _raises_warnings() -> bool:
    filters: Any = warnings.filters
    for action, message, category, module, _ in filters:
        is_general = issubclass(RuntimeWarning, category)
        if action == "error" and (is_general or issubclass(category, RuntimeWarning)):
            return True
        if is_general and not message and not module:
            break
    return False


def _warning_sinks() -> tuple[object, ...]:
    """`catch_warnings(record=True)` replaces the second."""
    return warnings.showwarning, vars(warnings).get("_showwarnmsg_impl")


def require_no_errors(r: Recorder, op: Op) -> None:
    """Checks that an op has none of the errors in `r.visible_errors`."""
    if op.type.dtype.kind == "c" and isinstance(op.operator, Elementwise | MatMul | Reduce):
        raise Untraceable("floating-point errors of complex values cannot be watched; ignore them with np.errstate")
    for kinds, condition in _conditions(r, op):
        if seen := [_NAMES[kind] for kind in kinds if kind in r.visible_errors]:
            cause = (
                f"this may meet {' or '.join(seen)}, which the program can see, and only calls without one are compiled"
            )
            r.require(r.apply("invert", condition()), BRANCH, f"{cause}; call the original function on such data")


def _conditions(r: Recorder, op: Op) -> Iterator[tuple[tuple[str, ...], Callable[[], Op]]]:
    """Kinds of error, and a function that records where the op may have one of them."""
    match op.operator:
        case Elementwise(function) if function not in _EXACT and op.type.dtype.kind == "f":
            yield from _of_floats(r, op, function)
        case Elementwise("floor_divide" | "remainder"):
            yield ("divide",), lambda: r.apply("equal", op.operands[1], 0)
            yield ("over",), lambda: r.apply("invert", stays_in_range(r, op))
        case Elementwise("add" | "subtract" | "multiply" | "negative" | "absolute") if op.type.dtype.kind in "iu":
            # NumPy reports this of its scalars, and not of arrays.
            if not op.type.rank:
                yield ("over",), lambda: r.apply("invert", stays_in_range(r, op))
        case Cast(dtype) if op.operands[0].type.dtype.kind == "f" and dtype.kind in "iu":
            yield ("invalid",), lambda: r.apply("invert", fits(r, op.operands[0], dtype))
        case Cast(dtype) if (op.operands[0].type.dtype, dtype) == (DTYPES["f64"], DTYPES["f32"]):
            yield from _of_floats(r, op, "cast")
        case Reduce("add" | "multiply" as function) | Scan("add" | "multiply" as function) if op.type.dtype.kind == "f":
            if op.operands[0].type.size:
                yield from _of_fold(r, op, function)
        case MatMul() if op.type.dtype.kind == "f" and all(x.type.size for x in op.operands):
            yield ("over", "invalid"), lambda: r.apply("invert", r.is_finite(op))
            least = (_least_magnitude(r, x) for x in op.operands)
            yield ("under",), lambda: _is_tiny(r, r.apply("multiply", *least))


def _of_floats(r: Recorder, op: Op, function: str) -> Iterator[tuple[tuple[str, ...], Callable[[], Op]]]:
    def throughout(test: Callable[[Op], Op]) -> Op:
        return r.all(*map(test, op.operands))

    def turns_infinite(at_pole: bool) -> Op:
        turns = r.all(r.apply("equal", r.apply("absolute", op), math.inf), throughout(r.is_finite))
        if function not in _POLES:
            return turns
        return r.all(turns, r.apply("equal" if at_pole else "not_equal", op.operands[_POLES[function]], 0))

    def vanishes() -> Op:
        if function not in _CAN_VANISH:
            return r.all(_is_tiny(r, op), r.apply("not_equal", op, 0))
        return r.all(_is_tiny(r, op), throughout(lambda x: r.all(r.apply("not_equal", x, 0), r.is_finite(x))))

    yield ("invalid",), lambda: r.all(r.apply("not_equal", op, op), throughout(lambda x: r.apply("equal", x, x)))
    if function in _POLES or function in _ONLY_POLES:
        yield ("divide",), lambda: turns_infinite(at_pole=True)
    if function not in _ONLY_POLES:
        yield ("over",), lambda: turns_infinite(at_pole=False)
    yield ("under",), vanishes


def _of_fold(r: Recorder, op: Op, function: str) -> Iterator[tuple[tuple[str, ...], Callable[[], Op]]]:
    """For a sum or a product of many terms, where a NaN or an infinity among them can hide an error of the others."""
    x, result, fold = Value(r, op.operands[0]), Value(r, op), cast(Reduce | Scan, op.operator)
    some = replace(fold, function="maximum")
    yield ("over", "invalid"), lambda: r.apply("invert", r.is_finite(where(abs(x) < math.inf, abs(x), 1).then(fold).op))
    yield ("invalid",), lambda: (result.is_nan & abs(x).apply("equal", math.inf).then(some)).op
    if function == "multiply":
        yield ("under",), lambda: r.all(_is_tiny(r, op), x.apply("equal", 0).then(some).apply("invert").op)


def _is_tiny(r: Recorder, x: Op) -> Op:
    return r.apply("less", r.apply("absolute", x), float(np.finfo(x.type.dtype).tiny))


def _least_magnitude(r: Recorder, x: Op) -> Op:
    """Of the entries that are not 0."""
    magnitudes = r.add(Select(), r.apply("equal", x, 0), r.scalar(math.inf, x.type.dtype), r.apply("absolute", x))
    return r.add(Reduce("minimum", tuple(range(x.type.rank))), magnitudes)
