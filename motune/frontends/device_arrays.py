"""Lets a tuned program take and return GPU arrays, though the front ends only understand NumPy arrays.

Each GPU array (any DLPack object in CUDA memory) is swapped for a *stand-in*: a NumPy array of zeros with the same
dtype and shape, which takes no memory. The front end binds the arguments and rebuilds the results on stand-ins, while
the compiled code runs on the real arrays.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from motune.backends.cuda.device import Device
from motune.errors import ArgumentError
from motune.frontends.arguments import ELEMENT_NAMES, why_unsupported
from motune.frontends.nesting import map_leaves, why_too_large
from motune.ir.types import Array

#: DLPack's device types for plain and for managed CUDA memory.
_ON_GPU = (2, 13)

Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]


class GpuArguments:
    """The mapping between one call's GPU arrays and their stand-ins. `bool()` of it says whether there are any."""

    def __init__(self, device: Device, arguments: Arguments) -> None:
        self._device = device
        #: The pair of a stand-in and its GPU array, by the id of the stand-in.
        self._arrays: dict[int, tuple[Array, Any]] = {}
        #: Each stand-in by the id of its argument, so that an array that is passed twice gets the same stand-in.
        self._borrowed: dict[int, Array] = {}
        self._has_host_tensor = False
        #: The arguments, with a stand-in for each GPU array. Arguments that nest past the limits stay as they are, and
        #: the front end refuses them.
        self.arguments: Arguments = arguments if why_too_large(arguments) else map_leaves(self._borrow, arguments)
        if self._arrays and self._has_host_tensor:
            raise ArgumentError(
                "some arguments are on the GPU, and one is a CPU tensor; move it to the GPU, or pass a NumPy array"
            )

    def __bool__(self) -> bool:
        return bool(self._arrays)

    def real(self, leaf: Any) -> Any:
        """Returns the GPU array behind a stand-in. Any other value is returned unchanged."""
        return self._arrays[id(leaf)][1] if id(leaf) in self._arrays else leaf

    def on_host(self) -> Arguments:
        """Returns the arguments with each GPU array copied to a NumPy array, since tracing needs the real data."""
        copies = {
            id(placeholder): self._device.to_host(self.real(placeholder)) for placeholder in self._borrowed.values()
        }
        arguments: Arguments = map_leaves(lambda x, _: copies.get(id(x), x), self.arguments)
        return arguments

    def for_results(self, results: Sequence[Any]) -> list[Array]:
        """Returns the results with a stand-in for each GPU array. Scalars arrive as NumPy arrays, and are kept."""
        return [x if isinstance(x, np.ndarray) else self._stand_in(x) for x in results]

    def restored(self, returned: Any) -> Any:
        """Swaps the stand-ins in a nested return value back to GPU arrays. A view of a stand-in is an error."""

        def restore(leaf: Any, path: str) -> Any:
            is_view = isinstance(leaf, np.ndarray) and any(np.shares_memory(leaf, x) for x, _ in self._arrays.values())
            if is_view and id(leaf) not in self._arrays:
                raise ArgumentError(
                    f"{path} is a view of an argument on the GPU; return a copy, or take the view outside"
                )
            return self.real(leaf)

        return map_leaves(restore, returned, "result")

    def _borrow(self, leaf: Any, path: str) -> Any:
        """Returns the stand-in for a GPU argument, whose memory is borrowed, not copied. Other leaves pass through."""
        if isinstance(leaf, np.ndarray) or not hasattr(leaf, "__dlpack_device__"):
            return leaf
        if leaf.__dlpack_device__()[0] not in _ON_GPU:
            # A mix of CPU tensors and GPU arrays must be refused: given a CPU tensor, a PyTorch module would return its
            # results as CPU tensors, made from the stand-ins' zeros.
            self._has_host_tensor = True
            return leaf
        if id(leaf) not in self._borrowed:
            self._borrowed[id(leaf)] = self._stand_in(self._device.borrow(leaf))
        placeholder = self._borrowed[id(leaf)]
        # Refuse a dtype that graphs do not take. The ONNX front end converts float16 inputs, for example, and would
        # convert the stand-in's zeros in place of the real data.
        if placeholder.dtype not in ELEMENT_NAMES:
            raise ArgumentError(f"an argument on the GPU {why_unsupported(placeholder)}")
        return placeholder

    def _stand_in(self, array: Any) -> Array:
        placeholder = np.broadcast_to(np.zeros((), array.dtype), array.shape)
        self._arrays[id(placeholder)] = placeholder, array
        return placeholder
