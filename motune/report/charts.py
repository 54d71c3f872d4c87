"""Computes the geometry of the HTML report's plots, as positions from 0 to 1 along each axis.

The templates scale those to pixels and draw the SVG. Calling an axis maps a value to its position, and its `ticks` are
pairs of a position and a label. A *plan* is one combination of precisions that the search verified.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from motune.report.plans import Plan
from motune.report.records import Comparison

#: The share of a logarithmic axis that is set aside at an end for zero or for infinity.
_GUTTER = 0.09
#: The most intervals between ticks on an axis.
_MAX_TICKS = 7
#: The size of a plan's mark, as shares of the two axes.
_MARK_WIDTH, _MARK_HEIGHT = 0.045, 0.1


def bar_length(value: float | None, whole: float | None) -> float:
    """Returns `value / whole` as a bar's length, clamped to between 0 and 1. A missing number gives 0."""
    if not value or not whole or value < 0 or whole < 0:
        return 0.0
    return 1.0 if value >= whole else float(f"{value / whole:.4g}")


@dataclass(frozen=True)
class LinearAxis:
    """A linear axis from `low` to `high`, with ticks at multiples of 1, 2 or 5 times a power of ten."""

    low: float
    high: float

    @classmethod
    def around(cls, values: Collection[float], padding: float = 0.06) -> LinearAxis:
        """Returns an axis that covers the values, with `padding` times their span added at each end."""
        low, high = min(values), max(values)
        # Halving first keeps `high - low` from overflowing. The least margins leave room for ticks if `low == high`.
        margin = max((high / 2 - low / 2) * 2 * padding, abs(high) * 1e-3, 1e-300) if low or high else 1.0
        return cls(max(low - margin, -sys.float_info.max), min(high + margin, sys.float_info.max))

    def __call__(self, value: float) -> float:
        return (value / 2 - self.low / 2) / (self.high / 2 - self.low / 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        least = self.high / _MAX_TICKS - self.low / _MAX_TICKS
        decade = 10.0 ** math.floor(math.log10(least))
        step = next(decade * factor for factor in (1, 2, 5, 10) if decade * factor >= least)
        values = (index * step for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1))
        return [(self(value), f"{value:.5g}") for value in values]


@dataclass(frozen=True)
class ErrorAxis:
    """A logarithmic axis from `10**low` to `10**high`, with places beyond them for zero and infinity if those occur."""

    low: int
    high: int
    has_zero: bool
    has_infinity: bool

    @classmethod
    def around(cls, errors: Collection[float]) -> ErrorAxis:
        logs = [math.log10(error) for error in errors if 0 < error < math.inf] or [-3]
        low, high = math.floor(min(logs) - 0.1), math.ceil(max(logs) + 0.1)
        return cls(low, high, min(errors) <= 0, math.inf in errors)

    def __call__(self, error: float) -> float:
        # A custom metric can be negative, which counts as no error.
        return _GUTTER / 3 if error <= 0 else 1 - _GUTTER / 3 if error == math.inf else self._at(math.log10(error))

    @property
    def ticks(self) -> list[tuple[float, str]]:
        powers = range(self.low, self.high + 1, math.ceil((self.high - self.low) / _MAX_TICKS))
        ticks = [(self._at(power), f"1e{power:+03}") for power in powers]
        if self.has_zero:
            ticks.append((self(0), "0"))
        if self.has_infinity:
            ticks.append((self(math.inf), "∞"))
        return ticks

    def _at(self, power: float) -> float:
        start, end = _GUTTER * self.has_zero, 1 - _GUTTER * self.has_infinity
        return start + (end - start) * (power - self.low) / (self.high - self.low)


@dataclass(frozen=True)
class Histogram:
    """The plot of the differences between a tuned output and the original's, with 0 in the middle."""

    #: Each bin's count, and its height. Heights are logarithmic, so that a few large errors show.
    bars: Sequence[tuple[int, float]]
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]

    @classmethod
    def of(cls, comparison: Comparison) -> Histogram:
        # In decades: 0.3 is added to every bar so that a count of 1 shows, and 0.3 more is left above the tallest.
        top = math.log10(max(comparison.histogram)) + 0.6

        def height(count: int) -> float:
            return (math.log10(count) + 0.3) / top if count else 0

        reach = comparison.largest_difference
        ends = [(0.5 + share / 2, f"{share * reach:.1e}") for share in (-0.8, 0.8) if reach]
        y_ticks = [(height(10**power), f"{10**power:g}") for power in range(math.ceil(top - 0.3))]
        return cls([(count, height(count)) for count in comparison.histogram], [(0.5, "0"), *ends], y_ticks)


@dataclass(frozen=True)
class Mark:
    """One point of a `PlanChart`."""

    x: float
    y: float
    #: The plan that the mark shows, and then the plans whose marks would overlap it.
    plans: list[Plan]


@dataclass(frozen=True)
class PlanChart:
    """The scatter plot of speedup against error. Plans that are too near to tell apart share a mark."""

    errors: ErrorAxis
    speeds: LinearAxis
    marks: Sequence[Mark]

    @classmethod
    def of(cls, plans: Sequence[Plan], budget: float) -> PlanChart | None:
        """Places the plans, or returns None if there are none to show. A shared mark shows the first in `plans`.

        Untimed plans are left out. So are probes, the plans that lower one matrix product alone to measure its effect.
        """
        shown = [(plan, plan.speedup) for plan in plans if plan.speedup and not plan.is_probe]
        if not shown:
            return None
        errors = ErrorAxis.around([budget, *(plan.attempt.error for plan, _ in shown)])
        speeds = LinearAxis.around([1, *(speedup for _, speedup in shown)], 0.12)
        marks: list[Mark] = []
        for plan, speedup in shown:
            x, y = errors(plan.attempt.error), speeds(speedup)
            if near := [mark for mark in marks if abs(mark.x - x) < _MARK_WIDTH and abs(mark.y - y) < _MARK_HEIGHT]:
                near[0].plans.append(plan)
            else:
                marks.append(Mark(x, y, [plan]))
        return cls(errors, speeds, marks)
