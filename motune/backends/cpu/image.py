"""Builds an LLVM module that runs compiled programs without Python, and writes it as an object file or as text.

`standalone.py` (exported programs) and `blas.py` (the preloaded library) add their public C functions to it. A program
is a *schedule* of *steps* (kernel launches), which finds its addresses in the slots of a per-call *table*. The module
holds the *entry*, which runs a schedule; the *prologue*, which first fills the slots that depend on run-time sizes; all
kernels; and one *blob* of data with the schedules and constants.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import BinaryIO

from motune.backends.arena import ALIGNMENT
from motune.backends.cpu.encoding import ARENA_SLOT, Schedule, encode
from motune.backends.cpu.isa import Isa
from motune.backends.cpu.prologue import Prologue, RunPrologue
from motune.backends.cpu.runtime import Entry, new_context
from motune.backends.cpu.schedule import Step
from motune.backends.cpu.tasks import Word
from motune.backends.llvm import blob
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.machine import host_machine
from motune.backends.llvm.module import Kernel, Module
from motune.backends.llvm.values import I64, Pointer, Value
from motune.backends.tensors import Address, Buffer
from motune.errors import ExportError
from motune.ir.types import Array


class Image:
    """The module under construction, with helpers that emit the code to set up and run one call."""

    def __init__(self, isa: Isa) -> None:
        # True if the target is x86-64 and this machine is not.
        if isa.machine.architecture == "x86_64" != host_machine().architecture:
            raise ExportError("an export for x86-64 needs LLVM's assembler for it; export on an x86-64 machine")
        self.isa, self.module = isa, Module(isa.machine.triple)
        self._blob, self._blob_buffer, self._names = blob.Blob(ALIGNMENT), Buffer(0), dict[Kernel, str]()
        self.module.add("entry", Entry(isa.machine.baseline))
        self.module.add("prologue", RunPrologue(isa.machine.baseline))

    def encode(self, steps: Sequence[Step], externals: Sequence[Buffer]) -> Schedule:
        """Encodes the steps, adds their kernels to the module, and puts their constants in the blob.

        `externals` are the caller's buffers. The schedule treats the blob as one more external buffer, the last.
        """
        steps = [replace(step, record=tuple(map(self._relocated, step.record))) for step in steps]
        schedule = encode(steps, [*externals, self._blob_buffer])
        for kernel in schedule.residents:
            if isinstance(kernel, Kernel) and kernel not in self._names:
                self._names[kernel] = f"{type(kernel).__name__}.{len(self._names)}"
                self.module.add(self._names[kernel], kernel)
        return schedule

    def place(self, e: Emitter, array: Array) -> Value:
        """Copies an array into the blob, and returns its address there."""
        return e.external(blob.BLOB).address + self._blob.place(array)

    def slots(self, e: Emitter, schedule: Schedule, externals: Sequence[Value]) -> list[Value]:
        """Returns the initial slots of a call's table: three reserved slots, the externals, the blob and the residents.

        A schedule's *residents* are its kernels and its run-time values. The latter start as 0, and are filled later.
        """
        zero = e.constant(0)
        kernels = [e.address_of(self._names[x]) if isinstance(x, Kernel) else zero for x in schedule.residents]
        return [zero, zero, zero, *externals, e.external(blob.BLOB).address, *kernels]

    def table(self, e: Emitter, prologue: Prologue, slots: Sequence[Value], sizes: Sequence[Value]) -> Pointer:
        """Emits a table on the stack that starts with `slots`, and runs the prologue on it with these sizes."""
        table = e.array(I64, prologue.length)
        table.store_all(slots or [e.constant(0)])
        (table + prologue.inputs.start).store_all(sizes)
        e.invoke(e.address_of("prologue"), self.place(e, prologue.code), len(prologue.code), table.address)
        return table

    def enter(
        self,
        e: Emitter,
        schedule: Schedule,
        table: Pointer,
        context: Pointer,
        memory: Value,
        scratch: Value,
        threads: Value,
        call_index: Value,
    ) -> None:
        """Emits the call that runs a schedule, after filling in its context. `call_index` is the call's number.

        The *context* is the runtime's per-call state. `memory` must hold `scratch` bytes for each thread, followed by
        the arena for the temporaries.
        """
        table[ARENA_SLOT] = memory + threads * scratch
        places = {"table": table.address, "scratch": memory, "scratch_per_thread": scratch}
        context.store_all(new_context(e.constant(0), **places, threads=threads, call_index=call_index))
        e.invoke(e.address_of("entry"), self.place(e, schedule.code), context.address)

    def write_object(self, file: BinaryIO) -> None:
        blob.write_object(file, str(self.module), self._blob.contents())

    def write_llvm(self, file: BinaryIO) -> None:
        blob.write_text(file, str(self.module), self._blob.contents())

    def _relocated(self, word: Word) -> Word:
        """Rewrites the address of a constant as an address in the blob."""
        if isinstance(word, Address) and word.buffer.data is not None:
            return Address(self._blob_buffer, self._blob.place(word.buffer.data) + word.offset)
        return word
