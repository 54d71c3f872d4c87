"""What each level costs at each site.

Products are timed where they stand, inside the whole program compiled at each level in turn. So a time
includes the conversions and whatever is fused with the product, on the real strides, and the weights are as
cold as the rest of the program leaves them. Products of one shape pool their times: that lowers the noise, and
gives equal products equal costs.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from motune.backends.cpu import Executable
from motune.ir.graph import Graph, Op
from motune.ir.operators import Constant, Transpose, View
from motune.ir.sites import sites
from motune.ir.types import Array
from motune.passes.context import Context
from motune.passes.evaluator import Cost
from motune.passes.finalizer import apply_plan
from motune.passes.plan import Choice, Decision, Plan
from motune.passes.timing import take_turns

#: The noise is the gap between the two best rounds, within these shares of the time. Two rounds can agree by
#: chance, and one disturbed round must not hide a large gain.
_NOISE_RANGE = (0.05, 0.2)


@dataclass(frozen=True)
class Profile:
    """Times in one call, as a mean over the samples."""

    costs: Sequence[Sequence[Cost]]
    #: The seconds of everything that no decision changes.
    other_seconds: float


def profile_levels(
    calls: Sequence[tuple[Graph, Sequence[Array], int]],
    decisions: Sequence[Decision],
    context: Context,
    patience: float,
    pace: Callable[[], None],
) -> Profile:
    """`calls` has a graph, its inputs and a number of samples for each signature."""
    names = list(dict.fromkeys(name for decision in decisions for name in decision.choices))
    plans = [_uniform_plan(decisions, name) for name in names] or [Plan()]
    rows = {decision.key: row for row, decision in enumerate(decisions)}
    samples = sum(count for _, _, count in calls)

    # The best round and the second best, by decision and plan.
    seconds, other_seconds = np.zeros((2, len(decisions), len(plans))), 0.0
    for graph, inputs, count in calls:
        timers = [_op_timer(apply_plan(graph, plan), inputs, context, pace) for plan in plans]
        times = np.sort(take_turns(timers, patience / len(calls)), axis=0)[:2] * (count / samples)
        positions = {op: position for position, op in enumerate(graph.ops)}
        owners = {op: rows[site.key] for site in context.analysis(sites, graph) for op in site.executions}
        alike = defaultdict(list)
        for op, row in owners.items():
            alike[tuple(map(_layout, op.operands)), decisions[row].choices].append(op)
        for ops in alike.values():
            pooled = times[:, :, [positions[op] for op in ops]].mean(axis=2)
            for op in ops:
                seconds[:, owners[op]] += pooled
        other_seconds += times[0, 0, [positions[op] for op in graph.ops if op not in owners]].sum()

    costs = [
        [_cost(*seconds[:, row, names.index(name)]) for name in decision.choices]
        for row, decision in enumerate(decisions)
    ]
    return Profile(costs, float(other_seconds))


def scratch_inputs(graph: Graph, arrays: Sequence[Array]) -> list[Array]:
    """Inputs for one run, with copies of those that the graph writes to."""
    written = {target for target, _ in graph.writes}
    return [np.array(array) if op in written else array for op, array in zip(graph.inputs, arrays, strict=True)]


def _uniform_plan(decisions: Sequence[Decision], name: str) -> Plan:
    def choice(decision: Decision) -> Choice:
        return Choice(decision.kind, decision.key, name if name in decision.choices else decision.choices[0])

    return Plan(tuple(map(choice, decisions)))


def _op_timer(graph: Graph, inputs: Sequence[Array], context: Context, pace: Callable[[], None]) -> Callable[[], Array]:
    @functools.cache
    def executable() -> Executable:
        return Executable(graph, context.target, context.threads)

    def timer() -> Array:
        pace()
        seconds = executable().profile(scratch_inputs(graph, inputs))
        return np.array([seconds.get(op, 0.0) for op in graph.ops])

    return timer


def _layout(operand: Op) -> Hashable:
    """What a product's time depends on in one operand: its type, its order, and whether it is packed ahead."""
    root, orders = operand, []
    while isinstance(root.operator, View):
        orders += [root.operator] if isinstance(root.operator, Transpose) else []
        (root,) = root.operands
    return operand.type, tuple(orders), isinstance(root.operator, Constant)


def _cost(best: float, second: float) -> Cost:
    least, most = _NOISE_RANGE
    return Cost(float(best), float(np.clip(second - best, least * best, most * best)))
