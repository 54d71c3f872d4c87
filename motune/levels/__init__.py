"""The precision levels at which a matrix product can run, and what each computes."""

from __future__ import annotations

import functools
import re
from typing import Any

import ml_dtypes
import numpy as np

from motune.errors import ArgumentError
from motune.levels.blocked import BlockedLevel
from motune.levels.level import Level
from motune.levels.low_bit import DOT, LOOKUP, LowBitLevel
from motune.levels.nearest import NearestLevel
from motune.levels.options import SEEDS, with_options
from motune.levels.stochastic import StochasticLevel
from motune.levels.tensor import REMAINDER, ROUNDED, TensorLevel

__all__ = [
    "LEVELS",
    "LOW_BIT_LEVELS",
    "TENSOR_LEVELS",
    "BlockedLevel",
    "Level",
    "LowBitLevel",
    "StochasticLevel",
    "TensorLevel",
    "level_named",
    "levels_for",
    "native_level",
    "seeded",
]

_F64, _F32, _I32 = np.dtype(np.float64), np.dtype(np.float32), np.dtype(np.int32)

# Rounding 256 entries moves their 2-norm by at most √256/2, and 46340² < 2³¹. By Cauchy-Schwarz, the int32
# sum of two blocks within this norm cannot overflow.
_INT16_NORM = 46340 - 8

#: The levels that any product can take, by name, from the most accurate to the least.
LEVELS = {
    level.name: level
    for level in (
        BlockedLevel("fp64", 6e-16, _F64, _F64, block=256),
        BlockedLevel("fp32", 4e-7, _F32, _F32, block=512),
        BlockedLevel("int16", 1.4e-4, np.dtype(np.int16), _I32, block=256, peak=32767, norm=_INT16_NORM),
        BlockedLevel("fp16", 2.9e-4, np.dtype(np.float16), _F32, block=512, peak=2**12),
        BlockedLevel("bf16", 2.4e-3, np.dtype(ml_dtypes.bfloat16), _F32, block=1024),
        BlockedLevel("int8r", 1.05e-2, np.dtype(np.int8), _I32, block=1024, peak=127, rotation=16),
        BlockedLevel("int8", 1.1e-2, np.dtype(np.int8), _I32, block=1024, peak=127),
    )
}

#: Those for a product with a constant matrix, in the same order.
LOW_BIT_LEVELS: dict[str, LowBitLevel] = {
    level.name: level
    for level in (
        StochasticLevel("sr8", 1.4e-2, 8, DOT),
        NearestLevel("w4", 0.095, 4, DOT),
        NearestLevel("w3", 0.18, 3, LOOKUP),
        StochasticLevel("sr4", 0.19, 4, DOT),
        NearestLevel("w2", 0.34, 2, LOOKUP),
        NearestLevel("w1", 0.6, 1, LOOKUP),
        StochasticLevel("sr2", 0.9, 2, LOOKUP),
        StochasticLevel("sr1", 3.0, 1, LOOKUP),
    )
}
_CORRECTIONS = (REMAINDER, ROUNDED), (ROUNDED, REMAINDER), (ROUNDED, ROUNDED)
#: Those of a GPU, in the same order. A name that a CPU has too stands for the same operand type.
TENSOR_LEVELS = {
    level.name: level
    for level in sorted(
        (
            *(
                TensorLevel(x.name, x.nominal_error, x)
                for x in map(LEVELS.__getitem__, ("fp64", "fp32", "fp16", "bf16", "int8"))
            ),
            TensorLevel("fp16x3", 5e-7, LEVELS["fp16"], _CORRECTIONS),
            TensorLevel("fp16x2", 2.1e-4, LEVELS["fp16"], _CORRECTIONS[1:]),
            TensorLevel("tf32", 2.8e-4, LEVELS["fp32"], is_tf32=True),
        ),
        key=lambda level: level.nominal_error,
    )
}
_ALL: dict[str, Level] = {**LEVELS, **LOW_BIT_LEVELS}
_ALL |= {name: level for name, level in TENSOR_LEVELS.items() if name not in _ALL}


def level_named(spelling: str) -> Level:
    """A name, and perhaps options in braces."""
    if not isinstance(spelling, str):
        raise _unknown(spelling)
    return _ALL.get(spelling) or _with_options(spelling)


@functools.lru_cache
def _with_options(spelling: str) -> Level:
    match = re.fullmatch(r"(\w+)\{([^{}]*)\}", spelling)
    if not (match and match[1] in _ALL):
        raise _unknown(spelling)
    return with_options(_ALL[match[1]], match[2])


def _unknown(spelling: object) -> ArgumentError:
    return ArgumentError(f"there is no level {spelling!r}; choose from {', '.join(_ALL)}")


def seeded(spelling: str, seed: int) -> str:
    """With this seed, if the level draws and has none of its own."""
    level = level_named(spelling)
    is_open = isinstance(level, StochasticLevel) and not level.seed
    return str(with_options(_ALL[level.name], f"{level.options},seed={seed % SEEDS}") if is_open else level)


def native_level(dtype: np.dtype[Any]) -> BlockedLevel:
    """The level that is a float32 or float64 product's own precision."""
    return next(level for level in LEVELS.values() if level.operands == dtype)


def levels_for(dtype: np.dtype[Any]) -> tuple[BlockedLevel, ...]:
    """The levels that a product of this dtype can take: its own first, then by rising nominal error."""
    own = native_level(dtype)
    return tuple(level for level in LEVELS.values() if level.nominal_error >= own.nominal_error)
