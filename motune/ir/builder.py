"""The builder that the front ends and the guard write graphs with, and values that compute by Python's operators.

`Builder` only appends ops. `GraphBuilder` adds constants, and takes the ops that a `Value` computes. A front end
subclasses it to decide what becomes of each op: the tracer counts them, and the ONNX importer computes those on
constants at once.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from motune.ir import views
from motune.ir.graph import Builder, Op
from motune.ir.ops import (
    IMAGINARY,
    REAL,
    Broadcast,
    Bundled,
    Cast,
    Complex,
    Constant,
    Elementwise,
    Operator,
    Reduce,
    Reshape,
    Select,
    SizeValue,
    Transpose,
    Update,
    View,
    require,
)
from motune.ir.sizes import Size, Span
from motune.ir.types import INDEX, Array, DType, Shape

V = TypeVar("V", bound="Value")


class GraphBuilder(Builder):
    def add(self, operator: Operator, *operands: Op) -> Op:
        """A view that changes nothing is left out."""
        if isinstance(operator, View) and views.is_identity(operator, operands[0].type.shape):
            return operands[0]
        return self.append(operator, *operands)

    def append(self, operator: Operator, *operands: Op) -> Op:
        return super().add(operator, *operands)

    def constant(self, array: Array) -> Op:
        return self.add(Constant(array))

    @np.errstate(over="ignore")
    def scalar(self, value: Any, dtype: DType | None) -> Op:
        if type(value) is Size:
            return Value(self, self.add(SizeValue((value,)))).cast(INDEX if dtype is None else dtype).op
        return self.constant(np.array(value, dtype))

    def literal(self, value: Any, dtype: DType | None = None) -> Value:
        return Value(self, self.scalar(value, dtype))

    def known(self, op: Op) -> Array | None:
        """The op's contents, if the builder knows them."""
        return op.operator.value if isinstance(op.operator, Constant) else None


def _function(name: str, is_reflected: bool = False) -> Callable[[V, Operand], V]:
    return lambda x, other: x.alike(other).apply(name, x) if is_reflected else x.apply(name, other)


# It is not frozen only because that would take twice as long to make one, and a trace makes several for each op.
@dataclass(eq=False, slots=True)
class Value:
    """An op, and the builder that takes whatever is computed from it. A Python number takes the value's dtype."""

    builder: GraphBuilder
    op: Op

    def then(self, operator: Operator, *others: Value) -> Self:
        return type(self)(self.builder, self.builder.add(operator, self.op, *[other.op for other in others]))

    def results(self, operator: Bundled) -> list[Self]:
        """As `then`, for an operator with this one operand and several results."""
        return [type(self)(self.builder, op) for op in self.builder.add_results(operator, self.op)]

    def apply(self, function: str, *others: Operand) -> Self:
        return self.then(Elementwise(function), *map(self.alike, others))

    def alike(self, other: Operand) -> Self:
        """Another operand, as a value that can be combined with this one."""
        op = other.op if isinstance(other, Value) else self.builder.scalar(other, self.dtype)
        return type(self)(self.builder, op)

    @property
    def array(self) -> Array | None:
        return self.builder.known(self.op)

    @property
    def is_nan(self) -> Self:
        return self.apply("not_equal", self)

    @property
    def is_finite(self) -> Self:
        if self.dtype.kind == "c":
            return self.real.is_finite.apply("bitwise_and", self.imag.is_finite)
        return self.apply("absolute").apply("less", math.inf)

    @property
    def real(self) -> Self:
        return self.then(REAL) if self.dtype.kind == "c" else self

    @property
    def imag(self) -> Self:
        return self.then(IMAGINARY) if self.dtype.kind == "c" else self.alike(0).broadcast(self.shape)

    def plus_i(self, imaginary: Operand) -> Self:
        """The complex value with this real part."""
        return self.then(Complex(), self.alike(imaginary))

    def conj(self) -> Self:
        return self.real.plus_i(-self.imag) if self.dtype.kind == "c" else self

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

    def cast(self, dtype: DType) -> Self:
        return self if dtype == self.dtype else self.then(Cast(dtype))

    def reshape(self, shape: Iterable[int]) -> Self:
        return self.then(Reshape(tuple(shape)))

    def broadcast(self, shape: Iterable[int]) -> Self:
        return self.then(Broadcast(tuple(shape)))

    def transpose(self, axes: Iterable[int]) -> Self:
        return self.then(Transpose(tuple(axes)))

    def move_axis(self, source: int, destination: int) -> Self:
        axes = list(range(self.rank))
        axes.insert(self.axis(destination), axes.pop(self.axis(source)))
        return self.transpose(axes)

    @property
    def mT(self) -> Self:
        return self.move_axis(-1, -2)

    def squeeze(self, axes: Iterable[int]) -> Self:
        gone = set(map(self.axis, axes))
        return self.reshape(extent for axis, extent in enumerate(self.shape) if axis not in gone)

    def unsqueeze(self, axis: int) -> Self:
        """With a new axis of extent 1 before this one."""
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def sliced(self, axis: int, indices: range | Span) -> Self:
        axis, size = self.axis(axis), len(indices) if isinstance(indices, range) else indices.size
        starts, sizes = replaced((0,) * self.rank, axis, indices.start), replaced(self.shape, axis, size)
        steps = replaced((1,) * self.rank, axis, indices.step)
        return self.then(views.normal_slice(starts, sizes, steps))

    def updated(self, starts: Iterable[int], part: Value) -> Self:
        return self.then(Update(tuple(starts), (1,) * self.rank), part)

    def reduce(self, function: str, axes: Iterable[int]) -> Self:
        """Folds these axes with `function`. They stay in the shape, with extent 1."""
        rising = tuple(sorted(set(map(self.axis, axes))))
        return self.then(Reduce(function, rising)) if rising else self

    def overall(self, function: str) -> Self:
        """Folds all the elements into a scalar. For bools, "minimum" is `all` and "maximum" is `any`."""
        return self.reduce(function, range(self.rank)).reshape(())

    def __invert__(self) -> Self:
        return self.apply("invert")

    def __neg__(self) -> Self:
        return self.apply("negative")

    def __abs__(self) -> Self:
        return self.real.apply("hypot", self.imag) if self.dtype.kind == "c" else self.apply("absolute")

    __add__, __sub__, __mul__, __truediv__ = map(_function, ("add", "subtract", "multiply", "divide"))
    __radd__, __rsub__ = _function("add", True), _function("subtract", True)
    __rmul__, __rtruediv__ = _function("multiply", True), _function("divide", True)
    __lt__, __le__, __gt__, __ge__ = map(_function, ("less", "less_equal", "greater", "greater_equal"))
    __and__, __or__ = map(_function, ("bitwise_and", "bitwise_or"))


Operand = Value | float


def where(condition: V, x: Operand, y: Operand) -> V:
    """As `np.where`. One of the two choices may be a Python number."""
    like = next(each for each in (x, y) if isinstance(each, Value))
    return condition.then(Select(), like.alike(x), like.alike(y))


def all_of(conditions: Iterable[V]) -> V:
    """Elementwise `and`."""
    return functools.reduce(lambda x, y: x & y, conditions)


def normal_axis(axis: int, rank: int) -> int:
    require(-rank <= axis < rank, f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def replaced(values: Sequence[int], index: int, *new: int) -> tuple[int, ...]:
    return (*values[:index], *new, *values[index + 1 :])
