"""Runs a *band* on the CPU: a group of ops that all work on one cache-sized tile before going on to the next.

`lowering.py` lowers the band's body to *steps* (kernel launches) for a single tile. `plan_nested` wraps those inner
steps in one outer step. Each parallel task of the outer step runs all the inner steps for one tile, on one thread. The
inner steps are encoded as a small *schedule*, which finds addresses in a *table* of slots and keeps its temporaries in
one block of memory, the *arena*. The table ends with the *residents*, such as the inner steps' kernels and constants.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from motune.backends.cpu.encoding import ARENA_SLOT, FIRST_EXTERNAL_SLOT, NUMBER_SLOT, encode
from motune.backends.cpu.isa import Isa
from motune.backends.cpu.runtime import MAX_WORDS, STOP_SLOT, each_step
from motune.backends.cpu.schedule import STOP_FLAG, Step
from motune.backends.cpu.tasks import Reader, Task, TaskKernel, Word, walk_words
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import I64
from motune.backends.tensors import Address, Buffer, Tensor
from motune.ir.strides import Axis


@dataclass(frozen=True)
class Nested(TaskKernel):
    """Fills a table with one tile's addresses, and runs the inner schedule serially.

    The thread's scratch memory holds the inner steps' scratch memory, and then their arena.
    """

    #: The number of the band's operands and results, whose addresses move from tile to tile.
    operands: int

    def __str__(self) -> str:
        return "band"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        # `flags` is the address of the call's stop flag and error flags, which the inner steps share with the outer.
        schedule, flags, scratch_bytes, residents = record.words(4)
        addresses, tiles, table = record.words(self.operands), record.walk(self.operands), e.array(I64, MAX_WORDS)
        table[NUMBER_SLOT], table[STOP_SLOT], table[ARENA_SLOT] = 0, flags, task.scratch + scratch_bytes
        (table + FIRST_EXTERNAL_SLOT).store_all(tiles.advance(addresses, task.index))
        with e.range(0, residents) as index:
            table[index + (FIRST_EXTERNAL_SLOT + self.operands)] = record.rest[index]
        with each_step(e, schedule, table) as (_, kernel, tasks, _, inner), e.range(0, tasks) as number:
            # A kernel takes its record of arguments, the task, the task that this thread ran before, and scratch.
            e.invoke(kernel, inner, number, number - 1, task.scratch)


def plan_nested(
    isa: Isa, steps: Sequence[Step], externals: Sequence[Buffer], first: Sequence[Address], tiles: Sequence[Axis]
) -> Step:
    """Returns a step that runs `steps` once for each index over the axes `tiles`.

    `externals` are the steps' input and output buffers. For the first tile they are at the addresses `first`, and from
    tile to tile they move by the strides of `tiles`.
    """
    schedule = encode(steps, externals)
    residents = [Address(x) if isinstance(x, Buffer) else cast(Word, x) for x in schedule.residents]
    head = Tensor.constant(schedule.code).address, STOP_FLAG, schedule.scratch_bytes, len(residents)
    return Step(
        Nested(isa, len(externals)),
        tasks=math.prod(axis.extent for axis in tiles),
        cycles=sum(step.tasks * step.cycles for step in steps),
        record=(*head, *first, *walk_words(tiles), *residents),
        scratch=schedule.scratch_bytes + schedule.arena_bytes,
    )
