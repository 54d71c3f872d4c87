"""Defines the levels `w4` to `w1`, which quantise a product's constant weights to 4 to 1 bits by rounding to nearest.

A *line* is the row or column of weights that one output sums over. Each *group* of 128 weights in a line gets an evenly
spaced grid, `low + scale * code`, which is fitted to the group by least squares. Each weight is stored as the integer
code, from 0 to `top`, of a grid point. `low_bit.py` defines the product on those codes.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from motune.levels.level import Array
from motune.levels.low_bit import GROUP, LowBitLevel, Rounded

#: For each number of bits, the spacing of the best uniform grid for a normal distribution, in standard deviations.
_NORMAL_SPACINGS = {1: 1.596, 2: 0.996, 3: 0.586, 4: 0.335}
#: A weight counts as on a grid if it is within this fraction of the spacing from a grid point. That allows for weights
#: that were once stored in float16.
_GRID_TOLERANCE = 2.0**-6
#: How many weights of a group are tested against a grid first, to reject most grids cheaply.
_PRETEST_WEIGHTS = 6


@dataclass(frozen=True)
class NearestLevel(LowBitLevel):
    """A low-bit level that rounds each weight to the nearest point of its group's grid."""

    def _round(self, lines: Array, site: str, first: int) -> Rounded:
        count, depth = lines.shape
        whole = depth - depth % GROUP
        # The full groups are rounded together, and a shorter last group separately.
        runs = [x for x in (lines[:, :whole].reshape(count, -1, GROUP), lines[:, None, whole:]) if x.size]
        codes, lows, scales, variances = (
            np.concatenate(x, axis=-1) for x in zip(*map(self._round_groups, runs), strict=True)
        )
        return Rounded(codes[None], lows, scales, variances)

    def _round_groups(self, groups: Array) -> tuple[Array, Array, Array, Array]:
        """Quantises weights of shape (lines, groups, size), and returns their codes, lows, scales and variances."""
        least = groups.min(axis=-1, keepdims=True)
        span = groups.max(axis=-1, keepdims=True) - least
        # Each group is normalised to the range from 0 to 1, so that no square overflows float32.
        unit = ((groups - least) / np.where(span > 0, span, 1)).astype(np.float32, copy=False)
        codes, low, scale = self._fit(unit.reshape(-1, unit.shape[-1]))
        codes, low, scale = codes.reshape(unit.shape), low.reshape(span.shape), scale.reshape(span.shape)
        # `unit` becomes the rounding error, in place.
        unit -= low
        unit -= scale * codes
        variances = np.einsum("ngk,ng->gk", np.square(unit), np.square(span[..., 0], dtype=float))
        lows, scales = (least + low * span)[..., 0], (scale * span)[..., 0]
        return codes.astype(np.uint8).reshape(len(groups), -1), lows, scales, variances.ravel()

    def _fit(self, unit: Array) -> tuple[Array, Array, Array]:
        """Fits a grid to each row of `unit`, a group normalised to [0, 1], and returns the codes, lows and scales.

        It refits two starting grids: `wide` spans the row's range, and `narrow` suits a normal distribution. The grid
        that explains more of the row's variance is then refitted once more. A row that already lies on a uniform grid
        keeps that grid.
        """
        size, top = unit.shape[-1], self.top
        mean = unit.mean(axis=-1, keepdims=True)
        centred = unit - mean

        def refit(low: Array | float, scale: Array | float) -> tuple[Array, Array, Array, Array]:
            """Rounds to a grid and refits it. Returns the codes, the new low and scale, and the variance explained."""
            codes = unit - low
            codes /= scale
            np.clip(np.rint(codes, out=codes), 0, top, out=codes)
            # The new grid is the linear regression of the weights on their codes.
            middle, covariance = codes.mean(axis=-1, keepdims=True), _dots(codes, centred)
            scale = np.nan_to_num(covariance / (_dots(codes, codes) - size * middle**2), posinf=0, neginf=0)
            return codes, mean - scale * middle, scale, scale * covariance

        normal = np.sqrt(_dots(centred, centred) / size) * _NORMAL_SPACINGS[self.bits]
        (_, *wide), (_, *narrow) = refit(0.0, 1 / top), refit(mean - normal * (top / 2), normal)
        low, scale, _ = np.where(narrow[-1] > wide[-1], narrow, wide)
        codes, low, scale, _ = refit(low, scale)

        rows, intervals = _on_grids(unit, top)
        codes[rows], low[rows], scale[rows] = np.rint(unit[rows] * intervals), 0, 1 / intervals
        return codes, low, scale


def _on_grids(unit: Array, top: int) -> tuple[Array, Array]:
    """Finds the rows that already lie on a uniform grid from 0 to 1 with at most `top` intervals.

    Such rows, as from a model that was quantised before, can be stored with almost no error. It returns their indices,
    and a column with the largest number of intervals that fits each row.
    """
    intervals, tried = np.zeros(len(unit), np.float32), np.ascontiguousarray(unit[:, :_PRETEST_WEIGHTS].T)

    def is_near(x: Array, axis: int) -> Array:
        return np.asarray(np.abs(x - np.rint(x)).max(axis=axis) < _GRID_TOLERANCE)

    # A grid with at most `top // 2` intervals is a subset of a finer grid that is tried here. The finest grid is
    # preferred, since codes that span the whole range lose the least accuracy in the look-up kernel's tables.
    for count in range(top, top // 2, -1):
        rows = np.flatnonzero(is_near(tried * count, 0) & (intervals == 0))
        intervals[rows[is_near(unit[rows] * count, 1)]] = count
    rows = np.flatnonzero(intervals)
    return rows, intervals[rows, None]


def _dots(x: Array, y: Array) -> Array:
    """Returns the dot product of each row of `x` with the same row of `y`, as a column."""
    return np.asarray(np.einsum("gk,gk->g", x, y)[:, None])
