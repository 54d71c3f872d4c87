"""One SGD epoch at 2 bits, with the data rounded in each of the ways that ZipML compares."""

import itertools
from collections.abc import Callable
from functools import partial

import numpy as np

import motune
from examples import sgd

INDEXES = 8
#: The step of four even levels from −1 to 1.
STEP = np.float32(2 / 3)


def epochs(data: np.ndarray, targets: np.ndarray) -> dict[str, Callable[..., np.ndarray]]:
    """Where both products are to see one rounding, it is made here, and `w2` keeps it exactly."""
    sample, random = (np.zeros(data.shape[1], np.float32), 1.0), np.random.default_rng(12345)

    def compiled(features: np.ndarray, level: str | None) -> motune.Tuned:
        return motune.compile(partial(sgd.epoch, features, targets), sample, level, threads=1)

    def rounded(offsets: np.ndarray | float) -> motune.Tuned:
        return compiled(np.floor((data + 1) / STEP + offsets).clip(0, 3) * STEP - 1, "w2")

    singles = itertools.cycle([rounded(random.random(data.shape, np.float32)) for _ in range(INDEXES)])
    return {
        "float": compiled(data, None),
        "nearest": rounded(0.5),
        "one stochastic sample": lambda x, rate: next(singles)(x, rate),
        "two stochastic samples": compiled(data, f"sr2{{indexes={INDEXES}}}"),
    }
