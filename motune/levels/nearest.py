"""`w4` to `w1`: each group of weights goes to the nearest points of an even grid that is fitted to it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from motune.levels.level import Array
from motune.levels.low_bit import GROUP, LowBitLevel, Rounded

#: By the number of bits, the spacing of the best even grid for a normal distribution, in standard deviations.
_NORMAL_STEPS = {1: 1.596, 2: 0.996, 3: 0.586, 4: 0.335}
#: Weights within this share of a grid's spacing lie on it. That allows for having been stored in float16.
_ON_GRID = 2.0**-6
#: How many weights of a group are tried on a grid before all of them are.
_TRIED = 6


@dataclass(frozen=True)
class NearestLevel(LowBitLevel):
    def _round(self, lines: Array, site: str, first: int) -> Rounded:
        count, depth = lines.shape
        whole = depth - depth % GROUP
        runs = [x for x in (lines[:, :whole].reshape(count, -1, GROUP), lines[:, None, whole:]) if x.size]
        codes, lows, scales, variances = (
            np.concatenate(x, axis=-1) for x in zip(*map(self._groups, runs), strict=True)
        )
        return Rounded(codes[None], lows, scales, variances)

    def _groups(self, groups: Array) -> tuple[Array, Array, Array, Array]:
        """The fields of `Rounded`, for weights by line, group and place."""
        least = groups.min(axis=-1, keepdims=True)
        span = groups.max(axis=-1, keepdims=True) - least
        # From 0 to 1, no square leaves the range of float32.
        unit = ((groups - least) / np.where(span > 0, span, 1)).astype(np.float32, copy=False)
        codes, low, scale = self._fit(unit.reshape(-1, unit.shape[-1]))
        codes, low, scale = codes.reshape(unit.shape), low.reshape(span.shape), scale.reshape(span.shape)
        unit -= low
        unit -= scale * codes
        variances = np.einsum("ngk,ng->gk", np.square(unit), np.square(span[..., 0], dtype=float))
        lows, scales = (least + low * span)[..., 0], (scale * span)[..., 0]
        return codes.astype(np.uint8).reshape(len(groups), -1), lows, scales, variances.ravel()

    def _fit(self, unit: Array) -> tuple[Array, Array, Array]:
        """Each row's codes, low and scale. Least squares start from its range, and from a normal distribution's."""
        size, top = unit.shape[-1], self.top
        mean = unit.mean(axis=-1, keepdims=True)
        centred = unit - mean

        def refit(low: Array | float, scale: Array | float) -> tuple[Array, Array, Array, Array]:
            """The nearest codes, the best low and scale for those, and how much of the variance they explain."""
            codes = unit - low
            codes /= scale
            np.clip(np.rint(codes, out=codes), 0, top, out=codes)
            middle, covariance = codes.mean(axis=-1, keepdims=True), _dots(codes, centred)
            scale = np.nan_to_num(covariance / (_dots(codes, codes) - size * middle**2), posinf=0, neginf=0)
            return codes, mean - scale * middle, scale, scale * covariance

        normal = np.sqrt(_dots(centred, centred) / size) * _NORMAL_STEPS[self.bits]
        (_, *wide), (_, *narrow) = refit(0.0, 1 / top), refit(mean - normal * (top / 2), normal)
        low, scale, _ = np.where(narrow[-1] > wide[-1], narrow, wide)
        codes, low, scale, _ = refit(low, scale)

        rows, intervals = _on_grids(unit, top)
        codes[rows], low[rows], scale[rows] = np.rint(unit[rows] * intervals), 0, 1 / intervals
        return codes, low, scale


def _on_grids(unit: Array, top: int) -> tuple[Array, Array]:
    """The rows that lie on an even grid from 0 to 1, and a column with the most intervals that fit each."""
    intervals, tried = np.zeros(len(unit), np.float32), np.ascontiguousarray(unit[:, :_TRIED].T)

    def is_near(x: Array, axis: int) -> Array:
        return np.asarray(np.abs(x - np.rint(x)).max(axis=axis) < _ON_GRID)

    # A coarser grid is part of one of these, and codes that span the whole range lose the least in a table.
    for count in range(top, top // 2, -1):
        rows = np.flatnonzero(is_near(tried * count, 0) & (intervals == 0))
        intervals[rows[is_near(unit[rows] * count, 1)]] = count
    rows = np.flatnonzero(intervals)
    return rows, intervals[rows, None]


def _dots(x: Array, y: Array) -> Array:
    return np.asarray(np.einsum("gk,gk->g", x, y)[:, None])
