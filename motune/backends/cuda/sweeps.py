"""Elementwise work that is not yet a launch, so that a later product can still add the conversion of its operand."""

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
#: The most lines of a strip, and the most vectors of a tile that one thread has in flight.
_MOST_LINES, _MOST_VECTORS = 32, 4
#: Strips get thinner until there are this many, about one for each multiprocessor, or until they have so few lines
#: that their loads across lines would waste part of a 32-byte sector.
_ENOUGH_STRIPS, _FEW_LINES = 128, 8
#: Each matrix of a batch has at least this many, so that its own sketch has more than a few entries.
_LEAST_STRIPS = 4


@dataclass(frozen=True)
class Sketch:
    """For each strip, the sum of its lines with random signs."""

    #: The number of the formula's value that is summed.
    value: int
    #: 0 for rows and 1 for columns. It is the seed of the signs.
    side: int
    sums: Tensor


@dataclass(frozen=True)
class Conversion:
    rounding: Rounding
    #: The depth is padded with zeros. The added lines are never written, and their products never read.
    data: Tensor
    scales: Tensor


@dataclass(frozen=True)
class Sweep:
    """Evaluates a formula at each index of tensors that have one shape."""

    formula: Formula
    operands: tuple[Tensor, ...]
    result: Tensor | None = None
    #: The lines of a strip, or 0 while it has no sketch and no conversion.
    height: int = 0
    sketches: tuple[Sketch, ...] = ()
    conversion: Conversion | None = None

    @property
    def written(self) -> tuple[Tensor, ...]:
        converted = (self.conversion.data, self.conversion.scales) if self.conversion else ()
        return (*filter(None, [self.result]), *(x.sums for x in self.sketches), *converted)

    @property
    def last_value(self) -> int:
        return len(self.operands) + len(self.formula.steps) - 1

    @property
    def _last_tensor(self) -> Tensor:
        return self.result or self.operands[-1]

    def over(self, lines: Tensor) -> Sweep | None:
        """The same work with the axes of `lines`, if its last value is just the contents of that tensor."""
        own = self._last_tensor
        if own.address != lines.address or own.size != lines.size or (self.formula.steps and not self.result):
            return None
        if own.is_same_view(lines):
            return self

        def moved(x: Tensor) -> Tensor | None:
            view = x.transposed(own.order).reshaped(lines.transposed(lines.order).shape)
            return view and view.transposed(np.argsort(lines.order).tolist())

        operands, last = tuple(filter(None, map(moved, self.operands))), moved(own)
        if self.height or len(operands) < len(self.operands) or not (last and last.is_same_view(lines)):
            return None
        return replace(self, operands=operands, result=self.result and lines)

    def converting(self, rounding: Rounding) -> Sweep | None:
        """With this conversion of its last value, unless it has another."""
        if self.conversion:
            return self if self.conversion.rounding == rounding else None
        (*batch, lines, depth), dtype = self._last_tensor.shape, self._last_tensor.dtype
        shape = (*batch, round_up(lines, PADDING), round_up(depth, PADDING) * len(rounding.parts))
        types = TensorType(storage_for(rounding.level.operands), shape), TensorType(dtype, (*batch, lines, 1))
        return replace(self._in_strips(), conversion=Conversion(rounding, *map(Tensor.allocate, types)))

    def sketching(self, value: int, side: int) -> tuple[Sweep, Tensor]:
        """With this sketch, and the sketch's sums."""
        if found := [x.sums for x in self.sketches if (x.value, x.side) == (value, side)]:
            return self, found[0]
        sweep, (*batch, lines, depth) = self._in_strips(), self._last_tensor.shape
        sums = Tensor.allocate(self._last_tensor.type.with_shape((*batch, ceil_div(lines, sweep.height), depth)))
        return replace(sweep, sketches=(*self.sketches, Sketch(value, side, sums))), sums

    def launch(self) -> Launch:
        if not self.height:
            return plan_elementwise(self.formula, self.result, self.operands)
        tensors, tiling = [*self.operands, *filter(None, [self.result])], self._tiling()
        *batch, lines, depth = tensors[0].shape
        matrices = merge_axes(axes_of(tuple(batch), (x.strides[:-2] for x in tensors)))
        # A conversion needs a line's largest magnitude, and so all of the line in one block.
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
        *batch, lines, _ = self._last_tensor.shape
        total = math.prod(batch) * lines
        height = min(max(total // _ENOUGH_STRIPS, _FEW_LINES), total // PROBES, lines // _LEAST_STRIPS, _MOST_LINES)
        return replace(self, height=self.height or power_of_two_below(height))

    def _tiling(self) -> Tiling:
        leader = self._last_tensor
        lines, depth = leader.shape[-2:]
        is_across = self.height > 1 and (depth == 1 or abs(leader.strides[-2]) < abs(leader.strides[-1]))
        lanes = 1 if (math.gcd(lines, self.height) if is_across else depth) % LANES else LANES
        least = THREADS * lanes // self.height
        return Tiling(self.height, least * min(power_of_two_below(depth // least), _MOST_VECTORS), lanes, is_across)


#: What lowering writes down. Each sweep becomes a launch at the end.
Draft = Step | Sweep


def plan_copy(result: Tensor, source: Tensor) -> list[Draft]:
    return plan_loop(Formula(), result, [source], result.shape)


def plan_loop(
    formula: Formula, result: Tensor, operands: Sequence[Tensor], shape: Shape, reducer: str | None = None
) -> list[Draft]:
    """Evaluates `formula` over `shape`. With a reducer, it folds the axes along which `result` has extent 1."""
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
