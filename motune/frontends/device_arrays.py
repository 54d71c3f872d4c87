"""Passes arrays that are on a GPU through a call. The front ends see stand-ins, which have a type and no data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from motune.backends.cuda.device import Device
from motune.errors import ArgumentError
from motune.frontends.arguments import ELEMENT_NAMES, why_unsupported
from motune.frontends.nesting import map_leaves, why_too_large
from motune.ir.types import Array

#: DLPack's numbers for CUDA memory, plain and managed.
_ON_GPU = (2, 13)

Arguments = tuple[tuple[Any, ...], Mapping[str, Any]]


class StandIns:
    """For one call."""

    def __init__(self, device: Device, arguments: Arguments) -> None:
        self._device = device
        self._arrays: dict[int, tuple[Array, Any]] = {}
        #: By the id of an argument, so that one that is passed twice is still one object.
        self._borrowed: dict[int, Array] = {}
        self._has_host_tensor = False
        #: With a stand-in for each array that is on the GPU. A nest past the limits is left for binding to refuse.
        self.arguments: Arguments = arguments if why_too_large(arguments) else map_leaves(self._borrow, arguments)
        if self._arrays and self._has_host_tensor:
            raise ArgumentError(
                "some arguments are on the GPU, and one is a CPU tensor; move it to the GPU, or pass a NumPy array"
            )

    def __bool__(self) -> bool:
        return bool(self._arrays)

    def real(self, leaf: Any) -> Any:
        """What a stand-in is for, and anything else as it is."""
        return self._arrays[id(leaf)][1] if id(leaf) in self._arrays else leaf

    def on_host(self) -> Arguments:
        """With copies of the data, for a trace."""
        copies = {id(hollow): self._device.to_host(self.real(hollow)) for hollow in self._borrowed.values()}
        arguments: Arguments = map_leaves(lambda x, _: copies.get(id(x), x), self.arguments)
        return arguments

    def for_results(self, results: Sequence[Any]) -> list[Array]:
        """Scalars are on the host already."""
        return [x if isinstance(x, np.ndarray) else self._stand_in(x) for x in results]

    def restored(self, returned: Any) -> Any:
        def restore(leaf: Any, path: str) -> Any:
            is_view = isinstance(leaf, np.ndarray) and any(np.shares_memory(leaf, x) for x, _ in self._arrays.values())
            if is_view and id(leaf) not in self._arrays:
                raise ArgumentError(
                    f"{path} is a view of an argument on the GPU; return a copy, or take the view outside"
                )
            return self.real(leaf)

        return map_leaves(restore, returned, "result")

    def _borrow(self, leaf: Any, path: str) -> Any:
        if isinstance(leaf, np.ndarray) or not hasattr(leaf, "__dlpack_device__"):
            return leaf
        if leaf.__dlpack_device__()[0] not in _ON_GPU:
            # A module would answer it with tensors over the stand-ins, which are zeros.
            self._has_host_tensor = True
            return leaf
        if id(leaf) not in self._borrowed:
            self._borrowed[id(leaf)] = self._stand_in(self._device.borrow(leaf))
        hollow = self._borrowed[id(leaf)]
        # A front end may convert another dtype, as ONNX's does a half type. It would then copy the stand-in's zeros.
        if hollow.dtype not in ELEMENT_NAMES:
            raise ArgumentError(f"an argument on the GPU {why_unsupported(hollow)}")
        return hollow

    def _stand_in(self, array: Any) -> Array:
        hollow = np.broadcast_to(np.zeros((), array.dtype), array.shape)
        self._arrays[id(hollow)] = hollow, array
        return hollow
