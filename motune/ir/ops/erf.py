"""A vectorised error function in NumPy, which the interpreter uses for the elementwise `erf` operator.

NumPy has none, and calling `math.erf` on each element would take most of the time of interpreting a transformer.
"""

from __future__ import annotations

import math

import numpy as np

from motune.ir.types import Array

_LIBM_ERF = np.frompyfunc(math.erf, 1, 1)
#: The table's resolution, and its last point, beyond which erf rounds to 1 in float32.
_POINTS_PER_UNIT, _TABLE_END = 256, 4
_POINTS = np.arange(_TABLE_END * _POINTS_PER_UNIT + 1) / _POINTS_PER_UNIT
_VALUES, _SLOPES = np.asarray(_LIBM_ERF(_POINTS), float), 2 / math.sqrt(math.pi) * np.exp(-np.square(_POINTS))
#: The Taylor coefficients at each point, from the cubic one down. The next term is under 1e-11.
_SERIES = (_SLOPES * (2 * np.square(_POINTS) - 1) / 3, -_SLOPES * _POINTS, _SLOPES, _VALUES)
#: The number of elements evaluated at a time, few enough for the temporaries to stay in cache.
_CHUNK = 1 << 13


def erf(x: Array) -> Array:
    """Returns the error function of each element.

    Float64 uses the C library. Float32 uses a table, whose error is far below float32's own rounding.
    """
    if x.dtype != np.float32:
        return np.asarray(_LIBM_ERF(x), x.dtype)
    entries, result = np.ravel(x), np.empty(x.size, x.dtype)
    for start in range(0, x.size, _CHUNK):
        result[start : start + _CHUNK] = _from_table(entries[start : start + _CHUNK])
    return result.reshape(x.shape)


def _from_table(x: Array) -> Array:
    """Evaluates erf by the cubic Taylor polynomial around the nearest point of the table."""
    magnitude = np.minimum(np.abs(x), _TABLE_END)
    # `fmin` sends a NaN to the last point, and the NaN reaches the result through `offset`.
    nearest = np.rint(np.fmin(magnitude, _TABLE_END) * _POINTS_PER_UNIT)
    offset, index = (magnitude - nearest / _POINTS_PER_UNIT).astype(float), nearest.astype(np.intp)
    total = _SERIES[0].take(index)
    for coefficients in _SERIES[1:]:
        total *= offset
        total += coefficients.take(index)
    return np.asarray(np.copysign(total.astype(x.dtype), x))
