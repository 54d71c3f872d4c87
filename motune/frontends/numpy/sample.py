"""Evaluates recorded ops on the sample, the call that is being traced.

The recorder uses these values to decide branches and data-dependent types. They never become part of the graph.

Nothing is computed until it is asked for. Each request also computes the other values that the user's code still holds,
and drops the rest. So each op runs about once, and about as much memory is in use as when the program runs on real
arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from motune.backends.targets import target_named
from motune.cache import Cache
from motune.ir.analysis.reach import reach
from motune.ir.graph import Graph, Op
from motune.ir.interpreter import TooLongError, interpret, with_op_limit
from motune.ir.sizes import outside_loops
from motune.ir.types import Array


class SampleValues:
    """A lazy cache of ops' values on the sample's arguments, with its symbolic dimensions set to `sizes`."""

    def __init__(self, arguments: Sequence[Array], sizes: Mapping[str, int]) -> None:
        self._arguments, self._sizes = arguments, sizes
        #: A callback that returns the ops that the user's code still holds, which later ops may have as operands.
        self.held: Callable[[], Iterable[Op]] = tuple
        self._known: dict[Op, Array] = {}
        #: Each top-level op's index in the order of recording, by which ops are sorted for evaluation.
        self._positions: dict[Op, int] = {}

    def values(self, ops: Sequence[Op], inputs: Sequence[Op], recorded: Sequence[Op], in_region: bool) -> list[Array]:
        """Returns the values of `ops`.

        `recorded` lists, in order, every op that they may depend on. Values are not cached while `in_region`, that is,
        inside the body of a loop or a branch.
        """
        self._known.update(zip(inputs, self._arguments, strict=True))
        if in_region:
            return self._compute(ops, {op: number for number, op in enumerate(recorded)})
        positions = self._positions
        positions.update((recorded[index], index) for index in range(len(positions), len(recorded)))
        wanted = tuple(dict.fromkeys([*ops, *(op for op in self.held() if op in positions)]))
        self._known = dict(zip(wanted, self._compute(wanted, positions), strict=True))
        return [self._known[op] for op in ops]

    def forget(self) -> None:
        """Drops the arrays, and the reference cycle that would keep them until the next garbage collection."""
        self._known, self._arguments, self.held = {}, (), tuple

    def _compute(self, wanted: Sequence[Op], positions: Mapping[Op, int]) -> list[Array]:
        """Evaluates the subgraph between the cached values and `wanted`, with every open loop's index at 0.

        A subgraph that takes too long in the interpreter is compiled and run natively.
        """
        found = reach(wanted, lambda op: () if op in self._known else op.operands)
        sources = tuple(found & self._known.keys())
        missing = sorted(found - self._known.keys(), key=positions.__getitem__)
        graph, inputs = Graph("", sources, tuple(missing), tuple(wanted)), [self._known[op] for op in sources]
        with outside_loops() as indices:
            sizes = {**self._sizes, **dict.fromkeys(indices, 0)}
            graph = graph.at(sizes) if sizes else graph
            try:
                return [*map(np.asarray, interpret(graph, inputs, with_op_limit(graph)))]
            except TooLongError:
                # Compile for the default target, with one thread.
                return target_named(None).build(graph.at({}), 1, Cache())(inputs)
