"""The inputs that a saved module is likely to be called with, and that need exports of their own.

An export holds for an extent of 1 or for larger ones, never both, and a loaded module cannot export again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from motune.ir.sizes import is_symbolic
from motune.ir.types import Array

#: The number of an input, and one of its axes.
_Axis = tuple[int, int]


def likely_inputs(example: Sequence[Array], seen: Sequence[Sequence[int]]) -> Iterator[list[Array]]:
    """The example, with an extent of 1 for a larger one or the reverse: for the batch, and for each size that varies.

    `seen` has the dimensions of the calls so far, some of which may be named sizes. The batch is taken to be the first
    axis. Axes that have always been equal change together, whatever their names: a mask's may have its own.
    """
    extents = {(number, axis): n for number, x in enumerate(example) for axis, n in enumerate(x.shape)}
    batch = next(iter(extents.values()), None)
    yield _switched(example, [(number, axis) for (number, axis), n in extents.items() if axis == 0 and n == batch])
    groups = defaultdict[tuple[int | None, ...], list[_Axis]](list)
    for place, *history in zip(extents, extents.values(), *seen, strict=True):
        groups[tuple(None if is_symbolic(n) else n for n in history)].append(place)
    yield from (_switched(example, group) for values, group in groups.items() if len({*values}) > 1)


def _switched(example: Sequence[Array], axes: Collection[_Axis]) -> list[Array]:
    """Along each axis, the first entry alone, or twice if it is the only one."""
    arrays = list(example)
    for number, axis in axes:
        if extent := arrays[number].shape[axis]:
            arrays[number] = np.take(arrays[number], [0, 0] if extent == 1 else [0], axis)
    return arrays
