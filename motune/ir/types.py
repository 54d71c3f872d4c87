"""Statically shaped tensor types."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from motune.errors import IRError
from motune.ir.limits import require_shape

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

#: Every element type, by its name in the text form.
DTYPES: dict[str, DType] = {
    "bool": np.dtype(np.bool_),
    **{f"{kind}{8 * size}": np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)},
    "f32": np.dtype(np.float32),
    "f64": np.dtype(np.float64),
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
BOOL, INDEX = DTYPES["bool"], DTYPES["i64"]


@dataclass(frozen=True, slots=True)
class TensorType:
    dtype: DType
    shape: Shape

    def __post_init__(self) -> None:
        if self.dtype not in DTYPE_NAMES:
            raise IRError(f"{self.dtype} is not supported; use float32, float64, an integer type or bool")
        if self.shape and min(self.shape) < 0:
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
        return _spelled(self.dtype, self.shape)


@functools.lru_cache(1024)
def _spelled(dtype: DType, shape: Shape) -> str:
    """Type rules format their messages before they know that they need them."""
    return f"{DTYPE_NAMES[dtype]}[{','.join(map(str, shape))}]"


def extremes(dtype: DType) -> tuple[float, float]:
    """The least and the greatest value, which are the identities of `maximum` and `minimum`."""
    if dtype.kind == "f":
        return -math.inf, math.inf
    return (False, True) if dtype == BOOL else (np.iinfo(dtype.name).min, np.iinfo(dtype.name).max)


def broadcast_shapes(*shapes: Shape) -> Shape:
    for shape in shapes:
        require_shape(shape)
    if len(set(shapes)) == 1:
        return shapes[0]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise IRError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast") from None
