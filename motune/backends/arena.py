"""Assigns each temporary buffer an offset in one block of memory, the arena, and reuses its space after its last use.

A back end calls `assign_offsets` once it has lowered a graph to a list of steps (kernel calls). The length of a buffer
may be a `Size`, an expression in array dimensions that are known only at run time. Such buffers are placed after all
the fixed-length buffers, and their offsets are `Size` expressions too.
"""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Sequence

import numpy as np

from motune.backends.tensors import Buffer, Tensor
from motune.ir.sizes import Size, ceil_div, maximum, typical
from motune.ir.types import Array

ALIGNMENT = 64
HUGE_PAGE = 2 << 20


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def aligned_bytes(nbytes: int) -> Array:
    """Returns a zeroed byte array that is aligned to a cache line or, if it is large, to a huge page.

    A block of packed matrix operands that spans small pages maps unevenly to the cache's sets and evicts itself. NumPy
    asks the operating system for huge pages from 4 MiB on; pages that are never touched cost nothing.
    """
    alignment = HUGE_PAGE if nbytes >= HUGE_PAGE // 8 else ALIGNMENT
    raw = np.zeros(round_up(nbytes, alignment) + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + nbytes]


def aligned_copy(constant: Tensor) -> Tensor:
    """Returns a constant's elements in C order, in memory from `aligned_bytes`. A broadcast axis is stored once."""
    source = constant.distinct

    def copy() -> Array:
        data = aligned_bytes(source.type.nbytes).view(source.dtype).reshape(source.shape)
        data[...] = source.array()
        return data

    return Tensor.constant(source.derived("aligned", copy)).broadcast(constant.shape)


def assign_offsets(uses: Sequence[Collection[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Returns each buffer's offset and the arena's size. `uses[i]` holds the buffers that step i reads or writes."""
    last_use = {buffer: step for step, buffers in enumerate(uses) for buffer in buffers}
    offsets: dict[Buffer, int] = {}
    space, bins = _FreeSpace(), _Bins()
    for step, buffers in enumerate(uses):
        for buffer in buffers:
            if type(buffer.nbytes) is Size:
                bins.take(buffer)
            elif buffer not in offsets:
                offsets[buffer] = space.take(_footprint(buffer))
        for buffer in (buffer for buffer in buffers if last_use[buffer] == step):
            if buffer in offsets:
                space.give_back(offsets[buffer], _footprint(buffer))
            else:
                bins.give_back(buffer)
    # The bins follow the fixed-length part. The last entry is the end of the last bin, and so the arena's size.
    starts = [
        *itertools.accumulate(
            (round_up(maximum(*sorted(x, key=str)), ALIGNMENT) for x in bins.lengths), initial=space.size
        )
    ]
    return offsets | {buffer: starts[number] for buffer, number in bins.numbers.items()}, starts[-1]


class _Bins:
    """Allocates the buffers whose lengths are known only at run time.

    A bin is a part of the arena that holds one buffer at a time, and is as long as the longest buffer assigned to it.
    """

    def __init__(self) -> None:
        #: For each bin, the lengths of all the buffers that were assigned to it.
        self.lengths: list[set[int]] = []
        #: The index of each buffer's bin.
        self.numbers: dict[Buffer, int] = {}
        #: Each bin's length at representative run-time sizes, which guides the choice of a bin, and the indices of the
        #: free bins.
        self._typical: list[int] = []
        self._free: set[int] = set()

    def take(self, buffer: Buffer) -> None:
        """Assigns the buffer to a free bin, or to a new bin if none is free. A buffer that has a bin keeps it."""
        if buffer in self.numbers:
            return
        wanted = typical(buffer.nbytes)
        if not self._free:
            self._free.add(len(self.lengths))
            self.lengths.append(set())
            self._typical.append(0)
        # Choose the smallest free bin that is large enough, or else the largest.
        number = min(self._free, key=lambda n: (self._typical[n] < wanted, abs(self._typical[n] - wanted), n))
        self._free.remove(number)
        self.lengths[number].add(buffer.nbytes)
        self.numbers[buffer], self._typical[number] = number, max(self._typical[number], wanted)

    def give_back(self, buffer: Buffer) -> None:
        self._free.add(self.numbers[buffer])


def _footprint(buffer: Buffer) -> int:
    """Returns the bytes to reserve for a buffer: a whole number of cache lines, and at least one."""
    return round_up(max(buffer.nbytes, 1), ALIGNMENT)


class _FreeSpace:
    """A best-fit allocator for buffers of fixed length. It extends the arena when no free range is large enough."""

    def __init__(self) -> None:
        self.size = 0
        #: The free ranges as sorted (length, start) pairs. The two dicts map a range's start to its end, and its end to
        #: its start.
        self._by_length: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, length: int) -> int:
        """Allocates `length` bytes and returns their offset."""
        fit = bisect.bisect_left(self._by_length, (length, 0))
        if fit < len(self._by_length):
            start = self._by_length[fit][1]
            end = self._remove(start)
            if start + length < end:
                self._add(start + length, end)
            return start
        # No range fits, so the arena grows. If a free range ends at the arena's end, the allocation starts there.
        start = self._start_of.get(self.size, self.size)
        if start < self.size:
            self._remove(start)
        self.size = start + length
        return start

    def give_back(self, start: int, length: int) -> None:
        """Frees a range, and merges it with the free ranges on either side."""
        end = start + length
        if end in self._end_of:
            end = self._remove(end)
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start)
        self._add(start, end)

    def _add(self, start: int, end: int) -> None:
        bisect.insort(self._by_length, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _remove(self, start: int) -> int:
        """Removes the free range that begins at `start`, and returns its end."""
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_length[bisect.bisect_left(self._by_length, (end - start, start))]
        return end
