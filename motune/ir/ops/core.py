"""The base classes of all IR operators, and the common operators: constants, arithmetic, products, views and updates.

An operator is a frozen dataclass whose fields are its attributes. `infer` is its type rule, and `evaluate` its
reference implementation in NumPy. Operands broadcast as in NumPy, but dtypes never promote: a front end writes each
conversion as a `Cast`.
"""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar, cast

import numpy as np

from motune.errors import ArgumentError, IRError
from motune.ir.limits import MAX_CELLS
from motune.ir.ops.functions import FUNCTIONS
from motune.ir.readings import Readings
from motune.ir.sizes.expressions import SCOPE
from motune.ir.types import BOOL, Array, DType, Shape, TensorType, broadcast_shapes
from motune.levels import level_named, native_level

F = TypeVar("F")


def _cached_type_rule(rule: F) -> F:
    """Memoises a frequently used `infer` method.

    The cache is bypassed while symbolic sizes are in scope. Comparing such sizes records a condition on the graph that
    is being built, and a cache hit would skip that.
    """
    plain: Any = rule
    cached = functools.lru_cache(1024)(plain)
    return cast(F, lambda *arguments: (plain if SCOPE.get() else cached)(*arguments))


class Operator:
    """The base class of all operators: what an op computes, apart from its operands.

    This is not an `ABC`, because that makes `isinstance` several times slower, and passes test every op's class.
    """

    #: The name in the text form.
    mnemonic: ClassVar[str]
    #: Whether the op has a side effect, so that it must run, in order, even if nothing uses its value.
    has_effect: ClassVar[bool] = False
    #: The names of the attributes that may hold a region: a nested graph, such as a loop's body.
    region_names: ClassVar[tuple[str, ...]] = ()

    #: The method that gives the result's type from the operands' types, with a parameter for each operand. It raises
    #: `IRError` where they or the attributes break the operator's rule.
    infer: Callable[..., TensorType]
    #: The method that computes the result in NumPy. It leaves the operands unchanged, and may return a view of one.
    evaluate: Callable[..., Array]

    def checked_type(self, *operands: TensorType) -> TensorType:
        """Returns the result's type as `infer` does, but raises `IRError` if the number of operands is wrong."""
        # `infer` has a parameter for each operand after `self`, unless it takes `*operands` and checks the count
        # itself.
        code = self.infer.__code__
        if len(operands) != code.co_argcount - 1 and not code.co_flags & inspect.CO_VARARGS:
            expect(operands, code.co_argcount - 1)
        return self.infer(*operands)


class PassThrough(Operator):
    """An operator that returns its first operand unchanged. It carries information for a pass or a back end."""

    def evaluate(self, x: Array, *others: Array) -> Array:
        return x


class Pointwise(Operator):
    """An operator whose every result element depends on the operands at that index alone."""


class View(Operator):
    """An operator that only re-indexes the elements of its one operand, and computes nothing."""


class Overwrite(Operator):
    """An operator whose result is its first operand with some elements changed. It runs in place where it can."""

    #: The method that makes the change in place, in its first operand.
    apply: Callable[..., None]

    def evaluate(self, base: Array, *others: Array) -> Array:
        result = base.copy()
        self.apply(result, *others)
        return result


@dataclass(frozen=True, eq=False)
class Input(Operator):
    """An argument of a graph, or of a region."""

    mnemonic = "input"
    name: str
    type: TensorType

    def infer(self) -> TensorType:
        return self.type

    def evaluate(self) -> Array:
        raise IRError(f"the input {self.name!r} has no value of its own; pass one in the call")


@dataclass(frozen=True, eq=False)
class Constant(Operator):
    """A native-endian, aligned array that nothing writes to again."""

    mnemonic = "constant"
    value: Array
    name: str = ""

    def infer(self) -> TensorType:
        return TensorType(self.value.dtype, self.value.shape)

    def evaluate(self) -> Array:
        return self.value


@dataclass(frozen=True)
class Elementwise(Pointwise):
    """Applies one of `FUNCTIONS`, such as `add` or `exp`. The text form uses the function's name as the mnemonic."""

    mnemonic = "elementwise"
    function: str

    @_cached_type_rule
    def infer(self, *operands: TensorType) -> TensorType:
        require(self.function in FUNCTIONS, f"there is no elementwise function {self.function!r}")
        function = FUNCTIONS[self.function]
        expect(operands, function.ufunc.nin)
        dtype = common_dtype(*operands)
        require(dtype.kind in function.kinds, f"{self.function} does not take {dtype}; cast it first")
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        return TensorType(BOOL if function.is_predicate else dtype, shape)

    def evaluate(self, *operands: Array) -> Array:
        return FUNCTIONS[self.function].evaluate(*operands)


@dataclass(frozen=True)
class Cast(Pointwise):
    """Converts to `dtype`, as `astype` does. A cast from complex to a real number drops the imaginary part."""

    mnemonic = "cast"
    dtype: DType

    def infer(self, x: TensorType) -> TensorType:
        return TensorType(self.dtype, x.shape)

    def evaluate(self, x: Array) -> Array:
        return (x if self.dtype.kind in "bc" else x.real).astype(self.dtype)


@dataclass(frozen=True)
class Select(Pointwise):
    """`np.where(condition, x, y)`."""

    mnemonic = "select"

    def infer(self, condition: TensorType, x: TensorType, y: TensorType) -> TensorType:
        require(condition.dtype == BOOL, f"the condition is {condition}, and must be bool")
        return TensorType(common_dtype(x, y), broadcast_shapes(condition.shape, x.shape, y.shape))

    def evaluate(self, condition: Array, x: Array, y: Array) -> Array:
        return np.where(condition, x, y)


@dataclass(frozen=True)
class Reduce(Operator):
    """Reduces `axes`, given in ascending order, with one of `REDUCERS`. They stay in the shape, with extent 1."""

    REDUCERS: ClassVar = ("add", "multiply", "maximum", "minimum")

    mnemonic = "reduce"
    function: str
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(self.function in self.REDUCERS, f"a reduction takes one of {', '.join(self.REDUCERS)}")
        Elementwise(self.function).infer(x, x)
        valid = tuple(axis for axis in range(x.rank) if axis in self.axes)
        require(valid == self.axes, f"{self.axes} are not distinct, rising axes of {x}")
        # `maximum` and `minimum` have no identity, so they cannot reduce an empty axis.
        if FUNCTIONS[self.function].ufunc.identity is None:
            require(all(x.shape[axis] for axis in self.axes), f"an empty axis of {x} has no {self.function}")
        return x.with_shape(tuple(1 if axis in self.axes else n for axis, n in enumerate(x.shape)))

    def evaluate(self, x: Array) -> Array:
        return np.asarray(FUNCTIONS[self.function].ufunc.reduce(x, self.axes, x.dtype, keepdims=True))


@dataclass(frozen=True)
class MatMul(Operator):
    """`a @ b` for operands of rank two or more: the operator whose precision motune tunes.

    Float products belong to *sites*, usually one for each product in the source, and tuning gives each site a *level*:
    a precision such as `bf16` or `int8`. The last three attributes are for the *guard*, the run-time error check.
    """

    mnemonic = "matmul"
    #: Products with the same key are one site. A product without a key forms a site by itself.
    key: str = field(default="", compare=False)
    #: The label that the `mark` pass sets: `3_2` is execution 2 of site 3.
    id: str = field(default="", compare=False)
    #: The name of the level that the product runs at. If empty, the product runs at the precision of its dtype.
    level: str = ""
    #: Which operand, "a" or "b", is the constant, for a level that quantises a constant operand ahead of time.
    weights: str = "b"
    #: Four limits on the result's measured magnitude and error, in the order of the fields of `Readings`, or none. If a
    #: limit is exceeded, the call stops, so that it can restart at full precision.
    limits: tuple[float, ...] = ()
    #: Whether exceeding a limit instead recomputes only this product at full precision, and lets the call continue.
    redo: bool = field(default=False, kw_only=True)
    #: The first of four consecutive accumulators of the guard, or −1 for none. The product adds to them the sums of
    #: squares of its error, its result and its operands (see `readings.Squares`).
    cell: int = -1

    @_cached_type_rule
    def infer(self, *operands: TensorType) -> TensorType:
        a, b = expect(operands, 2)
        dtype = common_dtype(a, b)
        require(dtype != BOOL, "matmul does not take bool; cast it first")
        require(min(a.rank, b.rank) >= 2, f"{a} and {b} must have rank 2 or more; reshape a vector first")
        require(a.shape[-1] == b.shape[-2], f"the inner extents of {a} and {b} differ")
        require(self.weights in ("a", "b"), f"the weights are {self.weights!r}, and must be 'a' or 'b'")
        if self.level:
            require(self._can_run_at_level(a, b), f"a product of {a} and {b} cannot run at level {self.level!r}")
        require(-1 <= self.cell < MAX_CELLS, f"the cell is {self.cell}, and must be from -1 to {MAX_CELLS - 1:,}")
        if self.limits:
            is_valid = len(self.limits) == len(Readings._fields) and all(limit >= 0 for limit in self.limits)
            require(is_valid, f"the limits must be {', '.join(Readings._fields)}, each at least 0")
        return TensorType(dtype, (*broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]))

    def evaluate(self, a: Array, b: Array) -> Array:
        return level_named(self.level).evaluate(a, b, self.weights, self.site) if self.level else np.asarray(a @ b)

    @property
    def site(self) -> str:
        """The name of the product's site. A level that rounds stochastically seeds its random numbers with it."""
        return self.key or self.id

    def _can_run_at_level(self, a: TensorType, b: TensorType) -> bool:
        try:
            level = level_named(self.level)
        except ArgumentError:
            return False
        # A level that quantises ahead of time needs the `weights` operand to be one non-empty matrix, and not a batch.
        has_matrix = bool(a.size and b.size) and math.prod((a if self.weights == "a" else b).shape[:-2]) == 1
        return a.dtype.kind == "f" and level.accepts(native_level(a.dtype), has_matrix)


@dataclass(frozen=True)
class Reshape(View):
    """The same elements, read and laid out in C order."""

    mnemonic = "reshape"
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        result = x.with_shape(self.shape)
        require(result.size == x.size, f"{x} does not have the {result.size} elements of {result}")
        return result

    def evaluate(self, x: Array) -> Array:
        return x.reshape(self.shape)


@dataclass(frozen=True)
class Transpose(View):
    mnemonic = "transpose"
    axes: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        require(sorted(self.axes) == list(range(x.rank)), f"{self.axes} does not permute the axes of {x}")
        return x.with_shape(tuple(x.shape[axis] for axis in self.axes))

    def evaluate(self, x: Array) -> Array:
        return x.transpose(self.axes)


@dataclass(frozen=True)
class Broadcast(View):
    mnemonic = "broadcast"
    shape: Shape

    def infer(self, x: TensorType) -> TensorType:
        require(broadcast_shapes(x.shape, self.shape) == self.shape, f"{x} does not expand to {self.shape}")
        return x.with_shape(self.shape)

    def evaluate(self, x: Array) -> Array:
        return np.broadcast_to(x, self.shape)


@dataclass(frozen=True)
class Slice(View):
    """Along each axis, `size` elements from `start`, `step` apart. A step may be negative."""

    mnemonic = "slice"
    starts: tuple[int, ...]
    sizes: Shape
    steps: tuple[int, ...]

    def infer(self, x: TensorType) -> TensorType:
        ranks = {len(self.starts), len(self.sizes), len(self.steps)}
        require(ranks == {x.rank}, f"a region of {x} needs {x.rank} starts, sizes and steps")
        require(all(self.steps), "a step cannot be 0")
        for extent, start, size, step in zip(x.shape, self.starts, self.sizes, self.steps, strict=True):
            last = start + (size - 1) * step
            inside = size == 0 or (0 <= start < extent and 0 <= last < extent)
            require(inside, f"indices {start} to {last} leave an axis of extent {extent} in {x}")
        return x.with_shape(self.sizes)

    def evaluate(self, x: Array) -> Array:
        index = []
        for start, size, step in zip(self.starts, self.sizes, self.steps, strict=True):
            stop = start + size * step
            # With a negative step the stop can fall below 0, which Python would count from the end.
            index.append(slice(start, stop if stop >= 0 else None, step) if size else slice(0, 0))
        return x[(*index, ...)]


@dataclass(frozen=True)
class Update(Overwrite):
    """The first operand with one slice replaced by the second operand, as after `x[2:4] = y`. The ranks are equal."""

    mnemonic = "update"
    starts: tuple[int, ...]
    steps: tuple[int, ...]

    def region(self, sizes: Shape) -> Slice:
        """Returns the slice of the first operand that a second operand of this shape replaces."""
        return Slice(self.starts, sizes, self.steps)

    def infer(self, base: TensorType, value: TensorType) -> TensorType:
        common_dtype(base, value)
        self.region(value.shape).infer(base)
        return base

    def apply(self, base: Array, value: Array) -> None:
        self.region(value.shape).evaluate(base)[...] = value


def require(condition: bool, message: str) -> None:
    """Raises `IRError` with this message unless the condition holds."""
    if not condition:
        raise IRError(message)


def expect(operands: tuple[TensorType, ...], count: int) -> tuple[TensorType, ...]:
    """Returns the operands, after checking that there are `count` of them."""
    require(len(operands) == count, f"expected {count} operands, and got {len(operands)}")
    return operands


def common_dtype(first: TensorType, *others: TensorType) -> DType:
    """Returns the dtype that all these types share. Raises `IRError` if they differ."""
    for other in others:
        if other.dtype != first.dtype:
            raise IRError(f"{first} and {other} differ in dtype; cast one of them")
    return first.dtype
