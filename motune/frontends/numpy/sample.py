"""The values that recorded ops have on the call being traced. They pick branches and types, and enter no graph.

Nothing is computed until it is asked for. An answer also computes whatever else the program still holds, and
forgets the rest. So ops run about once, and the memory is what the program itself would take.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from motune.backends.targets import target_named
from motune.cache import Cache
from motune.ir.analysis.reach import reach
from motune.ir.graph import Graph, Op
from motune.ir.interpreter import TooLongError, interpret, rationed
from motune.ir.sizes import outside_loops
from motune.ir.types import Array


class SampleValues:
    def __init__(self, arguments: Sequence[Array], sizes: Mapping[str, int]) -> None:
        self._arguments, self._sizes = arguments, sizes
        #: Gives the ops that later ones can still have as operands.
        self.held: Callable[[], Iterable[Op]] = tuple
        self._known: dict[Op, Array] = {}
        self._positions: dict[Op, int] = {}

    def values(self, ops: Sequence[Op], inputs: Sequence[Op], recorded: Sequence[Op], in_region: bool) -> list[Array]:
        """`recorded` has all that the ops may depend on, in order. Values inside a region are not remembered."""
        self._known.update(zip(inputs, self._arguments, strict=True))
        if in_region:
            return self._compute(ops, {op: number for number, op in enumerate(recorded)})
        positions = self._positions
        positions.update((recorded[index], index) for index in range(len(positions), len(recorded)))
        wanted = tuple(dict.fromkeys([*ops, *(op for op in self.held() if op in positions)]))
        self._known = dict(zip(wanted, self._compute(wanted, positions), strict=True))
        return [self._known[op] for op in ops]

    def forget(self) -> None:
        """Drop the arrays, and the reference cycle that would keep them until the next collection."""
        self._known, self._arguments, self.held = {}, (), tuple

    def _compute(self, wanted: Sequence[Op], positions: Mapping[Op, int]) -> list[Array]:
        found = reach(wanted, lambda op: () if op in self._known else op.operands)
        sources = tuple(found & self._known.keys())
        missing = sorted(found - self._known.keys(), key=positions.__getitem__)
        graph, inputs = Graph("", sources, tuple(missing), tuple(wanted)), [self._known[op] for op in sources]
        with outside_loops() as indices:
            sizes = {**self._sizes, **dict.fromkeys(indices, 0)}
            graph = graph.at(sizes) if sizes else graph
            try:
                return [*map(np.asarray, interpret(graph, inputs, rationed(graph)))]
            except TooLongError:
                return target_named(None).build(graph.at({}), 1, Cache())(inputs)
