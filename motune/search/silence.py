"""What the search assumes where the samples say nothing: no evidence of error is not evidence of no error."""

from __future__ import annotations

import math
import statistics
from collections.abc import Mapping, Sequence

import numpy as np

from motune.ir.types import Array

#: Gaps whose mean is more standard deviations from 0 than this are taken to keep away from it.
_CLEAR = 3.0


def with_noise(outputs: Sequence[Array], relative: Mapping[int, float]) -> list[Array]:
    """The outputs with these relative errors added, by number. Any metric can then score what a silent site may do."""
    noisy = list(outputs)
    for number, error in relative.items():
        if number < len(outputs) and (x := outputs[number]).dtype.kind == "f" and x.size:
            scale = math.sqrt(np.square(x, dtype=float).sum(where=np.isfinite(x)) / x.size) or 1
            signs = np.random.default_rng(number).choice(np.array([-1, 1], x.dtype), x.shape)
            noisy[number] = np.asarray(x + signs * x.dtype.type(error * scale))
    return noisy


def tie_density(gaps: Sequence[float]) -> float:
    """The share of calls whose nearest gap is under one standard deviation of its error, from the samples' own.

    The gap between two scores is spread evenly near 0, so the mean gives its density there. A float that always lies
    far from its threshold is not, and each sample that shows this counts.
    """
    finite = [gap for gap in gaps if gap < math.inf]
    if not finite:
        return 0.0
    mean, spread = statistics.fmean(finite), statistics.stdev(finite) if finite[1:] else math.inf
    chance = min(1.0, _CLEAR * spread / mean) ** (len(finite) - 1) if mean else 1.0
    return min(1.0, chance / mean if mean else 1.0) * len(finite) / len(gaps)
