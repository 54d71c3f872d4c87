"""Guesses the inputs that a saved PyTorch module will be called with, and that would need further ONNX exports.

PyTorch specialises an export on extents of 1: an export is valid either for an extent of 1 or for larger extents, never
for both. A program that is loaded from a file has no module to export again, so `ModuleProgram.export_likely` adds an
export for each of these guesses before the program is saved.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from motune.ir.sizes import is_symbolic
from motune.ir.types import Array

#: The index of an input, and the index of one of its axes.
_Axis = tuple[int, int]


def likely_inputs(example: Sequence[Array], seen: Sequence[Sequence[int]]) -> Iterator[list[Array]]:
    """Yields variants of the example inputs, in each of which one size is switched from 1 to 2, or from more to 1.

    The first variant switches the batch size, which is taken to be the first axis. Each further variant switches a size
    that has varied between calls, or is symbolic. `seen` has a row for each call so far, with the extents of all the
    axes of all its inputs.

    Axes that have been equal in every call are switched together. Symbolic extents all count as equal, whatever their
    names, since an attention mask's axes may be named differently from the matching axes of the other inputs.
    """
    extents = {(number, axis): n for number, x in enumerate(example) for axis, n in enumerate(x.shape)}
    batch = next(iter(extents.values()), None)
    yield _switched(example, [(number, axis) for (number, axis), n in extents.items() if axis == 0 and n == batch])
    # Axes are grouped by their history: the extent in the example and in each call, with None for a symbolic extent.
    groups = defaultdict[tuple[int | None, ...], list[_Axis]](list)
    for place, *history in zip(extents, extents.values(), *seen, strict=True):
        groups[tuple(None if is_symbolic(n) else n for n in history)].append(place)
    yield from (_switched(example, group) for values, group in groups.items() if len({*values}) > 1)


def _switched(example: Sequence[Array], axes: Collection[_Axis]) -> list[Array]:
    """Returns the inputs with each of these axes cut to its first entry, or doubled if it has only one."""
    arrays = list(example)
    for number, axis in axes:
        if extent := arrays[number].shape[axis]:
            arrays[number] = np.take(arrays[number], [0, 0] if extent == 1 else [0], axis)
    return arrays
