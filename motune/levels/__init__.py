"""Lists the precision levels, and looks them up by name.

A *level* is one way to compute a matrix product: the type that its operands are rounded to, how they are scaled, and
the type of its sums. The search chooses a level for each product of a program. Each level is defined here in NumPy, and
the back ends' kernels are tested against that definition. A level's *spelling* is its name with any options, such as
`sr4{seed=1}`. K is the axis that a product sums over.
"""

from __future__ import annotations

import functools
import re
from typing import Any

import ml_dtypes
import numpy as np

from motune.errors import ArgumentError, unknown_name
from motune.levels.blocked import BlockedLevel
from motune.levels.level import Level
from motune.levels.low_bit import DOT, LOOKUP, LowBitLevel
from motune.levels.nearest import NearestLevel
from motune.levels.options import with_options
from motune.levels.stochastic import SEEDS, StochasticLevel
from motune.levels.strassen import StrassenLevel
from motune.levels.tensor import REMAINDER, ROUNDED, TensorLevel

_F64, _F32, _F16, _I32, _I16, _I8 = map(np.dtype, ("f8", "f4", "f2", "i4", "i2", "i1"))

# Rounding 256 entries moves their 2-norm by at most √256/2, and 46340² < 2³¹. By Cauchy-Schwarz, the int32
# sum of two blocks within this norm cannot overflow.
_INT16_NORM = 46340 - 8

#: The general-purpose CPU levels, by name, from the most accurate to the least. The positional arguments are the name,
#: the nominal error (a typical relative error, which orders the levels), the operand type and the type of the sums. A
#: final `r` in a name means that the operands are rotated first. `blocked.py` explains the other fields. The colours
#: are Okabe and Ito's, which colour-blind readers can tell apart.
LEVELS = {
    level.name: level
    for level in (
        BlockedLevel("fp64", 6e-16, _F64, _F64, block=256, colour="#0072b2"),
        BlockedLevel("fp32", 4e-7, _F32, _F32, block=512, colour="#56b4e9"),
        BlockedLevel("int16", 1.4e-4, _I16, _I32, block=256, peak=32767, norm=_INT16_NORM, colour="#009e73"),
        BlockedLevel("fp16", 2.9e-4, _F16, _F32, block=512, peak=2**12, colour="#f0e442"),
        BlockedLevel("bf16", 2.4e-3, np.dtype(ml_dtypes.bfloat16), _F32, block=1024, colour="#cc79a7"),
        BlockedLevel("int8r", 1.05e-2, _I8, _I32, block=1024, peak=127, rotation=16, colour="#e69f00"),
        BlockedLevel("int8", 1.1e-2, _I8, _I32, block=1024, peak=127, colour="#d55e00"),
        BlockedLevel("int7r", 1.4e-2, _I8, _I32, block=256, peak=95, rotation=16, quad_sum=171, colour="#a65628"),
        BlockedLevel("int7", 2.2e-2, _I8, _I32, block=1024, peak=63, colour="#7f0000"),
    )
}

#: The levels that use Strassen's algorithm, for large products, from the most accurate to the least. The digit after
#: `s` is the depth of the recursion.
STRASSEN_LEVELS = {
    level.name: level
    for level in (
        StrassenLevel("fp64s1", 1.5e-15, _F64, _F64, block=256, halvings=1, colour="#08519c"),
        StrassenLevel("fp64s2", 3.5e-15, _F64, _F64, block=256, halvings=2, colour="#08306b"),
        StrassenLevel("fp32s1", 1e-6, _F32, _F32, block=512, halvings=1, colour="#9ecae1"),
        StrassenLevel("fp32s2", 2.4e-6, _F32, _F32, block=512, halvings=2, colour="#c6dbef"),
    )
}

#: The levels that store a constant matrix in 1 to 8 bits, from the most accurate to the least. `w` levels round to
#: nearest, and `sr` levels round stochastically. The positional arguments are the name, the nominal error, the number
#: of bits and the default kernel.
LOW_BIT_LEVELS: dict[str, LowBitLevel] = {
    level.name: level
    for level in (
        StochasticLevel("sr8", 1.4e-2, 8, DOT, colour="#f6e8c3"),
        NearestLevel("w4", 0.095, 4, DOT, colour="#dadaeb"),
        NearestLevel("w3", 0.18, 3, LOOKUP, colour="#9e9ac8"),
        StochasticLevel("sr4", 0.19, 4, DOT, colour="#d8b365"),
        NearestLevel("w2", 0.34, 2, LOOKUP, colour="#6a51a3"),
        NearestLevel("w1", 0.6, 1, LOOKUP, colour="#3f007d"),
        StochasticLevel("sr2", 0.9, 2, LOOKUP, colour="#8c510a"),
        StochasticLevel("sr1", 3.0, 1, LOOKUP, colour="#543005"),
    )
}
#: The terms of a split-precision product, which writes each operand as its rounded value plus a remainder. Each pair
#: names the part of A and the part of B to multiply: two corrections, then the main term.
_CORRECTIONS = (REMAINDER, ROUNDED), (ROUNDED, REMAINDER), (ROUNDED, ROUNDED)
#: The length along K that tensor cores sum in one call. At this length, the error from their truncated sums stays well
#: under the error from rounding the operands to 11 bits.
_CHUNK = 1 << 14
#: The levels of a GPU, from the most accurate to the least. Where a CPU level has the same name, the operand type is
#: the same. The plain name then means the CPU's definition, and `name{on=gpu}` means the GPU's.
TENSOR_LEVELS = {
    level.name: level
    for level in sorted(
        (
            *(
                # Of these five, only `fp16` and `bf16` sum in chunks. A `chunk` of 0 means all of K at once.
                TensorLevel(x.name, x.nominal_error, x, chunk=_CHUNK * (x.name in ("fp16", "bf16")), options="on=gpu")
                for x in map(LEVELS.__getitem__, ("fp64", "fp32", "fp16", "bf16", "int8"))
            ),
            TensorLevel("fp16x3", 8e-7, LEVELS["fp16"], _CORRECTIONS, chunk=512, colour="#c7eae5"),
            TensorLevel("fp16x2", 2.1e-4, LEVELS["fp16"], _CORRECTIONS[1:], chunk=_CHUNK, colour="#80cdc1"),
            TensorLevel("tf32", 2.8e-4, LEVELS["fp32"], is_tf32=True, chunk=_CHUNK, colour="#01665e"),
        ),
        key=lambda level: level.nominal_error,
    )
}
#: Every level by its plain name. `_ON_GPU` has the GPU's levels by their full spellings.
_ALL: dict[str, Level] = {**LEVELS, **STRASSEN_LEVELS, **LOW_BIT_LEVELS}
_ALL |= {name: level for name, level in TENSOR_LEVELS.items() if name not in _ALL}
_ON_GPU = {str(level): level for level in TENSOR_LEVELS.values()}


def register_level(level: BlockedLevel) -> BlockedLevel:
    """Adds a plug-in's level to those that the search tries on a CPU, and returns it.

    It raises `ArgumentError` unless the name is new and the kernel of an existing integer level can compute it.
    """
    if not re.fullmatch(r"\w+", level.name) or _ALL.get(level.name, level) != level:
        raise ArgumentError(f"a level needs a new name of letters and digits, and {level.name!r} is not one")
    if not re.fullmatch("#[0-9a-fA-F]{6}", level.colour):
        raise ArgumentError(f"the colour of {level.name} is {level.colour!r}; write it as #rrggbb")
    if not (level.nominal_error > LEVELS["fp32"].nominal_error and level.has_kernel_of(LEVELS.values())):
        raise ArgumentError(f"no kernel computes the level {level.name}; docs/passes.md lists what its fields may be")
    _ALL[level.name] = LEVELS[level.name] = level
    # Reinserting every entry keeps `LEVELS` in order of accuracy.
    for each in sorted(LEVELS.values(), key=lambda each: each.nominal_error):
        LEVELS[each.name] = LEVELS.pop(each.name)
    return level


def level_named(spelling: str) -> Level:
    """Returns the level for a name, which may be followed by options in braces."""
    if not isinstance(spelling, str):
        raise unknown_name("level", spelling, _ALL)
    return _ALL.get(spelling) or _ON_GPU.get(spelling) or _with_options(spelling)


@functools.lru_cache
def _with_options(spelling: str) -> Level:
    # This matches `name{options}`, such as `sr4{seed=1}`.
    match = re.fullmatch(r"(\w+)\{([^{}]*)\}", spelling)
    if not (match and match[1] in _ALL):
        raise unknown_name("level", spelling, _ALL)
    return with_options(_ALL[match[1]], match[2])


def seeded(spelling: str, seed: int) -> str:
    """Returns the level's spelling, with this seed added if the level is stochastic and `spelling` sets no seed."""
    level = level_named(spelling)
    is_open = level.is_stochastic and "seed=" not in level.options
    return str(with_options(_ALL[level.name], f"{level.options},seed={seed % SEEDS}") if is_open else level)


def native_level(dtype: np.dtype[Any]) -> BlockedLevel:
    """Returns the level that computes a float32 or float64 product at its own precision."""
    return next(level for level in LEVELS.values() if level.operands == dtype)


def levels_for(dtype: np.dtype[Any]) -> tuple[BlockedLevel, ...]:
    """Returns the `LEVELS` that a product of this dtype can take: its native level first, then the less accurate."""
    own = native_level(dtype)
    return tuple(level for level in LEVELS.values() if level.nominal_error >= own.nominal_error)
