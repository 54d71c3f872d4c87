"""Holds the GPU kernels for fused elementwise loops and reductions, and the functions that plan their launches.

Each thread handles a vector of `lanes` neighbouring elements, and neighbouring threads take neighbouring vectors, so
that memory accesses coalesce. A `Formula` is the loop's straight-line body. It may contain *tallies*, operators that
add up sums of squares for the run-time error check. A launch passes sizes, addresses and strides as 64-bit *words*,
which the kernel's `emit` reads in the same order.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from motune.backends.cuda.arithmetic import DeviceArithmetic
from motune.backends.cuda.elements import LANES, Access, Evaluation, Walk, walk_words
from motune.backends.cuda.kernels import THREADS, WARP, Block, Kernel
from motune.backends.cuda.steps import Launch, Words, blocks_for
from motune.backends.llvm.emitter import fold
from motune.backends.llvm.values import Value
from motune.backends.tensors import Tensor
from motune.backends.work import Formula, identity, total_type
from motune.ir.ops import Elementwise
from motune.ir.strides import Axis, axes_of, merge_axes
from motune.ir.types import DType, TensorType

#: A reduction is split into parts until it has about `_REDUCTION_THREADS` threads, as long as each thread still reduces
#: `_LEAST_VECTORS` vectors.
_REDUCTION_THREADS, _LEAST_VECTORS = 1 << 18, 8
#: The possible sizes of a team, which is the group of threads that computes one result of a reduction.
_TEAMS = (THREADS, WARP, 8, 1)


@dataclass(frozen=True)
class Loop(Kernel):
    """The elementwise kernel: a grid-stride loop that evaluates `formula` over `rank` axes."""

    formula: Formula
    #: How each operand is loaded and, last, how the result is stored if there is one.
    accesses: tuple[Access, ...]
    has_result: bool
    lanes: int
    rank: int

    def emit(self, block: Block) -> None:
        count, *origins = block.words(1 + len(self.accesses))
        walk, evaluation = Walk(block, len(origins), self.rank), Evaluation(block, self.formula, origins)
        with block.grid(count, self.lanes) as index:
            # For each tensor: how to access it, the address of this thread's vector, and the stride between lanes.
            places = [*zip(self.accesses, walk.advance(origins, index), walk.innermost, strict=True)]
            operands = [
                x.load(block, at, stride, self.lanes) for x, at, stride in places[: len(places) - self.has_result]
            ]
            result = evaluation.values(operands)[-1]
            if self.has_result:
                access, address, stride = places[-1]
                access.store(block, address, stride, result)
        evaluation.finish()


@dataclass(frozen=True)
class Reduction(Kernel):
    """The reduction kernel. A team of threads computes each result, and combines its threads' totals by shuffles.

    The *folded* axes are the axes that are reduced, and the *kept* axes index the results. A long reduction may be
    split into *parts*, each with a separate team and result; the parts are then one more kept axis. The kept axes have
    strides for two tensors besides the operands: the result, and a pseudo-tensor whose "address" is the position along
    the folded axes at which the team's part starts.
    """

    formula: Formula
    accesses: tuple[Access, ...]
    dtype: DType
    reducer: str
    lanes: int
    team: int
    kept_rank: int
    folded_rank: int

    def __str__(self) -> str:
        return f"reduce-{self.reducer}"

    def emit(self, block: Block) -> None:
        e, wide, teams = block.e, total_type(self.dtype, self.reducer), THREADS // self.team
        # There are `count` results, and the folded axes have `depth` elements. One thread's successive vectors are
        # `distance` elements apart.
        count, depth, distance, *origins = block.words(3 + len(self.accesses) + 2)
        kept, folded = Walk(block, len(origins), self.kept_rank), Walk(block, len(self.accesses), self.folded_rank)
        evaluation, member = Evaluation(block, self.formula, origins), block.thread % self.team

        def combine(*values: Value) -> Value:
            return DeviceArithmetic(e).apply(Elementwise(self.reducer), values)

        with e.range(block.index * teams, count, block.count * teams) as first_team:
            number = first_team + block.thread // self.team
            *operands, result, first = kept.advance(origins, number)
            total = e.variable(e.constant(identity(self.reducer, wide), wide, self.lanes))
            # A team past the last result reduces nothing, but must still take part in the shuffles.
            with e.range(first + member * self.lanes, (number < count).select(depth, 0), distance) as position:
                places = zip(self.accesses, folded.advance(operands, position), folded.innermost, strict=True)
                values = evaluation.values(
                    [x.load(block, address, stride, self.lanes) for x, address, stride in places]
                )
                total.value = combine(total.value, values[-1].cast(wide))
            whole = block.reduce(fold(total.value, combine), combine, self.team)
            with e.when((number < count) & (member == 0)):
                block.memory(result, self.dtype).store(whole.cast(self.dtype))
        evaluation.finish()


def plan_elementwise(formula: Formula, result: Tensor | None, operands: Sequence[Tensor]) -> Launch:
    """Returns the launch that evaluates `formula` over tensors of one shape.

    With no `result`, the formula runs only for its tallies.
    """
    # The loop follows the axis order of `leader` in memory.
    tensors, leader = [*operands, *filter(None, [result])], result or operands[0]
    axes = axes_of(leader.shape, (x.strides for x in tensors))
    merged = merge_axes(axes[axis] for axis in leader.order) or [Axis(1, (0,) * len(tensors))]
    lanes = 1 if merged[-1].extent % LANES else LANES
    kernel = Loop(formula, _accesses(tensors, lanes, merged), bool(result), lanes, len(merged))
    words: Words = leader.size, *(x.address for x in tensors), *walk_words(merged)
    # The last two arguments are the tensors written (the result, if any), and whether the launch is scalar work.
    return Launch(kernel, blocks_for(leader.size // lanes), words, tuple(tensors[len(operands) :]), leader.size == 1)


def plan_reduction(
    formula: Formula, result: Tensor, operands: Sequence[Tensor], reducer: str, may_split: bool = True
) -> list[Launch]:
    """Returns the launches that reduce the values of `formula` over the axes along which `result` has extent 1.

    If there are few results, each is reduced in parts, and a second launch combines the parts. Atomic additions would
    make the order of a sum, and so its value, differ between calls.
    """
    # The loops follow the memory order of `leader`, the operand that is broadcast along the fewest axes.
    shape, leader = operands[0].shape, max(operands, key=lambda x: sum(map(bool, x.strides)))
    kept = [axis for axis in leader.order if result.shape[axis] == shape[axis]]
    folded = [axis for axis in leader.order if axis not in kept]
    axes, depth = axes_of(shape, (x.strides for x in operands)), leader.size // result.size
    inner = merge_axes(axes[axis] for axis in folded) or [Axis(1, (0,) * len(operands))]

    # A team helps only if the innermost axis in memory is reduced, so that its threads read neighbouring elements.
    # Otherwise each result gets one thread, and the threads of neighbouring results read neighbouring elements.
    is_inner = all(axis in folded for axis in [x for x in leader.order if shape[x] > 1 and leader.strides[x]][-1:])
    lanes = LANES if is_inner and inner[-1].extent % LANES == 0 else 1
    # Choose the largest team in which each thread has a vector to read, or two vectors for a team above a warp.
    team = next(n for n in _TEAMS if n == 1 or (is_inner and n * lanes * (2 if n > WARP else 1) <= depth))
    parts = (
        min(_REDUCTION_THREADS // (result.size * team), depth // (team * lanes * _LEAST_VECTORS)) if may_split else 1
    )
    parts, partial = max(parts, 1), result.with_unit_axis(-1)
    if parts > 1:
        partial = Tensor.allocate(TensorType(total_type(result.dtype, reducer), (*result.shape, parts)))
    # The kept axes have a stride for each operand, for the result, and for the starting position (see `Reduction`).
    of_parts = Axis(parts, (*[0] * len(operands), partial.strides[-1], team * lanes))
    of_results = (replace(axes[axis], strides=(*axes[axis].strides, partial.strides[axis], 0)) for axis in kept)
    outer = merge_axes([of_parts, *of_results])

    accesses = _accesses(operands, lanes, [*outer, *inner])
    kernel = Reduction(formula, accesses, partial.dtype, reducer, lanes, team, len(outer), len(inner))
    sizes, addresses = (partial.size, depth, parts * team * lanes), (x.address for x in (*operands, partial))
    # The 0 is the origin of the starting position.
    words: Words = *sizes, *addresses, 0, *walk_words(outer), *walk_words(inner)
    first = Launch(kernel, blocks_for(partial.size * team), words, (partial,))
    if parts == 1:
        return [first]
    return [first, *plan_reduction(Formula(), result.with_unit_axis(-1), [partial], reducer, may_split=False)]


def _accesses(tensors: Sequence[Tensor], lanes: int, axes: Sequence[Axis]) -> tuple[Access, ...]:
    """Chooses how each tensor is loaded or stored, for vectors that run along the last of `axes`."""
    strides = zip(*(axis.strides for axis in axes), strict=False)
    return tuple(Access.of(x, lanes, along, others) for x, (*others, along) in zip(tensors, strides, strict=False))
