"""A compiled program as data: its steps, and the encoding of them that the native entry runs.

A *word* is 64 bits. The *entry* is the generated function that a call enters, which runs the steps in order. A schedule
holds each address as a slot and an offset, and each call supplies the table of pointers that the slots index.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from motune.backends.arena import ALIGNMENT, assign_offsets, round_up
from motune.backends.cpu.runtime import MAX_WORDS, SECOND_SLOT, STOP_SLOT
from motune.backends.cpu.tasks import Pick, TaskKernel, Word
from motune.backends.llvm.module import Kernel
from motune.backends.tensors import Address, Buffer
from motune.ir.sizes import Size, maximum
from motune.ir.types import Array

#: Roughly the cycles of work that repay handing it to another thread.
CLAIM_CYCLES = 20_000

NUMBER_SLOT, ARENA_SLOT, FIRST_EXTERNAL_SLOT = 0, 2, 3
#: The word that a step sets to make the entry return, and the one that tells the caller that the guard fired.
STOP_FLAG = Address(Buffer(32))
FIRED_FLAG = STOP_FLAG + 8
#: The word that holds the call's number, by which a stochastic level picks one of its stored roundings.
CALL_NUMBER = STOP_FLAG + 16
#: The word that tells the caller that the call probably missed its budget.
MISSED_FLAG = STOP_FLAG + 24


#: What has a slot in the table: a constant, a kernel, or a size or a `Pick` that the prologue works out.
Resident = Buffer | Kernel | Pick | int


def cell_address(number: int) -> Address:
    return MISSED_FLAG + 8 * (1 + number)


@dataclass(frozen=True)
class Step:
    kernel: TaskKernel
    tasks: int
    #: An estimate for one task, which sets how many a thread claims at once.
    cycles: int
    record: tuple[Word, ...]
    #: The bytes that each thread needs for itself.
    scratch: int = 0
    #: The address of a word, if the step runs only where that is set.
    condition: Address | None = None

    @property
    def words(self) -> tuple[Word, ...]:
        grain = maximum(1, CLAIM_CYCLES // (self.cycles + 50))
        return (self.condition or 0, self.kernel, self.tasks, grain, *self.record)


@dataclass(frozen=True)
class Schedule:
    """Encoded steps. It holds no address, so it runs wherever its slots are filled."""

    code: Array
    #: Where in the code each step starts, and where the last one ends.
    starts: Sequence[int]
    #: The table's slots, from `FIRST_EXTERNAL_SLOT` on: first the caller's buffers, then these.
    externals: int
    residents: tuple[Resident, ...]
    arena_bytes: int
    scratch_bytes: int

    @property
    def first_resident(self) -> int:
        return FIRST_EXTERNAL_SLOT + self.externals


def encode(steps: Sequence[Step], externals: Sequence[Buffer]) -> Schedule:
    """`externals` are the buffers that the caller supplies. Any other that is no constant goes in the arena."""
    slots: dict[Resident, int] = {buffer: FIRST_EXTERNAL_SLOT + n for n, buffer in enumerate(externals)}
    offsets, arena_bytes = assign_offsets(
        [dict.fromkeys(b for b in _buffers(step.words) if _is_temporary(b, slots)) for step in steps]
    )

    def slot(resident: Resident) -> int:
        for option in resident.options if isinstance(resident, Pick) else ():
            slot(option)
        return slots.setdefault(resident, FIRST_EXTERNAL_SLOT + len(slots))

    def pair(word: Word) -> tuple[int, int]:
        if isinstance(word, int):
            return NUMBER_SLOT, word
        if not isinstance(word, Address):
            return slot(word), 0
        if word.buffer in offsets:
            base, offset = ARENA_SLOT, offsets[word.buffer] + word.offset
        else:
            base, offset = STOP_SLOT if word.buffer is STOP_FLAG.buffer else slot(word.buffer), word.offset
        return (base + slot(offset) * SECOND_SLOT, 0) if type(offset) is Size else (base, offset)

    code: list[int] = []
    starts = [0]
    for step in steps:
        words = step.words
        assert len(words) <= MAX_WORDS
        code += [len(words), *(half for word in words for half in pair(word))]
        starts.append(len(code))
    return Schedule(
        code=np.array([*code, 0], np.int64),
        starts=starts,
        externals=len(externals),
        residents=tuple(slots)[len(externals) :],
        arena_bytes=arena_bytes,
        scratch_bytes=round_up(maximum(0, *(step.scratch for step in steps)), ALIGNMENT),
    )


def _is_temporary(buffer: Buffer, externals: Container[Resident]) -> bool:
    return buffer.data is None and buffer is not STOP_FLAG.buffer and buffer not in externals


def _buffers(record: Iterable[Word]) -> Iterable[Buffer]:
    return (word.buffer for word in record if isinstance(word, Address))
