"""The two operators that convert between complex values and their real and imaginary parts.

The `split-complex` pass rewrites all complex arithmetic as real arithmetic between these two.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from motune.ir.ops.core import Operator, View, common_dtype, require
from motune.ir.types import Array, TensorType, broadcast_shapes, real_dtype


@dataclass(frozen=True)
class Part(View):
    """The real or the imaginary part of a complex value, as a view."""

    mnemonic = "part"
    imaginary: bool = False

    def infer(self, z: TensorType) -> TensorType:
        require(z.dtype.kind == "c", f"{z} is not complex")
        return TensorType(real_dtype(z.dtype), z.shape)

    def evaluate(self, z: Array) -> Array:
        return np.asarray(z.imag if self.imaginary else z.real)


@dataclass(frozen=True)
class Complex(Operator):
    """Builds a complex value from its real and imaginary parts, which broadcast together."""

    mnemonic = "complex"

    def infer(self, x: TensorType, y: TensorType) -> TensorType:
        require(common_dtype(x, y).kind == "f", f"the parts are {x}, and must be floats")
        return TensorType(np.result_type(x.dtype, np.complex64), broadcast_shapes(x.shape, y.shape))

    def evaluate(self, *operands: Array) -> Array:
        type = self.infer(*map(TensorType.of, operands))
        z = np.empty(type.shape, type.dtype)
        z.real, z.imag = operands
        return z


REAL, IMAGINARY = Part(), Part(imaginary=True)
