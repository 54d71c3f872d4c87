"""The operators of integer-only programs, in which every tensor is quantised and all arithmetic is fixed-point.

A stored integer q stands for the real number `scale * (q - zero)`. Each `compute` method uses only Python's operators,
so that the interpreter can run it on NumPy arrays and a code generator on its own values, with the same results.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from motune.ir.ops.core import MatMul, Operator, Pointwise, expect, require
from motune.ir.types import DTYPES, Array, DType, TensorType, broadcast_shapes

I8, I16, I32, I64 = (DTYPES[name] for name in ("i8", "i16", "i32", "i64"))
MAX_SHIFT = 62


@dataclass(frozen=True)
class _Conversion(Pointwise):
    """The attributes and type rule that `Quantise` and `Dequantise` share. `dtype` is the result's."""

    dtype: DType
    scale: float
    zero: int

    def _infer(self, x: TensorType, real: DType, stored: DType) -> TensorType:
        require(real.kind == "f" and stored in (I8, I16), "it converts between a float, and i8 or i16")
        require(0 < self.scale < math.inf, "the scale must be positive and finite")
        require(np.iinfo(stored).min <= self.zero <= np.iinfo(stored).max, f"the zero point must fit {stored}")
        return TensorType(self.dtype, x.shape)


@dataclass(frozen=True)
class Quantise(_Conversion):
    """Converts floats to stored integers. It rounds to nearest and saturates, and NaN becomes the least integer."""

    mnemonic = "quantise"

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of `q - zero`."""
        return np.iinfo(self.dtype).min - self.zero, np.iinfo(self.dtype).max - self.zero

    def infer(self, x: TensorType) -> TensorType:
        return self._infer(x, x.dtype, self.dtype)

    def evaluate(self, x: Array) -> Array:
        least, most = self.limits
        return np.asarray(np.rint(np.fmin(np.fmax(x / self.scale, least), most)) + self.zero, self.dtype)


@dataclass(frozen=True)
class Dequantise(_Conversion):
    """Converts stored integers to floats, as `scale * (q - zero)`."""

    mnemonic = "dequantise"

    def infer(self, x: TensorType) -> TensorType:
        return self._infer(x, self.dtype, x.dtype)

    def evaluate(self, x: Array) -> Array:
        return np.asarray((x.astype(self.dtype) - self.zero) * self.scale, self.dtype)


@dataclass(frozen=True)
class Requantise(Pointwise):
    """Rescales integers: `x * multiplier / 2**shift`, rounded half up, plus `zero`, clamped to `low` and `high`.

    The operands are x, multiplier, shift and zero, all i32. The shift is first clamped to between 1 and `MAX_SHIFT`.
    """

    mnemonic = "requantise"
    dtype: DType
    low: int
    high: int

    def infer(self, *operands: TensorType) -> TensorType:
        require(all(x.dtype == I32 for x in expect(operands, 4)), "the operands must be i32")
        require(self.dtype in (I8, I16, I32), "the result must be i8, i16 or i32")
        limits = np.iinfo(self.dtype)
        require(limits.min <= self.low <= self.high <= limits.max, f"the clamp must lie within {self.dtype}")
        return TensorType(self.dtype, broadcast_shapes(*(x.shape for x in operands)))

    def evaluate(self, *operands: Array) -> Array:
        x, multiplier, shift, zero = (operand.astype(I64) for operand in operands)
        result = self.compute(x, multiplier, shift.clip(1, MAX_SHIFT), zero)
        return np.asarray(result.clip(self.low, self.high), self.dtype)

    @staticmethod
    def compute(x: Any, multiplier: Any, shift: Any, zero: Any) -> Any:
        """Returns the result before clamping, from i64 operands."""
        # Shift by one bit less than asked, add 1 and shift out the last bit, which rounds half up.
        return (((x * multiplier >> shift - 1) + 1) >> 1) + zero


@dataclass(frozen=True)
class InverseRoot(Pointwise):
    """Computes `1 / sqrt(x)` in fixed point, as `multiplier / 2**shift`. `part` says which of the two it returns.

    The operand is an i64, clamped to between 1 and 2⁶¹, and the result is an i32.
    """

    LARGEST: ClassVar = 1 << 61

    mnemonic = "inverse_root"
    part: str

    def infer(self, x: TensorType) -> TensorType:
        require(x.dtype == I64, "the operand must be i64")
        require(self.part in ("multiplier", "shift"), "the part must be multiplier or shift")
        return TensorType(I32, x.shape)

    def evaluate(self, x: Array) -> Array:
        x = x.clip(1, self.LARGEST)
        return np.asarray(self.compute(x, np.searchsorted(1 << np.arange(63), x, side="right")), I32)

    def compute(self, x: Any, bit_length: Any) -> Any:
        """Returns the multiplier or the shift, given x and the number of its significant bits."""
        # x is `u * 4**half`, so its inverse root is `u**-0.5 / 2**half`. The multiplier is `u**-0.5` with 29 fractional
        # bits.
        half = (bit_length + 1) >> 1
        if self.part == "shift":
            return half + 29
        # u is x scaled to between ¼ and 1, with 30 fractional bits. A linear guess comes within 9% of its inverse root,
        # and three Newton iterations refine it.
        u = (x << 62 - 2 * half) >> 32
        y = int(2.13 * 2**29) - (u * int(1.215 * 2**29) >> 30)
        for _ in range(3):
            y = y * ((3 << 29) - (u * (y * y >> 29) >> 30)) >> 30
        return y


@dataclass(frozen=True)
class IntegerMatMul(Operator):
    """`a @ b` for two i8 or two i16 operands, in i32 sums that wrap around."""

    mnemonic = "imatmul"
    #: The `id` of the float `MatMul` that this op replaces.
    id: str = field(default="", compare=False)

    def infer(self, *operands: TensorType) -> TensorType:
        product = MatMul().infer(*operands)
        require(product.dtype in (I8, I16), "the operands must be i8 or i16")
        return TensorType(I32, product.shape)

    def evaluate(self, *operands: Array) -> Array:
        # Float64 holds every sum exactly, and NumPy multiplies it with BLAS, unlike integers.
        a, b = (x.astype(float) for x in operands)
        return np.asarray(a @ b).astype(I64).astype(I32)
