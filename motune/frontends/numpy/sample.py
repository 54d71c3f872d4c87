"""The values that recorded ops have on the call being traced. They pick branches and types, and enter no graph.

Nothing is computed until it is asked for. An answer also computes whatever else the program still holds, and
forgets the rest. So ops run about once, and the memory is what the program itself would take.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from motune.ir.analysis.reach import reach
from motune.ir.graph import Builder, Graph, Op
from motune.ir.interpreter import interpret
from motune.ir.types import Array


class SampleValues:
    def __init__(self, builder: Builder, arguments: Sequence[Array], sizes: Mapping[str, int]) -> None:
        self._builder, self._arguments, self._sizes = builder, arguments, sizes
        #: Gives the ops that later ones can still have as operands.
        self.held: Callable[[], Iterable[Op]] = tuple
        self._known: dict[Op, Array] = {}
        self._positions: dict[Op, int] = {}

    def values(self, ops: Sequence[Op]) -> list[Array]:
        known = self._known
        known.update(zip(self._builder.inputs, self._arguments, strict=True))
        wanted = tuple(dict.fromkeys([*ops, *self.held()]))
        sources, missing = self._ancestry(wanted)
        graph = Graph("", sources, missing, wanted)
        values = interpret(graph.at(self._sizes) if self._sizes else graph, [known[op] for op in sources])
        self._known = dict(zip(wanted, map(np.asarray, values), strict=True))
        return [self._known[op] for op in ops]

    def forget(self) -> None:
        """Drop the arrays, and the reference cycles that would keep them until the next collection."""
        self._known, self._arguments, self.held, self._builder = {}, (), tuple, Builder("")

    def _ancestry(self, wanted: Iterable[Op]) -> tuple[tuple[Op, ...], tuple[Op, ...]]:
        """The known values that these ops come from, and the ops in between, in their order."""
        recorded, positions = self._builder.ops, self._positions
        positions.update((recorded[index], index) for index in range(len(positions), len(recorded)))
        found = reach(wanted, lambda op: () if op in self._known else op.operands)
        return tuple(found & self._known.keys()), tuple(sorted(found - self._known.keys(), key=positions.__getitem__))
