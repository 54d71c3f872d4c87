"""Defines the *outline* of a call: its nested arguments, with each array replaced by its dtype and shape.

A traced function keeps one outline for each graph, to record which calls the graph accepts. An extent or an int in an
outline may be a *named size*, a symbolic value that is given at run time.

A call has three descriptions, here for `f(x, steps=3)`:

- The outline, `(x=f32[8,2], steps=3)`, can be saved to a file and shown to the user.
- The *signature* has the same facts, flattened into a hashable tuple. It is the key that selects a call's graph.
- The *structure* is the signature without the inputs' dtypes and shapes: it says only that `x` is an input, and that
  `steps` is 3.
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
        """Returns zeros of this kind and type that take no memory. A symbolic axis gets the extent 0."""
        zero, shape = self.type.dtype.type(0), [0 if is_symbolic(extent) else extent for extent in self.shape]
        return np.broadcast_to(zero, shape) if self.kind is np.ndarray else 0.0 if self.kind is float else zero

    def __repr__(self) -> str:
        return str(self.type) if self.kind is np.ndarray else "float" if self.kind is float else f"np.{self.type.dtype}"


@dataclass(frozen=True)
class Outline:
    """A call's arguments as they were passed, with a `Slot` for each graph input. An int may be a named size."""

    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @staticmethod
    def of(parameters: Parameters, call: Call, sizes: Extents | None = None) -> Outline:
        """Builds a call's outline. `sizes` maps each axis or int that is to be symbolic to its named size."""

        def outlined(leaf: Any, path: str) -> Any:
            for kind in (np.ndarray, np.generic, float):
                if isinstance(leaf, kind):
                    type = TensorType.of(np.asarray(leaf))
                    return Slot(kind, type.with_shape(shape_at(sizes or {}, path, type.shape)))
            return (sizes or {}).get(Dimension(path, None), leaf)

        return Outline(*parameters.map_all(outlined, call.args, call.kwargs))

    def at(self, values: Mapping[str, int]) -> Outline:
        """Returns the outline with these values substituted for its named sizes."""
        return Outline(*map_leaves(lambda leaf, _: _at(leaf, values), (self.args, dict(self.kwargs))))

    def extents(self, parameters: Parameters) -> Extents:
        """Returns the value of each array axis and each int in the outline."""
        return extents_of(parameters.leaves(self.args, self.kwargs))

    def signature(self, parameters: Parameters) -> Hashable:
        """Returns the signature of the calls that the outline describes. Each named size appears in it as 0."""
        return self._signature(parameters, Slot.example)

    def structure(self, parameters: Parameters) -> Hashable:
        """Returns a key that is equal for outlines that differ only in the types of their slots."""
        # Every slot becomes the same dummy, a float, which erases its type.
        return self._signature(parameters, lambda slot: 0.0)

    def describe(self, parameters: Parameters) -> str:
        """Formats the outline for messages, such as `(x=f32[8,2], steps=3)`."""
        named = parameters.named(self.args, self.kwargs)
        return f"({', '.join(f'{name}={value!r}' for name, value in named.items())})"

    def _signature(self, parameters: Parameters, fill: Callable[[Slot], Any]) -> Hashable:
        """Returns the signature of a dummy call that has `fill(slot)` for each slot, and 0 for each symbolic int."""

        def filled(leaf: Any, path: str) -> Any:
            return fill(leaf) if type(leaf) is Slot else 0 if type(leaf) is Size else leaf

        return without_classes(parameters.bind(*parameters.map_all(filled, self.args, self.kwargs)).signature)


def _at(leaf: Any, values: Mapping[str, int]) -> Any:
    return substituted(leaf, values) if type(leaf) in (Slot, Size) else leaf
