"""Helpers for writing graphs as NumPy-like expressions, for the front ends, the run-time error check and some passes.

`Builder`, in `graph.py`, only appends ops. `GraphBuilder` extends it with constants, and `Value` wraps an op so that
`x + y` or `x.reshape(...)` appends the matching ops. A front end subclasses `GraphBuilder` to intercept each op: the
NumPy tracer counts the ops, and the ONNX importer folds the ops whose operands are constants.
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
    """A `Builder` that also makes constants and scalars, and drops views that change nothing."""

    @staticmethod
    def appending_to(outer: Builder) -> GraphBuilder:
        """Returns a builder that appends to the ops of `outer`, at its source line, as a rewrite rule may need."""
        builder = GraphBuilder("")
        builder.ops, builder.location = outer.ops, outer.location
        return builder

    def add(self, operator: Operator, *operands: Op) -> Op:
        """Appends an op and returns it. For a view that changes nothing, returns the operand instead."""
        if isinstance(operator, View) and views.is_identity(operator, operands[0].type.shape):
            return operands[0]
        return self.append(operator, *operands)

    def append(self, operator: Operator, *operands: Op) -> Op:
        """Appends an op that `add` did not drop. Subclasses override this to intercept ops."""
        return super().add(operator, *operands)

    def constant(self, array: Array) -> Op:
        return self.add(Constant(array))

    @np.errstate(over="ignore")
    def scalar(self, value: Any, dtype: DType | None) -> Op:
        """Appends a scalar: a constant for a number, or a `SizeValue` for a size that is known only at run time."""
        if type(value) is Size:
            return Value(self, self.add(SizeValue((value,)))).cast(INDEX if dtype is None else dtype).op
        return self.constant(np.array(value, dtype))

    def literal(self, value: Any, dtype: DType | None = None) -> Value:
        """As `scalar`, but returns a `Value`."""
        return Value(self, self.scalar(value, dtype))

    def known(self, op: Op) -> Array | None:
        """Returns the op's value if it is known at build time, or else None."""
        return op.operator.value if isinstance(op.operator, Constant) else None


def _binary_method(name: str, is_reflected: bool = False) -> Callable[[V, Operand], V]:
    """Returns a method such as `__add__` or `__radd__` that applies the named elementwise function."""
    return lambda x, other: x.coerce(other).apply(name, x) if is_reflected else x.apply(name, other)


# `Value` is never mutated. It is not frozen because that would double the time to construct it, and tracing constructs
# several `Value`s for each op.
@dataclass(eq=False, slots=True)
class Value:
    """An op paired with its builder. Each method or Python operator appends ops there and returns a new `Value`.

    A Python number used as the other operand takes this value's dtype.
    """

    builder: GraphBuilder
    op: Op

    def then(self, operator: Operator, *others: Value) -> Self:
        """Appends `operator`, with this value as its first operand and `others` as the rest."""
        return type(self)(self.builder, self.builder.add(operator, self.op, *[other.op for other in others]))

    def results(self, operator: Bundled) -> list[Self]:
        """Appends an operator that takes this one operand and has several results, and returns those."""
        return [type(self)(self.builder, op) for op in self.builder.add_results(operator, self.op)]

    def apply(self, function: str, *others: Operand) -> Self:
        """Appends the elementwise function with this name, such as "exp", with this value as its first operand."""
        return self.then(Elementwise(function), *map(self.coerce, others))

    def coerce(self, other: Operand) -> Self:
        """Converts another operand to this value's class and builder. A number becomes a scalar of this dtype."""
        op = other.op if isinstance(other, Value) else self.builder.scalar(other, self.dtype)
        return type(self)(self.builder, op)

    @property
    def array(self) -> Array | None:
        """The contents if they are known at build time, or else None."""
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
        return self.then(IMAGINARY) if self.dtype.kind == "c" else self.coerce(0).broadcast(self.shape)

    def plus_i(self, imaginary: Operand) -> Self:
        """Returns the complex value `self + 1j * imaginary`."""
        return self.then(Complex(), self.coerce(imaginary))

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
        """Returns the non-negative form of an axis of this value, which may count from the end."""
        return normal_axis(axis, self.rank)

    def count(self, axes: Iterable[int]) -> int:
        """Returns the product of the extents of these axes."""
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
        dropped = set(map(self.axis, axes))
        return self.reshape(extent for axis, extent in enumerate(self.shape) if axis not in dropped)

    def unsqueeze(self, axis: int) -> Self:
        """Inserts an axis of extent 1 before `axis`."""
        return self.reshape((*self.shape[:axis], 1, *self.shape[axis:]))

    def sliced(self, axis: int, indices: range | Span) -> Self:
        """Selects a range of indices along one axis."""
        axis, size = self.axis(axis), len(indices) if isinstance(indices, range) else indices.size
        starts, sizes = replaced((0,) * self.rank, axis, indices.start), replaced(self.shape, axis, size)
        steps = replaced((1,) * self.rank, axis, indices.step)
        return self.then(views.normal_slice(starts, sizes, steps))

    def updated(self, starts: Iterable[int], part: Value) -> Self:
        """Returns this value with the block that begins at `starts` replaced by `part`."""
        return self.then(Update(tuple(starts), (1,) * self.rank), part)

    def reduce(self, function: str, axes: Iterable[int]) -> Self:
        """Reduces these axes with `function`. They stay in the shape, with extent 1."""
        sorted_axes = tuple(sorted(set(map(self.axis, axes))))
        return self.then(Reduce(function, sorted_axes)) if sorted_axes else self

    def overall(self, function: str) -> Self:
        """Reduces all the elements to a scalar. For bools, "minimum" is `all` and "maximum" is `any`."""
        return self.reduce(function, range(self.rank)).reshape(())

    def __invert__(self) -> Self:
        return self.apply("invert")

    def __neg__(self) -> Self:
        return self.apply("negative")

    def __abs__(self) -> Self:
        return self.real.apply("hypot", self.imag) if self.dtype.kind == "c" else self.apply("absolute")

    __add__, __sub__, __mul__, __truediv__ = map(_binary_method, ("add", "subtract", "multiply", "divide"))
    # True is `is_reflected`: in `1 - x`, this value is the second operand.
    __radd__, __rsub__ = _binary_method("add", True), _binary_method("subtract", True)
    __rmul__, __rtruediv__ = _binary_method("multiply", True), _binary_method("divide", True)
    __lt__, __le__, __gt__, __ge__ = map(_binary_method, ("less", "less_equal", "greater", "greater_equal"))
    __and__, __or__ = map(_binary_method, ("bitwise_and", "bitwise_or"))


Operand = Value | float


def where(condition: V, x: Operand, y: Operand) -> V:
    """As `np.where`. One of the two choices may be a Python number."""
    like = next(each for each in (x, y) if isinstance(each, Value))
    return condition.then(Select(), like.coerce(x), like.coerce(y))


def all_of(conditions: Iterable[V]) -> V:
    """Returns the elementwise `and` of the conditions."""
    return functools.reduce(lambda x, y: x & y, conditions)


def normal_axis(axis: int, rank: int) -> int:
    """Returns the non-negative form of an axis that may count from the end. Raises `IRError` if out of range."""
    require(-rank <= axis < rank, f"there is no axis {axis} in a tensor of rank {rank}")
    return axis % rank


def replaced(values: Sequence[int], index: int, *new: int) -> tuple[int, ...]:
    """Returns `values` with the item at `index` replaced by the items in `new`."""
    return (*values[:index], *new, *values[index + 1 :])
