"""The Finalizer writes the plan into the IR, and compiles it."""

from __future__ import annotations

from dataclasses import dataclass, replace

from motune.backends.targets import Executable, build
from motune.ir.graph import Builder, Graph, Op
from motune.ir.operators import MatMul
from motune.ir.sites import at_level, can_take, level_of, sites
from motune.levels import Level, level_named, native_level
from motune.passes.context import Context
from motune.passes.guard import limits_of, with_argument_checks
from motune.passes.integers import integerized
from motune.passes.manager import Pass, register
from motune.passes.storage import NARROW, narrowed
from motune.search.plan import LEVEL, STORAGE, Guard, Plan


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
    graph = apply_levels(graph, plan)
    graph = narrowed(graph) if is_narrowed(plan) else graph
    return with_argument_checks(graph, plan.guard) if plan.guard else graph


def compile_candidate(graph: Graph, plan: Plan, context: Context) -> Executable:
    """A plan as a search runs it. If the result is to be guarded, it pays for the probes and keeps their readings."""
    plan = replace(plan, guard=Guard() if context.guarded else None)
    return build(apply_plan(graph, plan), context.target, context.threads, observes=True)


def apply_levels(graph: Graph, plan: Plan) -> Graph:
    """The same ops in the same order, with every level explicit, and limits on those that a guard watches."""
    levels = planned_levels(graph, plan)
    keys = {op: site.key for site in sites(graph) for op in site.executions}

    def assign(builder: Builder, op: Op, operands: tuple[Op, ...]) -> Op | None:
        if isinstance(op.operator, MatMul) and op in levels:
            product = at_level(op, levels[op])
            if plan.guard and levels[op] != level_of(op):
                product = replace(product, limits=tuple(limits_of(plan.guard, keys[op], op)))
            return builder.add(product, *operands)
        return None

    return graph.rewrite(assign)
