"""Quantises a product's constant operand to a few bits at compile time, and lays it out as the kernels read it.

A *line* is the row or column of weights that one output sums over, along K. A weight becomes an integer *code*, with a
scale and an offset (a *grid*) for each *group* of 128 along K. A *strip* is the lines that are processed together, one
for each byte of a SIMD register, and a *tile* is a few strips. The other operand, the vector, is rounded at run time in
*blocks* of 64.

The precision *level* defines the rounding. A stochastic level keeps several roundings (*indexes*), which calls use in
turn. They are seeded by the *site*, the name of the product's place in the program.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from motune.backends.arena import aligned_bytes
from motune.backends.cpu.low_bit.kernels import BLOCKS_PER_GROUP
from motune.backends.cpu.low_bit.method import Method
from motune.backends.tensors import Address, Tensor
from motune.ir.limits import require_memory
from motune.ir.types import Array
from motune.levels import LowBitLevel
from motune.levels.low_bit import GROUP, LINES_TOGETHER, in_blocks


@dataclass(frozen=True, eq=False)
class Packed:
    """The arrays that the low-bit kernels read for one constant."""

    #: The codes' bytes, by index, tile, group, strip and order of reading.
    codes: Array
    #: The lines' scales and then their offsets, by tile, group and strip. If all groups agree, only one is stored.
    grids: Array
    #: For the run-time error estimate: at each position along K, the norm of the error that the weights' rounding
    #: causes if the vector is 1 there.
    by_place: Array
    #: For each block, the norm of the error from rounding the vector, if the block's scale is 1.
    by_block: Array
    #: For each index, the noise that is added to a vector's block before rounding. Only stochastic levels have it.
    dithers: Array | None

    def address(self, array: Array) -> Address:
        """Returns the address of one of these arrays. The address keeps this whole object alive in the cache."""
        return Tensor.constant(array, self).address


def pack(method: Method, level: LowBitLevel, site: str, lines: Tensor) -> Packed:
    """Returns the packed form of `lines`, a constant matrix with K as its last axis, from the cache if possible.

    Rounding takes as long as hundreds of calls, and tuning tries each level many times, so the cache is asked to keep
    the result even while no program uses it.
    """
    # Only stochastic rounding depends on the site. Without the site in the key, other levels share one packed copy.
    site, nbytes = site if level.is_stochastic else "", level.indexes * lines.size * level.bits // 8
    return lines.derived((method, level, site), lambda: _pack(method, level, site, lines.array()), nbytes)


@np.errstate(all="ignore")
def _pack(method: Method, level: LowBitLevel, site: str, lines: Array) -> Packed:
    """Rounds and encodes the lines a few at a time, and accumulates the factors for the error estimate."""
    (count, depth), dtype, width = lines.shape, lines.dtype, method.width
    groups, tiles = math.ceil(depth / GROUP), math.ceil(count / (method.strips * width))
    shape = tiles, groups, math.ceil(count / (tiles * width))
    nbytes = level.indexes * math.prod(shape) * BLOCKS_PER_GROUP * method.block_bytes
    require_memory(nbytes, f"a constant of {count}×{depth} at {level}", "use fewer indexes")
    codes = aligned_bytes(nbytes).reshape(level.indexes, *shape, -1)
    grids = aligned_bytes(math.prod(shape) * 2 * width * dtype.itemsize).view(dtype).reshape(*shape, 2, width)
    variances, squares, squared_scales = np.zeros(depth), np.zeros(groups * BLOCKS_PER_GROUP), np.zeros(groups)

    for first, part in zip(range(0, count, LINES_TOGETHER), level.rounded(lines, site), strict=True):
        # A weight is `low + scale * code`, and the method computes with `(code - zero) / unit`. These are the scale and
        # the offset that turn the method's value into the weight.
        by_line = np.stack([part.scales * method.unit, part.lows + part.scales * method.zero], axis=-1)
        strips = _in_strips(in_blocks(part.codes), width, 1)
        encoded = method.encode(strips.reshape(-1, *strips.shape[2:])).reshape(*strips.shape[:2], groups, -1)
        for number, grid in enumerate(_in_strips(by_line, width, 0)):
            tile, strip = divmod(first // width + number, shape[-1])
            codes[:, tile, :, strip], grids[tile, :, strip] = encoded[:, number], grid.transpose(1, 2, 0)
        blocks = in_blocks(lines[first : first + LINES_TOGETHER].astype(float, order="C"))
        variances += part.variances
        squares += np.einsum("nbk,nbk->b", blocks, blocks)
        squared_scales += np.square(part.scales, dtype=float).sum(axis=0)

    dithers = level.dithers(site)
    # Dithering doubles the variance. The float32 epsilon covers the float sums, which err even if nothing is rounded.
    by_block = method.sensitivities(squares, squared_scales.repeat(BLOCKS_PER_GROUP)) * (1 if dithers is None else 2)
    by_block += squares * float(np.finfo(np.float32).eps)
    grids = grids[:, :1].copy() if (grids == grids[:, :1]).all() else grids
    error_weights = np.sqrt(variances).astype(dtype), np.sqrt(by_block).astype(dtype)
    return Packed(codes, grids, *error_weights, None if dithers is None else dithers.astype(dtype))


def _in_strips(x: Array, width: int, axis: int) -> Array:
    """Pads `axis`, the axis of lines, with zeros to whole strips, and splits it into (strip, line in the strip)."""
    if spare := -x.shape[axis] % width:
        x = np.pad(x, [(0, spare * (each == axis)) for each in range(x.ndim)])
    return np.ascontiguousarray(x).reshape(*x.shape[:axis], -1, width, *x.shape[axis + 1 :])
