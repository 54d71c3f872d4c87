"""The Marker labels each execution of a site, and keeps the results that shadow runs are compared with."""

from __future__ import annotations

import tempfile
from collections.abc import Hashable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from motune.ir.graph import Builder, Graph, Op
from motune.ir.operators import MatMul
from motune.ir.sites import execution_ids
from motune.ir.types import Array
from motune.passes.manager import Pass, register

if TYPE_CHECKING:
    from motune.passes.context import Context


@register
@dataclass(frozen=True)
class Marker(Pass):
    """Gives every float product its id, such as `3_2`."""

    name = "mark"

    def run(self, graph: Graph, context: Context) -> Graph:
        ids = context.analysis(execution_ids, graph)

        def mark(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
            if isinstance(op.operator, MatMul) and op in ids:
                return builder.add(replace(op.operator, id=ids[op]), *operands)
            return None

        return graph.rewrite(mark)


class Baseline:
    """Results of the Marker's run. Those past `memory` bytes go to a temporary folder, until `close`."""

    def __init__(self, memory: int = 256 << 20) -> None:
        self._spare_bytes = memory
        self._results: dict[Hashable, Array | Path] = {}

    @cached_property
    def _folder(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="motune-")

    def __setitem__(self, key: Hashable, result: Array) -> None:
        if result.nbytes <= self._spare_bytes:
            self._spare_bytes -= result.nbytes
            self._results[key] = result
        else:
            path = Path(self._folder.name, f"{len(self._results)}.npy")
            self._results[key] = path
            np.save(path, result)

    def __getitem__(self, key: Hashable) -> Array:
        result = self._results[key]
        return np.asarray(np.load(result)) if isinstance(result, Path) else result

    def close(self) -> None:
        if any(isinstance(result, Path) for result in self._results.values()):
            self._folder.cleanup()
        self._results.clear()
