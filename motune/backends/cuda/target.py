"""The back end for this process's current GPU."""

from __future__ import annotations

import functools
from dataclasses import dataclass

from motune.backends.backend import Backend
from motune.backends.cuda.device import Device
from motune.backends.cuda.executable import Executable
from motune.cache import Cache
from motune.errors import ExportError, TargetError
from motune.ir.graph import Graph
from motune.levels import TENSOR_LEVELS


@dataclass(frozen=True)
class Gpu(Backend):
    """It works on copies of the arguments, so a guard can always start a call again and never redoes a product."""

    name = "cuda"
    instruction_set = "ptx"
    lowering = "split-tallies", "fuse"
    levels = default_levels = tuple(TENSOR_LEVELS)

    @property
    def device(self) -> Device:
        return open_device()

    def build(self, graph: Graph, threads: int, cache: Cache) -> Executable:
        return Executable(graph, self.device, cache)

    def require_runnable(self) -> None:
        open_device()

    def require_exportable(self) -> None:
        raise ExportError("the target cuda has no export of any kind; save the program, or tune it for a CPU")


@functools.cache
def open_device() -> Device:
    try:
        from motune.backends.cuda.cupy_device import CupyDevice
    except ImportError as error:
        cause = str(error).strip("=\n ").partition("\n")[0]
        raise TargetError(
            f"the target cuda needs CuPy ({cause}); in motune's folder, run pip install '.[cuda]'"
        ) from None
    return CupyDevice()
