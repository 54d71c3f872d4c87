"""The *outline* of a call: its arguments as they were nested, with the dtype and shape in the place of each array.

A call's signature, the key that selects its graph, holds the same facts as one flat tuple with classes in it. An
outline can also be saved to a file and shown to the user, and gives the signature again.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from motune.frontends.arguments import Parameters, without_classes
from motune.frontends.dimensions import Dimension, Extents, extents_of, shape_at
from motune.frontends.nesting import map_leaves
from motune.frontends.program import Call
from motune.ir.sizes import Size, is_symbolic, substituted
from motune.ir.types import Shape, TensorType


@dataclass(frozen=True, repr=False)
class Slot:
    """Stands for an argument that is an input of the graph: an array, a NumPy scalar or a Python float."""

    #: `np.ndarray`, `np.generic` or `float`.
    kind: type
    type: TensorType

    @property
    def shape(self) -> Shape:
        return self.type.shape

    def example(self) -> Any:
        """Zeros of this kind and type that take no memory. An axis with a named size gets the extent 0."""
        zero, shape = self.type.dtype.type(0), [0 if is_symbolic(extent) else extent for extent in self.shape]
        return np.broadcast_to(zero, shape) if self.kind is np.ndarray else 0.0 if self.kind is float else zero

    def __repr__(self) -> str:
        return str(self.type) if self.kind is np.ndarray else "float" if self.kind is float else f"np.{self.type.dtype}"


@dataclass(frozen=True)
class Outline:
    """The arguments as one call spelled them, with a `Slot` for each run-time value. An int may be a size."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @staticmethod
    def of(parameters: Parameters, call: Call, sizes: Extents | None = None) -> Outline:
        """`sizes` has a named size for each dimension that is to be one."""

        def outlined(leaf: Any, path: str) -> Any:
            for kind in (np.ndarray, np.generic, float):
                if isinstance(leaf, kind):
                    type = TensorType.of(np.asarray(leaf))
                    return Slot(kind, type.with_shape(shape_at(sizes or {}, path, type.shape)))
            return (sizes or {}).get(Dimension(path, None), leaf)

        return Outline(*parameters.map_all(outlined, call.args, call.kwargs))

    def at(self, values: Mapping[str, int]) -> Outline:
        """The outline with numbers for its named sizes."""
        return Outline(*map_leaves(lambda leaf, _: _at(leaf, values), (self.args, dict(self.kwargs))))

    def extents(self, parameters: Parameters) -> Extents:
        return extents_of(parameters.leaves(self.args, self.kwargs))

    def signature(self, parameters: Parameters) -> Hashable:
        """The signature of the calls that it describes. With named sizes, the extents in that are only examples."""
        return self._signature(parameters, Slot.example)

    def structure(self, parameters: Parameters) -> Hashable:
        """Equal for outlines that differ only in the types of their slots."""
        return self._signature(parameters, lambda slot: 0.0)

    def describe(self, parameters: Parameters) -> str:
        """Such as `(x=f32[8,2], steps=3)`."""
        named = parameters.named(self.args, self.kwargs)
        return f"({', '.join(f'{name}={value!r}' for name, value in named.items())})"

    def _signature(self, parameters: Parameters, fill: Callable[[Slot], Any]) -> Hashable:
        def filled(leaf: Any, path: str) -> Any:
            return fill(leaf) if type(leaf) is Slot else 0 if type(leaf) is Size else leaf

        return without_classes(parameters.bind(*parameters.map_all(filled, self.args, self.kwargs)).signature)


def _at(leaf: Any, values: Mapping[str, int]) -> Any:
    return substituted(leaf, values) if type(leaf) in (Slot, Size) else leaf
