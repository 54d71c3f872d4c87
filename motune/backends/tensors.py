"""Describes memory at compile time: a `Buffer` is an allocation, and a `Tensor` is a strided view of one.

Lowering gives each value of the graph a `Tensor`. A view operator, such as a transpose or a slice, only changes that
description and moves no data. An extent, a stride or an offset may be a `Size`, an expression in dimensions that are
known only at run time. The file also has the checks that an argument is safe to write to.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from motune.cache import Cache
from motune.errors import ArgumentError
from motune.ir.ops import Broadcast, Extract, Part, Reshape, Slice, SolverValue, Transpose, View, Windows
from motune.ir.sizes import Size, at_most, is_symbolic, same, surely, typical
from motune.ir.strides import broadcast_strides, reshaped_strides
from motune.ir.types import Array, DType, Shape, TensorType, real_dtype

T = TypeVar("T")

#: NumPy may give up on an exact answer about overlap after this many steps. The views then count as overlapping.
OVERLAP_EFFORT = 10_000


@dataclass(frozen=True, eq=False)
class Buffer:
    """An allocation whose address is not known yet: an argument, a result, a constant or a temporary."""

    nbytes: int
    #: A constant's contents.
    data: Array | None = None
    #: A key that identifies a constant's contents across compiled graphs, so that the graphs share the data derived
    #: from it, such as a copy packed for a matrix kernel.
    origin: Hashable = None
    #: The cache that holds that derived data.
    cache: Cache | None = None

    def __post_init__(self) -> None:
        if type(self.nbytes) is Size:
            # A size that depends on a loop index is replaced by its upper bound, so the buffer fits every iteration.
            object.__setattr__(self, "nbytes", at_most(self.nbytes))


@dataclass(frozen=True)
class Address:
    """A byte offset into a buffer."""

    buffer: Buffer
    offset: int = 0

    def __add__(self, nbytes: int) -> Address:
        return Address(self.buffer, self.offset + nbytes)


@dataclass(frozen=True)
class Tensor:
    """A strided view of a buffer, like a NumPy array without the data. `address` is that of its first element."""

    address: Address
    dtype: DType
    shape: Shape
    #: The strides are in bytes.
    strides: tuple[int, ...]

    @staticmethod
    def allocate(type: TensorType, order: Sequence[int] | None = None) -> Tensor:
        """Returns a tensor that fills a new buffer. `order` lists its axes from the outermost; the default is C's."""
        strides, stride = [0] * type.rank, type.dtype.itemsize
        for axis in reversed(order or range(type.rank)):
            strides[axis], stride = stride, stride * type.shape[axis]
        return Tensor(Address(Buffer(type.nbytes)), type.dtype, type.shape, tuple(strides))

    @staticmethod
    def constant(array: Array, origin: Hashable = None, cache: Cache | None = None) -> Tensor:
        """Returns a tensor over a constant array, with the array's own strides."""
        return Tensor(Address(Buffer(array.nbytes, array, origin, cache)), array.dtype, array.shape, array.strides)

    def derived(self, form: Hashable, make: Callable[[], T], keep_bytes: int = 0) -> T:
        """Returns data derived from this view of a constant, such as a packed copy, from the cache or from `make`.

        `form` names the kind of data in the cache key. For data that is slow to make, pass its size as `keep_bytes`:
        the cache may then keep the data even while nothing uses it.
        """
        key = self.buffer.origin, self.address.offset, self.distinct.shape, self.strides, form
        return self.buffer.cache.get(key, make, keep_bytes) if self.buffer.cache else make()

    @property
    def buffer(self) -> Buffer:
        return self.address.buffer

    @property
    def type(self) -> TensorType:
        return TensorType(self.dtype, self.shape)

    @property
    def as_reals(self) -> Tensor:
        """A complex tensor viewed as reals, with the two parts along a new last axis. A real tensor is unchanged."""
        if self.dtype.kind != "c":
            return self
        dtype = real_dtype(self.dtype)
        return Tensor(self.address, dtype, (*self.shape, 2), (*self.strides, dtype.itemsize))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        """Whether the elements are known at compile time. Only the extent of a broadcast batch axis may be symbolic."""
        return self.buffer.data is not None and not is_symbolic(self.distinct)

    @property
    def distinct(self) -> Tensor:
        """The view without repeated matrices: each batch axis (all but the last two) of stride 0 is cut to extent 1."""
        batch = (1 if stride == 0 else n for n, stride in zip(self.shape[:-2], self.strides, strict=False))
        return Tensor(self.address, self.dtype, (*batch, *self.shape[-2:]), self.strides)

    @property
    def order(self) -> list[int]:
        """The axes from the longest stride to the shortest."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(typical(self.strides[axis])))

    @property
    def repeats_elements(self) -> bool:
        """Whether two indices may name one element, as under a broadcast or in overlapping windows."""
        # From the innermost axis outwards, each stride must provably reach past the `span` of the axes inside it.
        span = self.dtype.itemsize
        for axis in (axis for axis in reversed(self.order) if self.shape[axis] not in (0, 1)):
            if not surely(stride := abs(self.strides[axis]), span):
                return True
            span += stride * (self.shape[axis] - 1)
        return False

    @property
    def has_contiguous_rows(self) -> bool:
        return self.shape[-1] == 1 or self.strides[-1] == self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether it is contiguous in C order."""
        return self.is_same_view(replace(Tensor.allocate(self.type), address=self.address))

    @property
    def fills_buffer_in_c_order(self) -> bool:
        return self.address.offset == 0 and self.type.nbytes == self.buffer.nbytes and self.is_dense

    def array(self) -> Array:
        """Returns a constant's elements as a read-only NumPy view, without a copy."""
        assert self.buffer.data is not None
        # A two-element view whose stride is the offset has its second element at this tensor's address. The next line
        # reinterprets the bytes there as this tensor's dtype.
        first = as_strided(self.buffer.data, (2,), (self.address.offset,))[1:]
        first = as_strided(first.view(np.uint8), (self.dtype.itemsize,), (1,)).view(self.dtype)
        return as_strided(first, self.shape, self.strides, writeable=False)

    def is_same_view(self, other: Tensor) -> bool:
        """Whether both name the same element at every index."""
        return (self.address, self.type) == (other.address, other.type) and all(
            extent == 1 or mine == theirs
            for extent, mine, theirs in zip(self.shape, self.strides, other.strides, strict=True)
        )

    def overlaps(self, other: Tensor) -> bool:
        """Returns whether the two may share a byte. Views of one buffer with symbolic sizes count as overlapping."""
        if self.buffer is not other.buffer:
            return False
        if is_symbolic(self, other):
            return True
        # NumPy compares addresses and reads nothing, so the arrays need no memory behind them.
        origin = np.empty(1, np.uint8)
        return share_memory(self._laid_over(origin), other._laid_over(origin))

    def view(self, operator: View) -> Tensor | None:
        """Applies a view operator. Returns None if strides cannot express its result, so that a copy is needed."""
        match operator:
            case Transpose(axes):
                return self.transposed(axes)
            case Broadcast(shape):
                return self.broadcast(shape)
            case Slice():
                return self.sliced(operator)
            case Reshape(shape):
                return self.reshaped(shape)
            case Windows(axis):
                return replace(self, shape=operator.infer(self.type).shape, strides=(*self.strides, self.strides[axis]))
            # The real or the imaginary part of a complex tensor.
            case Part(imaginary):
                dtype = real_dtype(self.dtype)
                return replace(self, address=self.address + imaginary * dtype.itemsize, dtype=dtype)
            # This op only marks a solver's input or result, and changes nothing.
            case SolverValue():
                return self
            case Extract():
                is_aligned = self.is_dense and self.address.offset % operator.dtype.itemsize == 0
                return self.extracted(operator) if is_aligned else None
        raise NotImplementedError(operator)

    def extracted(self, part: Extract) -> Tensor:
        """Returns the view of one result, where this tensor holds the bytes of all the results of an op, such as LU."""
        return replace(Tensor.allocate(TensorType(part.dtype, part.shape)), address=self.address + part.offset)

    def transposed(self, axes: Sequence[int]) -> Tensor:
        shape, strides = (tuple(values[axis] for axis in axes) for values in (self.shape, self.strides))
        return Tensor(self.address, self.dtype, shape, strides)

    @property
    def mT(self) -> Tensor:
        """The view with the last two axes swapped."""
        return self.transposed([*range(len(self.shape) - 2), -1, -2])

    def with_unit_axis(self, axis: int) -> Tensor:
        """Returns the view with an axis of extent 1 inserted. `axis` is its negative index in the result."""
        cut = len(self.shape) + 1 + axis
        shape, strides = ((*x[:cut], new, *x[cut:]) for x, new in ((self.shape, 1), (self.strides, 0)))
        return Tensor(self.address, self.dtype, shape, strides)

    def broadcast(self, shape: Shape) -> Tensor:
        return Tensor(self.address, self.dtype, shape, broadcast_strides(self.shape, self.strides, len(shape)))

    def sliced(self, region: Slice) -> Tensor:
        offset = sum(start * stride for start, stride in zip(region.starts, self.strides, strict=True))
        strides = tuple(step * stride for step, stride in zip(region.steps, self.strides, strict=True))
        return Tensor(self.address + offset, self.dtype, region.sizes, strides)

    def reshaped(self, shape: Shape) -> Tensor | None:
        """Returns the view with a new shape, or None if that needs a copy."""
        strides = reshaped_strides(self.shape, self.strides, shape)
        if strides is None and self.is_dense:
            # Inside a loop, two symbolic extents can be equal although their expressions differ.
            strides = Tensor.allocate(self.type.with_shape(shape)).strides
        return None if strides is None else Tensor(self.address, self.dtype, shape, strides)

    def _laid_over(self, origin: Array) -> Array:
        """Returns a byte array with this layout, as if the buffer began at `origin`. The array must never be read."""
        start = as_strided(origin, (2,), (self.address.offset,))[1:]
        return as_strided(start, (*self.shape, self.dtype.itemsize), (*self.strides, 1))


def fold_batch(b: Tensor, *tall: Tensor) -> list[Tensor] | None:
    """Turns a batch of matrix products that share one B into a single tall product.

    Returns B as one matrix, and then each of `tall` (A, C and the like) with its batch axes merged into its rows.
    Returns None if the batch has several different Bs, or if merging the axes needs a copy.
    """
    if math.prod(b.distinct.shape[:-2]) != 1:
        return None
    views = [view for x in tall if (view := x.reshaped((math.prod(x.shape[:-1]), x.shape[-1])))]
    return [replace(b, shape=b.shape[-2:], strides=b.strides[-2:]), *views] if len(views) == len(tall) else None


def require_writable(written: Iterable[str], arguments: Mapping[str, Array]) -> None:
    """Raises `ArgumentError` if an argument named in `written` is read-only, is broadcast, or overlaps another."""
    # Distinct arrays that own their memory cannot overlap. If all arguments are such arrays, the pairwise test is
    # skipped, so a call with many mutated arguments, such as KV caches, is checked in linear time.
    are_apart = len({id(x) for x in arguments.values() if x.flags.owndata}) == len(arguments)
    for name in written:
        array, start = arguments[name], f"the program writes to argument {name!r}, which"
        if not array.flags.writeable or (0 in array.strides and array.size and Tensor.constant(array).repeats_elements):
            raise ArgumentError(f"{start} is read-only or broadcast; pass a copy")
        for other, argument in () if are_apart else arguments.items():
            if other != name and share_memory(array, argument):
                raise ArgumentError(f"{start} shares memory with argument {other!r}; pass a copy of one")


def share_memory(a: Array, b: Array) -> bool:
    """Returns whether two arrays overlap, and True if that is too expensive to decide."""
    try:
        return np.shares_memory(a, b, max_work=OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def is_single(shape: Shape) -> bool:
    """Returns whether the shape has exactly one element, whatever the run-time sizes."""
    return all(same(extent, 1) for extent in shape)
