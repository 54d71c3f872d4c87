"""Fused loops and reductions, with a thread for each element of the result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from motune.backends.cuda.kernels import GridKernel
from motune.backends.cuda.steps import Launch, Step
from motune.backends.llvm.arithmetic import Arithmetic
from motune.backends.llvm.emitter import Emitter
from motune.backends.llvm.rounding import Range, factors_for, narrow, steps_for, storage_for, widen
from motune.backends.llvm.values import F32, F64, Value
from motune.backends.tensors import Tensor
from motune.backends.work import Formula
from motune.errors import TargetError
from motune.ir.ops import Elementwise, Pointwise
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.strides import Axis, axes_of, merge_axes
from motune.ir.types import Array, DType, Shape, TensorType
from motune.levels import BlockedLevel

#: A reduction is split until it has about this many threads, but each still folds this many elements.
THREADS, LEAST_DEPTH = 1 << 18, 16


class _Private(Pointwise):
    """A step of a formula that no graph has."""

    def infer(self, *operands: TensorType) -> TensorType:
        raise NotImplementedError

    def evaluate(self, *operands: Array) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class StepOf(_Private):
    """From a line's largest magnitude."""

    level: BlockedLevel


@dataclass(frozen=True)
class Rounded(_Private):
    """From a value and its line's step, the bits of its operand, or of what rounding to that leaves."""

    level: BlockedLevel
    is_remainder: bool


class _DeviceArithmetic(Arithmetic):
    def apply(self, operator: Pointwise, operands: Sequence[Value]) -> Value:
        match operator, operands:
            case StepOf(level), (largest,):
                return steps_for(level, Range.of(largest), largest.dtype)
            case Rounded(level, is_remainder), (x, step):
                boost, reciprocal = factors_for(step)
                scaled, stored = x * boost * reciprocal, storage_for(level.operands)
                bits = narrow(scaled, level.operands, True).cast(stored)
                if is_remainder:
                    bits = narrow(scaled - widen(bits, level.operands, F32, True).cast(x.dtype), level.operands, True)
                return bits.cast(stored)
        return super().apply(operator, operands)

    def libm(self, name: str, *arguments: Value) -> Value:
        raise TargetError(f"{name} on {arguments[0].dtype} needs the C library")

    def libm_or(self, name: str, shortcut: Callable[..., Value], *arguments: Value) -> Value:
        return self.libm(name, *arguments)

    def sin(self, x: Value) -> Value:
        return self.libm("sin", x)

    def cos(self, x: Value) -> Value:
        return self.libm("cos", x)


@dataclass(frozen=True)
class Loop(GridKernel):
    """Its words are each tensor's address, and for each axis from the innermost, the extent and each tensor's stride.

    A reduction has one more tensor, whose address is the first element that a thread folds. Then come how many elements
    there are, the distance between those of one thread, and the folded axes.
    """

    formula: Formula
    #: The result's, then the operands'.
    dtypes: tuple[DType, ...]
    rank: int
    reducer: str | None = None
    folded_rank: int = 0

    def __str__(self) -> str:
        return f"reduce-{self.reducer}" if self.reducer else "loop"

    @property
    def words(self) -> int:
        tensors = len(self.dtypes) + bool(self.reducer)
        return tensors + self.rank * (1 + tensors) + (2 + self.folded_rank * len(self.dtypes) if self.reducer else 0)

    def emit_thread(self, e: Emitter, index: Value, words: Iterator[Value]) -> None:
        arithmetic, (dtype, *dtypes) = _DeviceArithmetic(e), self.dtypes

        def take(count: int) -> list[Value]:
            return list(itertools.islice(words, count))

        def element(addresses: Sequence[Value]) -> Value:
            operands = [address.pointer(each).load() for address, each in zip(addresses, dtypes, strict=True)]
            return arithmetic.evaluate(self.formula.steps, operands)

        origins = take(len(self.dtypes) + bool(self.reducer))
        result, *operands = _advance(origins, [take(1 + len(origins)) for _ in range(self.rank)], index)
        if not self.reducer:
            result.pointer(dtype).store(element(operands))
            return
        first, (depth, distance) = operands.pop(), take(2)
        axes, wide = [take(len(self.dtypes)) for _ in range(self.folded_rank)], _total_type(dtype, self.reducer)
        total = e.variable(element(_advance(operands, axes, first)).cast(wide))
        with e.range(first + distance, depth, distance) as position:
            value = element(_advance(operands, axes, position)).cast(wide)
            total.value = arithmetic.apply(Elementwise(self.reducer), [total.value, value])
        result.pointer(dtype).store(total.value.cast(dtype))


def _advance(addresses: Sequence[Value], axes: Sequence[Sequence[Value]], index: Value) -> list[Value]:
    for number, (extent, *strides) in enumerate(axes, 1):
        rest = index // extent if number < len(axes) else index.like(0)
        addresses = [x + (index - rest * extent) * stride for x, stride in zip(addresses, strides, strict=True)]
        index = rest
    return list(addresses)


def _total_type(dtype: DType, reducer: str) -> DType:
    return F64 if reducer == "add" and dtype == F32 else dtype


def plan_copy(result: Tensor, source: Tensor) -> list[Step]:
    return plan_loop(Formula(), result, [source], result.shape)


def plan_loop(
    formula: Formula, result: Tensor, operands: Sequence[Tensor], shape: Shape, reducer: str | None = None
) -> list[Step]:
    """Evaluate `formula` over `shape`. With a reducer, fold the axes along which `result` has extent 1."""
    if result.size == 0:
        return []
    if reducer and 0 in shape:
        return plan_copy(result, Tensor.constant(np.array(FUNCTIONS[reducer].ufunc.identity, result.dtype)))
    if reducer:
        return _plan_reduction(formula, result, [x.broadcast(shape) for x in operands], reducer, may_split=True)
    tensors = [x.broadcast(shape) for x in (result, *operands)]
    axes = axes_of(shape, (x.strides for x in tensors))
    merged = merge_axes(axes[axis] for axis in result.order)
    kernel = Loop(formula, tuple(x.dtype for x in tensors), len(merged))
    return [Launch(kernel, (result.size, *(x.address for x in tensors), *_words(merged)))]


def _plan_reduction(
    formula: Formula, result: Tensor, operands: Sequence[Tensor], reducer: str, may_split: bool
) -> list[Step]:
    """In a fixed order, so with no atomics: parts of each fold first, and then a second kernel over those."""
    shape, leader = operands[0].shape, max(operands, key=lambda x: sum(map(bool, x.strides)))
    kept = [axis for axis in leader.order if result.shape[axis] == shape[axis]]
    folded = [axis for axis in leader.order if axis not in kept]
    depth = leader.size // result.size
    parts = max(1, min(THREADS // result.size, depth // LEAST_DEPTH, 4 * math.isqrt(depth))) if may_split else 1

    # Neighbouring threads should read neighbouring elements.
    is_inner = bool(folded) and folded[-1] == leader.order[-1]
    order = [*folded, *kept, len(shape)] if is_inner else [*folded, len(shape), *kept]
    partial = result.with_unit_axis(-1)
    if parts > 1:
        partial = Tensor.allocate(TensorType(_total_type(result.dtype, reducer), (*result.shape, parts)), order)
    strides = [partial.strides, *((*x.strides, 0) for x in operands), (*[0] * len(shape), 1)]
    axes = axes_of((*shape, parts), strides)
    outer = merge_axes(axes[axis] for axis in order[len(folded) :])
    inner = merge_axes(replace(axes[axis], strides=axes[axis].strides[1:-1]) for axis in folded)

    kernel = Loop(formula, (partial.dtype, *(x.dtype for x in operands)), len(outer), reducer, len(inner))
    addresses = (x.address for x in (partial, *operands))
    first = Launch(kernel, (partial.size, *addresses, 0, *_words(outer), depth, parts, *_words(inner)))
    if parts == 1:
        return [first]
    return [first, *_plan_reduction(Formula(), result.with_unit_axis(-1), [partial], reducer, may_split=False)]


def _words(axes: Sequence[Axis]) -> Iterator[int]:
    return (word for axis in reversed(axes) for word in (axis.extent, *axis.strides))
