"""Defines `Gpu`, the `Backend` for the target `cuda`, which compiles for this process's current GPU."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from motune.backends.backend import Backend
from motune.backends.cuda.device import Device
from motune.backends.cuda.executable import Executable
from motune.cache import Cache
from motune.errors import ExportError, TargetError
from motune.ir.graph import Graph
from motune.ir.types import Array
from motune.levels import TENSOR_LEVELS


@dataclass(frozen=True)
class Gpu(Backend):
    """The CUDA back end.

    Its programs work on copies of the arguments that they write to. When the run-time error check fails, the whole call
    can therefore be rerun at full precision, and `lowering` needs no pass that plans retries of single products.
    `backend.py` documents the attributes and methods.
    """

    name = "cuda"
    instruction_set = "ptx"
    lowering = "define-levels", "fuse"
    #: Factorisations use large blocks, since cuSOLVER and cuBLAS's `trsm` take almost as long on a smaller block.
    solver_blocks = 256, 256
    levels = default_levels = tuple(TENSOR_LEVELS)

    @property
    def device(self) -> Device:
        (device := open_device()).require_own_process()
        return device

    def resident(self, array: Array) -> Any:
        return self.device.to_device(array)

    def spelling(self, level: str) -> str:
        return str(TENSOR_LEVELS.get(level, level))

    def build(self, graph: Graph, threads: int, cache: Cache) -> Executable:
        return Executable(graph, self.device, cache)

    def require_runnable(self) -> None:
        open_device()

    def require_exportable(self) -> None:
        raise ExportError("the target cuda has no export of any kind; save the program, or tune it for a CPU")


@functools.cache
def open_device() -> Device:
    """Returns the process's one `Device`, and imports CuPy on the first call. Raises `TargetError` if that fails."""
    try:
        from motune.backends.cuda.cupy_device import CupyDevice
    except ImportError as error:
        cause = str(error).strip("=\n ").partition("\n")[0]
        raise TargetError(
            f"the target cuda needs CuPy and cuda-pathfinder ({cause}); in motune's folder, run pip install '.[cuda]' "
            "for CUDA 12, or '.[cuda13]'"
        ) from None
    return CupyDevice()
