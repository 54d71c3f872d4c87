"""Recognises normalisations (LayerNorm, RMS norm) and softmaxes over the last axis, for integer-only programs.

They can be written in too many ways to match by pattern, so they are matched by behaviour. A candidate subgraph is run
on random rows, the *probe*, and each formula's parameters are fitted to the results. The candidate is accepted if a
fitted formula then agrees with it on other rows. `rules.py` calls `recognise`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from motune.ir.graph import Op
from motune.ir.ops import Broadcast, Pointwise, Reduce, Reshape
from motune.ir.types import Array
from motune.passes.integerize.subgraphs import Statics, Subgraph

#: The most ops in a candidate subgraph, and the longest row. Longer rows would overflow the sums of their squares.
_MAX_OPS, MAX_ROW = 24, 1 << 14
_TOLERANCE = 1e-3
#: Test rows of this magnitude reveal a clamp or a soft cap that rows of magnitude 1 do not reach.
_LARGE = 20


@dataclass(frozen=True)
class Normalisation:
    """A recognised `gain * c / sqrt(mean(c * c) + epsilon)`, where c is `source`, less its mean if `is_centred`."""

    source: Op
    is_centred: bool
    gain: Array
    epsilon: float

    def __call__(self, x: Array) -> Array:
        c = x - x.mean(axis=-1, keepdims=True) * self.is_centred
        return np.asarray(self.gain * c / np.sqrt((c * c).mean(axis=-1, keepdims=True) + self.epsilon))


@dataclass(frozen=True)
class Softmax:
    """A recognised softmax of `slope * source`, over the entries where the constant `mask` is true."""

    source: Op
    slope: float
    mask: Array

    def __call__(self, x: Array) -> Array:
        x = np.where(self.mask, self.slope * x, -np.inf)
        weights = np.exp(x - x.max(axis=-1, keepdims=True))
        return np.asarray(weights / weights.sum(axis=-1, keepdims=True))


def recognise(root: Op, statics: Statics) -> Normalisation | Softmax | None:
    """Returns the largest subgraph ending at `root` that is a normalisation or a softmax, or None.

    `statics` holds the graph's compile-time constant values.
    """
    if not (root.type.rank and root.type.size and 1 < root.type.shape[-1] <= MAX_ROW):
        return None
    found = None
    for source in _sources(root, statics):
        region, random = Subgraph(source, root, statics), np.random.default_rng(0)
        probe, test = random.standard_normal((2, *root.type.shape))
        with np.errstate(all="ignore"):
            # The offset of 0.5 tells a LayerNorm, which subtracts the mean, from an RMS norm.
            tests = [(x, region(x)) for x in (test + 0.5, _LARGE * test)]
            for guess in _guesses(region, probe):
                if np.isfinite(tests[0][1]).all() and all(_agree(guess(x), expected) for x, expected in tests):
                    found = guess
    return found


def _agree(found: Array, expected: Array) -> bool:
    """Returns whether two results match within the tolerance, on the rows where `expected` is finite.

    The other rows are skipped because a softmax that subtracts no maximum overflows on some large rows.
    """
    is_finite = np.isfinite(expected).all(axis=-1)
    return bool(np.linalg.norm((found - expected)[is_finite]) <= _TOLERANCE * np.linalg.norm(expected[is_finite]))


def _sources(root: Op, statics: Statics) -> Iterator[Op]:
    """Yields the candidate inputs of a subgraph that ends at `root`, nearest first.

    Each is a float of the root's shape through which all of the root's non-constant data flows, with a reduction along
    the rows between the two.
    """
    # The walk goes backwards, latest op first. `frontier` has the non-constant values that the visited ops read.
    frontier, has_reduced = {root}, False
    for _ in range(_MAX_OPS):
        op = max(frontier, key=statics.position.__getitem__)
        is_reduction = isinstance(op.operator, Reduce) and op.operator.axes == (op.type.rank - 1,)
        if not (is_reduction or isinstance(op.operator, Pointwise | Reshape | Broadcast)):
            return
        frontier = frontier - {op} | {operand for operand in op.operands if operand not in statics}
        has_reduced |= is_reduction
        if len(frontier) == 1 and has_reduced:
            yield from (x for x in frontier if x.type.shape == root.type.shape and x.type.dtype.kind == "f")


def _guesses(region: Subgraph, probe: Array) -> Iterator[Normalisation | Softmax]:
    """Yields an RMS norm, a LayerNorm and perhaps a softmax, each fitted to the subgraph's results on `probe`."""
    rows = tuple(range(probe.ndim - 1))
    large, small = region(1e6 * probe), region(1e-9 * probe)
    for is_centred in (False, True):
        unit = Normalisation(region.source, is_centred, np.ones(()), 0.0)(probe)
        # On rows this large epsilon is negligible, so least squares gives each column's gain.
        gain = (large * unit).sum(axis=rows) / (unit * unit).sum(axis=rows)
        # Rows this small are divided by the root of epsilon alone.
        centred = 1e-9 * (probe - probe.mean(axis=-1, keepdims=True) * is_centred)
        epsilon = np.square(np.linalg.norm(gain * centred) / np.linalg.norm(small)) - np.mean(centred * centred)
        # A gain that is the same in every column, apart from noise, becomes a scalar.
        gain = np.asarray(gain.mean()) if np.allclose(gain, gain.mean(), rtol=1e-5, atol=0) else gain
        yield Normalisation(region.source, is_centred, gain, max(float(epsilon), 0.0))

    # On small inputs no weight underflows, so a weight of 0 means that the entry is masked. The logarithms of the other
    # weights are linear in the input, and least squares gives the slope.
    weights = region(probe / 64)
    mask = weights > 0
    logs, x = (np.where(mask, y - y.mean(axis=-1, keepdims=True, where=mask), 0) for y in (np.log(weights), probe / 64))
    if (slope := float(np.vdot(logs, x) / np.vdot(x, x))) > 0:
        yield Softmax(region.source, slope, mask)
