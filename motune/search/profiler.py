"""Measures how long each site (matrix product) takes at each precision level, as the costs that a search minimises.

Products are timed in place, inside the whole program compiled at each level in turn. So a time includes the conversions
and whatever is fused with the product, on the real strides, and the weights are as cold as the rest of the program
leaves them. Products of the same shape and layout share one median time, which lowers the noise and gives equal
products equal costs.

A `Decision` lists the levels of one site, most accurate first, or the types in which the program may store its values.
A `Plan` gives each site one level. A storage type changes nearly every operator, so it is timed by whole calls, with
each site at its fastest level.
"""

from __future__ import annotations

import functools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from motune.backends.backend import Executable
from motune.ir.analysis.constants import is_constant, view_chain
from motune.ir.analysis.sites import sites
from motune.ir.arrays import unbroadcast
from motune.ir.graph import Graph, Op
from motune.ir.ops import Constant, MatMul, Transpose
from motune.ir.plan import LEVEL, Choice, Plan
from motune.ir.types import Array
from motune.search.candidates import compile_for_timing, scratch_inputs
from motune.search.environment import Environment
from motune.search.evaluator import Cost, Decision, Profile
from motune.search.timing import take_turns

#: A time's noise is the gap between its two best rounds, clamped to these shares of the time. Two rounds can agree by
#: chance, and one disturbed round must not hide a large gain.
_NOISE_RANGE = (0.02, 0.2)
#: If an executable holds more bytes than both this and its inputs, plans are timed one after another, to save memory.
_LARGE_BYTES = 64 << 20


#: For each signature (set of argument types and shapes): its graph, one sample's inputs, and its number of samples.
Calls = Sequence[tuple[Graph, Sequence[Array], int]]


def profile_levels(
    calls: Calls,
    decisions: Sequence[Decision],
    context: Environment,
    timing_seconds: float,
    checkpoint: Callable[[], None],
) -> Profile:
    """Returns the cost of every choice of every decision. A storage decision, if there is one, must come last.

    The timing takes about `timing_seconds` for the levels, and as much again for storage. `checkpoint` is called before
    each run, and may raise to stop the timing.
    """
    levels = [decision for decision in decisions if decision.kind == LEVEL]
    profile = _profile_sites(calls, levels, context, timing_seconds, checkpoint)
    if len(levels) == len(decisions):
        return profile

    (storage,) = decisions[len(levels) :]
    fastest = [
        Choice(LEVEL, decision.key, decision.choices[int(np.argmin([cost.seconds for cost in costs]))])
        for decision, costs in zip(levels, profile.costs, strict=True)
    ]
    plans = [Plan((*fastest, Choice(storage.kind, storage.key, name))) for name in storage.choices]
    samples, seconds = sum(count for _, _, count in calls), np.zeros((2, len(plans)))
    for graph, inputs, count in calls:
        times = _best_rounds(graph, inputs, plans, context, timing_seconds / len(calls), checkpoint, whole=True)
        seconds += times * (count / samples)
    # Shifts the whole-call times so that the first storage type costs `other_seconds`, the time outside the products.
    # The other type's cost then differs by all that it saves, in products too. No cost may become negative.
    shift = max(profile.other_seconds - seconds[0, 0], -seconds[0].min())
    costs = [Cost(float(best + shift), _cost(best, second).noise) for best, second in seconds.T]
    return Profile([*profile.costs, costs], 0.0)


def _profile_sites(
    calls: Calls,
    decisions: Sequence[Decision],
    context: Environment,
    timing_seconds: float,
    checkpoint: Callable[[], None],
) -> Profile:
    """Times the program once per level, with all sites at that level, and adds up each site's products."""
    names = list(dict.fromkeys(name for decision in decisions for name in decision.choices))
    plans = [_uniform_plan(decisions, name) for name in names] or [Plan()]
    rows = {decision.key: row for row, decision in enumerate(decisions)}
    samples = sum(count for _, _, count in calls)

    # The best round and the second best, by decision and plan.
    seconds, other_seconds = np.zeros((2, len(decisions), len(plans))), 0.0
    for graph, inputs, count in calls:
        times = _best_rounds(graph, inputs, plans, context, timing_seconds / len(calls), checkpoint) * (count / samples)
        owners = {op: rows[site.key] for site in context.analysis(sites, graph) for op in site.executions}
        positions, alike = {op: position for position, op in enumerate(owners)}, defaultdict(list)
        outside = {*graph.ops}
        for op, row in owners.items():
            # Groups the products that should take equal times. A product inside a loop or branch gets a group to
            # itself, since its time also depends on how often it runs.
            alike[tuple(map(_layout, op.operands)), decisions[row].choices[0], op in outside or op].append(op)
        for ops in alike.values():
            for column, name in enumerate(names):
                # Under a level that is not among its choices, a product ran at its first choice, so that time is
                # skipped.
                if ran := [op for op in ops if name in decisions[owners[op]].choices]:
                    pooled = _pooled(times[:, column, [positions[op] for op in ran]])
                    np.add.at(seconds[:, :, column].T, [owners[op] for op in ran], pooled)
        # The best round, the first plan, and the entry for all ops other than products.
        other_seconds += times[0, 0, -1]

    costs = [
        [_cost(*seconds[:, row, names.index(name)]) for name in decision.choices]
        for row, decision in enumerate(decisions)
    ]
    return Profile(costs, float(other_seconds))


def _pooled(times: Array) -> Array:
    """Combines equal products' best and second best times, the two rows of `times`, into one such pair.

    It takes medians, since a burst of interference hits few of the products. The gap between the two times stands for
    the noise, and so is divided by the square root of the number of products.
    """
    best, second = np.median(times, axis=1)
    return np.array([best, best + (second - best) / math.sqrt(times.shape[1])])


def _uniform_plan(decisions: Sequence[Decision], name: str) -> Plan:
    """Returns the plan that has level `name` wherever it is offered, and the first choice elsewhere."""

    def choice(decision: Decision) -> Choice:
        return Choice(decision.kind, decision.key, name if name in decision.choices else decision.choices[0])

    return Plan(tuple(map(choice, decisions)))


def _best_rounds(
    graph: Graph,
    inputs: Sequence[Array],
    plans: Sequence[Plan],
    context: Environment,
    timing_seconds: float,
    checkpoint: Callable[[], None],
    whole: bool = False,
) -> Array:
    """Times a graph under each plan, and returns the best and the second best seconds, as `[2, plan, product]`.

    The last axis has one more entry, for all other ops. With `whole`, the shape is `[2, plan]`, for whole calls.
    """

    def timer_for(plan: Plan) -> Callable[[], Array]:
        @functools.cache
        def executable() -> Executable:
            # The `band` pass is off, since the ops that it merges into one tiled loop would share one time.
            return compile_for_timing(graph, plan, context, bands=False)

        def timer() -> Array:
            checkpoint()
            seconds = seconds_by_id(executable(), inputs)
            found = () if whole else context.analysis(sites, graph)
            parts = [seconds.pop(vars(op.operator)["id"], 0.0) for site in found for op in site.executions]
            return np.array(sum(seconds.values()) if whole else [*parts, sum(seconds.values())])

        return timer

    is_large = _footprint(graph) > max(_LARGE_BYTES, sum(op.type.nbytes for op in graph.inputs))
    batches = [[plan] for plan in plans] if is_large else [plans]

    def best_two(batch: Sequence[Plan]) -> Array:
        # Each batch has its share of the time that is left.
        deadline = (now := time.monotonic()) + (context.deadline - now) / len(batches)
        rounds = take_turns([*map(timer_for, batch)], timing_seconds / len(batches), deadline=deadline)
        # If there was only one round, `clip` uses it as the second best too.
        return np.sort(rounds, axis=0).take([0, 1], axis=0, mode="clip")

    return np.concatenate([*map(best_two, batches)], axis=1)


def seconds_by_id(executable: Executable, inputs: Sequence[Array]) -> dict[str, float]:
    """Runs once, and returns each product's seconds, keyed by its id. All other ops are summed under ""."""
    totals = defaultdict[str, float](float)
    for op, seconds in executable.profile(scratch_inputs(executable.graph, inputs)).items():
        totals[vars(op.operator).get("id", "")] += seconds
    return totals


def _footprint(graph: Graph) -> int:
    """Estimates the bytes that an executable keeps between calls: its packed constants, and the largest product."""
    constants = (unbroadcast(op.operator.value).nbytes for op in graph.walk() if isinstance(op.operator, Constant))
    return sum(constants) + max((op.type.nbytes for op in graph.ops if isinstance(op.operator, MatMul)), default=0)


def _layout(operand: Op) -> Hashable:
    """Returns what a product's time depends on in one operand: its type, its transposes, and if it is constant."""
    orders = tuple(op.operator for op in view_chain(operand) if isinstance(op.operator, Transpose))
    return operand.type, orders, is_constant(operand)


def _cost(best: float, second: float) -> Cost:
    """Returns the `Cost` for the best round's time, with its noise taken from the gap to the second best."""
    least, most = _NOISE_RANGE
    return Cost(float(best), float(np.clip(second - best, least * best, most * best)))
