"""Solves the multiple-choice knapsack: one option per item, the least total time, and every load within capacity.

The `refine` strategy uses it with matrix products as items, precision levels as options, and each output's error budget
as a capacity. An option's *load* is how much of each capacity it uses.

Partial solutions grow item by item. The result is exact as long as there are at most `_BEAM_WIDTH` partial solutions.
Beyond that, only the Pareto frontier of time and load is kept, which loses very little if there is a single capacity.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from motune.ir.types import Array

_BEAM_WIDTH = 2048


def fastest_fit(seconds: Sequence[Array], loads: Sequence[Array], capacities: Array) -> list[int]:
    """Returns, for each item, the index of its option in the fastest solution found that fits.

    `seconds[item]` has one time per option, and `loads[item]` one row per option with one column per capacity. Every
    item's first option must have no load, so that something always fits.
    """
    with np.errstate(all="ignore"):
        shares = [np.where(load > 0, load / capacities, 0) for load in loads]
    peaks = np.array([share.max(axis=0) for share in shares]).reshape(len(shares), len(capacities))
    # Only a capacity that the heaviest options together would exceed needs tracking.
    binding = peaks.sum(axis=0) > 1
    touches = peaks[:, binding] > 0
    # Items that load the same capacities go together. Few capacities are then *open*: partly used, with items to come.
    order = sorted(range(len(shares)), key=lambda item: np.flatnonzero(touches[item]).tolist())

    # Each partial solution has a time, and the share that it uses of each binding capacity.
    times, used = np.zeros(1), np.zeros((1, touches.shape[1]))
    history = []
    for step, item in enumerate(order):
        times = (times[:, None] + seconds[item]).ravel()
        used = (used[:, None] + shares[item][:, binding]).reshape(len(times), used.shape[1])
        kept = np.flatnonzero((used <= 1).all(axis=1))
        if len(kept) > _BEAM_WIDTH:
            still_open = touches[order[step + 1 :]].any(axis=0)
            kept = kept[_frontier(times[kept], used[kept][:, still_open].sum(axis=1))]
        times, used = times[kept], used[kept]
        history.append(kept)

    # Backtracks from the fastest solution. A kept index is `previous solution * number of options + option`.
    picks, state = [0] * len(order), int(times.argmin())
    for item, kept in zip(reversed(order), reversed(history), strict=True):
        state, picks[item] = divmod(int(kept[state]), len(seconds[item]))
    return picks


def _frontier(times: Array, loads: Array) -> Array:
    """Returns the indices of the solutions that are faster than all with less load, thinned to `_BEAM_WIDTH`."""
    by_load = np.lexsort((times, loads))
    fastest_so_far = np.minimum.accumulate(times[by_load])
    frontier: Array = by_load[np.diff(fastest_so_far, prepend=np.inf) < 0]
    return frontier.take(np.linspace(0, len(frontier) - 1, min(len(frontier), _BEAM_WIDTH), dtype=np.intp))
