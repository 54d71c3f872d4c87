"""Plans the GPU's elementwise loops as `Sweep`s, which can be extended until the end of lowering.

A later matrix product can add two jobs to the sweep that computes its operand, and so save a pass over memory. Both
jobs see the operand as *lines* (rows of A, or columns of B) that run along its last axis, the *depth*. A *conversion*
scales each line and rounds it to a lower precision. A *sketch* adds up each *strip* of neighbouring lines with random
signs, which lets the run-time error check estimate the product's error cheaply. `strips.py` has the kernel for those
jobs, in which a thread block moves along one strip, a *tile* at a time.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from motune.backends.arena import round_up
from motune.backends.cuda.elements import LANES, Access, power_of_two_below, walk_words
from motune.backends.cuda.kernels import THREADS
from motune.backends.cuda.loops import plan_elementwise, plan_reduction
from motune.backends.cuda.steps import Launch, Step
from motune.backends.cuda.strips import Rounding, Strips, Tiling
from motune.backends.llvm.rounding import storage_for
from motune.backends.tensors import Address, Tensor
from motune.backends.work import Formula, identity
from motune.ir.readings import PROBES
from motune.ir.sizes import ceil_div
from motune.ir.strides import axes_of, merge_axes
from motune.ir.types import Shape, TensorType

#: A converted operand's extents are multiples of this, which meets every alignment that cuBLASLt requires or prefers.
PADDING = 16
#: The most lines in a strip, and the most vectors of a tile that one thread loads at once.
_MOST_LINES, _MOST_VECTORS = 32, 4
#: Strips are made thinner until there are `_ENOUGH_STRIPS`, about one for each multiprocessor, or until they have only
#: `_FEW_LINES` lines. In a thinner strip, loads across lines would waste part of a 32-byte sector.
_ENOUGH_STRIPS, _FEW_LINES = 128, 8
#: Each matrix of a batch has at least this many strips, where its size allows, so that the matrix's sketch has more
#: than a few entries.
_LEAST_STRIPS = 4


@dataclass(frozen=True)
class Sketch:
    """A sweep's job of adding up the lines of each strip with random signs, into `sums`."""

    #: The index of the value to sum, among the formula's values.
    value: int
    #: 0 for the rows of A or of the product, and 1 for the columns of B. It seeds the random signs.
    side: int
    sums: Tensor


@dataclass(frozen=True)
class Conversion:
    """A sweep's job of scaling and rounding its last value into `data`. `scales` receives each line's scale."""

    rounding: Rounding
    #: The rounded values, padded on both axes. The depth's padding is zeros. The padding lines are never written, and
    #: their products are never read.
    data: Tensor
    scales: Tensor


@dataclass(frozen=True)
class Sweep:
    """A planned loop that evaluates `formula` at each index of tensors of one shape. `launch` makes it a step."""

    formula: Formula
    operands: tuple[Tensor, ...]
    result: Tensor | None = None
    #: The number of lines in a strip, or 0 while the sweep has no sketch and no conversion.
    height: int = 0
    sketches: tuple[Sketch, ...] = ()
    conversion: Conversion | None = None

    @property
    def written(self) -> tuple[Tensor, ...]:
        converted = (self.conversion.data, self.conversion.scales) if self.conversion else ()
        return (*filter(None, [self.result]), *(x.sums for x in self.sketches), *converted)

    @property
    def last_value(self) -> int:
        """The number of the formula's final value. Values are numbered with the operands first."""
        return len(self.operands) + len(self.formula.steps) - 1

    @property
    def _last_tensor(self) -> Tensor:
        """The result or, if there is none, the last operand. A sweep with no formula steps has its last value there."""
        return self.result or self.operands[-1]

    def over(self, lines: Tensor) -> Sweep | None:
        """Returns this sweep rearranged to iterate over `lines`, or None if its last value is not stored in `lines`.

        A product calls this to find the sweep that its operand can join. The sweep's tensors are transposed and
        reshaped to match `lines`, which is possible only while the sweep has no sketch and no conversion.
        """
        own = self._last_tensor
        if own.address != lines.address or own.size != lines.size or (self.formula.steps and not self.result):
            return None
        if own.is_same_view(lines):
            return self

        def moved(x: Tensor) -> Tensor | None:
            """Returns `x` under the transposes and reshape that turn `own` into `lines`, or None if that copies."""
            view = x.transposed(own.order).reshaped(lines.transposed(lines.order).shape)
            return view and view.transposed(np.argsort(lines.order).tolist())

        operands, last = tuple(filter(None, map(moved, self.operands))), moved(own)
        if self.height or len(operands) < len(self.operands) or not (last and last.is_same_view(lines)):
            return None
        return replace(self, operands=operands, result=self.result and lines)

    def converting(self, rounding: Rounding) -> Sweep | None:
        """Returns this sweep with a conversion of its last value added, or None if it has another conversion."""
        if self.conversion:
            return self if self.conversion.rounding == rounding else None
        (*batch, lines, depth), dtype = self._last_tensor.shape, self._last_tensor.dtype
        shape = (*batch, round_up(lines, PADDING), round_up(depth, PADDING) * len(rounding.parts))
        types = TensorType(storage_for(rounding.level.operands), shape), TensorType(dtype, (*batch, lines, 1))
        return replace(self._in_strips(), conversion=Conversion(rounding, *map(Tensor.allocate, types)))

    def sketching(self, value: int, side: int) -> tuple[Sweep, Tensor]:
        """Returns this sweep with a sketch of the formula's value number `value`, and the tensor of its sums."""
        if found := [x.sums for x in self.sketches if (x.value, x.side) == (value, side)]:
            return self, found[0]
        sweep, (*batch, lines, depth) = self._in_strips(), self._last_tensor.shape
        sums = Tensor.allocate(self._last_tensor.type.with_shape((*batch, ceil_div(lines, sweep.height), depth)))
        return replace(sweep, sketches=(*self.sketches, Sketch(value, side, sums))), sums

    def launch(self) -> Launch:
        """Returns the launch: of the `Strips` kernel if there is a sketch or a conversion, else of a plain loop."""
        if not self.height:
            return plan_elementwise(self.formula, self.result, self.operands)
        tensors, tiling = [*self.operands, *filter(None, [self.result])], self._tiling()
        *batch, lines, depth = tensors[0].shape
        matrices = merge_axes(axes_of(tuple(batch), (x.strides[:-2] for x in tensors)))
        # A thread block covers `span` of a strip's depth, so each strip has `pieces` blocks. A conversion needs a
        # line's largest magnitude, so one block must cover the whole line. `along` is the axis of a vector's lanes.
        strips, span = ceil_div(lines, self.height), depth if self.conversion else tiling.width
        pieces, along = ceil_div(depth, span), len(batch) + (not tiling.is_across)

        def access(x: Tensor) -> Access:
            others = (stride for axis, stride in enumerate(x.strides) if axis != along and x.shape[axis] > 1)
            return Access.of(x, tiling.lanes, x.strides[along], others)

        words: list[int | Address] = [lines, depth, strips, pieces, span, *(x.address for x in tensors)]
        words += [*(x.strides[axis] for axis in (-2, -1) for x in tensors), *walk_words(matrices)]
        words += (x.sums.address for x in self.sketches)
        if converted := self.conversion:
            words += converted.scales.address, converted.data.address, *(round_up(n, PADDING) for n in (lines, depth))
        kernel = Strips(
            self.formula,
            tuple(map(access, tensors)),
            bool(self.result),
            tiling,
            len(matrices),
            tuple((x.value, x.side) for x in self.sketches),
            converted.rounding if converted else None,
        )
        return Launch(kernel, math.prod(batch) * strips * pieces, tuple(words), self.written)

    def _in_strips(self) -> Sweep:
        """Returns this sweep with a strip height chosen. A height that is already set is kept."""
        *batch, lines, _ = self._last_tensor.shape
        total = math.prod(batch) * lines
        # The error check adds the strips up into `PROBES` sums, so there should be at least that many strips.
        height = min(max(total // _ENOUGH_STRIPS, _FEW_LINES), total // PROBES, lines // _LEAST_STRIPS, _MOST_LINES)
        return replace(self, height=self.height or power_of_two_below(height))

    def _tiling(self) -> Tiling:
        """Chooses the tile's width and the threads' layout, so that they follow the last tensor's order in memory."""
        leader = self._last_tensor
        lines, depth = leader.shape[-2:]
        is_across = self.height > 1 and (depth == 1 or abs(leader.strides[-2]) < abs(leader.strides[-1]))
        lanes = 1 if (math.gcd(lines, self.height) if is_across else depth) % LANES else LANES
        # At the width `least`, each thread has exactly one vector of the tile.
        least = THREADS * lanes // self.height
        return Tiling(self.height, least * min(power_of_two_below(depth // least), _MOST_VECTORS), lanes, is_across)


#: A step as lowering first records it. Each sweep becomes a launch at the end.
Draft = Step | Sweep


def plan_copy(result: Tensor, source: Tensor) -> list[Draft]:
    return plan_loop(Formula(), result, [source], result.shape)


def plan_loop(
    formula: Formula, result: Tensor, operands: Sequence[Tensor], shape: Shape, reducer: str | None = None
) -> list[Draft]:
    """Plans a loop of `formula` over `shape`. A `reducer` reduces the axes along which `result` has extent 1."""
    if result.size == 0:
        return []
    if reducer and 0 in shape:
        return plan_copy(result, Tensor.constant(np.array(identity(reducer, result.dtype), result.dtype)))
    whole = tuple(x.broadcast(shape) for x in operands)
    return (
        [*plan_reduction(formula, result, whole, reducer)]
        if reducer
        else [Sweep(formula, whole, result.broadcast(shape))]
    )
