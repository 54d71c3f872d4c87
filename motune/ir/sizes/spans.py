"""`Span`, a substitute for Python's `range` whose bounds may be symbolic sizes. Front ends use it for slicing."""

from __future__ import annotations

import operator
from typing import NamedTuple

from motune.ir.sizes.arithmetic import ceil_div
from motune.ir.sizes.expressions import Size


class Span(NamedTuple):
    """The `size` indices that begin at `start` and are `step` apart."""

    start: int
    size: int
    step: int = 1

    @staticmethod
    def between(start: int, stop: int, step: int = 1) -> Span:
        """As `range(start, stop, step)`."""
        if not (step := operator.index(step)):
            raise ValueError("a step cannot be zero")
        length = stop - start if step > 0 else start - stop
        return Span(start, ceil_div(length, abs(step)) if length > 0 else 0, step)

    @staticmethod
    def of(extent: int, part: slice) -> Span:
        """As `range(extent)[part]`.

        With symbolic sizes, whether a bound is clamped is decided for the call being compiled, and recorded as a
        condition on later calls.
        """
        step = 1 if part.step is None else operator.index(part.step)
        # These are the limits to which Python clamps a slice's bounds. A backward slice stops at -1, before index 0.
        low, high = (0, extent) if step > 0 else (-1, extent - 1)

        def clamped(bound: int | None, default: int) -> int:
            if bound is None:
                return default
            bound = bound if type(bound) is Size else operator.index(bound)
            return max(bound + extent, low) if bound < 0 else min(bound, high)

        first, last = (low, high) if step > 0 else (high, low)
        return Span.between(clamped(part.start, first), clamped(part.stop, last), step)
