"""The IR's tensor types, the element types that they allow, and shape broadcasting.

An extent is an integer or a `Size`: an expression over *named sizes*, such as a batch size that is known only at run
time. Annotations call both `int`. Comparing a `Size` can record a condition that later calls must meet, so the code
here avoids comparisons where it can.
"""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motune.errors import IRError
from motune.ir.limits import require_shape
from motune.ir.sizes import Size, is_symbolic, same

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

#: Every element type, by its name in the text form.
DTYPES: dict[str, DType] = {
    "bool": np.dtype(np.bool_),
    **{f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
    "c64": np.dtype(np.complex64),
    "c128": np.dtype(np.complex128),
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
BOOL, INDEX = DTYPES["bool"], DTYPES["i64"]


@dataclass(frozen=True, slots=True)
class TensorType:
    """The type of every IR value: a dtype and a shape. It says nothing about memory layout."""

    dtype: DType
    shape: Shape

    def __post_init__(self) -> None:
        if self.dtype not in DTYPE_NAMES:
            raise IRError(
                f"{self.dtype} is not supported; use float32, float64, their complex types, an integer type or bool"
            )
        for extent in self.shape:
            # On a symbolic extent, `<= 0` records the condition that the extent is at least 1, which `< 0` would not.
            # Later tests for emptiness then add no condition.
            if extent <= 0 and extent != 0:
                raise IRError(f"the shape {self.shape} has a negative extent")

    @classmethod
    def of(cls, array: Array) -> TensorType:
        return cls(array.dtype.newbyteorder("="), array.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def with_shape(self, shape: Shape) -> TensorType:
        return TensorType(self.dtype, shape)

    def __str__(self) -> str:
        return _format_type(self.dtype, self.shape)


@functools.lru_cache(1024)
def _format_type(dtype: DType, shape: Shape) -> str:
    """Returns text such as `f32[2,3]`. It is cached because type rules format error messages even when they pass."""
    return f"{DTYPE_NAMES[dtype]}[{','.join(map(format_extent, shape))}]"


def format_extent(extent: int) -> str:
    """Returns an extent as the IR's text form writes it: an expression is quoted, unless it is a plain name."""
    return f'"{extent}"' if type(extent) is Size and not str(extent).isidentifier() else str(extent)


def real_dtype(dtype: DType) -> DType:
    """Returns the dtype of a complex type's parts. Any other dtype is returned unchanged."""
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def extremes(dtype: DType) -> tuple[float, float]:
    """Returns the dtype's least and greatest values, which are the identities of `maximum` and `minimum`."""
    if dtype.kind == "f":
        return -math.inf, math.inf
    return (False, True) if dtype == BOOL else (np.iinfo(dtype.name).min, np.iinfo(dtype.name).max)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """As `np.broadcast_shapes`, but takes symbolic extents too, and raises `IRError` on a mismatch."""
    for shape in shapes:
        require_shape(shape)
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        if not is_symbolic(*shapes):
            return np.broadcast_shapes(*shapes)
        axes = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
        return tuple(functools.reduce(_broadcast_extent, extents) for extents in axes)[::-1]
    except ValueError:
        raise IRError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None


def _broadcast_extent(x: int, y: int) -> int:
    """Broadcasts two extents, or raises `ValueError`.

    It tries `same`, which compares expressions, before `==`, which may record a condition on symbolic extents.
    """
    if same(x, 1) or same(y, 1):
        return y if same(x, 1) else x
    if x == y or y == 1:
        return x
    if x != 1:
        raise ValueError
    return y
