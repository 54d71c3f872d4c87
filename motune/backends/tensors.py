"""Buffers, and strided views of them. A view operator changes a `Tensor`'s description and moves no data."""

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
    """Memory whose place is not known yet: an argument, a result, a constant or a part of the arena."""

    nbytes: int
    #: A constant's contents.
    data: Array | None = None
    #: Names a constant's contents across programs, so that they can share its packed forms.
    origin: Hashable = None
    #: Where those forms are kept.
    cache: Cache | None = None

    def __post_init__(self) -> None:
        if type(self.nbytes) is Size:
            # In a loop, it serves every turn.
            object.__setattr__(self, "nbytes", at_most(self.nbytes))


@dataclass(frozen=True)
class Address:
    buffer: Buffer
    offset: int = 0

    def __add__(self, nbytes: int) -> Address:
        return Address(self.buffer, self.offset + nbytes)


@dataclass(frozen=True)
class Tensor:
    address: Address
    dtype: DType
    shape: Shape
    #: In bytes.
    strides: tuple[int, ...]

    @staticmethod
    def allocate(type: TensorType, order: Sequence[int] | None = None) -> Tensor:
        """A tensor that fills a new buffer. `order` lists its axes from the outermost, by default as in C."""
        strides, stride = [0] * type.rank, type.dtype.itemsize
        for axis in reversed(order or range(type.rank)):
            strides[axis], stride = stride, stride * type.shape[axis]
        return Tensor(Address(Buffer(type.nbytes)), type.dtype, type.shape, tuple(strides))

    @staticmethod
    def constant(array: Array, origin: Hashable = None, cache: Cache | None = None) -> Tensor:
        return Tensor(Address(Buffer(array.nbytes, array, origin, cache)), array.dtype, array.shape, array.strides)

    def derived(self, form: Hashable, make: Callable[[], T], keep_bytes: int = 0) -> T:
        """Some form of this view of a constant: from its buffer's cache, or else from `make`."""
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
        """With the two parts of a complex element along a new last axis."""
        if self.dtype.kind != "c":
            return self
        dtype = real_dtype(self.dtype)
        return Tensor(self.address, dtype, (*self.shape, 2), (*self.strides, dtype.itemsize))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        """Whether its matrices are known ahead of time. A batch may repeat them any number of times."""
        return self.buffer.data is not None and not is_symbolic(self.distinct)

    @property
    def distinct(self) -> Tensor:
        """With each batch axis along which it is broadcast cut to one matrix."""
        batch = (1 if stride == 0 else n for n, stride in zip(self.shape[:-2], self.strides, strict=False))
        return Tensor(self.address, self.dtype, (*batch, *self.shape[-2:]), self.strides)

    @property
    def order(self) -> list[int]:
        """The axes from the longest stride to the shortest."""
        return sorted(range(len(self.shape)), key=lambda axis: -abs(typical(self.strides[axis])))

    @property
    def repeats_elements(self) -> bool:
        """Whether two indices may name one element, as under a broadcast or in overlapping windows."""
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
        """A constant's elements, where they lie."""
        assert self.buffer.data is not None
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
        if self.buffer is not other.buffer:
            return False
        if is_symbolic(self, other):
            return True
        # NumPy compares addresses and reads nothing, so the arrays need no memory behind them.
        origin = np.empty(1, np.uint8)
        return share_memory(self._laid_over(origin), other._laid_over(origin))

    def view(self, operator: View) -> Tensor | None:
        """The operator's result, or None where these strides cannot express it."""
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
            case Part(imaginary):
                dtype = real_dtype(self.dtype)
                return replace(self, address=self.address + imaginary * dtype.itemsize, dtype=dtype)
            case SolverValue():
                return self
            case Extract():
                is_aligned = self.is_dense and self.address.offset % operator.dtype.itemsize == 0
                return self.extracted(operator) if is_aligned else None
        raise NotImplementedError(operator)

    def extracted(self, part: Extract) -> Tensor:
        return replace(Tensor.allocate(TensorType(part.dtype, part.shape)), address=self.address + part.offset)

    def transposed(self, axes: Sequence[int]) -> Tensor:
        shape, strides = (tuple(values[axis] for axis in axes) for values in (self.shape, self.strides))
        return Tensor(self.address, self.dtype, shape, strides)

    @property
    def mT(self) -> Tensor:
        """With the last two axes swapped."""
        return self.transposed([*range(len(self.shape) - 2), -1, -2])

    def with_unit_axis(self, axis: int) -> Tensor:
        """With an axis of extent 1 added. `axis` is its place in the result, counted from the end."""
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
        strides = reshaped_strides(self.shape, self.strides, shape)
        if strides is None and self.is_dense:
            # In a loop, two extents can be equal and yet be spelled differently.
            strides = Tensor.allocate(self.type.with_shape(shape)).strides
        return None if strides is None else Tensor(self.address, self.dtype, shape, strides)

    def _laid_over(self, origin: Array) -> Array:
        start = as_strided(origin, (2,), (self.address.offset,))[1:]
        return as_strided(start, (*self.shape, self.dtype.itemsize), (*self.strides, 1))


def require_writable(written: Iterable[str], arguments: Mapping[str, Array]) -> None:
    # Arrays that own their memory share none with each other, so a call with many caches is checked in linear time.
    are_apart = len({id(x) for x in arguments.values() if x.flags.owndata}) == len(arguments)
    for name in written:
        array, start = arguments[name], f"the program writes to argument {name!r}, which"
        if not array.flags.writeable or (0 in array.strides and array.size and Tensor.constant(array).repeats_elements):
            raise ArgumentError(f"{start} is read-only or broadcast; pass a copy")
        for other, argument in () if are_apart else arguments.items():
            if other != name and share_memory(array, argument):
                raise ArgumentError(f"{start} shares memory with argument {other!r}; pass a copy of one")


def share_memory(a: Array, b: Array) -> bool:
    try:
        return np.shares_memory(a, b, max_work=OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def is_single(shape: Shape) -> bool:
    """Whether it has one element in every call."""
    return all(same(extent, 1) for extent in shape)
