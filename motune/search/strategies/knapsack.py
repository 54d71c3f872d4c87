"""The multiple-choice knapsack: one option per item, the least time, and every load within its capacity.

Partial picks grow item by item. The result is exact while there are at most `_WIDTH` of them. Past that, only
those that no other beats in both time and load go on, which for a single capacity loses next to nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from motune.ir.types import Array

_WIDTH = 2048


def fastest_fit(seconds: Sequence[Array], loads: Sequence[Array], capacities: Array) -> list[int]:
    """The option to take of each item.

    `seconds[item]` has one time per option, and `loads[item]` one row per option with one column per
    capacity. Every item's first option must have no load, so that something always fits.
    """
    with np.errstate(all="ignore"):
        shares = [np.where(load > 0, load / capacities, 0) for load in loads]
    peaks = np.array([share.max(axis=0) for share in shares]).reshape(len(shares), len(capacities))
    binding = peaks.sum(axis=0) > 1
    touches = peaks[:, binding] > 0
    # Items that share a capacity go together, so that few capacities are open at a time.
    order = sorted(range(len(shares)), key=lambda item: np.flatnonzero(touches[item]).tolist())

    times, used = np.zeros(1), np.zeros((1, touches.shape[1]))
    history = []
    for step, item in enumerate(order):
        times = (times[:, None] + seconds[item]).ravel()
        used = (used[:, None] + shares[item][:, binding]).reshape(len(times), used.shape[1])
        kept = np.flatnonzero((used <= 1).all(axis=1))
        if len(kept) > _WIDTH:
            still_open = touches[order[step + 1 :]].any(axis=0)
            kept = kept[_frontier(times[kept], used[kept][:, still_open].sum(axis=1))]
        times, used = times[kept], used[kept]
        history.append(kept)

    picks, state = [0] * len(order), int(times.argmin())
    for item, kept in zip(reversed(order), reversed(history), strict=True):
        state, picks[item] = divmod(int(kept[state]), len(seconds[item]))
    return picks


def _frontier(times: Array, loads: Array) -> Array:
    """The indices of at most `_WIDTH` picks, each faster than all lighter ones."""
    by_load = np.lexsort((times, loads))
    fastest_so_far = np.minimum.accumulate(times[by_load])
    frontier: Array = by_load[np.diff(fastest_so_far, prepend=np.inf) < 0]
    return frontier.take(np.linspace(0, len(frontier) - 1, min(len(frontier), _WIDTH), dtype=np.intp))
