"""The error function on arrays. NumPy has none, and `math.erf` on each entry would be most of a transformer's run."""

from __future__ import annotations

import math

import numpy as np

from motune.ir.types import Array

_EACH = np.frompyfunc(math.erf, 1, 1)
#: The table has this many points per unit, up to where float32's erf is 1.
_DENSITY, _END = 256, 4
_POINTS = np.arange(_END * _DENSITY + 1) / _DENSITY
_VALUES, _SLOPES = np.asarray(_EACH(_POINTS), float), 2 / math.sqrt(math.pi) * np.exp(-np.square(_POINTS))
#: Taylor's coefficients at each point, from the cubic one down. The next term is under 1e-11.
_SERIES = (_SLOPES * (2 * np.square(_POINTS) - 1) / 3, -_SLOPES * _POINTS, _SLOPES, _VALUES)
#: So many entries stay in cache through all the steps.
_PIECE = 1 << 13


def erf(x: Array) -> Array:
    """Float64 gets the C library's result. Float32 gets one that is far more accurate than its own rounding."""
    if x.dtype != np.float32:
        return np.asarray(_EACH(x), x.dtype)
    entries, result = np.ravel(x), np.empty(x.size, x.dtype)
    for start in range(0, x.size, _PIECE):
        result[start : start + _PIECE] = _from_table(entries[start : start + _PIECE])
    return result.reshape(x.shape)


def _from_table(x: Array) -> Array:
    magnitude = np.minimum(np.abs(x), _END)
    # A NaN takes the last point, and stays in the offset.
    nearest = np.rint(np.fmin(magnitude, _END) * _DENSITY)
    offset, index = (magnitude - nearest / _DENSITY).astype(float), nearest.astype(np.intp)
    total = _SERIES[0].take(index)
    for coefficients in _SERIES[1:]:
        total *= offset
        total += coefficients.take(index)
    return np.asarray(np.copysign(total.astype(x.dtype), x))
