"""Encodes a lowered program's *steps* (kernel launches) as the array of 64-bit words that the native runtime runs.

The result, a `Schedule`, holds each address as a *slot* and an offset. Each call supplies the *table* of pointers that
the slots index, so one schedule serves any arguments, in the JIT and in exported files. Temporaries get their offsets
in one block of memory, the *arena*, here. `runtime.py` describes the format.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from motune.backends.arena import ALIGNMENT, assign_offsets, round_up
from motune.backends.cpu.control import Encoded, Numbered, Segment, SlotOf, Variable, build_nests
from motune.backends.cpu.runtime import MAX_WORDS, SECOND_SLOT, STOP_SLOT
from motune.backends.cpu.schedule import STOP_FLAG, Step
from motune.backends.cpu.tasks import Pick
from motune.backends.llvm.module import Kernel
from motune.backends.tensors import Address, Buffer
from motune.errors import IRError
from motune.ir.sizes import Size, maximum
from motune.ir.types import Array

#: The slot that always holds 0, for plain numbers; the arena's slot; and the slot of the caller's first buffer. Slot 1
#: is the runtime's `STOP_SLOT`, the address of the flag that ends a call.
NUMBER_SLOT, ARENA_SLOT, FIRST_EXTERNAL_SLOT = 0, 2, 3

#: A *resident* is anything that gets a slot, other than a caller's buffer. It is a constant; a kernel; a symbolic size
#: or a choice of kernel (`Pick`), both computed at the start of each call; or a `Variable` that a loop's kernel sets.
Resident = Buffer | Kernel | Pick | int | Variable


@dataclass(frozen=True)
class Schedule:
    """A program's encoded steps. It holds no address, so it can run in any process that fills its slots."""

    code: Array
    #: The slots from `FIRST_EXTERNAL_SLOT` on hold `externals` buffers that the caller supplies, and then the
    #: residents.
    externals: int
    residents: tuple[Resident, ...]
    arena_bytes: int
    #: The private memory that each thread needs.
    scratch_bytes: int

    @property
    def first_resident(self) -> int:
        return FIRST_EXTERNAL_SLOT + self.externals


def encode(steps: Sequence[Step], externals: Sequence[Buffer]) -> Schedule:
    """Encodes the steps, with each outermost loop or branch compiled into one kernel.

    `externals` are the buffers that the caller supplies. Any other buffer that is not a constant goes in the arena.
    """
    slots: dict[Resident, int] = {buffer: FIRST_EXTERNAL_SLOT + n for n, buffer in enumerate(externals)}
    # Each step lists the temporaries that it uses, so that temporaries which are never live together can share memory.
    uses = [dict.fromkeys(buffer for buffer in step.buffers if _is_temporary(buffer, slots)) for step in steps]
    offsets, arena_bytes = assign_offsets(uses)
    #: The lists of steps to encode: the top level first, and then each `Segment` (a list that a loop's kernel runs),
    #: which `pair` appends when it meets the segment.
    runs = [build_nests(steps, externals)]

    def slot(resident: Resident) -> int:
        """Returns a resident's slot, and assigns one on first use."""
        for option in resident.options if isinstance(resident, Pick) else ():
            slot(option)
        return slots.setdefault(resident, FIRST_EXTERNAL_SLOT + len(slots))

    def pair(word: Encoded) -> tuple[int, int]:
        """Returns the (slot, offset) that encodes a word."""
        if isinstance(word, int):
            return NUMBER_SLOT, word
        if isinstance(word, Segment):
            runs.append(word.steps)
            # A segment is encoded as its byte offset in the code, where it follows all earlier lists.
            return NUMBER_SLOT, 8 * sum(map(_length, runs[:-1]))
        if isinstance(word, SlotOf):
            return NUMBER_SLOT, slot(word.variable)
        if not isinstance(word, Address):
            return slot(word), 0
        if word.buffer in offsets:
            base, offset = ARENA_SLOT, offsets[word.buffer] + word.offset
        else:
            base, offset = STOP_SLOT if word.buffer is STOP_FLAG.buffer else slot(word.buffer), word.offset
        # A symbolic offset gets a slot too. That slot's number goes in the upper 32 bits, and the runtime adds both
        # slots.
        return (base + slot(offset) * SECOND_SLOT, 0) if type(offset) is Size else (base, offset)

    code: list[int] = []
    for run in runs:
        for number, words in run:
            if len(words) > MAX_WORDS:
                raise IRError("a loop's body is too long to compile; move part of it out of the loop")
            # The step's header has its number of words in the lower 32 bits, and the step's number in the upper 32.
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
    """Returns the number of words in an encoded list of steps, with its terminating 0."""
    return 1 + sum(1 + 2 * len(words) for _, words in run)


def _is_temporary(buffer: Buffer, externals: Container[Resident]) -> bool:
    return buffer.data is None and buffer is not STOP_FLAG.buffer and buffer not in externals
