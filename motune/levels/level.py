"""Defines `Level`, the base class of all precision levels, and the scaling that they share.

A level is one way to compute a matrix product, such as `int8` or `bf16`, with a NumPy definition that kernels are
tested against. The rest of the compiler should query a level through the attributes here, and not by its class.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

#: Operands are divided by a scale factor before they are rounded. The reciprocal of a scale below 1/BOOST could
#: overflow, so such a scale, and the values that it divides, are first multiplied by `BOOST`.
BOOST = 2.0**64


@dataclass(frozen=True)
class Level(ABC):
    """A precision at which a matrix product can run."""

    #: The name of the family of kernels that runs this level. A back end has a table of the families that it generates.
    family: ClassVar[str]
    #: Whether one operand must be a constant matrix, which is rounded ahead of time.
    needs_constant: ClassVar[bool] = False
    #: Whether the level rounds at random. The search tries such a level only when the user names it.
    is_stochastic: ClassVar[bool] = False

    name: str
    #: The relative error of one product of normally distributed data. It only orders the levels; a program's real error
    #: is always measured.
    nominal_error: float
    #: The options that are not at their defaults, as `indexes=4,seed=1`.
    options: str = field(default="", kw_only=True)
    #: The level's colour in reports, as `#rrggbb`.
    colour: str = field(default="#bbbbbb", kw_only=True)

    @property
    def option_values(self) -> dict[str, range | tuple[str, ...]]:
        """The fields that a user may set in braces after the name, and the values that each takes."""
        return {}

    def accepts(self, own: Level, has_constant_matrix: bool) -> bool:
        """Returns whether this level can run a product. `own` is the level of the product's dtype, `fp32` or `fp64`.

        A level with `needs_constant` accepts any product that has a constant matrix. Any other level must not be more
        accurate than `own`.
        """
        return has_constant_matrix if self.needs_constant else self.nominal_error >= own.nominal_error

    @abstractmethod
    def product(self, a: Array, b: Array) -> Array:
        """Computes the matrix product at this level, in NumPy. Kernels are tested against this."""

    def evaluate(self, a: Array, b: Array, weights: str, site: str) -> Array:
        """Computes a `matmul` op at this level, for the IR's interpreter.

        Only the levels with `needs_constant` use the last two arguments: `weights` says which operand, "a" or "b", is
        the constant, and `site` is the name of the product in the program, which seeds stochastic rounding.
        """
        return self.product(a, b)

    def __str__(self) -> str:
        """Returns the name with any options in braces, which `level_named` parses."""
        return f"{self.name}{{{self.options}}}" if self.options else self.name


def scaled(values: Array, scales: Array) -> Array:
    """Returns `values / scales` as every kernel computes it: by multiplying with the reciprocal. NaN becomes 0."""
    boost = np.where(scales < 1 / BOOST, BOOST, 1).astype(values.dtype)
    return np.asarray(np.nan_to_num(values * boost * (1 / (scales * boost))))
