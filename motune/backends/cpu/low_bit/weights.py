"""Rounds a constant operand to a few bits ahead of time, and lays it out as the kernels read it."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from motune.backends.arena import aligned_bytes
from motune.backends.cpu.low_bit.kernels import BLOCKS_PER_GROUP
from motune.backends.cpu.low_bit.method import Method
from motune.backends.tensors import Address, Tensor
from motune.ir.limits import require_room
from motune.ir.types import Array
from motune.levels import LowBitLevel
from motune.levels.low_bit import GROUP, LINES_TOGETHER, in_blocks


@dataclass(frozen=True, eq=False)
class Packed:
    #: By index, tile, group, strip and order of reading.
    codes: Array
    #: By tile, group and strip, the steps and then the offsets of the lines. One group stands for all if they agree.
    grids: Array
    #: As `ErrorWeights` has them.
    by_place: Array
    by_block: Array
    dithers: Array | None

    def address(self, array: Array) -> Address:
        """Of one of its arrays. A schedule that has the address keeps all of this in the cache."""
        return Tensor.constant(array, self).address


def pack(method: Method, level: LowBitLevel, site: str, lines: Tensor) -> Packed:
    """`lines` is a constant matrix with K as its last axis.

    Rounding takes as long as hundreds of calls and a search comes back to each level, so the cache is asked to keep it.
    """
    site, nbytes = site if level.is_stochastic else "", level.indexes * lines.size * level.bits // 8
    return lines.derived((method, level, site), lambda: _pack(method, level, site, lines.array()), nbytes)


@np.errstate(all="ignore")
def _pack(method: Method, level: LowBitLevel, site: str, lines: Array) -> Packed:
    (count, depth), dtype, width = lines.shape, lines.dtype, method.width
    groups, tiles = math.ceil(depth / GROUP), math.ceil(count / (method.strips * width))
    shape = tiles, groups, math.ceil(count / (tiles * width))
    nbytes = level.indexes * math.prod(shape) * BLOCKS_PER_GROUP * method.block_bytes
    require_room(nbytes, f"a constant of {count}×{depth} at {level}", "use fewer indexes")
    codes = aligned_bytes(nbytes).reshape(level.indexes, *shape, -1)
    grids = aligned_bytes(math.prod(shape) * 2 * width * dtype.itemsize).view(dtype).reshape(*shape, 2, width)
    variances, squares, steps = np.zeros(depth), np.zeros(groups * BLOCKS_PER_GROUP), np.zeros(groups)

    for first, part in zip(range(0, count, LINES_TOGETHER), level.rounded(lines, site), strict=True):
        by_line = np.stack([part.scales * method.unit, part.lows + part.scales * method.zero], axis=-1)
        strips = _in_strips(in_blocks(part.codes), width, 1)
        encoded = method.encode(strips.reshape(-1, *strips.shape[2:])).reshape(*strips.shape[:2], groups, -1)
        for number, grid in enumerate(_in_strips(by_line, width, 0)):
            tile, strip = divmod(first // width + number, shape[-1])
            codes[:, tile, :, strip], grids[tile, :, strip] = encoded[:, number], grid.transpose(1, 2, 0)
        blocks = in_blocks(lines[first : first + LINES_TOGETHER].astype(float, order="C"))
        variances += part.variances
        squares += np.einsum("nbk,nbk->b", blocks, blocks)
        steps += np.square(part.scales, dtype=float).sum(axis=0)

    dithers = level.dithers(site)
    # A dither doubles the variance. Even a product that rounds no vector has that of its float sums.
    by_block = method.sensitivities(squares, steps.repeat(BLOCKS_PER_GROUP)) * (1 if dithers is None else 2)
    by_block += squares * float(np.finfo(np.float32).eps)
    grids = grids[:, :1].copy() if (grids == grids[:, :1]).all() else grids
    error_weights = np.sqrt(variances).astype(dtype), np.sqrt(by_block).astype(dtype)
    return Packed(codes, grids, *error_weights, None if dithers is None else dithers.astype(dtype))


def _in_strips(x: Array, width: int, axis: int) -> Array:
    """With the axis of lines padded with zeros, and cut in two."""
    if spare := -x.shape[axis] % width:
        x = np.pad(x, [(0, spare * (each == axis)) for each in range(x.ndim)])
    return np.ascontiguousarray(x).reshape(*x.shape[:axis], -1, width, *x.shape[axis + 1 :])
