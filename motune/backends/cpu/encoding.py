"""Encodes steps as the array of words that the native entry runs.

It holds each address as a slot and an offset, and each call supplies the table of pointers that the slots index.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from motune.backends.arena import ALIGNMENT, assign_offsets, round_up
from motune.backends.cpu.control import Encoded, Numbered, Segment, SlotOf, Variable, gather
from motune.backends.cpu.runtime import MAX_WORDS, SECOND_SLOT, STOP_SLOT
from motune.backends.cpu.schedule import STOP_FLAG, Step
from motune.backends.cpu.tasks import Pick, Word
from motune.backends.llvm.module import Kernel
from motune.backends.tensors import Address, Buffer
from motune.errors import IRError
from motune.ir.sizes import Size, maximum
from motune.ir.types import Array

NUMBER_SLOT, ARENA_SLOT, FIRST_EXTERNAL_SLOT = 0, 2, 3

#: What has a slot in the table: a constant, a kernel, a size or a `Pick` that the prologue works out, or a word that a
#: loop does.
Resident = Buffer | Kernel | Pick | int | Variable


@dataclass(frozen=True)
class Schedule:
    """Encoded steps. It holds no address, so it runs wherever its slots are filled."""

    code: Array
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
        [
            dict.fromkeys(b for b in _buffers((step.condition or 0, *step.record)) if _is_temporary(b, slots))
            for step in steps
        ]
    )
    #: The program's own steps, and then those of its loops.
    runs = [gather(steps, externals)]

    def slot(resident: Resident) -> int:
        for option in resident.options if isinstance(resident, Pick) else ():
            slot(option)
        return slots.setdefault(resident, FIRST_EXTERNAL_SLOT + len(slots))

    def pair(word: Encoded) -> tuple[int, int]:
        if isinstance(word, int):
            return NUMBER_SLOT, word
        if isinstance(word, Segment):
            runs.append(word.steps)
            return NUMBER_SLOT, 8 * sum(map(_length, runs[:-1]))
        if isinstance(word, SlotOf):
            return NUMBER_SLOT, slot(word.variable)
        if not isinstance(word, Address):
            return slot(word), 0
        if word.buffer in offsets:
            base, offset = ARENA_SLOT, offsets[word.buffer] + word.offset
        else:
            base, offset = STOP_SLOT if word.buffer is STOP_FLAG.buffer else slot(word.buffer), word.offset
        return (base + slot(offset) * SECOND_SLOT, 0) if type(offset) is Size else (base, offset)

    code: list[int] = []
    for run in runs:
        for number, words in run:
            if len(words) > MAX_WORDS:
                raise IRError("a loop's body is too long to compile; move part of it out of the loop")
            code += [len(words) + number * SECOND_SLOT, *(half for word in words for half in pair(word))]
        code.append(0)
    return Schedule(
        code=np.array(code, np.int64),
        externals=len(externals),
        residents=tuple(slots)[len(externals) :],
        arena_bytes=arena_bytes,
        scratch_bytes=round_up(maximum(0, *(step.scratch for step in steps)), ALIGNMENT),
    )


def _length(run: Sequence[Numbered]) -> int:
    return 1 + sum(1 + 2 * len(words) for _, words in run)


def _is_temporary(buffer: Buffer, externals: Container[Resident]) -> bool:
    return buffer.data is None and buffer is not STOP_FLAG.buffer and buffer not in externals


def _buffers(record: Iterable[Word]) -> Iterable[Buffer]:
    return (word.buffer for word in record if isinstance(word, Address))
