"""Uses group testing to find the sites (matrix products) whose errors are amplified far more than was estimated.

The `refine` strategy calls this when there are too many sites to measure each alone. A *decision* is the choice of one
site's precision, and to *lower* it is to take a faster, less accurate choice. Its *ladder* lists its useful choices,
from full precision to the fastest. A *setting* has one choice per decision. A *load* is the part of an output's error
budget that a choice uses up, and a choice's *weight* is the prior estimate of its load. The *room* is the budget
available.

A few groups are lowered in turn. A group that adds far more load per unit of weight than the other groups is an
*outlier*, and its halves are measured in the same way. Finding one outlier site among N takes about 2 log N runs.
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
#: A group is an outlier if its load per unit of weight is this many times the median over the groups measured with it.
_OUTLIER_FACTOR = 4.0
#: A group is lowered only until its predicted load is this many times the room, since a larger error may saturate.
_MOST_FILLED = 4.0
#: A group is not worth halving if its fastest choices fill less of the room than this.
_NEGLIGIBLE = 0.05

#: A group of decisions, split into lists of *alike* decisions. Alike decisions have equal times, because their products
#: have the same shape.
_Group = Sequence[Sequence[int]]


def measure_groups(search: Search, model: LoadModel, decisions: Sequence[int], most_runs: int) -> list[int]:
    """Measures these decisions in groups, corrects their loads in `model`, and returns the outlier decisions.

    It stops before the evaluator's total of runs would pass `most_runs`.
    """
    alike: dict[Hashable, list[int]] = defaultdict(list)
    for decision in decisions:
        alike[tuple(search.evaluator.costs[decision])].append(decision)
    groups: list[_Group] = [[*alike.values()]]
    while len(groups) < min(_GROUPS, len(decisions)):
        groups.sort(key=lambda group: len(_members(group)))
        groups += _halves(groups.pop())

    # `pending` is a queue that grows during the loop. Each entry is a list of groups to compare with each other.
    pending, outliers = [groups], list[int]()
    for siblings in pending:
        if search.evaluator.runs + len(siblings) > most_runs:
            break
        probes = [_probe(model, group) for group in siblings]
        # Each group's measured load per unit of weight. `share_out` also corrects the model's loads.
        factors = [model.share_out(probe, search.evaluator.rough_errors(probe)) for probe in probes]
        for group, factor in zip(siblings, factors, strict=True):
            matters = model.filled(_lowered(model, group, 1)) > _NEGLIGIBLE
            if math.isinf(factor) or (matters and factor > _OUTLIER_FACTOR * statistics.median_low(factors)):
                if len(members := _members(group)) == 1:
                    outliers += members
                else:
                    pending.append(_halves(group))
    return outliers


def _members(group: _Group) -> list[int]:
    return [decision for alike in group for decision in alike]


def _halves(group: _Group) -> list[_Group]:
    """Splits a group in two, and divides a list of alike products only if the group has no other list.

    Alike products are often the same step in each layer of a network, and so tend to be outliers together.
    """
    if len(group) > 1:
        return [group[: len(group) // 2], group[len(group) // 2 :]]
    (alike,) = group
    return [[alike[: len(alike) // 2]], [alike[len(alike) // 2 :]]]


def _probe(model: LoadModel, group: _Group) -> Setting:
    """Returns the setting with which to measure a group.

    It lowers the group as far as keeps the predicted load within `_MOST_FILLED`, and at least by one step.
    """
    deepest = max(len(model.ladders[decision]) for decision in _members(group))
    settings = [_lowered(model, group, depth) for depth in range(1, deepest)]
    return next((setting for setting in settings if model.filled(setting) <= _MOST_FILLED), settings[-1])


def _lowered(model: LoadModel, group: _Group, depth: int) -> Setting:
    """Returns the setting with each member at its `depth`-th fastest choice, and all others at full precision.

    A member with fewer lowered choices than that takes its slowest lowered choice.
    """
    members = {*_members(group)}
    return tuple(x[max(len(x) - depth, 1)] if n in members else 0 for n, x in enumerate(model.ladders))
