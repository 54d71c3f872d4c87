"""Selects the compiled versions of a tuned program that go into a native export, and the C function that runs each.

A *signature* is a call's dtypes, shapes and static arguments, and its *family* is the same without the extents and
ints. A *dimension* is one axis of an array argument, or an int argument. A *variant* is the program's graph for one
signature, and the `Dispatcher` holds them all. A *general* variant has *named sizes* (dimensions given at run time),
and serves many signatures. Its `Pattern` gives each dimension as a number or as an expression of the named sizes.

The result is an `ExportContents`. It has a `Call` for each C run function with fixed shapes. It also has a list of
`SizedVariant`s for the one function that takes shapes at run time, `run_sized`. Each of those pairs a variant with the
conditions on shapes under which `run_sized` picks it. To *finalize* a graph is to apply a plan's precisions to it, and
run the remaining passes for the target.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable

from motune import frontends
from motune.backends.cpu.exported import Call, ExportContents, FallbackChain, SizedVariant
from motune.driver.dispatch import Dispatcher
from motune.driver.pipeline import finalize
from motune.driver.variants import Variant
from motune.frontends.dimensions import Pattern, split_signature
from motune.ir.control import Loop
from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.ir.sizes import Sizes
from motune.passes.manager import Context


def contents_of(dispatcher: Dispatcher, context: Context) -> ExportContents:
    """Finalizes the dispatcher's variants for the context's target, and returns them as an `ExportContents`.

    A C caller cannot pass static arguments or nested containers, so a variant is included only if it agrees in those
    with the *main* variant, which is the first sample's. For `run_sized`, it must also agree in its dtypes and ranks.
    """
    program, main = dispatcher.program, dispatcher.first
    plan, variants = main.compiler.plan, _variants(dispatcher)

    @functools.cache
    def chain(prepared: Graph) -> FallbackChain:
        """Returns the finalized graphs to try in order: the tuned graph, then any fallback at full precision."""
        # A call falls back if the guard (the run-time error check) fails, or if a loop does not converge at reduced
        # precision. An empty `Plan` keeps full precision.
        can_stall = plan.choices and any(isinstance(op.operator, Loop) for op in prepared.walk())
        plans = [plan, Plan()] if plan.guard or can_stall else [plan]
        return tuple(finalize(prepared, each_plan, context, codegen=False) for each_plan in plans)

    def structure(variant: Variant) -> Hashable:
        """Returns a key that is equal for variants whose arguments have the same nesting and static values."""
        return frontends.structure(program, variant.capture, variant.sizes or {})

    def call(variant: Variant) -> Call:
        """Returns the fixed-shape run function for a variant."""
        graphs, sizes = chain(variant.prepared), variant.sizes or {}
        # Finalizing can add conditions on the named sizes. If this variant's values break one, those values are
        # substituted into the prepared graph, which is then finalized again.
        if any(graph.sizes.broken_by(sizes) for graph in graphs):
            return Call(chain(variant.prepared.at(sizes)), {})
        return Call(graphs, sizes)

    calls = [call(variant) for variant in variants.values() if structure(variant) == structure(main)]
    # The rest is for `run_sized`, which serves the main variant's family.
    family, main_extents = split_signature(next(iter(variants)))[0], frontends.extents(program, main.capture)
    generals = dispatcher.general_in(family)
    # The C caller passes the extent of every axis, and then each int that is a named size. Other ints are compiled in.
    symbolic = {dimension for general in generals for dimension in general.symbolic(main_extents)}
    axes = [dimension for dimension in main_extents if dimension.axis is not None]
    integers = [dimension for dimension in main_extents if dimension.axis is None and dimension in symbolic]
    passed = axes + integers
    # If there is a `run_sized` at all, it tries the family's fixed-shape variants before the general variants.
    candidates = [
        (variant.prepared, Pattern(frontends.extents(program, variant.capture), Sizes()))
        for signature, variant in variants.items()
        if generals and not variant.sizes and split_signature(signature)[0] == family
    ]
    candidates += [(general.variant.prepared, general.pattern) for general in generals]
    sized = []
    for prepared, pattern in candidates:
        extents = dict(zip(main_extents, pattern.extents, strict=True))
        # A dimension that the caller does not pass must have the same value as in the main variant.
        agrees = all(dimension in passed or extent == main_extents[dimension] for dimension, extent in extents.items())
        if agrees and _parameter_layout(prepared) == _parameter_layout(main.prepared):
            passed_extents = {dimension: extents[dimension] for dimension in passed}
            sized.append(_sized_variant(chain(prepared), Pattern(passed_extents, pattern.sizes)))
    return ExportContents(calls, sized, [dimension.argument for dimension in integers])


def _variants(dispatcher: Dispatcher) -> dict[Hashable, Variant]:
    """Returns the variant for each signature that the program has seen.

    An export cannot compile anything later, so missing general variants are made first. That is only possible for an
    ONNX model, a PyTorch module or an IR graph, whose variants can be built from a blank call with no real data.
    """
    for signature, variant in dispatcher.listed.items():
        if blank := frontends.blank_call(dispatcher.program, signature):
            # In a program read by `motune.load`, a signature that a general variant serves has None until it is called.
            if not variant:
                dispatcher.variant(blank)
            elif not variant.sizes:
                # One general variant keeps each extent of 1 fixed, for its faster kernels. The other makes it symbolic.
                dispatcher.ensure_general(blank, symbolic_ones=False)
                dispatcher.ensure_general(blank, symbolic_ones=True)
    return {
        signature: found
        for signature, variant in dispatcher.listed.items()
        if (found := variant or next(dispatcher.matches(signature), None))
    }


def _sized_variant(chain: FallbackChain, pattern: Pattern) -> SizedVariant:
    """Pairs graphs with their conditions on sizes. `pattern` has the dimensions that the C caller passes."""
    conditions = (condition for graph in chain for condition in graph.sizes.conditions)
    return SizedVariant(chain, pattern.variables, pattern.requirements(conditions))


def _parameter_layout(graph: Graph) -> object:
    """Returns what graphs must agree on to share a C function: the inputs written, and each result's dtype and rank."""
    written = [graph.inputs.index(target) for target, _ in graph.writes]
    return sorted(written), [(op.type.dtype, op.type.rank) for op in graph.results]
