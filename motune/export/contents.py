"""Selects the compiled versions of a tuned program that go into a native export, and the C function that runs each.

A *signature* is a call's dtypes, shapes and static arguments, and its *family* is the same without the extents and
ints. A *variant* is the program prepared for one signature. A *general* variant has *named sizes* (dimensions given at
run time), and serves many. The result is an `ExportContents`: a `Call` for each run function with fixed shapes, and a
list of `SizedVariant`s, each of which pairs a variant with the conditions on shapes under which the `run_sized`
function picks it.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from motune import frontends
from motune.backends.cpu.exported import Call, ExportContents, FallbackChain, SizedVariant
from motune.driver.dispatch import Dispatcher
from motune.driver.pipeline import finalize
from motune.driver.variants import Variant
from motune.frontends.dimensions import Dimension, Pattern, split_signature
from motune.ir.control import Loop
from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.ir.sizes import Sizes, is_symbolic
from motune.passes.manager import Context


def contents_of(dispatcher: Dispatcher, context: Context) -> ExportContents:
    """Lowers the dispatcher's variants for the context's target, and returns them as an `ExportContents`.

    Only variants that fit the first sample's C interface are included: its nesting and static arguments and, for
    `run_sized`, also its dtypes and ranks.
    """
    program, plan = dispatcher.program, dispatcher.first.compiler.plan
    variants = _variants(dispatcher)
    lowered: dict[Graph, FallbackChain] = {}

    def chain(variant: Variant) -> FallbackChain:
        """Returns the graphs to try in order: the tuned one, then a full-precision one if a call may need it."""
        if variant.prepared not in lowered:
            can_stall = plan.choices and any(isinstance(op.operator, Loop) for op in variant.prepared.walk())
            plans = [plan, Plan()] if plan.guard or can_stall else [plan]
            lowered[variant.prepared] = tuple(finalize(variant.prepared, x, context, codegen=False) for x in plans)
        return lowered[variant.prepared]

    def structure(variant: Variant) -> Hashable:
        return frontends.structure(program, variant.capture, variant.sizes or {})

    def call(variant: Variant) -> Call:
        """Returns a fixed-shape run function. Sizes that a general graph rejects get a graph specialised to them."""
        graphs, sizes = chain(variant), variant.sizes or {}
        if any(graph.sizes.broken_by(sizes) for graph in graphs):
            return call(replace(variant, prepared=variant.prepared.at(sizes), sizes=None))
        return Call(graphs, sizes)

    calls = [call(each) for each in variants.values() if structure(each) == structure(dispatcher.first)]
    family, first = split_signature(next(iter(variants)))[0], frontends.extents(program, dispatcher.first.capture)
    general = [(each.variant, each.pattern) for each in dispatcher.general if each.family == family]
    # The C caller passes the extent of every axis, and each int that is a named size. Other ints are compiled in.
    named = {x for _, pattern in general for x, n in zip(first, pattern.extents, strict=True) if is_symbolic(n)}
    passed = sorted((x for x in first if x.axis is not None or x in named), key=lambda each: each.axis is None)
    static = [
        (each, Pattern(frontends.extents(program, each.capture), Sizes()))
        for signature, each in variants.items()
        if general and not each.sizes and split_signature(signature)[0] == family
    ]
    sized = [
        _sized_variant(chain(variant), dict(zip(first, pattern.extents, strict=True)), pattern.sizes, passed)
        for variant, pattern in (*static, *general)
        if all(x in passed or n == first[x] for x, n in zip(first, pattern.extents, strict=True))
        and _parameter_layout(variant.prepared) == _parameter_layout(dispatcher.first.prepared)
    ]
    return ExportContents(calls, sized, [each.argument for each in passed if each.axis is None])


def _variants(dispatcher: Dispatcher) -> dict[Hashable, Variant]:
    """Returns the variant for each signature that the program has seen.

    A program that needs no data to be captured (a model, a module or a graph) first gets any general variants that it
    lacks.
    """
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


def _sized_variant(
    chain: FallbackChain, extents: dict[Dimension, int], sizes: Sizes, passed: list[Dimension]
) -> SizedVariant:
    """Builds the conditions that the dimensions `passed` by the C caller must meet to run these graphs."""
    pattern = Pattern({each: extents[each] for each in passed}, sizes)
    return SizedVariant(
        chain, pattern.variables, pattern.requirements(x for graph in chain for x in graph.sizes.conditions)
    )


def _parameter_layout(graph: Graph) -> object:
    """Returns what graphs must agree on to share a C function: the inputs written, and each result's dtype and rank."""
    written = [graph.inputs.index(target) for target, _ in graph.writes]
    return sorted(written), [(op.type.dtype, op.type.rank) for op in graph.results]
