"""Boils a call's outputs and the original's down to what a plot needs, whatever their size."""

from __future__ import annotations

import numpy as np

from motune.ir.types import Array
from motune.report.records import Comparison

_POINTS = 400
#: It is odd, so that exact entries fall in the middle of a bin.
_BINS = 41


def compare(output: int, reference: Array, result: Array, *, held_out: bool, seed: int) -> Comparison | None:
    """None if no entry is finite in both."""
    with np.errstate(all="ignore"):
        differences = np.subtract(result, reference, dtype=np.float64).ravel()
        finite = np.flatnonzero(np.isfinite(differences))
        if not finite.size:
            return None
        differences = differences[finite]
        worst = np.abs(differences).argmax()
        largest = abs(float(differences[worst]))
        counts, _ = np.histogram(differences / (largest or 1), _BINS, (-1, 1))

    drawn = np.random.default_rng(seed).choice(finite.size, min(finite.size, _POINTS), replace=False)
    entries = finite[np.union1d(drawn, [worst])]
    points = zip(reference.flat[entries].tolist(), result.flat[entries].tolist(), strict=True)
    return Comparison(output, reference.shape, held_out, tuple(points), largest, tuple(counts.tolist()))
