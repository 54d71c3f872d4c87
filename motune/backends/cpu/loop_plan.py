"""Plans elementwise loops, reductions and copies for the CPU: orders, merges and tiles their axes.

Lowering calls it with a `Formula`, a fused chain of elementwise operators, and gets *steps*: launches of the kernels in
`loops.py`, each with a *record* of arguments. The innermost axis is called the columns, and the next the rows. A
parallel *task* covers one tile of rows and columns. `typical` gives a representative value, for heuristics, of a size
that is known only at run time. An `Axis` has a stride for each tensor, and `strides[0]` is the result's, which is 0
along a reduced axis.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from motune.backends.cpu.isa import Isa
from motune.backends.cpu.loops import MAX_COLUMNS, Access, Finish, Loop, Stride, Tiling
from motune.backends.cpu.schedule import Step
from motune.backends.cpu.tasks import Word, batch_words, walk_words
from motune.backends.cpu.transposes import plan_transpose
from motune.backends.tensors import Tensor
from motune.backends.work import Formula
from motune.ir.ops import Elementwise
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.sizes import ceil_div, is_symbolic, maximum, minimum, typical
from motune.ir.strides import Axis, axes_of, merge_axes
from motune.ir.types import Shape

#: About how many elements one task covers.
TILE_ELEMENTS = 16_384
#: The tile's width if the elements of an operand's row are not adjacent. Such an operand is usually contiguous down the
#: columns. In a tile this narrow, the cache lines that one row loads are still in cache for the next row.
STRIDED_COLUMNS = 64
#: If a copy's two inner axes hold fewer elements than this, a longer axis becomes the rows, to avoid tiny tasks.
MIN_COPIED = 64
#: A copy avoids gathering along an axis this short, where most lanes would be idle.
FEW_COLUMNS = 4
#: A maximum or minimum over at most this many rows is unrolled into one formula, which keeps the running value in a
#: register.
MAX_TAPS = 9


def plan_copy(isa: Isa, result: Tensor, source: Tensor) -> list[Step]:
    """Plans `result[...] = source`. If the two are contiguous along different axes, it uses the transposing kernel."""
    source = source.broadcast(result.shape)
    if result.size and result.dtype.itemsize >= 4:
        rows, columns = (_contiguous_axis(tensor, isa.lanes(result.dtype)) for tensor in (source, result))
        if rows is not None and columns is not None and rows != columns:
            axes = [*(axis for axis in range(len(result.shape)) if axis not in (rows, columns)), rows, columns]
            return [plan_transpose(isa, result.transposed(axes), source.transposed(axes).mT)]
    return plan_loop(isa, Formula(), result, [source], result.shape)


def plan_loop(
    isa: Isa,
    formula: Formula,
    result: Tensor,
    operands: Sequence[Tensor],
    shape: Shape,
    reducer: str | None = None,
) -> list[Step]:
    """Plans the evaluation of `formula` over `shape`. A `reducer` reduces the axes where `result` has extent 1."""
    if result.size == 0:
        return []
    if reducer and 0 in shape:
        identity = np.array(FUNCTIONS[reducer].ufunc.identity, result.dtype)
        return plan_copy(isa, result, Tensor.constant(identity))

    if reducer in ("maximum", "minimum") and not formula.steps and (taps := _pooling_taps(result, *operands)):
        # Builds `max(max(tap0, tap1), tap2)` and so on. A formula numbers its operands first and then its steps, so the
        # first step reads tap 0, and step n reads step n − 1, whose number is `len(taps) + n - 1`.
        folds = ((Elementwise(reducer), (n and len(taps) + n - 1, n + 1)) for n in range(len(taps) - 1))
        return plan_loop(isa, Formula(tuple(folds)), result, taps, result.shape)

    tensors = [tensor.broadcast(shape) for tensor in (result, *operands)]
    # The loops follow the memory order of the result or, for a reduction, of the largest operand.
    leader = max(operands, key=_distinct_elements).broadcast(shape) if reducer else result
    axes = merge_axes(_in_memory_order(axes_of(shape, (tensor.strides for tensor in tensors)), leader))
    columns = axes.pop() if axes else Axis(1, tuple(tensor.dtype.itemsize for tensor in tensors))
    outer = [axis for axis in axes if axis.strides[0]]
    reduced = [axis for axis in axes if not axis.strides[0]]
    rows = outer.pop() if outer else Axis(1, (0,) * len(tensors))
    if not formula.steps and not reducer:
        outer, rows, columns = _longer_axes(outer, rows, columns, result.dtype.itemsize)

    accesses = tuple(_access(tensor, stride) for tensor, stride in zip(tensors, columns.strides, strict=True))
    # If the columns are reduced, one task must cover them all.
    if accesses[0].stride is Stride.NONE:
        tile_columns = columns.extent
    elif rows.extent != 1 and any(access.stride is Stride.OTHER for access in accesses):
        tile_columns = minimum(columns.extent, STRIDED_COLUMNS)
    else:
        tile_columns = minimum(columns.extent, MAX_COLUMNS if reducer else TILE_ELEMENTS)
    # The number of iterations over the reduced axes other than the columns.
    depth = math.prod(axis.extent for axis in reduced)
    tile_rows = minimum(rows.extent, maximum(1, TILE_ELEMENTS // (tile_columns * depth)))

    tiles = ceil_div(rows.extent, tile_rows) * ceil_div(columns.extent, tile_columns)
    record = (
        *Tiling(rows.extent, columns.extent, tile_rows, tile_columns, depth),
        *(tensor.address for tensor in tensors),
        *rows.strides,
        *columns.strides,
        *walk_words(outer),
        *walk_words(reduced),
    )
    cycles = tile_rows * tile_columns * depth * (len(tensors) + len(formula.steps)) // 8
    tasks = tiles * math.prod(axis.extent for axis in outer)
    return [Step(Loop(isa, formula, accesses, reducer), tasks, cycles, record)]


def finish_words(isa: Isa, formula: Formula, result: Tensor, operands: Sequence[Tensor]) -> list[Word]:
    """Returns the kernel and the record that run a formula as a matrix product's epilogue.

    The *epilogue* runs on each part of the product while that part is in cache. The tensors must all have one shape.
    """
    tensors = [result, *operands]
    kernel = Finish(isa, Loop(isa, formula, tuple(_access(tensor, tensor.strides[-1]) for tensor in tensors)))
    strides = (tensor.strides[axis] for axis in (-2, -1) for tensor in tensors)
    return [kernel, *(tensor.address for tensor in tensors), *strides, *batch_words(*tensors)]


def _pooling_taps(result: Tensor, x: Tensor) -> list[Tensor]:
    """Returns the slices of `x` that a pooling reduces (its *taps*), one for each position in the window.

    The list is empty unless there are at most `MAX_TAPS` taps and the contiguous axis is not reduced.
    """
    if len(x.shape) != len(result.shape) or not (x.has_contiguous_rows and x.shape[-1] == result.shape[-1] != 1):
        return []
    folded = [(n, stride) for n, stride, kept in zip(x.shape, x.strides, result.shape, strict=True) if n != kept]
    if is_symbolic(count := math.prod(n for n, _ in folded)) or not 1 < count <= MAX_TAPS:
        return []
    offsets = itertools.product(*([tap * stride for tap in range(n)] for n, stride in folded))
    return [replace(x, address=x.address + sum(offset), shape=result.shape) for offset in offsets]


def _longer_axes(outer: list[Axis], rows: Axis, columns: Axis, itemsize: int) -> tuple[list[Axis], Axis, Axis]:
    """Reorders a copy whose inner axes are short, such as the colours of an image and the taps of a window."""
    if outer and typical(rows.extent * columns.extent) < MIN_COPIED:
        # The longest axis becomes the rows. All axes of `MIN_COPIED // 2` or more tie, so the innermost of them wins.
        *outer, rows = sorted([*outer, rows], key=lambda axis: min(typical(axis.extent), MIN_COPIED // 2))
    is_strided = any(typical(stride) not in (0, itemsize) for stride in columns.strides)
    if is_strided and typical(columns.extent) <= FEW_COLUMNS < typical(rows.extent):
        rows, columns = columns, rows
    return outer, rows, columns


def _contiguous_axis(tensor: Tensor, least: int) -> int | None:
    """Returns an axis of at least `least` elements along which the tensor is contiguous, or None."""
    axes = enumerate(zip(tensor.shape, tensor.strides, strict=True))
    return next((axis for axis, (n, stride) in axes if typical(n) >= least and stride == tensor.dtype.itemsize), None)


def _distinct_elements(tensor: Tensor) -> int:
    """Returns the number of elements, not counting repeats by broadcasting."""
    return math.prod(typical(n) for n, stride in zip(tensor.shape, tensor.strides, strict=True) if stride != 0)


def _in_memory_order(axes: list[Axis], leader: Tensor) -> list[Axis]:
    """Sorts the axes by `leader`'s strides, longest first. Those along which it is broadcast go outermost."""
    order = sorted(leader.order, key=lambda axis: leader.strides[axis] != 0)
    return [axes[axis] for axis in order]


def _access(tensor: Tensor, stride: int) -> Access:
    return Access(tensor.dtype, {0: Stride.NONE, tensor.dtype.itemsize: Stride.UNIT}.get(stride, Stride.OTHER))
