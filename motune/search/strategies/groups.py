"""Finds the sites whose errors are amplified beyond their rating, among too many sites to measure each alone.

A few groups are lowered in turn. One that adds far more error for its weight than the others is halved, and so on, so
a single such site among N costs about 2 log N runs.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Hashable, Sequence

from motune.search.evaluator import Setting
from motune.search.state import Search
from motune.search.strategies.loads import LoadModel

#: The decisions start in this many groups.
_GROUPS = 4
#: A group stands out if it adds this many times the load for its weight that the others do.
_SURPRISE = 4.0
#: A group is lowered only so far that it fills the room this many times, since a larger error may be saturated.
_MOST_FILLED = 4.0
#: A group is not worth halving if its fastest choices fill less of the room than this.
_NEGLIGIBLE = 0.05

#: Decisions, in lists of those that are alike.
_Group = Sequence[Sequence[int]]


def measure_groups(search: Search, model: LoadModel, decisions: Sequence[int], most_runs: int) -> list[int]:
    """Corrects the loads of these decisions, and returns those that stand out alone. It stops at `most_runs` in all."""
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for decision in decisions:
        alike[tuple(search.evaluator.costs[decision])].append(decision)
    groups: list[_Group] = [[*alike.values()]]
    while len(groups) < min(_GROUPS, len(decisions)):
        groups.sort(key=lambda group: len(_members(group)))
        groups += _halves(groups.pop())

    pending, outliers = [groups], list[int]()
    for rivals in pending:
        if search.evaluator.runs + len(rivals) > most_runs:
            break
        probes = [_probe(model, group) for group in rivals]
        factors = [model.share_out(probe, search.evaluator.rough_errors(probe)) for probe in probes]
        for group, factor in zip(rivals, factors, strict=True):
            matters = model.filled(_lowered(model, group, 1)) > _NEGLIGIBLE
            if math.isinf(factor) or (matters and factor > _SURPRISE * statistics.median_low(factors)):
                if len(members := _members(group)) == 1:
                    outliers += members
                else:
                    pending.append(_halves(group))
    return outliers


def _members(group: _Group) -> list[int]:
    return [decision for alike in group for decision in alike]


def _halves(group: _Group) -> list[_Group]:
    """Products that are alike often have the same role in each layer, so they stay together while there are others."""
    if len(group) > 1:
        return [group[: len(group) // 2], group[len(group) // 2 :]]
    (alike,) = group
    return [[alike[: len(alike) // 2]], [alike[len(alike) // 2 :]]]


def _probe(model: LoadModel, group: _Group) -> Setting:
    deepest = max(len(model.ladders[decision]) for decision in _members(group))
    settings = [_lowered(model, group, depth) for depth in range(1, deepest)]
    return next((setting for setting in settings if model.filled(setting) <= _MOST_FILLED), settings[-1])


def _lowered(model: LoadModel, group: _Group, depth: int) -> Setting:
    """Each member takes its `depth`-th fastest choice, or else its slowest lowered one."""
    members = {*_members(group)}
    return tuple(x[max(len(x) - depth, 1)] if n in members else 0 for n, x in enumerate(model.ladders))
