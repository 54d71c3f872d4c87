"""Summarises how one output of a tuned program differs from the original's, for the report's plots.

The summary has a bounded size, whatever the output's: a random sample of entries for a scatter plot, and a histogram of
all the differences. It is computed at the end of tuning, and stored in the report.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from motune.ir.arrays import as_pairs, pieces
from motune.ir.types import Array
from motune.report.records import Comparison

#: How many entries are drawn at random for the scatter plot. The worst entry is added to them.
_POINTS = 400
#: The histogram's number of bins. It is odd, so that a difference of 0 falls in the middle of a bin.
_BINS = 41


def compare(output: int, reference: Array, result: Array, *, held_out: bool, seed: int) -> Comparison | None:
    """Compares the output with index `output` to its reference. Returns None if no entry is finite in both.

    A complex entry counts as its two parts. A first pass finds the largest difference, which sets the histogram's
    range, and a second fills the bins and picks the entries. `held_out` says that the search never saw this sample.
    """
    if reference.dtype.kind == "c":
        reference, result = as_pairs(reference), as_pairs(result)
    total, largest, worst = 0, -1.0, 0
    for indices, differences in _finite_differences(reference, result):
        total += indices.size
        if abs(differences[peak := np.abs(differences).argmax()]) > largest:
            largest, worst = abs(float(differences[peak])), indices[peak]
    if not total:
        return None

    # These are positions among the finite entries. The loop keeps them relative to the start of the current chunk.
    drawn = np.random.default_rng(seed).choice(total, min(total, _POINTS), replace=False)
    counts, chosen = np.zeros(_BINS, int), {worst}
    for indices, differences in _finite_differences(reference, result):
        counts += np.histogram(differences / (largest or 1), _BINS, (-1, 1))[0]
        chosen.update(indices[drawn[(drawn >= 0) & (drawn < indices.size)]])
        drawn -= indices.size
    entries = sorted(chosen)
    points = zip(reference.flat[entries].tolist(), result.flat[entries].tolist(), strict=True)
    return Comparison(output, reference.shape, held_out, tuple(points), largest, tuple(counts.tolist()))


def _finite_differences(reference: Array, result: Array) -> Iterator[tuple[Array, Array]]:
    """Yields, a chunk at a time, the flat indices at which `result - reference` is finite, and its values there."""
    start = 0
    for x, y in pieces(reference, result, float, "C"):
        with np.errstate(all="ignore"):
            differences = y - x
        if (finite := np.flatnonzero(np.isfinite(differences))).size:
            yield start + finite, differences[finite]
        start += x.size
