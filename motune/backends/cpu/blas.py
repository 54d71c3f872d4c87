"""Generates the matrix kernels of the preloaded library, which replaces BLAS products in an unmodified command.

The output is one object file that multiplies matrices of any size and layout at each of the given *levels* (precisions,
such as int8). Each combination of level, dtype and layout is compiled to a *schedule* of kernel launches with symbolic
sizes, and a *prologue* that computes the launches' arguments from the real sizes. The prologue writes them to the slots
of a per-call *table*.

`motune/export/preload/c/multiply.c` is the caller. It cuts a product into blocks, so that memory is bounded, and
compares each block's *readings* (its measured size and error) with their limits.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import BinaryIO, Generic, NamedTuple

from motune.backends.cpu.cpuid import supports
from motune.backends.cpu.encoding import Schedule
from motune.backends.cpu.gemm.formats import Format
from motune.backends.cpu.gemm.plan import Epilogue, plan_product, slab_depth
from motune.backends.cpu.image import Image
from motune.backends.cpu.isa import Isa
from motune.backends.cpu.monitor import Monitor
from motune.backends.cpu.prologue import Prologue
from motune.backends.cpu.runtime import STOP_SLOT, Context
from motune.backends.cpu.tasks import Reader, W
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.values import F32, F64, I32, I64, Pointer, Value
from motune.backends.tensors import Address, Buffer, Tensor
from motune.ir.sizes import Condition, Size, Sizes, assuming
from motune.ir.types import DType
from motune.levels import BlockedLevel, native_level


class _Form(NamedTuple, Generic[W]):
    """The fields of a request that select its schedule. `level` is a number, and the others are 0 or 1."""

    level: W
    is_double: W
    #: Whether the product is added to C. If not, it overwrites C.
    adds: W
    a_is_transposed: W
    b_is_transposed: W
    #: Whether B has so few columns that each parallel task should pack its rows of A itself, with no separate packing
    #: step.
    is_narrow: W


class _Job(NamedTuple, Generic[W]):
    """The addresses and resources of a request. C's `struct job` is a `_Form`, these, and the values of `_SIZES`."""

    a: W
    b: W
    c: W
    #: The address of the scalar that multiplies the product.
    alpha: W
    #: Where to store the readings of a product at reduced precision.
    readings: W
    #: The working memory, and its size in bytes.
    memory: W
    capacity: W
    threads: W


#: `depth` is the length of the summed axis. A pitch is the bytes from one stored row of a matrix to the next.
_SIZES = ("rows", "columns", "depth", "a_pitch", "b_pitch", "c_pitch")


def takes(level: BlockedLevel, dtype: DType) -> bool:
    """Whether the library can run this dtype at this level, which must be less precise than the dtype.

    A block with too much error is undone by subtracting it again. That is accurate only if the rounded terms are not
    much larger than the exact terms. A level that mixes its operands' values by a Hadamard rotation has no such bound,
    and is left out.
    """
    is_plain = level.family == "blocked" and level.rotation == 1
    return is_plain and level.nominal_error > native_level(dtype).nominal_error


def write_kernels(file: BinaryIO, isa: Isa, levels: Sequence[BlockedLevel]) -> None:
    """Writes the object file. The levels are numbered from 1, and level 0 is each dtype's own precision."""
    # The packed layout of the operands, by (level number, is_double).
    formats = {(0, int(dtype == F64)): Format(isa, native_level(dtype), dtype) for dtype in (F32, F64)}
    for (number, level), dtype in itertools.product(enumerate(levels, 1), (F32, F64)):
        if takes(level, dtype):
            formats[number, int(dtype == F64)] = Format(isa, level, dtype)
    image = Image(isa)
    _define_can_run(image)
    _define_level_name(image, ["own", *map(str, levels)])
    _define_slab(image, formats)
    _define_product(image, formats)
    image.write_object(file)


def _define_can_run(image: Image) -> None:
    """Defines `motune_can_run()`, which returns 1 if the CPU has all the kernels' instructions, and otherwise 0."""
    e = image.module.public("motune_can_run", [], I32)
    for is_present in supports(e, image.isa.machine.features).values():
        with e.when(~is_present):
            e.finish(e.constant(0, I32))
    e.finish(e.constant(1, I32))


def _define_level_name(image: Image, names: Sequence[str]) -> None:
    """Defines `motune_level_name(level)`, which returns null for a number past the last."""
    e = image.module.public("motune_level_name", [I64], I64)
    for number, name in enumerate(names):
        with e.when(e.parameters[0] == number):
            e.finish(e.string(name).address)
    e.finish(e.constant(0))


def _define_slab(image: Image, formats: dict[tuple[int, int], Format]) -> None:
    """Defines `motune_slab(level, is_double)`: a block's length along the summed axis, or 0 if there are no kernels."""
    e = image.module.public("motune_slab", [I64, I64], I64)
    for (level, is_double), format in formats.items():
        with e.when((e.parameters[0] == level) & (e.parameters[1] == is_double)):
            e.finish(e.constant(slab_depth(format)))
    e.finish(e.constant(0))


def _define_product(image: Image, formats: dict[tuple[int, int], Format]) -> None:
    """Defines `motune_product(job)`, which returns 0, or 1 if it cannot run the job and has done nothing."""
    forms = [_Form(*key, *flags) for key in formats for flags in itertools.product((0, 1), repeat=4)]
    e = image.module.public("motune_product", [Pointer], I32)
    record = Reader(e, e.parameters[0].pointer(I64))
    wanted, job, sizes = record.record(_Form), record.record(_Job), record.words(len(_SIZES))
    for form in forms:
        with e.when(functools.reduce(operator.and_, map(operator.eq, wanted, form))):
            _run(e, image, *_schedule(image, formats[form.level, form.is_double], form), job, sizes)
    e.finish(e.constant(1, I32))


def _schedule(image: Image, format: Format, form: _Form[int]) -> tuple[Schedule, Sizes]:
    """Compiles the product for one form. Returns its schedule, and the conditions that it assumes of the sizes."""
    # Example values for `_SIZES`, on which the planner bases its choices of kernels and blocks.
    usual = 1024, format.panel if form.is_narrow else 4096, slab_depth(format), *[1 << 16] * 3
    positive = tuple(Condition(Size.named(name) - 1, ">=") for name in _SIZES)
    rows, columns, depth, a_pitch, b_pitch, c_pitch = map(Size.named, _SIZES)
    a, b, c, alpha, readings = buffers = [Buffer(0) for _ in range(5)]

    def matrix(buffer: Buffer, shape: tuple[int, int], pitch: int, is_transposed: int) -> Tensor:
        strides = pitch, format.dtype.itemsize
        return Tensor(Address(buffer), format.dtype, shape, strides[::-1] if is_transposed else strides)

    with assuming(Sizes(tuple(zip(_SIZES, usual, strict=True)), positive)) as scope:
        operands = (
            matrix(c, (rows, columns), c_pitch, False),
            matrix(a, (rows, depth), a_pitch, form.a_is_transposed),
            matrix(b, (depth, columns), b_pitch, form.b_is_transposed),
        )
        # At a reduced level (not 0), the addition must be one that the caller can undo, and the monitor only stores the
        # readings. It has no error sums to update and no factor to divide out.
        epilogue = Epilogue(Address(alpha), bool(form.adds), is_reversible=bool(form.adds and form.level))
        monitor = Monitor(None, None, log=Address(readings)) if form.level else None
        steps = plan_product(format, *operands, epilogue, monitor=monitor).steps
        return image.encode(steps, buffers), scope.sizes


def _run(e: Emitter, image: Image, schedule: Schedule, sizes: Sizes, job: _Job[Value], values: Sequence[Value]) -> None:
    """Emits code that runs the schedule and returns 0, if the sizes are valid and the job's memory is enough."""
    prologue = Prologue(schedule, sizes)
    # `job[:5]` are the addresses of the five buffers of `_schedule`.
    table = image.table(e, prologue, image.slots(e, schedule, job[:5]), values)
    scratch = table[prologue.scratch]
    # The prologue leaves 0 in `STOP_SLOT` for valid sizes. The memory must hold each thread's scratch and the
    # temporaries (the arena).
    with e.when((table[STOP_SLOT] == 0) & (job.threads * scratch + table[prologue.arena] <= job.capacity)):
        image.enter(
            e, schedule, table, e.array(I64, len(Context._fields)), job.memory, scratch, job.threads, e.constant(0)
        )
        e.finish(e.constant(0, I32))
