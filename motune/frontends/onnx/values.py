"""The tensors that rules compute with. Whatever depends on no input's data is computed on the spot, in NumPy."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from motune.errors import IRError
from motune.frontends.onnx.model import Node
from motune.ir import views
from motune.ir.graph import Builder, Op
from motune.ir.limits import MAX_OPS, require_shape
from motune.ir.ops.core import (
    Broadcast,
    Cast,
    Constant,
    Elementwise,
    MatMul,
    Operator,
    Reduce,
    Reshape,
    Select,
    Transpose,
    Update,
    View,
    require,
)
from motune.ir.ops.effects import Check
from motune.ir.ops.indexing import Scan, Take
from motune.ir.types import INDEX, Array, DType, Shape

#: A constant of at most this many bytes goes by its contents.
_SMALL = 256
#: The bytes that one import may compute, besides `_GROWTH` times the model's own tensors. The rest runs in each call.
_ALLOWANCE = 256 << 20
_GROWTH = 8

#: Computed constants, by how they were computed. A model's graphs share it, and so share its rearranged weights.
Folded = MutableMapping[Hashable, Constant]


class Emitter:
    """Adds ops on behalf of one node at a time."""

    node: Node

    def __init__(self, builder: Builder, folded: Folded, stored_bytes: int) -> None:
        self.builder, self._folded = builder, folded
        self._allowance = _ALLOWANCE + _GROWTH * stored_bytes
        self._emitted = 0

    def add(self, operator: Operator, *operands: Value) -> Value:
        if isinstance(operator, View) and views.is_identity(operator, operands[0].shape):
            return operands[0]
        ops = [x.op for x in operands]
        arrays = [x.array for x in operands if x.array is not None]
        if len(arrays) < len(operands) or not self._spend(operator, ops, arrays):
            return Value(self, self._emit(operator, ops))

        recipe = (operator, *(x.recipe for x in operands))
        if (constant := self._folded.get(recipe)) is None:
            array = operator.evaluate(*arrays)
            if array.nbytes <= _SMALL:
                return self.literal(array)
            if isinstance(operator, View) and np.may_share_memory(array, arrays[0]):
                # Kernels read a view in place, so tied weights stay one constant.
                return Value(self, self._emit(operator, ops), array, recipe)
            constant = self._folded.setdefault(recipe, Constant(array))
        return self.constant(constant)

    def _emit(self, operator: Operator, operands: Sequence[Op]) -> Op:
        self._emitted += 1
        if self._emitted > MAX_OPS:
            raise IRError(f"the model passes {MAX_OPS:,} operators here; cut out a part with onnx.utils.extract_model")
        return self.builder.add(operator, *operands)

    def _spend(self, operator: Operator, operands: Sequence[Op], arrays: Sequence[Array]) -> bool:
        """Whether to compute an op of constants now. A tiny file can describe a tensor of any size."""
        result = operator.infer(*(op.type for op in operands))
        require_shape(result.shape)
        work = max(result.nbytes, *(array.nbytes for array in arrays))
        may_copy = not isinstance(operator, View) or (isinstance(operator, Reshape) and not arrays[0].flags.contiguous)
        if work <= _SMALL or not may_copy:
            return True
        if work > self._allowance:
            return False
        self._allowance -= result.nbytes
        return True

    def constant(self, constant: Constant) -> Value:
        array = constant.value
        recipe = (array.dtype, array.shape, array.tobytes()) if array.nbytes <= _SMALL else constant
        return Value(self, self.builder.add(constant), array, recipe)

    def literal(self, value: Any, dtype: DType | None = None) -> Value:
        return self.constant(Constant(np.array(value, dtype)))

    def full(self, shape: Iterable[int], value: Operand, dtype: DType) -> Value:
        return self.lift(value, dtype).broadcast(shape)

    def positions(self, count: int) -> Value:
        """`np.arange(count)`, made of ops, so that a long one is left to run time."""
        return self.add(Scan("add", 0), self.full([count], 1, INDEX)) - 1

    def lift(self, x: Operand, dtype: DType) -> Value:
        return x if isinstance(x, Value) else self.literal(x, dtype)

    def apply(self, function: str, *operands: Operand) -> Value:
        """An elementwise function. A Python number takes the dtype of the other operand."""
        dtype = next(x.dtype for x in operands if isinstance(x, Value))
        return self.add(Elementwise(function), *(self.lift(x, dtype) for x in operands))

    def where(self, condition: Value, x: Operand, y: Operand) -> Value:
        dtype = next(each.dtype for each in (x, y) if isinstance(each, Value))
        return self.add(Select(), condition, self.lift(x, dtype), self.lift(y, dtype))

    def matmul(self, a: Value, b: Value, index: int = 0) -> Value:
        """`index` tells apart the sites of one node."""
        return self.add(MatMul(f"node{self.node.number}.{index}"), a, b)

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        first = parts[0]
        axis = first.axis(axis)
        others = {(*part.shape[:axis], part.rank, *part.shape[axis + 1 :]) for part in parts}
        require(len(others) == 1, f"{', '.join(str(x.op.type) for x in parts)} do not join along axis {axis}")
        whole = self.full(replaced(first.shape, axis, sum(part.shape[axis] for part in parts)), 0, first.dtype)
        start = 0
        for part in parts:
            whole = whole.updated(replaced((0,) * first.rank, axis, start), part)
            start += part.shape[axis]
        return whole

    def check(self, kind: str, condition: Value, cause: str) -> None:
        """End the call with an error unless every element of the condition is true."""
        if condition.size:
            holds = condition.reduce("minimum", range(condition.rank)).reshape(())
            self.add(Check(kind, f"{self.builder.location} ({self.node}): {cause}"), holds)


@dataclass(frozen=True, eq=False, slots=True)
class Value:
    emitter: Emitter
    op: Op
    #: The contents, if they depend on no input's data.
    array: Array | None = None
    #: Names those contents across the graphs of a model.
    recipe: Hashable = None

    @property
    def dtype(self) -> DType:
        return self.op.type.dtype

    @property
    def shape(self) -> Shape:
        return self.op.type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return self.op.type.size

    def axis(self, axis: int) -> int:
        return normal_axis(axis, self.rank)

    def count(self, axes: Iterable[int]) -> int:
        return math.prod(self.shape[axis] for axis in axes)

    def cast(self, dtype: DType) -> Value:
        return self if dtype == self.dtype else self.emitter.add(Cast(dtype), self)

    def reshape(self, shape: Iterable[int]) -> Value:
        return self.emitter.add(Reshape(tuple(shape)), self)

    def broadcast(self, shape: Iterable[int]) -> Value:
        return self.emitter.add(Broadcast(tuple(shape)), self)

    def transpose(self, axes: Iterable[int]) -> Value:
        return self.emitter.add(Transpose(tuple(axes)), self)

    def move_axis(self, source: int, destination: int) -> Value:
        axes = list(range(self.rank))
        axes.insert(self.axis(destination), axes.pop(self.axis(source)))
        return self.transpose(axes)

    @property
    def mT(self) -> Value:
        return self.move_axis(-1, -2)

    def squeeze(self, axes: Iterable[int]) -> Value:
        gone = set(map(self.axis, axes))
        return self.reshape(extent for axis, extent in enumerate(self.shape) if axis not in gone)

    def sliced(self, axis: int, indices: range) -> Value:
        axis = self.axis(axis)
        starts, sizes = replaced((0,) * self.rank, axis, indices.start), replaced(self.shape, axis, len(indices))
        steps = replaced((1,) * self.rank, axis, indices.step)
        return self.emitter.add(views.normal_slice(starts, sizes, steps), self)

    def taken(self, axis: int, indices: Value) -> Value:
        """`np.take`, for indices that are known to be in range."""
        items, count = self.emitter.add(Take(), self.move_axis(axis, 0), indices), indices.rank
        return items.transpose((*range(count, count + axis), *range(count), *range(count + axis, items.rank)))

    def updated(self, starts: Iterable[int], part: Value) -> Value:
        return self.emitter.add(Update(tuple(starts), (1,) * self.rank), self, part)

    def padded(self, before: Sequence[int], after: Sequence[int], fill: Operand) -> Value:
        shape = tuple(map(sum, zip(before, self.shape, after, strict=True)))
        return self if shape == self.shape else self.emitter.full(shape, fill, self.dtype).updated(before, self)

    def reduce(self, function: str, axes: Iterable[int]) -> Value:
        """The axes stay, with extent 1."""
        rising = tuple(sorted(set(map(self.axis, axes))))
        return self.emitter.add(Reduce(function, rising), self) if rising else self

    def __add__(self, other: Operand) -> Value:
        return self.emitter.apply("add", self, other)

    def __radd__(self, other: float) -> Value:
        return self.emitter.apply("add", other, self)

    def __sub__(self, other: Operand) -> Value:
        return self.emitter.apply("subtract", self, other)

    def __mul__(self, other: Operand) -> Value:
        return self.emitter.apply("multiply", self, other)

    def __rmul__(self, other: float) -> Value:
        return self.emitter.apply("multiply", other, self)

    def __truediv__(self, other: Operand) -> Value:
        return self.emitter.apply("divide", self, other)

    def __rtruediv__(self, other: float) -> Value:
        return self.emitter.apply("divide", other, self)

    def __neg__(self) -> Value:
        return self.emitter.apply("negative", self)

    def __abs__(self) -> Value:
        return self.emitter.apply("absolute", self)

    def __and__(self, other: Value) -> Value:
        return self.emitter.apply("bitwise_and", self, other)

    def __lt__(self, other: Operand) -> Value:
        return self.emitter.apply("less", self, other)

    def __gt__(self, other: Operand) -> Value:
        return self.emitter.apply("greater", self, other)

    def __ge__(self, other: Operand) -> Value:
        return self.emitter.apply("greater_equal", self, other)


Operand = Value | float


def normal_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def replaced(values: Sequence[int], index: int, *new: int) -> tuple[int, ...]:
    return (*values[:index], *new, *values[index + 1 :])


def lowest(dtype: DType) -> float:
    """The identity of `maximum`."""
    return -math.inf if dtype.kind == "f" else 0 if dtype.kind == "b" else int(np.iinfo(dtype).min)


def highest(dtype: DType) -> float:
    return math.inf if dtype.kind == "f" else 1 if dtype.kind == "b" else int(np.iinfo(dtype).max)
