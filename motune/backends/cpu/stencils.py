"""Emits and plans the CPU kernel for a short weighted sum over sliding data, such as a depthwise convolution.

Lowering uses it for a fused multiply-and-sum that `stencil_factors` recognises. The *columns* are the last axis (a
convolution's channels), along which SIMD vectors run. The *rows* are the next axis of the result (its pixels), and all
rows share the same weights. A *tap* is one term of the sum, and a *run* is the innermost axis of taps, which is
unrolled. The *epilogue* is the elementwise formula that follows, such as a bias and an activation.

The sums of a few rows stay in registers across the taps, share each vector of weights, and pass through the epilogue
before they are stored. The sums are accumulated in the operands' dtype, like those of a matrix product.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple

from motune.backends.cpu.isa import Isa
from motune.backends.cpu.loop_plan import TILE_ELEMENTS
from motune.backends.cpu.schedule import Step
from motune.backends.cpu.tasks import Reader, Task, TaskKernel, W, split_index, walk_words
from motune.backends.llvm.arithmetic import Arithmetic
from motune.backends.llvm.emitter import Emitter, Variable, multiply_add
from motune.backends.llvm.values import F32, F64, I64, Pointer, Value
from motune.backends.tensors import Tensor
from motune.backends.work import Formula, LoopWork
from motune.ir.ops import Elementwise, Tally
from motune.ir.sizes import ceil_div, is_symbolic, maximum, minimum, same
from motune.ir.strides import Axis, axes_of, merge_axes
from motune.ir.types import DType, Shape

#: The most terms in a sum.
MAX_TAPS = 1024
#: The longest axis of taps that is unrolled.
MAX_UNROLLED = 16
#: The most rows whose sums are in registers at once. That leaves half of AVX2's registers for the weights and data.
MAX_ROWS = 8

_PRODUCT = Formula.of(Elementwise("multiply"), 2)


class _Head(NamedTuple, Generic[W]):
    """The first of the kernel's arguments.

    After it come the addresses and row strides of the result, the data, the weights and the epilogue's operands; the
    extents and strides of the outer axes; and those of the axes that number the runs, for the data and the weights.
    """

    rows: W
    columns: W
    #: The number of rows in one parallel task, and the number of runs in one sum.
    tile_rows: W
    runs: W
    #: The bytes from one tap of a run to the next, in the data and in the weights.
    data_step: W
    weight_step: W


@dataclass(frozen=True)
class _Operand:
    """An operand of the epilogue, and whether it changes from one row, and from one column, to the next."""

    dtype: DType
    by_row: bool
    by_column: bool


@dataclass(frozen=True)
class Stencil(TaskKernel):
    """The kernel. A parallel task covers a range of rows, `rows` at a time, and all their columns."""

    dtype: DType
    rows: int
    #: The length of a run of taps, which is unrolled.
    taps: int
    #: The number of taps by which the window moves from row to row, which lets neighbouring rows share their loads of
    #: the data. It is 0 if the rows share no loads.
    slide: int
    epilogue: Formula
    #: The epilogue's operands. None stands for the sum.
    operands: tuple[_Operand | None, ...]

    def __str__(self) -> str:
        steps = (step.function if isinstance(step, Elementwise) else step.mnemonic for step, _ in self.epilogue.steps)
        return f"stencil-{self.rows}x{self.taps}({' '.join(steps)})"

    def emit_task(self, e: Emitter, record: Reader, task: Task) -> None:
        # The tensors are the result, the data and the weights, and then the epilogue's operands.
        count, head = 3 + len(self.operands), record.record(_Head)
        origins, strides = record.words(count), record.words(count)
        outer, runs = record.walk(count), record.walk(2)
        # The byte offsets of each run in the data and in the weights, computed once per task.
        starts = e.array(I64, 2 * MAX_TAPS // self.taps)
        with e.range(0, head.runs) as run:
            (starts + 2 * run).store_all(runs.advance([e.constant(0)] * 2, run))

        index, first, rows = split_index(task.index, head.rows, head.tile_rows)
        dtypes = [self.dtype] * 3 + [each.dtype if each else self.dtype for each in self.operands]
        corners = [address.pointer(dtype) for address, dtype in zip(outer.advance(origins, index), dtypes, strict=True)]

        def block(start: Value, height: int) -> None:
            """Emits the sums, the epilogue and the stores for `height` rows from `start`."""
            at = [corner.offset((first + start) * stride) for corner, stride in zip(corners, strides, strict=True)]
            for column, mask in e.strips(head.columns, self.isa.lanes(self.dtype)):
                sums = [e.variable(e.constant(0, self.dtype, self.isa.lanes(self.dtype))) for _ in range(height)]
                with e.range(0, 2 * head.runs, 2) as run:
                    data, weights = ((at[1 + n] + column).offset(starts[run + n]) for n in range(2))
                    self._add_run(sums, head, data, strides[1], weights, mask)
                # An operand that is the same in every row, such as a bias, is loaded once.
                values: list[Value] = []
                for row, total in enumerate(sums):
                    others = (x.offset(row * stride) for x, stride in zip(at[3:], strides[3:], strict=True))
                    values = [
                        values[n] if row and kind and not kind.by_row else _load(kind, x, total.value, column, mask)
                        for n, (kind, x) in enumerate(zip(self.operands, others, strict=True))
                    ]
                    result = Arithmetic(e).evaluate(self.epilogue.steps, values or [total.value])
                    (at[0] + column).offset(row * strides[0]).store(result, mask)

        with e.either(rows >= self.rows) as (many, few):
            # The last block moves back to fit, and computes some rows again.
            with many, e.range(0, rows, self.rows) as start:
                block(start.min(rows - self.rows), self.rows)
            with few, e.range(0, rows) as start:
                block(start, 1)

    def _add_run(
        self,
        sums: Sequence[Variable],
        head: _Head[Value],
        data: Pointer,
        stride: Value,
        weights: Pointer,
        mask: Value | None,
    ) -> None:
        """Adds a run of taps to the sum of each row, in the order of the taps."""
        lanes = self.isa.lanes(self.dtype)
        weight = functools.cache(lambda tap: weights.offset(tap * head.weight_step).load(lanes, mask))
        #: Maps each vector of the data, by its (taps, rows) from `data`, to the (row, tap) pairs that read it.
        readers = defaultdict[tuple[int, int], list[tuple[int, int]]](list)
        for tap, row in itertools.product(range(self.taps), range(len(sums))):
            readers[(tap + row * self.slide, 0) if self.slide else (tap, row)].append((row, tap))
        for (taps, rows), pairs in sorted(readers.items()):
            vector = data.offset(taps * head.data_step).offset(rows * stride).load(lanes, mask)
            for row, tap in pairs:
                sums[row].value = multiply_add(vector, weight(tap), sums[row].value)


def _load(kind: _Operand | None, row: Pointer, total: Value, column: Value, mask: Value | None) -> Value:
    """Returns one vector of an epilogue's operand, or the sum `total` if `kind` is None."""
    if kind is None:
        return total
    return (row + column).load(total.lanes, mask) if kind.by_column else row.load().splat(total.lanes)


@dataclass(frozen=True)
class StencilWork:
    """A stencil to be planned: the sum of `data * weights`, over the axes of `shape` where `result` has extent 1."""

    shape: Shape
    result: Tensor
    data: Tensor
    weights: Tensor
    epilogue: Formula = field(default_factory=Formula)
    #: The epilogue's operands, at the shape of the result. Among them, the result itself stands for the sum.
    operands: tuple[Tensor, ...] = ()

    def followed_by(self, formula: Formula, result: Tensor, operands: Sequence[Tensor]) -> StencilWork | None:
        """Returns this stencil with an elementwise loop fused in as its epilogue, or None if the kernel cannot.

        The loop must overwrite the sums in place, and its operands must be contiguous or broadcast along a row.
        """
        kept = [extent for extent in self.result.shape if not same(extent, 1)]
        axes = [axis for axis, extent in enumerate(result.shape) if not same(extent, 1)]
        is_alike = len(axes) == len(kept) and all(map(same, (result.shape[axis] for axis in axes), kept))
        # A `Tally` adds to the sums of the run-time error check, which this kernel cannot do.
        if not is_alike or any(isinstance(step, Tally) for step, _ in formula.steps):
            return None

        def aligned(x: Tensor) -> Tensor:
            """Views a tensor of the loop in the shape of the stencil's result. The shapes differ only by axes of 1."""
            along = map(x.broadcast(result.shape).strides.__getitem__, axes)
            strides = tuple(0 if same(extent, 1) else next(along) for extent in self.result.shape)
            return replace(x, shape=self.result.shape, strides=strides)

        others = tuple(map(aligned, operands))
        fits = all(x.strides[-1] in (0, x.dtype.itemsize) for x in others)
        is_in_place = aligned(result).is_same_view(self.result)
        return replace(self, epilogue=formula, operands=others) if fits and is_in_place else None

    def plan(self, isa: Isa) -> Step:
        """Chooses the rows, the runs and the block sizes, and returns the kernel launch."""
        tensors = [x.broadcast(self.shape) for x in (self.result, self.data, self.weights, *self.operands)]
        *axes, columns = axes_of(self.shape, (x.strides for x in tensors))
        # `strides[0]` is the result's stride, which is 0 along the axes of taps. Strides 1 and 2 are those of the data
        # and the weights.
        *outer, rows = merge_axes(axis for axis in axes if axis.strides[0]) or [Axis(1, (0,) * len(tensors))]
        runs = merge_axes(Axis(axis.extent, axis.strides[1:3]) for axis in axes if not axis.strides[0])
        run = runs.pop() if runs[-1].extent <= MAX_UNROLLED else Axis(1, (0, 0))
        # Blocks of rows are made about equal, so that the last one recomputes little.
        block = MAX_ROWS if is_symbolic(rows.extent) else ceil_div(rows.extent, ceil_div(rows.extent, MAX_ROWS))
        tile_rows = block * maximum(1, TILE_ELEMENTS // (block * columns.extent))
        slide = next((n for n in range(1, run.extent) if same(rows.strides[1], n * run.strides[0])), 0)
        count = math.prod(axis.extent for axis in runs)
        kinds = tuple(
            None if x.is_same_view(self.result) else _Operand(x.dtype, not same(by_row, 0), x.strides[-1] != 0)
            for x, by_row in zip(self.operands, rows.strides[3:], strict=True)
        )
        record = (
            *_Head(rows.extent, columns.extent, tile_rows, count, *run.strides),
            *(x.address for x in tensors),
            *rows.strides,
            *walk_words(outer),
            *walk_words(runs),
        )
        tasks = ceil_div(rows.extent, tile_rows) * math.prod(axis.extent for axis in outer)
        cycles = minimum(tile_rows, rows.extent) * columns.extent * (count * run.extent + len(self.epilogue.steps)) // 8
        return Step(
            Stencil(isa, self.result.dtype, block, run.extent, slide, self.epilogue, kinds), tasks, cycles, record
        )


def stencil_factors(work: LoopWork, operands: Sequence[Tensor]) -> tuple[Tensor, Tensor] | None:
    """Returns (data, weights) if the loop is a stencil, and otherwise None.

    It must sum float products over a fixed, small number of taps. The data must be contiguous along the columns, and
    the weights the same in every row.
    """
    if not work.reduce or work.reducer != "add" or work.formula != _PRODUCT or operands[0].dtype not in (F32, F64):
        return None
    shape, reduced = work.shape, work.reduce.axes
    taps = math.prod(shape[axis] for axis in reduced)
    if len(shape) - 1 in reduced or is_symbolic(taps) or not 1 < taps <= MAX_TAPS:
        return None
    kept = [axis for axis, extent in enumerate(shape) if axis not in reduced and not same(extent, 1)]
    if len(kept) < 2 or kept[-1] != len(shape) - 1 or 0 in shape:
        return None
    # Either operand may be the data.
    for data, weights in (operands, operands[::-1]):
        along, shared = data.broadcast(shape).strides, weights.broadcast(shape).strides
        is_shared = all(same(shared[axis], 0) for axis in kept[:-1]) and not same(shared[-1], 0)
        if is_shared and same(along[-1], data.dtype.itemsize):
            # Cut each broadcast axis of the weights to extent 1, so that a copy of them stays small.
            distinct = (1 if same(stride, 0) else n for n, stride in zip(weights.shape, weights.strides, strict=True))
            return data, replace(weights, shape=tuple(distinct))
    return None
