"""The Finalizer writes the plan into the IR, and compiles it."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from motune.backends.targets import build
from motune.guard.arguments import with_argument_checks
from motune.guard.insertion import Guarded, can_start_again
from motune.ir.graph import Builder, Graph, Op
from motune.ir.ledger import ledger_size
from motune.ir.readings import Squares
from motune.ir.sites import at_level, can_take, level_of, sites
from motune.levels import Level, level_named, native_level
from motune.passes.context import Context
from motune.passes.integers import integerized
from motune.passes.manager import Pass, register
from motune.passes.storage import NARROW, narrowed
from motune.search.plan import LEVEL, STORAGE, Plan


@register
@dataclass(frozen=True)
class Finalizer(Pass):
    """Gives every float product its level, and every value its type, from `context.plan`. Sets `context.executable`."""

    name = "finalize"

    def run(self, graph: Graph, context: Context) -> Graph:
        graph = apply_plan(graph, context.plan)
        context.executable = build(graph, context.target, context.threads)
        return graph


def planned_levels(graph: Graph, plan: Plan) -> dict[Op, Level]:
    """The level of each execution. It keeps its own where the plan names none that it can take."""
    names = plan.of_kind(LEVEL)

    def level(key: str, op: Op) -> Level:
        planned = level_named(names[key]) if key in names else None
        return planned if planned and can_take(op, planned) else level_of(op)

    return {op: level(site.key, op) for site in sites(graph) for op in site.executions}


def lowered_products(graph: Graph, plan: Plan) -> set[Op]:
    """The executions that the plan moves from their own level."""
    return {op for op, level in planned_levels(graph, plan).items() if level != level_of(op)}


def is_narrowed(plan: Plan) -> bool:
    return native_level(NARROW).name in plan.of_kind(STORAGE).values()


def apply_plan(graph: Graph, plan: Plan) -> Graph:
    if plan.ranges is not None:
        return integerized(graph, plan)
    graph = guarded.graph if (guarded := apply_guard(graph, plan)) else apply_choices(graph, plan)
    return with_argument_checks(graph, plan.guard.arguments) if plan.guard else graph


def apply_guard(graph: Graph, plan: Plan) -> Guarded | None:
    """None unless the plan's guard has limits on the outputs."""
    if plan.guard is None or plan.guard.outputs is None:
        return None
    return Guarded(apply_choices(graph, plan), plan.guard, is_narrowed(plan))


def apply_choices(graph: Graph, plan: Plan) -> Graph:
    graph = apply_levels(graph, plan)
    return narrowed(graph) if is_narrowed(plan) else graph


def apply_levels(graph: Graph, plan: Plan) -> Graph:
    """The same ops in the same order, with every level explicit. A guard gives the lowered ones cells and limits."""
    levels, guard = planned_levels(graph, plan), plan.guard
    keys = {op: site.key for site in sites(graph) for op in site.executions}
    cells = itertools.count(ledger_size(graph), len(Squares._fields))
    has_limits = guard and (guard.watches_products or (guard.sites and not can_start_again(graph)))

    def assign(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
        if op not in levels:
            return None
        product = at_level(op, levels[op])
        if guard and levels[op] != level_of(op):
            limits = tuple(guard.product_limits(keys[op], op)) if has_limits else ()
            product = replace(product, limits=limits, cell=-1 if guard.outputs is None else next(cells))
        return builder.add(product, *operands)

    return graph.rewrite(assign)
