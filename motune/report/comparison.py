"""Boils a call's outputs and the original's down to what a plot needs, whatever their size."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from motune.ir.arrays import as_pairs, pieces
from motune.ir.types import Array
from motune.report.records import Comparison

_POINTS = 400
#: It is odd, so that exact entries fall in the middle of a bin.
_BINS = 41


def compare(output: int, reference: Array, result: Array, *, held_out: bool, seed: int) -> Comparison | None:
    """None if no entry is finite in both. A complex entry counts as its two parts."""
    if reference.dtype.kind == "c":
        reference, result = as_pairs(reference), as_pairs(result)
    total, largest, worst = 0, -1.0, 0
    for indices, differences in _finite_differences(reference, result):
        total += indices.size
        if abs(differences[peak := np.abs(differences).argmax()]) > largest:
            largest, worst = abs(float(differences[peak])), indices[peak]
    if not total:
        return None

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
    """Flat indices and the differences there, a piece at a time."""
    start = 0
    for x, y in pieces(reference, result, float, "C"):
        with np.errstate(all="ignore"):
            differences = y - x
        if (finite := np.flatnonzero(np.isfinite(differences))).size:
            yield start + finite, differences[finite]
        start += x.size
