"""Selects the compiled versions of a tuned program that go into a native export, and the C function that runs each.

A *signature* is a call's dtypes, shapes and static arguments, and its *family* is the same without the extents and
ints. A *dimension* is one axis of an array argument, or an int argument. A *variant* is the program's graph for one
signature, and the `Dispatcher` holds them all. A *general* variant has *named sizes* (dimensions given at run time),
and serves many signatures. Its `Pattern` gives each dimension as a number or as an expression of the named sizes.

The result is an `ExportContents`. It has a `Call` for each C run function with fixed shapes. It also has a list of
`SizedVariant`s for the one function that takes shapes at run time, `run_sized`. Each of those pairs a variant with the
conditions on shapes under which `run_sized` picks it.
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

    A C caller cannot pass static arguments or nested containers, so a variant is included only if it agrees with the
    first sample in those. For `run_sized`, it must also agree in its dtypes and ranks.
    """
    program, plan = dispatcher.program, dispatcher.first.compiler.plan
    variants = _variants(dispatcher)
    lowered: dict[Graph, FallbackChain] = {}

    def chain(variant: Variant) -> FallbackChain:
        """Returns the graphs to try in order: the tuned graph, then any fallback at full precision."""
        if variant.prepared not in lowered:
            # A call falls back if the guard (the run-time error check) fails, or if a loop does not converge at
            # lowered precision. An empty `Plan` lowers nothing.
            can_stall = plan.choices and any(isinstance(op.operator, Loop) for op in variant.prepared.walk())
            plans = [plan, Plan()] if plan.guard or can_stall else [plan]
            lowered[variant.prepared] = tuple(finalize(variant.prepared, x, context, codegen=False) for x in plans)
        return lowered[variant.prepared]

    def structure(variant: Variant) -> Hashable:
        """Returns a key that is equal for variants whose arguments have the same nesting and static values."""
        return frontends.structure(program, variant.capture, variant.sizes or {})

    def call(variant: Variant) -> Call:
        """Returns a fixed-shape run function. If lowering ruled out the variant's sizes, it is specialised to them."""
        graphs, sizes = chain(variant), variant.sizes or {}
        if any(graph.sizes.broken_by(sizes) for graph in graphs):
            return call(replace(variant, prepared=variant.prepared.at(sizes), sizes=None))
        return Call(graphs, sizes)

    calls = [call(each) for each in variants.values() if structure(each) == structure(dispatcher.first)]
    # The rest is for `run_sized`. It serves the family of the first sample, whose dimensions are in `first`.
    family, first = split_signature(next(iter(variants)))[0], frontends.extents(program, dispatcher.first.capture)
    general = [(each.variant, each.pattern) for each in dispatcher.general if each.family == family]
    # The C caller passes the extent of every axis, and then each int that is a named size. Other ints are compiled in.
    named = {x for _, pattern in general for x, n in zip(first, pattern.extents, strict=True) if is_symbolic(n)}
    passed = sorted((x for x in first if x.axis is not None or x in named), key=lambda each: each.axis is None)
    # If there is a `run_sized` at all, it tries the family's fixed-shape variants before the general variants.
    static = [
        (each, Pattern(frontends.extents(program, each.capture), Sizes()))
        for signature, each in variants.items()
        if general and not each.sizes and split_signature(signature)[0] == family
    ]
    sized = [
        _sized_variant(chain(variant), dict(zip(first, pattern.extents, strict=True)), pattern.sizes, passed)
        for variant, pattern in (*static, *general)
        # A dimension that the caller does not pass must have the first sample's value.
        if all(x in passed or n == first[x] for x, n in zip(first, pattern.extents, strict=True))
        and _parameter_layout(variant.prepared) == _parameter_layout(dispatcher.first.prepared)
    ]
    return ExportContents(calls, sized, [each.argument for each in passed if each.axis is None])


def _variants(dispatcher: Dispatcher) -> dict[Hashable, Variant]:
    """Returns the variant for each signature that the program has seen.

    An export cannot compile anything later, so missing general variants are made first. That is only possible for an
    ONNX model, a PyTorch module or an IR graph, whose variants can be built from a blank call with no real data.
    """
    for signature, variant in (dispatcher.known | dispatcher.fixed).items():
        if blank := frontends.blank_call(dispatcher.program, signature):
            # After loading, a signature that a general variant serves is listed with no variant.
            if not variant:
                dispatcher.variant(blank)
            elif not variant.sizes:
                # One general variant keeps each extent of 1 fixed, for its faster kernels. The other names those too.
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
