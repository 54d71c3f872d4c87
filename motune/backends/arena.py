"""Places temporary buffers in one arena, reusing the space of each after its last use."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Collection, Sequence

import numpy as np

from motune.backends.tensors import Buffer
from motune.ir.sizes import Size, ceil_div, maximum, typical
from motune.ir.types import Array

ALIGNMENT = 64
HUGE_PAGE = 2 << 20


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple


def aligned_bytes(nbytes: int) -> Array:
    """Zeros on a cache line or, if it is large, on huge pages.

    A block of packed operands that spans small pages falls unevenly on the cache's sets and evicts itself.
    NumPy asks the kernel for huge pages from 4 MiB on; pages that are never touched cost nothing.
    """
    alignment = HUGE_PAGE if nbytes >= HUGE_PAGE // 8 else ALIGNMENT
    raw = np.zeros(round_up(nbytes, alignment) + alignment, np.uint8)
    start = -raw.ctypes.data % alignment
    return raw[start : start + nbytes]


def assign_offsets(uses: Sequence[Collection[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """Each buffer's offset and the arena's size, given the buffers that each step touches."""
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
    starts = [
        *itertools.accumulate(
            (round_up(maximum(*sorted(x, key=str)), ALIGNMENT) for x in bins.lengths), initial=space.size
        )
    ]
    return offsets | {buffer: starts[number] for buffer, number in bins.numbers.items()}, starts[-1]


class _Bins:
    """For buffers whose lengths come at run time. A bin holds one at a time, and is as long as its longest."""

    def __init__(self) -> None:
        self.lengths: list[set[int]] = []
        self.numbers: dict[Buffer, int] = {}
        #: The typical length of each bin, and the bins that are empty.
        self._typical: list[int] = []
        self._free: set[int] = set()

    def take(self, buffer: Buffer) -> None:
        if buffer in self.numbers:
            return
        wanted = typical(buffer.nbytes)
        if not self._free:
            self._free.add(len(self.lengths))
            self.lengths.append(set())
            self._typical.append(0)
        # The smallest that fits, or else the largest.
        number = min(self._free, key=lambda n: (self._typical[n] < wanted, abs(self._typical[n] - wanted), n))
        self._free.remove(number)
        self.lengths[number].add(buffer.nbytes)
        self.numbers[buffer], self._typical[number] = number, max(self._typical[number], wanted)

    def give_back(self, buffer: Buffer) -> None:
        self._free.add(self.numbers[buffer])


def _footprint(buffer: Buffer) -> int:
    return round_up(max(buffer.nbytes, 1), ALIGNMENT)


class _FreeSpace:
    """A best-fit allocator that grows at its end."""

    def __init__(self) -> None:
        self.size = 0
        self._by_length: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, length: int) -> int:
        fit = bisect.bisect_left(self._by_length, (length, 0))
        if fit < len(self._by_length):
            start = self._by_length[fit][1]
            end = self._remove(start)
            if start + length < end:
                self._add(start + length, end)
            return start
        start = self._start_of.get(self.size, self.size)
        if start < self.size:
            self._remove(start)
        self.size = start + length
        return start

    def give_back(self, start: int, length: int) -> None:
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
        end = self._end_of.pop(start)
        del self._start_of[end]
        del self._by_length[bisect.bisect_left(self._by_length, (end - start, start))]
        return end
