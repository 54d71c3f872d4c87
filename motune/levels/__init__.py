"""The precision levels at which a matrix product can run, and what each computes."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from motune.errors import ArgumentError
from motune.levels.level import Level

__all__ = ["LEVELS", "Level", "level_named", "levels_for", "native_level"]

_F64, _F32, _I32 = np.dtype(np.float64), np.dtype(np.float32), np.dtype(np.int32)

# Rounding 256 entries moves their 2-norm by at most √256/2, and 46340² < 2³¹. By Cauchy-Schwarz, the int32
# sum of two blocks within this norm cannot overflow.
_INT16_NORM = 46340 - 8

#: Every level by name, from the most accurate to the least.
LEVELS = {
    level.name: level
    for level in (
        Level("fp64", 6e-16, _F64, _F64, block=256),
        Level("fp32", 4e-7, _F32, _F32, block=512),
        Level("int16", 1.4e-4, np.dtype(np.int16), _I32, block=256, peak=32767, norm=_INT16_NORM),
        Level("fp16", 2.9e-4, np.dtype(np.float16), _F32, block=512, peak=2**12),
        Level("bf16", 2.4e-3, np.dtype(ml_dtypes.bfloat16), _F32, block=1024),
        Level("int8r", 1.05e-2, np.dtype(np.int8), _I32, block=1024, peak=127, rotation=16),
        Level("int8", 1.1e-2, np.dtype(np.int8), _I32, block=1024, peak=127),
    )
}


def level_named(name: str) -> Level:
    if not isinstance(name, str) or name not in LEVELS:
        raise ArgumentError(f"there is no level {name!r}; choose from {', '.join(LEVELS)}")
    return LEVELS[name]


def native_level(dtype: np.dtype[Any]) -> Level:
    """The level that is a float32 or float64 product's own precision."""
    return next(level for level in LEVELS.values() if level.operands == dtype)


def levels_for(dtype: np.dtype[Any]) -> tuple[Level, ...]:
    """The levels that a product of this dtype can take: its own first, then by rising nominal error."""
    own = native_level(dtype)
    return tuple(level for level in LEVELS.values() if level.nominal_error >= own.nominal_error)
