"""Recognises normalisations and softmaxes over the last axis.

They have too many spellings to match by form. So a candidate region is run on random rows, the parameters are read off
its results, and it is taken if the formula with those parameters then gives what it gives on other rows.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from motune.ir.graph import Op
from motune.ir.ops import Broadcast, Pointwise, Reduce, Reshape
from motune.ir.types import Array
from motune.passes.integerize.subgraphs import Statics, Subgraph

#: The most ops in a region. Longer rows would overflow the sums of their squares.
_MAX_OPS, MAX_ROW = 24, 1 << 14
_TOLERANCE = 1e-3
#: Rows of this size show a clamp or a soft cap that ordinary ones do not.
_LARGE = 20


@dataclass(frozen=True)
class Normalisation:
    """`gain * c / sqrt(mean(c * c) + epsilon)`, where c is x less its mean, or x itself."""

    source: Op
    is_centred: bool
    gain: Array
    epsilon: float

    def __call__(self, x: Array) -> Array:
        c = x - x.mean(axis=-1, keepdims=True) * self.is_centred
        return np.asarray(self.gain * c / np.sqrt((c * c).mean(axis=-1, keepdims=True) + self.epsilon))


@dataclass(frozen=True)
class Softmax:
    """Of `slope * x`, over the entries that a fixed mask keeps."""

    source: Op
    slope: float
    kept: Array

    def __call__(self, x: Array) -> Array:
        x = np.where(self.kept, self.slope * x, -np.inf)
        weights = np.exp(x - x.max(axis=-1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def recognise(root: Op, statics: Statics) -> Normalisation | Softmax | None:
    """The largest region that ends at `root` and is one of them."""
    if not (root.type.rank and root.type.size and 1 < root.type.shape[-1] <= MAX_ROW):
        return None
    found = None
    for source in _sources(root, statics):
        region, random = Subgraph(source, root, statics), np.random.default_rng(0)
        probe, test = random.standard_normal((2, *root.type.shape))
        with np.errstate(all="ignore"):
            tests = [(x, region(x)) for x in (test + 0.5, _LARGE * test)]
            for guess in _guesses(region, probe):
                if np.isfinite(tests[0][1]).all() and all(_agree(guess(x), expected) for x, expected in tests):
                    found = guess
    return found


def _agree(found: Array, expected: Array) -> bool:
    """A softmax that subtracts no maximum overflows on some large rows."""
    is_finite = np.isfinite(expected).all(axis=-1)
    return bool(np.linalg.norm((found - expected)[is_finite]) <= _TOLERANCE * np.linalg.norm(expected[is_finite]))


def _sources(root: Op, statics: Statics) -> Iterator[Op]:
    """Going back from the root, each value through which all else passes, once a row has been folded."""
    frontier, has_folded = {root}, False
    for _ in range(_MAX_OPS):
        op = max(frontier, key=statics.position.__getitem__)
        is_fold = isinstance(op.operator, Reduce) and op.operator.axes == (op.type.rank - 1,)
        if not (is_fold or isinstance(op.operator, Pointwise | Reshape | Broadcast)):
            return
        frontier = frontier - {op} | {operand for operand in op.operands if operand not in statics}
        has_folded |= is_fold
        if len(frontier) == 1 and has_folded:
            yield from (x for x in frontier if x.type.shape == root.type.shape and x.type.dtype.kind == "f")


def _guesses(region: Subgraph, probe: Array) -> Iterator[Normalisation | Softmax]:
    rows = tuple(range(probe.ndim - 1))
    large, small = region(1e6 * probe), region(1e-9 * probe)
    for is_centred in (False, True):
        unit = Normalisation(region.source, is_centred, np.ones(()), 0.0)(probe)
        gain = (large * unit).sum(axis=rows) / (unit * unit).sum(axis=rows)
        # Rows this small are divided by the root of epsilon alone.
        centred = 1e-9 * (probe - probe.mean(axis=-1, keepdims=True) * is_centred)
        epsilon = np.square(np.linalg.norm(gain * centred) / np.linalg.norm(small)) - np.mean(centred * centred)
        # Noise in a gain that is the same for all would make it a vector.
        gain = np.asarray(gain.mean()) if np.allclose(gain, gain.mean(), rtol=1e-5, atol=0) else gain
        yield Normalisation(region.source, is_centred, gain, max(float(epsilon), 0.0))

    weights = region(probe / 64)
    kept = weights > 0
    logs, x = (np.where(kept, y - y.mean(axis=-1, keepdims=True, where=kept), 0) for y in (np.log(weights), probe / 64))
    if (slope := float(np.vdot(logs, x) / np.vdot(x, x))) > 0:
        yield Softmax(region.source, slope, kept)
