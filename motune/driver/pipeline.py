"""Defines the order of the compiler's passes, for tuning, the search's candidates, loading, export and `motune opt`.

- `prepare`, once for each signature: split-complex, simplify, the user's passes, mark, split-sites.
- `choose_plan`, once, on the first signature: adjust, calibrate.
- `finalize`, for each signature and plan: apply-ranges, three-products, apply-levels, narrow, stage-loops,
  refine-solves, insert-guards, the target's own passes (such as fuse and band), codegen.

A *signature* is a call's shapes, dtypes and static arguments. A *plan* is what tuning chooses: a precision for each
*site* (the matrix products from one place in the source), and the limits of the *guard*, the run-time accuracy check.
`mark` labels each product with its site's id, `adjust` searches for the plan, and `calibrate` sets the guard's limits.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from motune.ir.graph import Graph
from motune.ir.plan import Plan
from motune.passes.adjust import Adjuster
from motune.passes.calibrate import Calibrator
from motune.passes.manager import Context, Pass, Pipeline, register
from motune.passes.refine_solves import RefineSolves
from motune.passes.split_sites import SplitSites
from motune.passes.stage_loops import StageLoops
from motune.passes.three_products import ThreeProducts


def prepare(graph: Graph, context: Context, passes: str = "", split: tuple[str, ...] = ()) -> Graph:
    """Runs the passes that precede the search on a front end's graph. Any plan that the graph came with is dropped.

    `passes` is the text of the user's own pipeline, and `split` has the keys for `split_sites`.
    """
    # split-complex is not listed, since `simplify` requires it, and a pipeline adds the passes that are required.
    pipeline = Pipeline.parse(",".join(filter(str.strip, ["simplify", passes, "mark"])))
    return split_sites(replace(pipeline.run(graph, context), plan=Plan()), split, context)


def split_sites(prepared: Graph, keys: tuple[str, ...], context: Context) -> Graph:
    """Renames each site in `keys` that has few rows in this graph, so that it can take a separate precision.

    A key identifies a site across the graphs of one program. A product of a few rows, as in decoding one token, may
    want another precision than the same product of many rows.
    """
    return Pipeline((SplitSites(keys),)).run(prepared, context) if keys else prepared


def choose_plan(graph: Graph, context: Context, adjuster: Adjuster | None) -> Plan:
    """Returns the plan that `adjuster` finds, or with None the graph's plan. `context.guarded` adds a guard to it."""
    calibrator = Calibrator(adjuster.budget if adjuster else 0) if context.guarded else None
    return Pipeline(tuple(filter(None, [adjuster, calibrator]))).run(graph, context).plan


def finalize(graph: Graph, plan: Plan, context: Context, codegen: bool = True) -> Graph:
    """Applies a plan to a prepared graph, and returns the lowered graph. `codegen` also sets `context.executable`."""
    return Pipeline((Finalizer(codegen=codegen),)).run(replace(graph, plan=plan), context)


def run_passes(passes: str, graph: Graph, plan: Plan) -> Graph:
    """Runs the named passes on a graph under a plan, in a default context.

    The report and the export of an integer-only core use it to get a graph from halfway through `finalize`.
    """
    return Pipeline.parse(passes).run(replace(graph, plan=plan), Context())


@register
@dataclass(frozen=True)
class Finalizer(Pass):
    """The lowering pipeline: it writes a graph's plan into its ops, groups them for the target, and compiles them."""

    name = "finalize"
    #: The pass handles graphs with symbolic dimensions.
    supports_named_sizes = True
    #: Whether the `observe` pass replaces `insert-guards`. It adds the guard's measurements with none of its checks.
    observe: bool = False
    #: For `observe`: whether to compute the chance that an error changes a comparison exactly as the guard does.
    as_guard: bool = False
    #: Whether `ignore-errors` runs, after which no run-time check fails.
    lenient: bool = False
    #: Whether `band` runs, which merges ops into tiled loops.
    bands: bool = True
    #: Whether machine code is generated.
    codegen: bool = True

    def run(self, graph: Graph, context: Context) -> Graph:
        # Each pass in order, and whether it runs. `is_done` is true if a pass would have nothing to do.
        steps = {
            "apply-ranges": graph.plan.ranges is not None,
            "three-products": not ThreeProducts().is_done(graph),
            "apply-levels": True,
            "narrow": graph.plan.is_narrowed,
            "stage-loops": not StageLoops().is_done(graph),
            "refine-solves": not RefineSolves().is_done(graph),
            "ignore-errors": self.lenient,
            f"observe{{as_guard={str(self.as_guard).lower()}}}" if self.observe else "insert-guards": True,
            **{name: self.bands or name != "band" for name in context.target.lowering},
            "codegen": self.codegen,
        }
        return Pipeline.parse(",".join(name for name, runs in steps.items() if runs)).run(graph, context)
