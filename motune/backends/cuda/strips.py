"""Emits the GPU kernel that runs before and after a matrix product C = A @ B. `sweeps.py` plans its launches.

It does up to three jobs in one launch: it evaluates an elementwise formula, *sketches* values for the guard (the
run-time check of the product's error), and *converts* the result to a low-precision operand.

A *line* is a row of A or of C, or a column of B, and *depth* is the position along a line. A thread block takes a
*strip* of neighbouring lines, and moves along it tile by tile. Its threads read a tile in the order in which it lies in
memory. Where a later stage needs the tile in another order, the threads exchange values through shared memory. Loads
and stores are therefore coalesced for row-major and column-major matrices alike.

The first pass evaluates the formula, sketches by adding up the strip's lines with random signs, and finds each line's
largest magnitude. The second pass, which only a conversion has, scales and rounds each line, and stores it with the
depth contiguous.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from motune.backends.cuda.elements import LANES, Access, Evaluation, Walk
from motune.backends.cuda.kernels import THREADS, Block, Kernel
from motune.backends.llvm.emitter import joined, parts
from motune.backends.llvm.rounding import LineStatistics, factors_for, narrow, scales_for, storage_for, widen
from motune.backends.llvm.values import F32, U32, U64, Pointer, Value
from motune.backends.work import Formula
from motune.ir.types import DType
from motune.levels import BlockedLevel
from motune.levels.tensor import REMAINDER, ROUNDED


@dataclass(frozen=True)
class Tiling:
    """How a block's threads cover a tile of `height` lines by `width` of depth.

    Each thread stays on the same lines, and takes a few vectors of `lanes` elements from them.
    """

    height: int
    width: int
    lanes: int
    #: Whether the lanes, and neighbouring threads, go across the lines and not along them.
    is_across: bool

    @property
    def elements(self) -> int:
        """The number of a tile's elements that each thread takes."""
        return self.height * self.width // THREADS

    def line(self, thread: Value) -> Value:
        """Returns the thread's first line, counted within the strip."""
        return thread * self.lanes % self.height if self.is_across else thread // (THREADS // self.height)

    def depths(self, thread: Value) -> list[Value]:
        """Returns the depth within the tile at which each of the thread's vectors starts."""
        stride = THREADS * self.lanes // self.height
        first = thread * self.lanes // self.height if self.is_across else thread * self.lanes % stride
        return [first + start for start in range(0, self.width, stride)]


class Rounding(NamedTuple):
    """How an operand is converted: the precision `level` that scales and rounds it, and the layout of the result.

    Each of `parts` is `ROUNDED`, the rounded value, or `REMAINDER`, what that rounding left over. A line is cut into
    chunks of `chunk` elements, and each chunk's parts are stored one after another. A single library product of two
    such operands then sums all the terms, such as remainder·rounded + rounded·rounded.
    """

    level: BlockedLevel
    parts: tuple[int, ...]
    chunk: int


@dataclass(frozen=True)
class Strips(Kernel):
    """The kernel that evaluates `formula` strip by strip, with optional sketches and an optional conversion."""

    formula: Formula
    #: How each operand is loaded and, last, how the result is stored if there is one. A conversion reads the last of
    #: these tensors, which holds the formula's final value.
    accesses: tuple[Access, ...]
    has_result: bool
    tiling: Tiling
    #: The number of batch axes, which come before the lines and the depth.
    batch_rank: int
    #: For each sketch, the index of the value to sum among the formula's values, and the seed of the signs.
    sketches: tuple[tuple[int, int], ...]
    rounding: Rounding | None

    def __str__(self) -> str:
        jobs = {"loop": self.has_result, "sketch": self.sketches, "convert": self.rounding}
        return "+".join(name for name, is_wanted in jobs.items() if is_wanted)

    def emit(self, block: Block) -> None:
        strip = _Strip(self, block)
        largest = strip.first_pass()
        if self.rounding:
            strip.second_pass(self.rounding, strip.largest_by_line(largest))


def with_sign(x: Value, index: Value, seed: int) -> Value:
    """Returns `x` or `-x`, chosen by a hash of `index`. Different seeds give independent signs."""
    mixed = (index.cast(U64) * 4 + (seed + 1)) * 0x9E37_79B9_7F4A_7C15
    mixed = (mixed ^ mixed >> 29) * 0xBF58_476D_1CE4_E5B9
    return (mixed >> 63 == 0).select(x, -x)


class _Strip:
    """Emits the work of one thread block of `Strips`. Blocks are numbered by matrix, then strip, then piece of depth.

    A *piece* is the `span` of depth that one block covers. `_number` is the strip's index across the whole batch, and
    `_top` is its first line. In the methods, `left` is the depth at which the current tile starts, and a `tensor` of −1
    is the last tensor.
    """

    def __init__(self, kernel: Strips, block: Block) -> None:
        self._kernel, self._block, self._e, self._tiling = kernel, block, block.e, kernel.tiling
        tensors, self._dtype = len(kernel.accesses), kernel.accesses[-1].dtype
        self._lines, self._depth, strips, pieces, self._span = block.words(5)
        self._origins, self._line_strides, self._depth_strides = (block.words(tensors) for _ in range(3))
        self._number, self._piece = block.index // pieces, block.index % pieces
        self._matrix, self._top = self._number // strips, self._number % strips * kernel.tiling.height
        self._origins = Walk(block, tensors, kernel.batch_rank).advance(self._origins, self._matrix)
        self._line = self._top + kernel.tiling.line(block.thread)
        #: A tile in shared memory. Each line is padded by one element, so that a column falls on different banks.
        self._tile = block.shared(self._dtype, kernel.tiling.height * (kernel.tiling.width + 1))

    def first_pass(self) -> Value:
        """Emits the loop over tiles that evaluates the formula, stores its result and writes the sketches.

        It returns a vector with one lane for each element that the thread takes from a tile. A lane has the largest
        magnitude seen there in any tile, as the float's bits in an unsigned integer.
        """
        kernel, block, e, tiling = self._kernel, self._block, self._e, self._tiling
        sketches = [(number, seed, block.pointer(self._dtype)) for number, seed in kernel.sketches]
        evaluation, start = Evaluation(block, kernel.formula, self._origins), self._piece * self._span
        # Magnitudes are compared as integers, with the sign bit shifted out. PTX's `abs` would leave the sign bit on a
        # NaN, which would then count as the least magnitude.
        unsigned = U32 if self._dtype == F32 else U64
        shifted = e.variable(e.constant(0, unsigned, tiling.elements))
        with e.range(start, self._depth.min(start + self._span), tiling.width) as left:
            inside = self._inside(left)
            operands = [self._load(number, left) for number in range(len(kernel.accesses) - kernel.has_result)]
            values = evaluation.values(operands, inside)
            if kernel.has_result:
                self._store(left, values[-1])
            for number, seed, sums in sketches:
                self._sketch(left, inside.select(values[number], 0), seed, sums + self._number * self._depth)
            shifted.value = shifted.value.max(inside.select(values[-1], 0).view(unsigned) << 1)
        evaluation.finish()
        return shifted.value >> 1

    def largest_by_line(self, largest: Value) -> Pointer:
        """Combines the threads' maxima, and returns a shared array with the largest magnitude of each line."""
        block, tiling = self._block, self._tiling
        shared = block.shared(largest.dtype, tiling.height)
        with self._e.when(block.thread < tiling.height):
            shared[block.thread] = 0
        block.barrier()
        # `own` has this thread's maximum for each line that it touches.
        own = functools.reduce(Value.max, parts(largest, tiling.lanes if tiling.is_across else 1))
        for lane in range(own.lanes):
            block.atomic("umax", shared + (tiling.line(block.thread) + lane), own.lane(lane))
        block.barrier()
        return shared.view(self._dtype)

    def second_pass(self, rounding: Rounding, largest: Pointer) -> None:
        """Emits the conversion, which stores each line's scale and then its rounded values, padded with zeros."""
        block, e, (level, stored_parts, chunk) = self._block, self._e, rounding
        scales, data = block.pointer(self._dtype), block.pointer(storage_for(level.operands))
        padded_lines, padded_depth = block.words(2)
        # The stores run along the lines, whichever way the loads run.
        tiling = Tiling(self._tiling.height, self._tiling.width, min(LANES, self._tiling.elements), is_across=False)
        line, depths = self._top + tiling.line(block.thread), tiling.depths(block.thread)
        scale = scales_for(level, LineStatistics.of(largest[tiling.line(block.thread)]), self._dtype)
        with e.when((line < self._lines) & (depths[0] == 0)):
            scales[self._matrix * self._lines + line] = scale
        # Multiplying by both factors divides by the scale, without overflow.
        boost, reciprocal = factors_for(scale)
        row = data + (self._matrix * padded_lines + line) * padded_depth * len(stored_parts)

        with e.range(0, padded_depth, tiling.width) as left:
            x = self._inside(left).select(self._load(-1, left), 0)
            if tiling != self._tiling:
                self._share(x)
                x = joined([element.load(1) for element in self._in_tile(tiling)])
                block.barrier()
            rounded = _rounded(x * boost * reciprocal, level.operands)
            for offset, *vectors in zip(depths, *(parts(rounded[n], tiling.lanes) for n in stored_parts), strict=True):
                depth = left + offset
                # `first` is the depth at which this chunk starts. Every earlier chunk is stored once for each part, and
                # this chunk's parts lie `length` apart.
                first = depth // chunk * chunk if vectors[1:] else depth.like(0)
                place, length = row + (depth + first * (len(vectors) - 1)), (padded_depth - first).min(chunk)
                with e.when((line < self._lines) & (depth < padded_depth)):
                    for number, vector in enumerate(vectors):
                        block.store(place + length * number, vector)

    def _sketch(self, left: Value, x: Value, seed: int, sums: Pointer) -> None:
        """Adds up the lines of the tile `x` with random signs, and stores one sum for each depth in `sums`."""
        block, tiling = self._block, self._tiling
        across = self._e.iota(x.lanes) % tiling.lanes if tiling.is_across else 0
        self._share(with_sign(x, self._line + across, seed))
        with block.spread(0, (self._depth - left).min(tiling.width)) as offset:
            column = (self._tile[offset + line * (tiling.width + 1)] for line in range(tiling.height))
            sums[left + offset] = functools.reduce(operator.add, column)
        block.barrier()

    def _in_tile(self, tiling: Tiling) -> Iterator[Pointer]:
        """Yields the address in the shared tile of each element that this thread takes under `tiling`."""
        thread, pitch = self._block.thread, tiling.width + 1
        for depth in tiling.depths(thread):
            first = self._tile + (tiling.line(thread) * pitch + depth)
            yield from (first + lane * (pitch if tiling.is_across else 1) for lane in range(tiling.lanes))

    def _share(self, x: Value) -> None:
        """Stores the thread's elements in the shared tile, and waits until all threads have."""
        for lane, element in enumerate(self._in_tile(self._tiling)):
            element.store(x.lane(lane))
        self._block.barrier()

    def _inside(self, left: Value) -> Value:
        """Returns a mask of the thread's elements that are within the matrix. A vector never crosses the edge."""
        depths = self._tiling.depths(self._block.thread)
        return joined(
            [((self._line < self._lines) & (left + x < self._depth)).splat(self._tiling.lanes) for x in depths]
        )

    def _vector_addresses(self, tensor: int, left: Value) -> Iterator[tuple[Value, Value]]:
        """Yields the address and the lane stride of each of the thread's vectors, in the tensor with index `tensor`.

        A line or a depth outside the matrix is replaced by 0, so that loads need no branch.
        """
        origin, line_stride, depth_stride = (
            x[tensor] for x in (self._origins, self._line_strides, self._depth_strides)
        )
        line = (self._line < self._lines).select(self._line, 0)
        for offset in self._tiling.depths(self._block.thread):
            depth = (left + offset < self._depth).select(left + offset, 0)
            yield (
                origin + line * line_stride + depth * depth_stride,
                line_stride if self._tiling.is_across else depth_stride,
            )

    def _load(self, tensor: int, left: Value) -> Value:
        access, lanes = self._kernel.accesses[tensor], self._tiling.lanes
        return joined([access.load(self._block, *place, lanes) for place in self._vector_addresses(tensor, left)])

    def _store(self, left: Value, x: Value) -> None:
        vectors, masks = (parts(each, self._tiling.lanes) for each in (x, self._inside(left)))
        for place, vector, mask in zip(self._vector_addresses(-1, left), vectors, masks, strict=True):
            with self._e.when(mask.lane(0)):
                self._kernel.accesses[-1].store(self._block, *place, vector)


def _rounded(scaled: Value, operands: DType) -> dict[int, Value]:
    """Rounds scaled values to the type `operands`, and returns the bits of the `ROUNDED` and `REMAINDER` parts."""
    stored = storage_for(operands)
    # Each `True` says that the target has float16 conversion instructions.
    bits = narrow(scaled, operands, True).cast(stored)
    rest = scaled - widen(bits, operands, F32, True).cast(scaled.dtype)
    return {ROUNDED: bits, REMAINDER: narrow(rest, operands, True).cast(stored)}
