"""Chooses what an export holds among a program's variants, and which C function runs which."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from motune import frontends
from motune.backends.cpu.exported import Call, Gate, Offer, Tries
from motune.driver.dispatch import Dispatcher
from motune.driver.pipeline import finalize
from motune.driver.variants import Variant
from motune.frontends.dimensions import Dimension, Pattern, split_signature
from motune.ir.control import Loop
from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.ir.sizes import Sizes, is_symbolic
from motune.passes.manager import Context


def offer_of(dispatcher: Dispatcher, context: Context) -> Offer:
    program, plan = dispatcher.program, dispatcher.first.compiler.plan
    variants = _variants(dispatcher)
    lowered: dict[Graph, Tries] = {}

    def tries(variant: Variant) -> Tries:
        if variant.prepared not in lowered:
            can_stall = plan.choices and any(isinstance(op.operator, Loop) for op in variant.prepared.walk())
            plans = [plan, Plan()] if plan.guard or can_stall else [plan]
            lowered[variant.prepared] = tuple(finalize(variant.prepared, x, context, codegen=False) for x in plans)
        return lowered[variant.prepared]

    def structure(variant: Variant) -> Hashable:
        return frontends.structure(program, variant.capture, variant.sizes or {})

    def call(variant: Variant) -> Call:
        graphs, sizes = tries(variant), variant.sizes or {}
        if any(graph.sizes.broken_by(sizes) for graph in graphs):
            return call(replace(variant, prepared=variant.prepared.at(sizes), sizes=None))
        return Call(graphs, sizes)

    calls = [call(each) for each in variants.values() if structure(each) == structure(dispatcher.first)]
    family, first = split_signature(next(iter(variants)))[0], frontends.extents(program, dispatcher.first.capture)
    general = [(each.variant, each.pattern) for each in dispatcher.general if each.family == family]
    # The caller passes every axis, and the ints that are named sizes. The other ints are built in.
    named = {x for _, pattern in general for x, n in zip(first, pattern.extents, strict=True) if is_symbolic(n)}
    passed = sorted((x for x in first if x.axis is not None or x in named), key=lambda each: each.axis is None)
    static = [
        (each, Pattern(frontends.extents(program, each.capture), Sizes()))
        for signature, each in variants.items()
        if general and not each.sizes and split_signature(signature)[0] == family
    ]
    gates = [
        _gate(tries(variant), dict(zip(first, pattern.extents, strict=True)), pattern.sizes, passed)
        for variant, pattern in (*static, *general)
        if all(x in passed or n == first[x] for x, n in zip(first, pattern.extents, strict=True))
        and _roles(variant.prepared) == _roles(dispatcher.first.prepared)
    ]
    return Offer(calls, gates, [each.argument for each in passed if each.axis is None])


def _variants(dispatcher: Dispatcher) -> dict[Hashable, Variant]:
    """For every signature so far. A model or a graph gets its general variants now, if it lacks any."""
    for signature, variant in (dispatcher.known | dispatcher.fixed).items():
        if blank := frontends.blank_call(dispatcher.program, signature):
            if not variant:
                dispatcher.variant(blank)
            elif not variant.sizes:
                dispatcher.cover(blank, names_ones=False)
                dispatcher.cover(blank, names_ones=True)
    found = {
        key: each or next(dispatcher.matches(key), None) for key, each in (dispatcher.known | dispatcher.fixed).items()
    }
    return {signature: each for signature, each in found.items() if each}


def _gate(tries: Tries, extents: dict[Dimension, int], sizes: Sizes, passed: list[Dimension]) -> Gate:
    pattern = Pattern({each: extents[each] for each in passed}, sizes)
    return Gate(tries, pattern.variables, pattern.requirements(x for graph in tries for x in graph.sizes.conditions))


def _roles(graph: Graph) -> object:
    """What a C function's parameters show of a graph."""
    written = [graph.inputs.index(target) for target, _ in graph.writes]
    return sorted(written), [(op.type.dtype, op.type.rank) for op in graph.results]
