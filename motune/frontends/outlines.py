"""A call's arguments without their data. An outline says what a signature means, and unlike one it can be stored."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from motune.frontends.arguments import Parameters, without_classes
from motune.frontends.program import Call
from motune.ir.types import TensorType


@dataclass(frozen=True, repr=False)
class Slot:
    """The place of one of a graph's inputs among the arguments."""

    #: `np.ndarray`, `np.generic` or `float`.
    kind: type
    type: TensorType

    @staticmethod
    def of(value: Any) -> Slot:
        kind = next(kind for kind in (np.ndarray, np.generic, float) if isinstance(value, kind))
        return Slot(kind, TensorType.of(np.asarray(value)))

    def example(self) -> Any:
        """A value that fits, and takes no memory."""
        zero = self.type.dtype.type(0)
        return (
            np.broadcast_to(zero, self.type.shape) if self.kind is np.ndarray else 0.0 if self.kind is float else zero
        )

    def __repr__(self) -> str:
        return str(self.type) if self.kind is np.ndarray else "float" if self.kind is float else f"np.{self.type.dtype}"


@dataclass(frozen=True)
class Outline:
    """The arguments as one call spelled them, with a `Slot` for each run-time value."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @staticmethod
    def of(parameters: Parameters, call: Call) -> Outline:
        return Outline(*parameters.map(lambda value, _: Slot.of(value), call))

    def signature(self, parameters: Parameters) -> Hashable:
        """That of the calls that fit, without classes."""
        return self._signature(parameters, Slot.example)

    def structure(self, parameters: Parameters) -> Hashable:
        """Equal for outlines that differ only in the types of their slots."""
        return self._signature(parameters, lambda slot: 0.0)

    def describe(self, parameters: Parameters) -> str:
        """Such as `(x=f32[8,2], steps=3)`."""
        named = parameters.named(self.args, self.kwargs)
        return f"({', '.join(f'{name}={value!r}' for name, value in named.items())})"

    def _signature(self, parameters: Parameters, fill: Callable[[Slot], Any]) -> Hashable:
        filled = parameters.map_all(lambda leaf, _: fill(leaf) if type(leaf) is Slot else leaf, self.args, self.kwargs)
        return without_classes(parameters.bind(*filled).signature)
