"""What every level answers about itself. No other code asks which class a level has."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

#: The reciprocal of a scale below 1/BOOST could overflow, so such a scale and its values are multiplied by this first.
BOOST = 2.0**64


@dataclass(frozen=True)
class Level(ABC):
    """A precision at which a matrix product can run."""

    #: Names the family of kernels that runs it. A back end has a table of those that it generates.
    family: ClassVar[str]
    #: Whether one operand must be a constant matrix, which is rounded ahead of time.
    needs_constant: ClassVar[bool] = False
    #: Whether it rounds at random. The search tries such a level only when the user names it.
    is_stochastic: ClassVar[bool] = False

    name: str
    #: Relative error of one product of normal data. It orders the levels; a real error is always measured.
    nominal_error: float
    #: The options that are not at their defaults, as `indexes=4,seed=1`.
    options: str = field(default="", kw_only=True)
    #: Its colour in reports, as `#rrggbb`.
    colour: str = field(default="#bbbbbb", kw_only=True)

    @property
    def option_values(self) -> dict[str, range | tuple[str, ...]]:
        """The fields that a user may set in braces after the name, and the values that each takes."""
        return {}

    def accepts(self, own: Level, has_constant_matrix: bool) -> bool:
        """Whether it can run a product whose operands have the precision `own`."""
        return has_constant_matrix if self.needs_constant else self.nominal_error >= own.nominal_error

    @abstractmethod
    def product(self, a: Array, b: Array) -> Array:
        """What the level computes, in NumPy. Kernels are tested against this."""

    def evaluate(self, a: Array, b: Array, weights: str, site: str) -> Array:
        """The value of a `matmul` op at this level. `weights` and `site` are the op's."""
        return self.product(a, b)

    def __str__(self) -> str:
        """The spelling that `level_named` reads."""
        return f"{self.name}{{{self.options}}}" if self.options else self.name


def scaled(values: Array, scales: Array) -> Array:
    """`values / scales` as every kernel computes it: by multiplying with the reciprocal. NaN becomes 0."""
    boost = np.where(scales < 1 / BOOST, BOOST, 1).astype(values.dtype)
    return np.asarray(np.nan_to_num(values * boost * (1 / (scales * boost))))
